"""Synthetic labeled images: colored shapes on the textures that scikit-image ships."""

from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw

_COLORS = {"cross": (205, 45, 45), "ring": (40, 85, 205), "star": (235, 180, 25), "triangle": (25, 150, 80)}
KINDS = tuple(_COLORS)


def draw_synthetic_image(kind: str, rng: np.random.Generator) -> tuple[Image.Image, tuple[int, ...]]:
    """Return a texture with one shape on it, and the shape's xyxy box in pixels."""
    texture = (skimage.data.brick, skimage.data.grass, skimage.data.gravel)[rng.integers(3)]()
    width, height = rng.integers(240, 360, size=2).tolist()
    left, top = rng.integers(texture.shape[1] - width), rng.integers(texture.shape[0] - height)
    image = Image.fromarray(texture[top : top + height, left : left + width]).convert("RGB")

    radius = rng.uniform(50, 75)
    center = rng.uniform(radius + 4, np.array([width, height]) - radius - 4)
    mask = Image.new("L", image.size)
    if kind == "ring":
        ImageDraw.Draw(mask).circle(center.tolist(), radius, outline=255, width=round(radius / 3))
    else:
        vertices = _compute_vertices(kind) * radius * np.exp(1j * rng.uniform(0, 2 * np.pi))
        ImageDraw.Draw(mask).polygon([(center[0] + z.real, center[1] + z.imag) for z in vertices], fill=255)
    image.paste(tuple((_COLORS[kind] + rng.integers(-20, 21, size=3)).tolist()), mask=mask)
    return image, mask.getbbox() or (0, 0, 0, 0)


def write_synthetic_dataset(root: Path, kinds: tuple[str, ...], count: int, rng: np.random.Generator) -> None:
    """Write `count` images of each kind into class directories under `root`."""
    for kind in kinds:
        (root / kind).mkdir(parents=True, exist_ok=True)
        for number in range(1, count + 1):
            draw_synthetic_image(kind, rng)[0].save(root / kind / f"{kind}-{number:02}.jpg", quality=92)


def _compute_vertices(kind: str) -> np.ndarray:
    """Return the polygon's vertices in the complex plane, within the unit circle."""
    if kind == "cross":
        arm = np.array([0.97 - 0.22j, 0.97 + 0.22j, 0.22 + 0.22j])
        return np.concatenate([arm * 1j**quadrant for quadrant in range(4)])
    radii = {"star": [1.0, 0.42] * 5, "triangle": [1.0] * 3}[kind]
    return np.array(radii) * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))
