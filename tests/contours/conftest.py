import numpy as np
import pytest

from seewhy.contours import Drawing


def _rotate_lines(lines, degrees=0.0, size=200):
    """Return a drawing of `lines`, rotated about the origin and translated to near the canvas center."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    center = (size / 2 + 0.3, size / 2)
    return Drawing.of([np.array(line) @ [[cos, sin], [-sin, cos]] + center for line in lines], (size, size))


def _make_random_drawing(seed, count=12):
    """Return `count` random walks. An odd `seed` gives integer coordinates."""
    rng = np.random.default_rng(seed)
    walks = [rng.normal(0, rng.choice([3, 25]), (rng.integers(2, 7), 2)).cumsum(axis=0) for _ in range(count)]
    walks = [(walk + rng.uniform(10, 90, 2)).clip(1, (120, 100)) for walk in walks]
    return Drawing.of([np.rint(walk) if seed % 2 else walk for walk in walks], (120, 100))


def _make_rays(degrees, length=70):
    return [[(0, 0), (length * np.cos(angle), length * np.sin(angle))] for angle in np.radians(degrees)]


def _make_circle(radius):
    angles = np.linspace(0, 2 * np.pi, 121)
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


rotate_lines = pytest.fixture(lambda: _rotate_lines, name="rotate_lines", scope="session")
make_random_drawing = pytest.fixture(lambda: _make_random_drawing, name="make_random_drawing", scope="session")
make_rays = pytest.fixture(lambda: _make_rays, name="make_rays", scope="session")
make_circle = pytest.fixture(lambda: _make_circle, name="make_circle", scope="session")
