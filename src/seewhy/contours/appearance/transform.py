"""The steps of AMAT: cover the image, thin the centers to curves, prune the disks, and group them into branches."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from numbers import Integral

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from scipy import ndimage
from skimage.morphology import skeletonize

from seewhy.contours.appearance import geometry
from seewhy.contours.appearance.axis import MedialAppearance
from seewhy.contours.appearance.branches import group_branches
from seewhy.contours.appearance.cover import compute_cover
from seewhy.contours.appearance.geometry import MAX_RADIUS, MIN_RADIUS, Tile, list_disks
from seewhy.contours.appearance.local_search import LocalSearch
from seewhy.errors import OptionError, SeewhyError
from seewhy.utils.concurrency import count_cores

_SPUR_PENALTY = 1e4  # a spur is removed even if the outline then moves by a pixel
_BUDGET_FACTORS = (1.5, 1.2, 1.0)  # multiples of the allowed point count; colors are refitted after each
_DILATION_RADIUS = 2  # centers up to twice this far apart are on one curve
# Over 4 pixels, the axis of a square's corner protrudes by more than one pixel, so it is not a spur.
_MIN_SPUR_DISTANCE, _MAX_SPUR_DISTANCE = 4, 10


@dataclass(frozen=True)
class Preset:
    """Errors are weighted as in SSIM: 1 is about one completely wrong pixel."""

    smoothing: float
    scale_weight: float  # a disk's priority is its cost per pixel plus this over its radius
    min_curve_radius: int  # disks from this radius are thinned to curves; smaller ones may move
    tolerance: float  # the error that removing a disk may add
    curve_bonus: float  # is added to the removal cost of a point on a curve


PRESETS = {
    "fine": Preset(smoothing=0.004, scale_weight=4e-4, min_curve_radius=5, tolerance=0.02, curve_bonus=2.0),
    "coarse": Preset(smoothing=0.02, scale_weight=1e-3, min_curve_radius=3, tolerance=3.0, curve_bonus=30.0),
}


@dataclass(frozen=True)
class TransformOptions:
    """The validated arguments of `seewhy.contours.amat`."""

    detail: str
    smoothing: float | None
    max_radius: int
    max_points: float
    simplify: bool
    workers: int | None

    def __post_init__(self) -> None:
        if self.detail not in PRESETS:
            raise OptionError(f"detail cannot be {self.detail!r}; choose {' or '.join(PRESETS)}")
        if self.smoothing is not None and not (self.smoothing == 0 or 1e-6 <= self.smoothing <= 1):
            raise OptionError(f"smoothing is {self.smoothing}; give 0 for none, or a value from 1e-6 to 1")
        if not isinstance(self.max_radius, Integral) or not MIN_RADIUS <= self.max_radius <= MAX_RADIUS:
            remedy = f"give an integer from {MIN_RADIUS} to {MAX_RADIUS}, and scale the image down for wider regions"
            raise OptionError(f"max_radius is {self.max_radius}; {remedy}")
        if not 0 < self.max_points <= 1:
            raise OptionError(f"max_points is {self.max_points}; give a fraction in (0, 1], such as 0.1")
        if self.workers is not None and self.workers < 0:
            raise OptionError(f"workers is {self.workers}; give 0 or more, or None for one per core")


def amat(
    rgb: np.ndarray | Image.Image,
    *,
    detail: str = "fine",
    smoothing: float | None = None,
    max_radius: int = 41,
    max_points: float = 0.1,
    simplify: bool = True,
    workers: int | None = None,
) -> MedialAppearance:
    """Return disks along the image's medial axis that cover every pixel, grouped into branches.

    Args:
        rgb: (H, W, 3) or grayscale (H, W), as uint8 or as floats from 0 to 1; or a PIL image.
        detail: "fine" also encodes texture, for a faithful reconstruction; "coarse" only regions and objects.
        smoothing: The strength of L0 smoothing, from 0 (none) to 1. The default depends on `detail`.
        max_radius: From 2 to 100. A region wider than twice this radius has no single axis.
        max_points: The maximum fraction of the pixels that remain medial points after simplification.
        simplify: False returns the greedy cover unchanged, with each disk's mean color.
        workers: Threads for the tiles of a large image, by default one per core. The result is the same.
    """
    options = TransformOptions(detail, smoothing, max_radius, max_points, simplify, workers)
    return compute_axis(_to_rgb(rgb), options)


def compute_axis(rgb: np.ndarray, options: TransformOptions) -> MedialAppearance:
    """Return the `amat` of (H, W, 3) uint8 `rgb`."""
    preset, max_radius = PRESETS[options.detail], int(options.max_radius)
    smoothing = preset.smoothing if options.smoothing is None else float(options.smoothing)
    cover_radius = min(max_radius, min(rgb.shape[:2]) // 2 + MIN_RADIUS)
    grid = geometry.split_into_tiles(rgb.shape)
    tiles = [tile for row in grid for tile in row]
    with ThreadPoolExecutor(count_cores() if options.workers is None else max(options.workers, 1)) as pool:
        map_fn = pool.map if len(tiles) > 1 else map
        radius_map = compute_cover(rgb, tiles, smoothing, preset.scale_weight, cover_radius, map_fn)
        color_map = mean_map = _compute_mean_map(rgb, radius_map, tiles, max_radius)
        if options.simplify:
            for row, column in product((0, 1), repeat=2):  # only nonadjacent tiles run concurrently
                batch = [tile for row_tiles in grid[row::2] for tile in row_tiles[column::2]]
                list(map_fn(partial(_simplify_tile, rgb, radius_map, color_map, options=options), batch))
            mean_map = _compute_mean_map(rgb, radius_map, tiles, max_radius)
    disks, is_center = list_disks(radius_map).astype(np.int32), radius_map > 0
    centers, radii = disks[:, :2].copy(), disks[:, 2].copy()
    branches = group_branches(centers, radii, mean_map[is_center])
    return MedialAppearance(centers, radii, color_map[is_center], branches, radius_map.shape)


def _to_rgb(image: np.ndarray | Image.Image) -> np.ndarray:
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        image = image.convert("RGB") if image.mode in ("1", "P", "CMYK", "YCbCr", "HSV", "LAB") else image
    array, alternative = np.asarray(image), "seewhy.amat also reads files, transparency and other bit depths"
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)) or array.size == 0:
        raise SeewhyError(f"rgb has shape {array.shape}; pass (H, W, 3) or (H, W). {alternative}")
    if array.dtype.kind in "bf" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * np.float32(255)).astype(np.uint8)
    if array.dtype != np.uint8:
        raise SeewhyError(f"rgb is {array.dtype} of unknown range; pass uint8 or [0, 1]. {alternative}")
    return np.broadcast_to(np.atleast_3d(array), (*array.shape[:2], 3))


def _compute_mean_map(rgb: np.ndarray, radius_map: np.ndarray, tiles: list[Tile], margin: int) -> np.ndarray:
    """Return an (H, W, 3) map that holds, at each disk's center, the mean of `rgb` over the disk."""
    mean_map = np.zeros(rgb.shape, np.uint8)
    for tile in tiles:
        crop, radii = tile.add_margin(margin, rgb.shape), radius_map[tile.to_slices()]
        disks, planes = list_disks(radii) + tile.get_offset(crop), np.moveaxis(rgb[crop.to_slices()], -1, 0)
        mean_map[tile.to_slices()][radii > 0] = geometry.compute_disk_means(disks, planes).round()
    return mean_map


