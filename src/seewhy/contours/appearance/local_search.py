"""Removing, moving and recoloring the disks of one tile, to minimize the weighted reconstruction error."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from seewhy.contours.appearance import geometry
from seewhy.contours.appearance.geometry import Tile, gather_disks, list_disks, scatter_colors, scatter_disks
from seewhy.contours.compilation import compile_kernel

_CENTER, _RADIUS = 3, 4  # columns of `_State.disks`
_UNCOVERED_ERROR = 1e9  # of a pixel in no disk; far above what any move can gain
_MIN_GAIN = 1e-3
_SSIM_WINDOW, _SSIM_C2 = (1, 7, 7), (0.03 * 255) ** 2  # a variance below C2 masks no error
_RIDGE_WEIGHT = 0.05  # regularizes a color toward the image's mean over its disk
_CG_ITERATIONS = 5


class _State(NamedTuple):
    """The kernels' arrays. The P pixels are in row-major order, on a canvas that fits every movable disk."""

    target: np.ndarray  # (P, 4) red, green, blue and the error weight, which is 0 outside the image
    sums: np.ndarray  # (P, 4) the summed red, green and blue of the disks at each pixel, and their count
    disks: np.ndarray  # (N, 5) red, green, blue, the center's pixel index, and the radius, 0 once removed
    offsets: np.ndarray  # from a center to its pixels, ring by ring: radius r has `offsets[:areas[r]]`
    areas: np.ndarray


