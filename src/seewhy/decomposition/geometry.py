"""The shapes of convolutions and linear layers, and the shapes that each decomposition gives them.

A linear layer is treated as a 1x1 convolution over its tokens, so every weight is (out, in, kh, kw).
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.nn.convolution import PackedConv2d, resolve_padding

type Pair = tuple[int, int]
type Split = Literal["none", "depthwise-first", "pointwise-first", "spatial", "channel", "spatial+channel"]

DECOUPLING_ORDERS: tuple[Split, ...] = ("depthwise-first", "pointwise-first")


@dataclass(frozen=True)
class Geometry:
    """The hyperparameters of a layer, without its weights. Recipes omit the defaults, so those must never change."""

    in_channels: int
    out_channels: int
    kernel_size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair | None = (0, 0)  # None is asymmetric "same" padding
    dilation: Pair = (1, 1)
    groups: int = 1
    padding_mode: Any = "zeros"
    is_linear: bool = False

    @classmethod
    def from_layer(cls, layer: Any) -> Self:
        if isinstance(layer, nn.Linear):
            return cls(layer.in_features, layer.out_features, is_linear=True)
        kernel_size, stride, dilation = map(tuple, (layer.kernel_size, layer.stride, layer.dilation))
        options = kernel_size, stride, resolve_padding(layer), dilation, layer.groups, layer.padding_mode
        return cls(layer.in_channels, layer.out_channels, *options)

    @property
    def kernel_area(self) -> int:
        return self.kernel_size[0] * self.kernel_size[1]

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    @property
    def fan_in(self) -> int:
        return self.in_channels // self.groups * self.kernel_area

    @property
    def kernel_span(self) -> Pair:
        """The distance from the kernel's first tap to its last, in rows and columns."""
        return self.dilation[0] * (self.kernel_size[0] - 1), self.dilation[1] * (self.kernel_size[1] - 1)

    @property
    def pad_widths(self) -> tuple[int, int, int, int]:
        """The padding on the left, right, top and bottom, as `F.pad` takes it."""
        rows, columns = (2 * self.padding[0], 2 * self.padding[1]) if self.padding else self.kernel_span
        return columns // 2, columns - columns // 2, rows // 2, rows - rows // 2

    def compute_output_size(self, input_size: tuple[int, ...]) -> Pair:
        left, right, top, bottom = self.pad_widths
        rows = input_size[0] + top + bottom - self.kernel_span[0]
        columns = input_size[1] + left + right - self.kernel_span[1]
        return (rows - 1) // self.stride[0] + 1, (columns - 1) // self.stride[1] + 1

    def compute_full_rank(self, split: str) -> int:
        """Return the rank at which `split` is exact."""
        return {
            "depthwise-first": min(self.out_channels, self.kernel_area),
            "pointwise-first": min(self.in_channels, self.kernel_area),
            "spatial": min(self.in_channels * self.kernel_size[0], self.out_channels * self.kernel_size[1]),
            "channel": min(self.fan_in, self.out_channels),
        }[split]

    def build_layer(self, weight: Tensor | None = None, bias: Tensor | None = None) -> nn.Module:
        """Return a `Conv2d` or `Linear` with copies of `weight`, by default zeros, and of `bias`."""
        weight = torch.zeros(self.weight_shape) if weight is None else weight.detach()
        layer: nn.Module
        if self.is_linear:
            layer = nn.Linear(self.in_channels, self.out_channels, device="meta")
            layer.weight = nn.Parameter(weight.flatten(1).clone(memory_format=torch.contiguous_format))
        else:
            options = self.kernel_size, self.stride, self.padding or "same", self.dilation, self.groups
            layer = nn.Conv2d(self.in_channels, self.out_channels, *options, False, self.padding_mode, "meta")
            layer.weight = nn.Parameter(weight.clone(memory_format=torch.channels_last))
        layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
        if PackedConv2d.is_supported(layer):
            layer.__class__ = PackedConv2d
        return layer

    def to_nhwc(self, values: Tensor) -> Tensor:
        """View the layer's input or output as (N, H, W, C). A linear layer's tokens form one column."""
        if self.is_linear:
            return values.reshape(len(values), -1, 1, values.shape[-1])
        return values.permute(0, 2, 3, 1)

    def count_positions(self, x: Tensor) -> int:
        """Return the number of output positions for one sample of the input `x`."""
        height, width = self.compute_output_size(self.to_nhwc(x).shape[1:3])
        return height * width

    def compute_tap_indices(self, positions: Tensor, output_width: int) -> tuple[Tensor, Tensor]:
        """Return the (P, kh, 1) rows and (P, 1, kw) columns of the padded input that P flat `positions` read."""
        rows, columns = (
            index[:, None] * self.stride[axis] + torch.arange(self.kernel_size[axis]).to(index) * self.dilation[axis]
            for axis, index in enumerate((positions // output_width, positions % output_width))
        )
        return rows[:, :, None], columns[:, None, :]

    def extract_patches(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return the (N * P, in, kh, kw) input patches of P flat output `positions`, as float32 on the CPU."""
        output_width = self.compute_output_size(self.to_nhwc(x).shape[1:3])[1]
        if any(self.pad_widths):
            x = F.pad(x, self.pad_widths, "constant" if self.padding_mode == "zeros" else self.padding_mode)
        rows, columns = self.compute_tap_indices(positions.to(x.device), output_width)
        return self.to_nhwc(x)[:, rows, columns].flatten(0, 1).permute(0, 3, 1, 2).float().cpu()


@dataclass(frozen=True)
class Scheme:
    """How one layer is decomposed, and whether its stages are quantized. The default changes nothing."""

    split: Split = "none"
    ranks: tuple[int, ...] = ()
    int8: bool = False

    def __str__(self) -> str:
        terms = [f"{self.split} {'/'.join(map(str, self.ranks))}"] if self.ranks else []
        return ", ".join(terms + ["int8"] * self.int8)

    def split_geometry(self, layer: Geometry) -> list[list[Geometry]]:
        """Return the stages of each branch that replaces `layer`."""
        if self.split == "none":
            return [[layer]]
        rank, in_channels, out_channels = self.ranks[-1], layer.in_channels, layer.out_channels
        pointwise = Geometry(in_channels, out_channels, is_linear=layer.is_linear)
        if self.split == "depthwise-first":
            return rank * [[replace(layer, out_channels=in_channels, groups=in_channels), pointwise]]
        if self.split == "pointwise-first":
            return rank * [[pointwise, replace(layer, in_channels=out_channels, groups=out_channels)]]
        if self.split == "spatial":
            return [_split_axes(layer, rank)]
        reduced = replace(layer, out_channels=rank)
        stages = [reduced] if self.split == "channel" else _split_axes(reduced, self.ranks[0])
        return [[*stages, replace(pointwise, in_channels=rank)]]

    def is_valid_for(self, layer: Geometry) -> bool:
        """Return whether no rank exceeds the full rank of `layer`."""
        full_ranks = map(layer.compute_full_rank, self.split.split("+"))
        return all(rank <= full_rank for rank, full_rank in zip(self.ranks, full_ranks, strict=False))

    def count_operations(self, layer: Geometry, size: Pair) -> int:
        """Return the multiply-adds for one input of height and width `size`."""
        branches, total = self.split_geometry(layer), 0
        for stage in branches[0]:
            size = stage.compute_output_size(size)
            total += size[0] * size[1] * stage.out_channels * stage.fan_in
        return total * len(branches)


def find_rank_for_speedup(layer: Geometry, size: Pair, split: Split, speedup: float) -> int:
    """Return the highest rank, at least 1, that leaves at most 1 / `speedup` of the operations of `layer`."""
    original, per_rank = (scheme.count_operations(layer, size) for scheme in (Scheme(), Scheme(split, (1,))))
    return min(max(int(original / (speedup * per_rank)), 1), layer.compute_full_rank(split))


def _split_axes(layer: Geometry, rank: int) -> list[Geometry]:
    """Return the (kh, 1) and the (1, kw) convolution that replace `layer`."""
    kernel_size, stride, padding, dilation = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    vertical = (kernel_size[0], 1), (stride[0], 1), padding and (padding[0], 0), (dilation[0], 1)
    horizontal = (1, kernel_size[1]), (1, stride[1]), padding and (0, padding[1]), (1, dilation[1])
    return [
        Geometry(layer.in_channels, rank, *vertical, padding_mode=layer.padding_mode),
        Geometry(rank, layer.out_channels, *horizontal, padding_mode=layer.padding_mode),
    ]


def get_parameters(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the (out, in, kh, kw) weight and the bias, zeros if there is none, as float32 on the CPU."""
    weight = layer.weight.detach().float().cpu().reshape(Geometry.from_layer(layer).weight_shape)
    return weight, torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach().float().cpu()


def convolve_patches(patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `weight` and `bias` to `patches`, whose extraction has applied stride, padding and dilation."""
    groups = patches.shape[1] // weight.shape[1]
    if groups == 1 and patches.shape[2:] == weight.shape[2:]:
        return F.linear(flatten_patches(patches), flatten_patches(weight), bias)[:, :, None, None]
    return F.conv2d(patches, weight, bias, groups=groups)


def flatten_patches(patches: Tensor) -> Tensor:
    """Return (N, C, kh, kw) patches or weights as (N, kh * kw * C), the order of channels-last memory."""
    return patches.permute(0, 2, 3, 1).flatten(1)