def _simplify_tile(
    rgb: np.ndarray, radius_map: np.ndarray, color_map: np.ndarray, tile: Tile, options: TransformOptions
) -> None:
    """Simplify the disks centered in `tile`, in place in the image's `radius_map` and `color_map`."""
    preset, max_radius = PRESETS[options.detail], int(options.max_radius)
    context = tile.add_margin(max_radius, rgb.shape)
    context_radii, radii = radius_map[context.to_slices()], radius_map[tile.to_slices()]
    large_radii = context_radii * (context_radii >= preset.min_curve_radius)
    curve_radii, is_spur = (array[tile.to_slices(context)] for array in _find_curves(large_radii, max_radius))
    radii[:] = np.maximum(radii, curve_radii)
    bonuses = np.where(curve_radii > 0, preset.curve_bonus, -_SPUR_PENALTY * is_spur)[radii > 0]
    search = LocalSearch(rgb, radius_map, color_map, tile, max_radius)
    for factor in _BUDGET_FACTORS:
        max_count = max(int(factor * (options.max_points * radii.size)), 1)
        search.prune_disks(bonuses, preset.tolerance, max_count)
        search.refit_colors()
        is_movable = (search.radii > 0) & (search.radii < preset.min_curve_radius) & (bonuses <= 0)
        search.move_disks(np.flatnonzero(is_movable))
    search.refit_colors()
    search.write_maps(radius_map, color_map)


