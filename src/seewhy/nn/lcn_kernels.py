"""Local Context Normalization as compiled CPU loops. Importing this module imports Numba.

Tensor operations need a dozen passes over memory; these loops process one group at a time, in cache. The tables
are float64, so that a variance stays accurate beside a far larger mean. `x` is (groups, channels, H * W).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

type Array = np.ndarray
type Size = tuple[int, int]  # height, width

# These fastmath flags preserve NaN and infinity.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz", "arcp"}}


def _compile_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, **_OPTIONS | options)(function)
    except RuntimeError:  # there is no writable cache directory
        return numba.njit(**_OPTIONS | options)(function)


@_compile_kernel
def _fill_tables(planes: Array, width: int, tables: Array) -> None:
    """Fill the (2, H + 1, W + 1) summed-area tables of the (2, H * W) `planes`. Row and column 0 stay zero."""
    for y in range(tables.shape[1] - 1):
        first, second = planes[0, y * width :], planes[1, y * width :]
        first_above, second_above = tables[0, y, 1:], tables[1, y, 1:]
        first_row, second_row = tables[0, y + 1, 1:], tables[1, y + 1, 1:]
        first_sum = second_sum = 0.0
        for x in range(width):
            first_sum += first[x]
            second_sum += second[x]
            first_row[x] = first_above[x] + first_sum
            second_row[x] = second_above[x] + second_sum


@_compile_kernel
def _sum_moments(group: Array, origin: float, planes: Array) -> None:
    """Sum `group - origin` and its square over the channels, into `planes`."""
    sums, squares = planes[0], planes[1]
    for channel in range(len(group)):
        values = group[channel]
        for i in range(len(values)):
            value = np.float64(values[i]) - origin
            sums[i] = sums[i] + value if channel else value
            squares[i] = squares[i] + value * value if channel else value * value


@_compile_kernel
def _reduce_windows(tables: Array, window: Size, count: int, origin: float, eps: float, out: Array) -> None:
    """Write the mean and inverse standard deviation of the window that starts at each flat index of `tables`."""
    right, down = window[1], window[0] * tables.shape[2]
    sums, squares = tables[0].ravel(), tables[1].ravel()
    s01, s10, s11 = sums[right:], sums[down:], sums[down + right :]
    q01, q10, q11 = squares[right:], squares[down:], squares[down + right :]
    means, scales = out[0], out[1]
    for i in range(len(s11)):
        mean = (s11[i] - s10[i] - s01[i] + sums[i]) / count
        variance = (q11[i] - q10[i] - q01[i] + squares[i]) / count - mean * mean
        means[i] = mean + origin
        scales[i] = (0.0 if variance < 0 else variance) + eps
    numerator = out.dtype.type(1)
    for i in range(len(s11)):
        scales[i] = numerator / np.sqrt(scales[i])


@_compile_kernel
def _expand_to_pixels(by_window: Array, size: Size, window: Size, out: Array) -> None:
    """Give each pixel the value of its centered window, or of the nearest full window."""
    height, width = size
    left, column_count = window[1] // 2, width - window[1] + 1
    for y in range(height):
        top = min(max(y - window[0] // 2, 0), height - window[0])
        source, row = by_window[top * (width + 1) :], out[y * width :]
        middle, right = row[left:], row[left + column_count :]
        for x in range(left):
            row[x] = source[0]
        for x in range(column_count):
            middle[x] = source[x]
        for x in range(width - left - column_count):
            right[x] = source[column_count - 1]


@_compile_kernel
def _allocate_workspace(x: Array, size: Size) -> tuple[Array, ...]:
    tables = np.zeros((2, size[0] + 1, size[1] + 1))
    by_window, by_pixel = np.empty((2, tables[0].size), x.dtype), np.empty((2, x.shape[2]), x.dtype)
    return np.empty((2, x.shape[2])), tables, by_window, by_pixel


@_compile_kernel
def _compute_statistics(group: Array, size: Size, window: Size, eps: float, workspace: tuple) -> tuple:
    """Return the mean and the inverse standard deviation of every pixel's window."""
    planes, tables, by_window, by_pixel = workspace
    origin = np.float64(group[0, 0])
    _sum_moments(group, origin, planes)
    _fill_tables(planes, size[1], tables)
    _reduce_windows(tables, window, len(group) * window[0] * window[1], origin, eps, by_window)
    for statistic in range(2):
        _expand_to_pixels(by_window[statistic], size, window, by_pixel[statistic])
    return by_pixel[0], by_pixel[1]