class LocalSearch:
    """The disks centered in `tile`. No move uncovers a pixel, and a removed disk keeps its index."""

    def __init__(
        self, rgb: np.ndarray, radius_map: np.ndarray, color_map: np.ndarray, tile: Tile, max_radius: int
    ) -> None:
        self._tile, self._canvas = tile, tile.add_margin(max_radius, rgb.shape, overhang=max_radius)
        self._crop, self._max_radius = tile.add_margin(max_radius, rgb.shape), max_radius
        self._planes = np.moveaxis(rgb[self._crop.to_slices()], -1, 0).astype(np.float64, order="C")
        self._weights = compute_error_weights(self._planes)

        context = tile.add_margin(2 * max_radius, rgb.shape)
        fixed_radii = radius_map[context.to_slices()].copy()
        fixed_radii[tile.to_slices(context)] = 0
        fixed_disks = list_disks(fixed_radii) + context.get_offset(self._crop)
        fixed_colors = color_map[context.to_slices()][fixed_radii > 0]
        self._fixed_sums = scatter_colors(fixed_disks, fixed_colors, self._crop.shape)

        height, width = self._canvas.shape
        x, y, radii = (list_disks(radius_map[tile.to_slices()]) + tile.get_offset(self._canvas)).T
        self._disks = np.column_stack([np.zeros((len(radii), 3), np.int64), y * width + x, radii])
        self.radii = self._disks[:, _RADIUS]  # a writable view
        dy, dx = np.mgrid[-max_radius : max_radius + 1, -max_radius : max_radius + 1].reshape(2, -1)
        rings = np.ceil(np.sqrt(dy * dy + dx * dx)).astype(np.int64)
        offsets, areas = (dy * width + dx)[np.argsort(rings, kind="stable")], np.bincount(rings).cumsum()
        target, sums = np.zeros((2, height * width, 4), np.float32)
        self._state = _State(target, sums, self._disks, offsets, areas[: max_radius + 1])
        self._copy_planes(np.concatenate([self._planes, self._weights[None]]), target)
        self.refit_colors()

    def refit_colors(self) -> None:
        disks = self._get_disks(self._crop)
        colors = fit_colors(disks, self._planes, self._weights, self._fixed_sums)
        self._disks[self.radii > 0, :3] = colors
        sums = scatter_colors(disks, colors, self._crop.shape) + self._fixed_sums
        self._copy_planes(sums, self._state.sums)

    def remove_disks(self, order: np.ndarray, max_costs: np.ndarray, max_count: int) -> np.ndarray:
        """Remove, in `order`, up to `max_count` disks whose removal adds at most their `max_costs` to the error.

        Neighbors grow over the uncovered pixels. Return each disk's cost, which is infinite if none can.
        """
        return _remove_disks(self._state, _find_successors(self._state), order, max_costs, max_count)

    def prune_disks(self, bonuses: np.ndarray, threshold: float, max_count: int) -> None:
        """Remove the disks that cost at most `threshold`, and then the cheapest until `max_count` remain."""
        costs, excess, remaining = self.radii.astype(float), len(self.radii), np.flatnonzero(self.radii)
        while True:
            order = remaining[np.argsort(costs[remaining], kind="stable")]
            costs = self.remove_disks(order, threshold - bonuses, excess) + bonuses
            remaining = np.flatnonzero(self.radii)
            if (excess := len(remaining) - max_count) <= 0:
                return
            finite_costs = np.sort(costs[remaining][np.isfinite(costs[remaining])])
            if len(finite_costs):
                # A removal raises the neighbors' costs, so the threshold admits a few more disks than needed.
                threshold = finite_costs[min(excess + len(remaining) // 50, len(finite_costs) - 1)] + 1e-6
            elif (growable := remaining[self.radii[remaining] < self._max_radius]).size:
                self.radii[growable] += 1  # no disk is removable until they overlap more
                self.refit_colors()
            else:
                return

    def move_disks(self, order: np.ndarray) -> None:
        """Move and resize the disks in `order` by up to one pixel, where that lowers the error."""
        is_free = np.zeros(self._canvas.shape, bool)
        is_free[self._tile.to_slices(self._canvas)] = True
        is_free.flat[self._disks[self.radii > 0, _CENTER]] = False
        steps = np.add.outer(np.array([0, -1, 1]) * is_free.shape[1], [0, -1, 1]).ravel()
        _move_disks(self._state, order, steps, is_free.ravel())

    def write_maps(self, radius_map: np.ndarray, color_map: np.ndarray) -> None:
        """Replace the tile's disks in the image's `radius_map` and `color_map`."""
        (x, y, radii), slices = self._get_disks(self._tile).T, self._tile.to_slices()
        radius_map[slices] = 0
        radius_map[slices][y, x], color_map[slices][y, x] = radii, self._disks[self.radii > 0, :3]

    def _get_disks(self, frame: Tile) -> np.ndarray:
        """Return the (N, 3) remaining disks in the coordinates of `frame`."""
        centers, radii = self._disks[self.radii > 0, _CENTER:].T
        y, x = np.divmod(centers, self._canvas.shape[1])
        return np.column_stack([x, y, radii]) + self._canvas.get_offset(frame)

    def _copy_planes(self, planes: np.ndarray, pixels: np.ndarray) -> None:
        """Fill the canvas's (P, 4) `pixels` with the crop's (4, H, W) `planes`, and with 0 outside the image."""
        pixels[:] = 0
        pixels.reshape(*self._canvas.shape, 4)[self._crop.to_slices(self._canvas)] = planes.transpose(1, 2, 0)


def compute_error_weights(planes: np.ndarray) -> np.ndarray:
    """Return (H, W) weights for the squared errors of (3, H, W) `planes`. As in SSIM, texture masks errors."""
    variance = (uniform_filter(planes**2, _SSIM_WINDOW) - uniform_filter(planes, _SSIM_WINDOW) ** 2).mean(0)
    return uniform_filter(1 / (3 * (2 * variance + _SSIM_C2)), _SSIM_WINDOW[1:])


def fit_colors(disks: np.ndarray, planes: np.ndarray, weights: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Return the (N, 3) integer colors that minimize the weighted error, by conjugate gradients from the means.

    `fixed` holds the (4, H, W) color sums and count of the other disks, whose colors are constant.
    """
    shape = weights.shape
    inverse_counts = 1 / np.maximum(scatter_disks(disks, np.ones((len(disks), 1)), shape) + fixed[3], 1)
    diagonal, squared_weights = gather_disks(disks, weights * inverse_counts), weights * inverse_counts**2
    colors = geometry.compute_disk_means(disks, planes)
    errors = planes - (scatter_disks(disks, colors, shape) + fixed[:3]) * inverse_counts
    residual = gather_disks(disks, weights * inverse_counts * errors)
    direction, previous_norm = np.zeros_like(colors), 1.0
    for _ in range(_CG_ITERATIONS):
        norm = (residual**2 / diagonal).sum()
        if norm < 1e-9:
            break
        direction, previous_norm = residual / diagonal + norm / previous_norm * direction, norm
        product = gather_disks(disks, squared_weights * scatter_disks(disks, direction, shape))
        product += _RIDGE_WEIGHT * diagonal * direction
        step_size = norm / (direction * product).sum()
        colors += step_size * direction
        residual -= step_size * product
    return colors.round().clip(0, 255)


@compile_kernel
def _compute_delta(
    target: np.ndarray, sums: np.ndarray, disk: np.ndarray, center: int, offsets: np.ndarray, sign: float
) -> float:
    """Return the change in error if `sign` times the color of `disk` were added at `center + offsets`."""
    delta = 0.0
    for i in range(len(offsets)):
        pixel = center + offsets[i]
        count = sums[pixel, 3]
        before = after = 0.0
        for channel in range(3):
            residual = sums[pixel, channel] - count * target[pixel, channel]
            before += residual * residual
            residual += sign * (disk[channel] - target[pixel, channel])
            after += residual * residual
        before = before / (count * count) if count > 0 else _UNCOVERED_ERROR
        count += sign
        after = after / (count * count) if count > 0 else _UNCOVERED_ERROR
        delta += target[pixel, 3] * (after - before)
    return delta


@compile_kernel
def _add_color(sums: np.ndarray, disk: np.ndarray, offsets: np.ndarray, sign: float) -> None:
    center, red, green, blue = disk[_CENTER], sign * disk[0], sign * disk[1], sign * disk[2]
    for i in range(len(offsets)):
        pixel = center + offsets[i]
        sums[pixel, 0] += red
        sums[pixel, 1] += green
        sums[pixel, 2] += blue
        sums[pixel, 3] += sign


@compile_kernel
def _find_successors(state: _State) -> np.ndarray:
    """Return, for each pixel, a large disk of similar color that would cover it by growing one pixel, or -1."""
    target, _, disks, offsets, areas = state
    successors, min_scores = np.full(len(target), -1), np.full(len(target), np.inf)
    for i in range(len(disks)):
        radius = disks[i, _RADIUS]
        if 0 < radius < len(areas) - 1:
            for k in range(areas[radius], areas[radius + 1]):
                pixel, score = disks[i, _CENTER] + offsets[k], -1.0 * radius
                for channel in range(3):
                    score += abs(disks[i, channel] - target[pixel, channel])
                if score < min_scores[pixel]:
                    successors[pixel], min_scores[pixel] = i, score
    return successors


@compile_kernel
def _remove_disks(
    state: _State, successors: np.ndarray, order: np.ndarray, max_costs: np.ndarray, max_count: int
) -> np.ndarray:
    target, sums, disks, offsets, areas = state
    costs, grown = np.full(len(disks), np.inf), np.full(len(offsets), -1)
    for i in order:
        disk, grown_count = disks[i], 0
        disk_offsets = offsets[: areas[disk[_RADIUS]]]
        costs[i] = _compute_delta(target, sums, disk, disk[_CENTER], disk_offsets, -1.0)
        _add_color(sums, disk, disk_offsets, -1.0)
        for k in range(len(disk_offsets)):
            pixel = disk[_CENTER] + disk_offsets[k]
            if sums[pixel, 3] > 0 or target[pixel, 3] == 0:
                continue
            j = successors[pixel]
            if j < 0 or j == i or disks[j, _RADIUS] == 0:
                costs[i] = np.inf
                break
            successor = disks[j]
            ring = offsets[areas[successor[_RADIUS]] : areas[successor[_RADIUS] + 1]]
            costs[i] += _compute_delta(target, sums, successor, successor[_CENTER], ring, 1.0)
            _add_color(sums, successor, ring, 1.0)
            successor[_RADIUS] += 1
            grown[grown_count] = j
            grown_count += 1
        if costs[i] <= max_costs[i]:
            disk[_RADIUS] = 0
            max_count -= 1
            if max_count == 0:
                break
        else:  # roll back
            for j in grown[:grown_count]:
                disks[j, _RADIUS] -= 1
                radius = disks[j, _RADIUS]
                _add_color(sums, disks[j], offsets[areas[radius] : areas[radius + 1]], -1.0)
            _add_color(sums, disk, disk_offsets, 1.0)
    return costs


@compile_kernel
def _move_disks(state: _State, order: np.ndarray, steps: np.ndarray, is_free: np.ndarray) -> None:
    """Move each disk in `order` by the best of `steps` to a free center, and change its radius by up to 1."""
    target, sums, disks, offsets, areas = state
    for i in order:
        disk = disks[i]
        old_center, old_radius = disk[_CENTER], disk[_RADIUS]
        old_offsets = offsets[: areas[old_radius]]
        _add_color(sums, disk, old_offsets, -1.0)
        is_free[old_center] = True
        min_delta = _compute_delta(target, sums, disk, old_center, old_offsets, 1.0) - _MIN_GAIN
        for step in steps:
            center, delta, area = old_center + step, 0.0, 0
            if is_free[center]:
                for radius in range(max(old_radius - 1, 1), min(old_radius + 2, len(areas))):
                    delta += _compute_delta(target, sums, disk, center, offsets[area : areas[radius]], 1.0)
                    area = areas[radius]
                    if delta < min_delta:
                        min_delta, disk[_CENTER], disk[_RADIUS] = delta, center, radius
        _add_color(sums, disk, offsets[: areas[disk[_RADIUS]]], 1.0)
        is_free[disk[_CENTER]] = False
