"""The greedy cover of an image by disks of nearly uniform color.

A disk's priority is constant while the cover grows. A greedy scan therefore selects exactly the disks that are
the best one at some pixel, and a minimum filter finds those without sorting, tile by tile.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import fft
from skimage.color import rgb2lab

from seewhy.contours.appearance.geometry import MIN_RADIUS, Tile
from seewhy.contours.compilation import compile_kernel

_CHANNEL_WEIGHTS = np.array([0.5, 0.25, 0.25])
_MAX_BETA = 1e5  # the final coupling weight of L0 smoothing
# A key orders and identifies a disk. From the high bits: priority, tie-breaker, then a byte each of y, x and
# radius. One byte per coordinate suffices, because a pixel is within 127 of the centers of its disks.
_NO_DISK = np.iinfo(np.int64).max
_IGNORED_BITS = 11  # of a float32 priority, so that rounding noise does not break ties


def compute_cover(
    rgb: np.ndarray, tiles: list[Tile], smoothing: float, scale_weight: float, max_radius: int, map_fn: Any
) -> np.ndarray:
    """Return an (H, W) map of the selected disks' radii at their centers, else 0. `map_fn` works like `map`."""
    min_keys = np.full(rgb.shape[:2], _NO_DISK)
    results = map_fn(lambda tile: _find_min_keys(rgb, tile, smoothing, scale_weight, max_radius), tiles)
    for region, keys in results:
        np.minimum(min_keys[region.to_slices()], keys, out=min_keys[region.to_slices()])
    radius_map = np.zeros(rgb.shape[:2], np.uint8)
    for tile in tiles:
        keys, (y, x) = min_keys[tile.to_slices()], np.mgrid[tile.to_slices()]
        centers = y + ((keys >> 16) - y).astype(np.int8), x + ((keys >> 8) - x).astype(np.int8)
        # Of two concentric disks, the larger contains the smaller.
        np.maximum.at(radius_map, centers, keys.astype(np.uint8))
    return radius_map