@_compile_kernel
def forward(size: Size, window: Size, eps: float, x: Array, weights: Array, biases: Array, out: Array) -> None:
    """Normalize `x` into `out`. `weights` and `biases` are (groups, channels)."""
    workspace = _allocate_workspace(x, size)
    for group in range(len(x)):
        means, scales = _compute_statistics(x[group], size, window, eps, workspace)
        for channel in range(x.shape[1]):
            values, result = x[group, channel], out[group, channel]
            weight, bias = weights[group, channel], biases[group, channel]
            for i in range(len(values)):
                result[i] = (values[i] - means[i]) * scales[i] * weight + bias


@_compile_kernel
def _find_dependents(length: int, window: int) -> tuple[Array, Array]:
    """For each index along one axis, return the range of the pixels whose windows contain it."""
    starts, stops = np.empty(length, np.uint64), np.empty(length, np.uint64)
    for i in range(length):
        starts[i] = 0 if i < window else i - window + 1 + window // 2
        stops[i] = length if i >= length - window else i + window // 2 + 1
    return starts, stops


@_compile_kernel
def _sum_over_dependents(table: Array, window: Size, out: Array) -> None:
    height, width = table.shape[0] - 1, table.shape[1] - 1
    (tops, bottoms), (lefts, rights) = _find_dependents(height, window[0]), _find_dependents(width, window[1])
    for y in range(height):
        top, bottom, row = table[tops[y]], table[bottoms[y]], out[y * width :]
        for x in range(width):
            row[x] = bottom[rights[x]] - bottom[lefts[x]] - top[rights[x]] + top[lefts[x]]


@partial(_compile_kernel, fastmath={"reassoc"})  # allows a vectorized sum
def _compute_weight_grad(values: Array, means: Array, scales: Array, grad: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += (values[i] - means[i]) * scales[i] * grad[i]
    return total


@_compile_kernel
def backward(
    size: Size, window: Size, eps: float, x: Array, weights: Array, grads: Array, dx: Array, dweights: Array
) -> None:
    """Write the gradients of `x` and `weights` to `dx` and `dweights`, given the output's gradient `grads`.

    Through its window's mean and variance, a pixel adds `offset + slope * value` to the gradient of every value
    in that window. The backward pass is therefore two more summed-area tables, of the offsets and of the slopes.
    """
    workspace = _allocate_workspace(x, size)
    planes, tables = workspace[0], workspace[1]
    offsets, slopes = planes[0], planes[1]
    count = x.shape[1] * window[0] * window[1]
    for group in range(len(x)):
        means, scales = _compute_statistics(x[group], size, window, eps, workspace)
        planes[:] = 0
        for channel in range(x.shape[1]):
            values, grad, result = x[group, channel], grads[group, channel], dx[group, channel]
            weight = weights[group, channel]
            dweights[group, channel] = _compute_weight_grad(values, means, scales, grad)
            for i in range(len(values)):
                result[i] = grad[i] * weight * scales[i]
                mean_grad = -np.float64(result[i]) / count
                slope = mean_grad * (values[i] - means[i]) * scales[i] * scales[i]
                offsets[i] += mean_grad - slope * means[i]
                slopes[i] += slope
        _fill_tables(planes, size[1], tables)
        for plane in range(2):
            _sum_over_dependents(tables[plane], window, planes[plane])
        for channel in range(x.shape[1]):
            values, result = x[group, channel], dx[group, channel]
            for i in range(len(values)):
                result[i] += offsets[i] + slopes[i] * values[i]
