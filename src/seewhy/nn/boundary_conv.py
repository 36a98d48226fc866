"""Learning on the Edge (Innamorati et al., BMVC 2018): a learned filter for every edge and corner case."""

import operator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import IntOrPair, check_input_shape
from .convolution import ExtendedConv2d
from .torch_internals import is_tracing

type Case = tuple[int, int]  # (row case, column case); see `BoundaryConv2d`


class _Axis(NamedTuple):
    """The geometry of a convolution along one axis."""

    kernel_size: int
    stride: int
    padding: int
    dilation: int

    @property
    def max_overhang(self) -> int:
        """The maximum number of taps that are beyond one end of the input while another tap is inside."""
        return min(-(-self.padding // self.dilation), self.kernel_size - 1)

    def get_valid_taps(self, case: int) -> range:
        """Return the taps that can be inside the input in `case`."""
        return range(max(-case, 0), self.kernel_size - max(case, 0))

    def compute_taps(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (outputs, kernel_size) input coordinates, with -1 outside, and the (outputs,) cases."""
        last_offset = self.dilation * (self.kernel_size - 1)
        starts = np.arange(-self.padding, size + self.padding - last_offset, self.stride)
        taps = starts[:, None] + self.dilation * np.arange(self.kernel_size)
        cases = ((taps >= size).sum(1) - (taps < 0).sum(1)).clip(-self.max_overhang, self.max_overhang)
        return np.where((taps >= 0) & (taps < size), taps, -1), cases


def _list_cases(rows: _Axis, columns: _Axis) -> tuple[list[Case], list[Case]]:
    """Return the edge cases and the corner cases, each in the order in which their filters are stored."""
    cases = list(product(*(range(-axis.max_overhang, axis.max_overhang + 1) for axis in (rows, columns))))
    return [(u, v) for u, v in cases if (u == 0) != (v == 0)], [(u, v) for u, v in cases if u and v]


def _count_stored_taps(rows: _Axis, columns: _Axis, cases: list[Case]) -> int:
    return max((len(rows.get_valid_taps(u)) * len(columns.get_valid_taps(v)) for u, v in cases), default=0)


def _index_cases(rows: _Axis, columns: _Axis, cases: list[Case], height: int, width: int) -> list[np.ndarray]:
    """Return the flat indices that are read, (slots, cases, taps), and written, (slots, cases). -1 pads both."""
    tap_rows, row_cases = rows.compute_taps(height)
    tap_columns, column_cases = columns.compute_taps(width)
    outputs = [(np.flatnonzero(row_cases == u), np.flatnonzero(column_cases == v)) for u, v in cases]
    slot_count = max([1] + [len(ys) * len(xs) for ys, xs in outputs])
    reads = np.full((slot_count, len(cases), _count_stored_taps(rows, columns, cases)), -1)
    writes = np.full((slot_count, len(cases)), -1)
    for index, ((u, v), (ys, xs)) in enumerate(zip(cases, outputs, strict=True)):
        y = tap_rows[ys][:, None, rows.get_valid_taps(u), None]
        x = tap_columns[xs][None, :, None, columns.get_valid_taps(v)]
        count, taps = len(ys) * len(xs), y.shape[2] * x.shape[3]
        reads[:count, index, :taps] = np.where((y < 0) | (x < 0), -1, y * width + x).reshape(count, taps)
        writes[:count, index] = (ys[:, None] * len(column_cases) + xs).ravel()
    return [reads, writes]


@lru_cache(maxsize=256)
def _compute_indices(geometry: tuple[int, ...], height: int, width: int, device: torch.device) -> tuple:
    """Return the indices for one input size. Every case has as many slots as the longest edge has pixels.

    Returns:
        sources: The flat indices of the input pixels that any border filter reads.
        edges, corners: (slots, cases, taps) indices into `sources`; `len(sources)` denotes zero padding.
        used_slots: The slots, edges first, that correspond to an output pixel.
        targets: The flat indices of those output pixels.
        reads_padding: Whether any of their taps denotes zero padding.
    """
    axes = _Axis(*geometry[0::2]), _Axis(*geometry[1::2])
    families = [_index_cases(*axes, cases, height, width) for cases in _list_cases(*axes)]
    sources = np.unique(np.concatenate([reads[reads >= 0] for reads, _ in families]))
    # The results of unused slots are discarded, so they may read any pixel.
    taps = [np.where(writes[..., None] < 0, sources[:1].sum(), reads) for reads, writes in families]
    edges, corners = (np.where(reads < 0, len(sources), np.searchsorted(sources, reads)) for reads in taps)
    targets = np.concatenate([writes.ravel() for _, writes in families])
    arrays = sources, edges, corners, np.flatnonzero(targets >= 0), targets[targets >= 0]
    reads_padding = not len(sources) or any((reads < 0).any() for reads in taps)
    with torch.inference_mode(False):  # the cached indices may be used in training later
        return (*(torch.as_tensor(array, device=device) for array in arrays), reads_padding)


@torch.compiler.assume_constant_result
def _get_indices(geometry: tuple[int, ...], height: int, width: int, device: torch.device) -> tuple:
    # Tensors that are created during tracing hold no values, and must not be cached.
    compute_indices = _compute_indices.__wrapped__ if is_tracing() else _compute_indices
    return compute_indices(geometry, height, width, device)


class _BorderFilters(nn.Module):
    """The differences between the interior filter and the filters of either all edges or all corners.

    `weight` is (cases * groups, taps * inputs, outputs), with the channels of one group and only the valid taps.
    """

    def __init__(self, conv: ExtendedConv2d, case_count: int, tap_count: int) -> None:
        super().__init__()
        self.groups = conv.groups
        inputs, outputs = conv.in_channels // conv.groups, conv.out_channels // conv.groups
        self.weight = nn.Parameter(torch.zeros(case_count * conv.groups, tap_count * inputs, outputs))
        # Flat, because optimizers commonly exempt one-dimensional parameters from weight decay.
        self.bias = None if conv.bias is None else nn.Parameter(torch.zeros(case_count * conv.out_channels))

    def forward(self, pixels: Tensor, taps: Tensor) -> Tensor:
        """Map (N, sources, C) `pixels` and (slots, cases, taps) indices to (N, slots * cases, out_channels)."""
        filter_count, in_features, out_features = self.weight.shape
        x = pixels.index_select(1, taps.view(-1))
        if self.groups > 1:
            x = x.view(-1, taps.shape[2], self.groups, pixels.shape[2] // self.groups).transpose(1, 2)
        y = torch.bmm(x.reshape(-1, filter_count, in_features).transpose(0, 1), self.weight)
        if self.bias is not None:
            y += self.bias.view(filter_count, 1, out_features)
        return y.transpose(0, 1).reshape(-1, taps.shape[0] * taps.shape[1], self.groups * out_features)


class BoundaryConv2d(ExtendedConv2d):
    """A convolution that learns a filter and a bias for each way in which its kernel can overhang the input.

    A 3x3 kernel has nine cases: the interior, four edges and four corners. Each border filter is stored as its
    difference from the interior one and starts at zero, so the layer starts as a zero-padded convolution, and
    `from_conv` converts a trained one. The extra filters are evaluated at border pixels only.

    Along each axis, a pixel's case is the number of taps beyond the far end minus the number before the near
    end. That defines it for any stride and dilation, and for inputs smaller than the kernel, where opposite
    overhangs cancel. Border filters have the same groups as the interior one.

    The options are `stride`, `padding`, `dilation`, `groups` and `bias`, as for `Conv2d`. The default `padding`
    preserves the input's size at stride 1.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: IntOrPair = 3, **options: Any) -> None:
        super().__init__(in_channels, out_channels, kernel_size, **options)
        self.geometry = (*self.kernel_size, *self.stride, *self.padding, *self.dilation)
        axes = _Axis(*self.geometry[0::2]), _Axis(*self.geometry[1::2])
        shapes = [(len(cases), _count_stored_taps(*axes, cases)) for cases in _list_cases(*axes) if cases]
        self.borders = nn.ModuleList(_BorderFilters(self, *shape) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.in_channels)
        output = self.apply_base_conv(x)
        if not self.borders:
            return output
        size = operator.index(x.shape[2]), operator.index(x.shape[3])
        sources, *taps, used_slots, targets, reads_padding = _get_indices(self.geometry, *size, x.device)
        # One gather and one scatter serve all cases. A slice per case would allocate a full-size gradient each.
        pixels = x.flatten(2).transpose(1, 2)
        pixels = pixels.index_select(1, sources) if x.stride(1) == 1 else pixels[:, sources]
        pixels = F.pad(pixels, (0, 0, 0, 1)) if reads_padding else pixels.contiguous()
        deltas = torch.cat([filters(pixels, taps[index]) for index, filters in enumerate(self.borders)], 1)
        if used_slots.shape[0] < deltas.shape[1]:
            deltas = deltas.index_select(1, used_slots)
        deltas = deltas.transpose(1, 2).to(output.dtype)
        output.flatten(2).scatter_add_(2, targets.expand_as(deltas), deltas)
        return output

    @torch.no_grad()
    def scale_borders(self, scale: Tensor) -> None:
        """Multiply the border filters by the (out_channels,) `scale`, as batch norm folding requires."""
        for parameter in self.borders.parameters():
            in_features = parameter.shape[1] if parameter.ndim == 3 else 1
            grouped = parameter.view(-1, self.groups, in_features, self.out_channels // self.groups)
            grouped *= scale.view(self.groups, 1, -1)