def _find_min_keys(
    rgb: np.ndarray, tile: Tile, smoothing: float, scale_weight: float, max_radius: int
) -> tuple[Tile, np.ndarray]:
    """Return the region that disks centered in `tile` can cover, and the minimum key at each of its pixels."""
    height, width = rgb.shape[:2]
    # The crop is enlarged to a fast FFT size. Outside the image, it repeats the border.
    crop = tile.add_margin(max_radius, rgb.shape, overhang=MIN_RADIUS)
    rows = (crop.top + np.arange(fft.next_fast_len(crop.shape[0], real=True))).clip(0, height - 1)
    columns = (crop.left + np.arange(fft.next_fast_len(crop.shape[1], real=True))).clip(0, width - 1)
    planes = smooth_l0(np.moveaxis(rgb[np.ix_(rows, columns)], -1, 0) / 255, smoothing)

    y, x = np.mgrid[tile.to_slices()]
    # A disk's outermost pixel may be outside the image; otherwise each border pixel would need its own disk.
    max_radii = np.minimum(np.minimum(y + 1, height - y), np.minimum(x + 1, width - x)).clip(MIN_RADIUS)
    # Ties go to centers on a coarse lattice, so that a large uniform region needs few disks.
    bits = y | x | 64
    identifiers = (64 // (bits & -bits)) << 24 | (y & 255) << 16 | (x & 255) << 8

    region = tile.add_margin(max_radius, rgb.shape)
    min_keys, keys = np.full(region.shape, _NO_DISK), np.full(region.shape, _NO_DISK)
    for radius, costs in iter_disk_costs(planes, max_radius):
        priorities = (costs[tile.to_slices(crop)] + scale_weight / radius).astype(np.float32)
        tile_keys = (priorities.view(np.int32) >> _IGNORED_BITS).astype(np.int64) << 32 | identifiers | radius
        keys[tile.to_slices(region)] = np.where(max_radii >= radius, tile_keys, _NO_DISK)
        _apply_minimum_filter(keys, radius, min_keys, np.empty_like(keys[0]))
    return region, min_keys


@compile_kernel
def _apply_minimum_filter(keys: np.ndarray, radius: int, min_keys: np.ndarray, chord: np.ndarray) -> None:
    """Lower `min_keys` to the minimum of the `keys` within `radius`, in O(radius) per pixel; SciPy's is O(area)."""
    height = len(keys)
    for y in range(height):
        row, half_width = keys[y], 0
        for x in range(len(row)):
            chord[x] = row[x]
        for dy in range(radius, -1, -1):
            while (half_width + 1) * (half_width + 1) + dy * dy <= radius * radius:
                half_width += 1
                _update_minimum(chord[half_width:], row)
                _update_minimum(chord, row[half_width:])
            if y >= dy:
                _update_minimum(min_keys[y - dy], chord)
            if y + dy < height:
                _update_minimum(min_keys[y + dy], chord)


@compile_kernel
def _update_minimum(values: np.ndarray, others: np.ndarray) -> None:
    for x in range(min(len(values), len(others))):
        values[x] = min(values[x], others[x])


def smooth_l0(planes: np.ndarray, strength: float) -> np.ndarray:
    """Flatten the texture of (3, H, W) `planes` from 0 to 1, and keep edges sharp (Xu, Lu, Xu and Jia, 2011).

    Each nonzero gradient costs `strength`. The border is reflected, not periodic as in the paper, so opposite
    edges do not affect each other.
    """
    if strength == 0:
        return planes
    planes = planes.astype(np.float32)
    eigenvalues = (2 - 2 * np.cos(np.pi * np.arange(size) / size) for size in planes.shape[1:])
    laplacian = np.add.outer(*eigenvalues).astype(np.float32)
    result, beta = planes, 2 * strength
    while beta < _MAX_BETA:
        gradients = np.zeros((2, *planes.shape), np.float32)
        gradients[0, :, :-1], gradients[1, ..., :-1] = np.diff(result, axis=1), np.diff(result, axis=2)
        gradients *= np.einsum("acyx,acyx->yx", gradients, gradients) >= strength / beta
        divergence = gradients[0] + gradients[1]
        divergence[:, 1:] -= gradients[0, :, :-1]
        divergence[..., 1:] -= gradients[1, ..., :-1]
        spectrum = fft.dctn(planes - beta * divergence, axes=(1, 2))
        result = fft.idctn(spectrum / (1 + beta * laplacian), axes=(1, 2))
        beta *= 2
    # At a large beta, float32 loses the mean, which exact arithmetic would preserve.
    return (result + (planes - result).mean((1, 2), keepdims=True)).clip(0, 1)


def to_scaled_lab(rgb: np.ndarray) -> np.ndarray:
    """Convert (..., 3) sRGB, uint8 or from 0 to 1, to CIELAB with a range of about 1 in each channel."""
    return rgb2lab(rgb) / (100, 255, 255)


def iter_disk_costs(planes: np.ndarray, max_radius: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each radius with the (H, W) cost per pixel of its disks, for (3, H, W) sRGB `planes` from 0 to 1.

    A disk's cost is the sum of squared differences between its mean and that of every smaller disk inside it,
    down to single pixels, so it is zero exactly if the disk has one color. Expanding the square leaves only
    convolutions. These are circular, so the costs of disks that cross the border are invalid.
    """
    shape = planes.shape[1:]
    lab = to_scaled_lab(np.moveaxis(planes, 0, -1).astype(np.float64)) * np.sqrt(_CHANNEL_WEIGHTS)
    spectrum = fft.rfft2(np.moveaxis(lab, -1, 0))
    disk_filters, nested_filters = _build_filters(shape, max_radius)
    # Real and imaginary parts are stored separately, because the filters are real.
    energy_spectra = np.empty((2, *disk_filters.shape))
    for radius, disk_filter in enumerate(disk_filters):
        area = disk_filter[0, 0]
        means = fft.irfft2(spectrum * (disk_filter / area), shape)
        energy = np.einsum("cyx,cyx->yx", means, means)
        energy_spectrum = fft.rfft2(energy)
        energy_spectra[:, radius] = energy_spectrum.real, energy_spectrum.imag
        if radius >= MIN_RADIUS:
            real, imaginary = (_sum_nested(disk_filters, spectra, radius) for spectra in energy_spectra)
            inner_means = fft.irfft2(spectrum * nested_filters[radius], shape)
            cost = fft.irfft2(real + 1j * imaginary, shape) + nested_filters[radius, 0, 0] * energy
            cost -= 2 * np.einsum("cyx,cyx->yx", means, inner_means)
            yield radius, np.maximum(cost / area, 0)


def _sum_nested(disk_filters: np.ndarray, spectra: np.ndarray, radius: int) -> np.ndarray:
    """Sum a quantity, given as one spectrum per radius, over all disks inside a disk of `radius`."""
    return np.einsum("syx,syx->yx", disk_filters[radius::-1], spectra[: radius + 1])


@lru_cache(maxsize=1)  # the crops of an image have the same shape
def _build_filters(shape: tuple[int, int], max_radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, by radius, the spectra that sum a disk's pixels and that sum the means of the disks inside it."""
    squares = np.add.outer(*(np.minimum(np.arange(size), size - np.arange(size)) ** 2 for size in shape))
    radii = range(max_radius + 1)
    filters = np.stack([fft.rfft2((squares <= radius**2).astype(float)).real.copy() for radius in radii])
    mean_filters = filters / filters[:, :1, :1]
    return filters, np.stack([_sum_nested(filters, mean_filters, radius) for radius in radii])