def _find_curves(radius_map: np.ndarray, max_radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the radius map of the disks on the centerlines of `radius_map`, and the mask of its spurs.

    A disk on a curve is the largest that fits inside an existing disk, to within half a pixel.
    """
    radius_map, distances = radius_map.astype(np.int16), _build_distance_kernel(_DILATION_RADIUS)
    footprint = distances <= _DILATION_RADIUS
    inscribed_radii = ndimage.grey_dilation(radius_map, footprint=footprint, structure=-distances.round())
    # Disks of `max_radius` tile a region that is too wide for them, so they indicate no symmetry.
    bands = ndimage.binary_dilation((radius_map > 0) & (radius_map < max_radius), footprint)

    # Fill the holes that are smaller than the adjacent disks. A true loop encloses another region.
    holes, hole_count = ndimage.label(~bands)
    adjacent_radii = np.zeros(hole_count + 1, np.int64)
    np.maximum.at(adjacent_radii, holes, ndimage.maximum_filter(inscribed_radii, 3))
    is_curve = skeletonize(bands | (np.bincount(holes.ravel()) < adjacent_radii**2)[holes]) & bands

    # Remove spurs only from the free ends, so that no curve is disconnected.
    is_spur = _find_spurs(np.where(is_curve, inscribed_radii, radius_map))
    y, x = np.nonzero(is_curve & is_spur)
    padded = np.pad(is_curve, 1)
    while (is_end := sliding_window_view(padded, (3, 3))[y, x].sum((1, 2)) <= 2).any():
        padded[y[is_end] + 1, x[is_end] + 1] = False
        y, x = y[~is_end], x[~is_end]
    return inscribed_radii * padded[1:-1, 1:-1], is_spur


def _find_spurs(radius_map: np.ndarray) -> np.ndarray:
    """Return the mask of the disks that protrude at most a pixel from a distant one, due to a jagged outline."""
    distances, padded = _build_distance_kernel(_MAX_SPUR_DISTANCE), np.pad(radius_map, _MAX_SPUR_DISTANCE)
    y, x = np.nonzero(radius_map)
    inscribed_radii = np.full(len(y), -np.inf)
    for dy, dx in np.argwhere((distances >= _MIN_SPUR_DISTANCE) & (distances <= _MAX_SPUR_DISTANCE)):
        np.maximum(inscribed_radii, padded[y + dy, x + dx] - distances[dy, dx], out=inscribed_radii)
    is_spur = np.zeros(radius_map.shape, bool)
    is_spur[y, x] = radius_map[y, x] <= inscribed_radii + 1
    return is_spur


def _build_distance_kernel(radius: int) -> np.ndarray:
    return np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1])
