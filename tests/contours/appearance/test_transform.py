"""Shapes whose medial axis is known, and the invariants that hold for any image."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image
from scipy.ndimage import distance_transform_edt, gaussian_filter

from seewhy.contours import MedialAppearance, amat
from seewhy.contours.appearance import axis as axis_module, geometry
from seewhy.errors import OptionError, SeewhyError, UnreadableError

Y, X = np.indices((56, 72))
RED, WHITE = (200, 30, 30), (245, 245, 245)


def render_mask(mask):
    return np.where(mask[..., None], RED, WHITE).astype(np.uint8)


def compute_interior_axis(mask, **options):
    axis = amat(render_mask(mask), max_radius=20, max_points=0.2, **options)
    return axis[mask[axis.centers[:, 1], axis.centers[:, 0]]]


def make_texture(height, width, seed=0):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(height, width, 3)), (2, 2, 0))
    return (128 + 250 * values).clip(0, 255).astype(np.uint8)


def reconstruct_reference(axis):
    rows, columns = np.indices(axis.shape)
    x, y = axis.centers.T[..., None, None]
    masks = (columns - x) ** 2 + (rows - y) ** 2 <= axis.radii[:, None, None] ** 2
    assert masks.any(0).all()
    return np.rint(np.einsum("nyx,nc->yxc", masks, axis.colors.astype(float)) / masks.sum(0)[..., None])


@pytest.mark.parametrize("detail", ["fine", "coarse"])
def test_rectangle_axis_is_centerline_with_four_corner_branches(detail):
    mask = (abs(X - 35) <= 28) & (abs(Y - 27) <= 9)
    bar = compute_interior_axis(mask, detail=detail)
    middle = bar[abs(bar.centers[:, 0] - 35) <= 17]
    assert middle.centers.tolist() == [[x, 27] for x in range(18, 53)]
    assert set(middle.radii) == {9}
    assert len(set(bar[bar.radii > 2].branches)) == 1
    assert np.abs(middle.colors - np.array(RED)).max() <= 3
    assert {(11, 22), (11, 32), (59, 22), (59, 32)} <= set(map(tuple, bar.centers.tolist()))


@pytest.mark.parametrize("degrees", [20, 45, 105])
def test_rotated_band_axis_is_centerline(degrees):
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    across, along = (Y - 28) * cosine - (X - 36) * sine, (Y - 28) * sine + (X - 36) * cosine
    band = compute_interior_axis(abs(across) <= 7.5)
    x, y = band.centers.T
    middle = abs(along[y, x]) < 15
    assert middle.sum() >= 20
    assert abs(across[y, x][middle]).max() <= 1.5
    assert set(band.radii[middle]) <= {6, 7, 8}


@pytest.mark.parametrize("radius", [15, 15.5])
def test_disk_axis_is_its_center(radius):
    axis = compute_interior_axis(np.hypot(X - 30, Y - 26) <= radius)
    assert np.hypot(*(axis.centers - (30, 26)).T).max() <= radius / 3
    assert axis.centers[axis.radii.argmax()].tolist() == [30, 26]
    assert abs(axis.radii.max() - radius) < 1


def test_wedge_axis_is_bisector_with_growing_radii():
    mask = (abs(Y - 28) <= (X - 4) * 0.3) & (X < 68)
    wedge = compute_interior_axis(mask)
    wedge = wedge[(wedge.centers[:, 0] > 20) & (wedge.centers[:, 0] < 48)]
    x, y = wedge.centers.T
    assert set(x) == set(range(21, 48))
    assert abs(y - 28).max() <= 1
    max_radii = np.ceil(distance_transform_edt(mask)[y, x]) - 1
    assert abs(wedge.radii - max_radii).max() <= 1


def test_ring_is_one_branch_that_covers_it():
    distances = np.hypot(X - 36, Y - 28)
    mask = abs(distances - 17) <= 6
    ring = compute_interior_axis(mask)
    assert abs(distances[ring.centers[:, 1], ring.centers[:, 0]] - 17).max() <= 2
    assert len(set(ring.branches)) == 1
    assert (ring.mask() != mask).sum() < 0.05 * mask.sum()
    assert len(ring.links()) == len(ring) - 1


def test_uniform_image_is_reconstructed_exactly_from_few_points():
    uniform = np.full((70, 90, 3), RED, np.uint8)
    axis = amat(uniform, max_radius=12)
    assert axis.share < 0.04
    assert np.array_equal(axis.reconstruct(), uniform)


@settings(max_examples=12)
@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from([0.03, 0.1]), st.sampled_from(["fine", "coarse"]))
def test_disks_cover_any_image_within_point_budget(height, width, max_points, detail):
    axis = amat(make_texture(height, width), max_points=max_points, detail=detail)
    assert len(axis) <= max(max_points * height * width, 1)
    assert np.array_equal(axis.reconstruct(), reconstruct_reference(axis))
    assert set(axis.branches) == set(range(axis.branches.max() + 1))


def test_simplification_lowers_error_and_point_count():
    rgb = make_texture(40, 40)
    raw, simplified = amat(rgb, simplify=False), amat(rgb)
    raw_error, error = (np.square(axis.reconstruct() - rgb.astype(float)).mean() for axis in (raw, simplified))
    assert len(simplified) < len(raw) / 2
    assert error < raw_error


def test_threads_and_chunks_preserve_result_and_tiles_preserve_fidelity(monkeypatch):
    rgb = make_texture(60, 70)
    untiled = amat(rgb, max_radius=6)
    monkeypatch.setattr(geometry, "TILE_SIZE", 24)
    monkeypatch.setattr(axis_module, "_CHUNK_PIXELS", 500)
    serial, threaded = (amat(rgb, max_radius=6, workers=workers) for workers in (0, 3))
    assert all(np.array_equal(value, vars(threaded)[name]) for name, value in vars(serial).items())
    assert np.array_equal(serial.reconstruct(), reconstruct_reference(serial))
    errors = [np.abs(axis.reconstruct() - rgb.astype(float)).mean() for axis in (serial, untiled)]
    assert errors[0] < 1.1 * errors[1]
    assert serial.share <= 0.1


def test_all_input_types_give_same_result():
    gray = make_texture(12, 14)[..., 0]
    image = Image.fromarray(gray)
    expected = amat(np.dstack([gray] * 3)).reconstruct()
    for source in (gray, gray[..., None], gray / 255, np.asfortranarray(gray), image, image.convert("P")):
        assert np.array_equal(amat(source).reconstruct(), expected)


@pytest.mark.parametrize(
    ("rgb", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"\(0, 8, 3\)"),
        ("photo.jpg", "seewhy.amat"),
        (np.full((8, 8), 200.0), "float64"),
        (np.full((8, 8), np.nan), "float64"),
    ],
)
def test_amat_rejects_invalid_input(rgb, message):
    with pytest.raises(SeewhyError, match=message):
        amat(rgb)


@pytest.mark.parametrize(
    ("name", "value"),
    [("detail", "some"), ("smoothing", float("nan")), ("max_radius", 101), ("max_points", 10), ("workers", -1)],
)
def test_amat_rejects_invalid_option(name, value):
    with pytest.raises(OptionError, match=f"{name}.*{value}"):
        amat(np.zeros((8, 8)), **{name: value})


@pytest.fixture
def two_disks():
    return MedialAppearance([(3, 3), (7, 3)], [3, 3], [(200, 0, 0), (0, 0, 100)], [0, 0], (7, 14))


def test_uncovered_pixels_get_nearest_color_or_background(two_disks):
    assert two_disks.reconstruct()[3, [0, 5, 13]].tolist() == [[200, 0, 0], [100, 0, 50], [0, 0, 100]]
    assert two_disks[0].reconstruct((1, 2, 3))[3, [5, 7]].tolist() == [[200, 0, 0], [1, 2, 3]]
    assert not two_disks[:0].reconstruct().any()
    assert not two_disks[:0].draw().any()


@pytest.mark.parametrize("color_by", ["branch", "radius", "color"])
def test_draw_connects_points(two_disks, color_by):
    drawing = two_disks.draw(color_by)
    reconstruction = two_disks.reconstruct((0, 0, 0))
    background = 255 - reconstruction // 4 if color_by == "color" else reconstruction // 3
    assert np.argwhere((drawing != background).any(2)).tolist() == [[3, x] for x in range(3, 8)]


def test_save_and_load_round_trip(two_disks, tmp_path):
    two_disks.save(tmp_path / "axis")
    loaded = MedialAppearance.load(tmp_path / "axis")
    assert all(np.array_equal(value, vars(loaded)[name]) for name, value in vars(two_disks).items())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 2}, "format_version 2"),
        ({"centers": [(3, 3), (14, 3)]}, "centers"),
        ({"radii": [3]}, "centers"),
        ({"shape": (10**5, 10**5)}, "100000 by 100000"),
        ({"colors": np.array([{}])}, "damaged"),
    ],
)
def test_load_rejects_invalid_archive(two_disks, tmp_path, overrides, message):
    np.savez(tmp_path / "axis.npz", **vars(two_disks) | {"format_version": 1} | overrides)
    with pytest.raises(UnreadableError, match=message):
        MedialAppearance.load(tmp_path / "axis.npz")


def test_load_rejects_missing_or_truncated_file(two_disks, tmp_path):
    with pytest.raises(UnreadableError, match=r"axis\.npz: no such file"):
        MedialAppearance.load(tmp_path / "axis.npz")
    two_disks.save(tmp_path / "axis.npz")
    (tmp_path / "axis.npz").write_bytes((tmp_path / "axis.npz").read_bytes()[:200])
    with pytest.raises(UnreadableError, match="damaged"):
        MedialAppearance.load(tmp_path / "axis.npz")
