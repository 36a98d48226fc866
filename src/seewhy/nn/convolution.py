"""Modules that replace a trained convolution."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import IntOrPair, check_integer, check_pair
from .torch_internals import convolve_packed, is_eager_cpu_call, is_packing_supported

_MIN_PACKED_ELEMENTS = 1 << 15  # reordering a smaller weight takes negligible time
_GEOMETRY_NAMES = ("kernel_size", "stride", "padding", "dilation", "groups")


def get_zero_padding(conv: nn.Module) -> tuple[int, int] | None:
    """Return the symmetric zero padding of a plain `Conv2d`, or None for any other module."""
    # A weight that is not a parameter is computed by a hook, as in pruning and weight norm.
    is_plain = type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and isinstance(conv.weight, nn.Parameter)
    return resolve_padding(conv) if is_plain else None


def resolve_padding(conv: Any) -> tuple[int, int] | None:
    """Return `conv.padding` as (rows, columns), or None if it is "same" and asymmetric."""
    if not isinstance(conv.padding, str):
        return conv.padding[0], conv.padding[1]
    if conv.padding == "valid":
        return 0, 0
    rows, columns = (d * (k - 1) for d, k in zip(conv.dilation, conv.kernel_size, strict=True))
    return None if rows % 2 or columns % 2 else (rows // 2, columns // 2)


class ExtendedConv2d(nn.Module):
    """A convolution with the usual `weight` and `bias`, to which a subclass adds parameters.

    It does not inherit from `Conv2d`, so that code that rewrites convolutions skips it.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair = 3,
        *,
        stride: IntOrPair = 1,
        padding: IntOrPair | None = None,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels)
        self.out_channels = check_integer("out_channels", out_channels)
        self.kernel_size = check_pair("kernel_size", kernel_size)
        self.stride = check_pair("stride", stride)
        self.dilation = check_pair("dilation", dilation)
        self.groups = check_integer("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        # The padding that preserves the input's size at stride 1.
        self.same_padding = [d * (k - 1) // 2 for d, k in zip(self.dilation, self.kernel_size, strict=True)]
        self.padding = check_pair("padding", self.same_padding if padding is None else padding, minimum=0)
        weight = torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        bound = 1 / math.sqrt(weight[0].numel())  # the default initialization of Conv2d
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, **options: Any) -> Self:
        """Return a layer that initially computes the same as `conv`, with a copy of its weights."""
        padding = get_zero_padding(conv)
        if padding is None:
            raise ValueError(f"{cls.__name__} needs a plain Conv2d with symmetric zero padding, not {conv}")
        options |= {name: getattr(conv, name) for name in _GEOMETRY_NAMES} | {"padding": padding}
        layer = cls(conv.in_channels, conv.out_channels, bias=conv.bias is not None, **options)
        layer.to(conv.weight.device, conv.weight.dtype)
        for name, parameter in conv.named_parameters(recurse=False):
            setattr(layer, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
        return layer.train(conv.training)

    def apply_base_conv(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        geometry = ", ".join(f"{name}={getattr(self, name)}" for name in _GEOMETRY_NAMES)
        return f"{self.in_channels}, {self.out_channels}, {geometry}, bias={self.bias is not None}"


class PackedConv2d(nn.Conv2d):
    """`Conv2d` with a fast path for float32 on the CPU without gradients. That path returns channels-last.

    It caches the reordered weight. PyTorch reorders it on every call, a large part of a ResNet's time at batch size 1.
    """

    @staticmethod
    def is_supported(module: nn.Module) -> bool:
        """Whether `module` can be converted to this class, and is large enough to benefit."""
        if type(module) is not nn.Conv2d or module.padding_mode != "zeros" or isinstance(module.padding, str):
            return False
        return module.weight.numel() >= _MIN_PACKED_ELEMENTS

    def forward(self, x: Tensor) -> Tensor:
        return convolve_packed(self, x) if self._can_use_packed(x) else super().forward(x)

    def _can_use_packed(self, x: Tensor) -> bool:
        return (
            is_eager_cpu_call(x)
            and x.dtype == self.weight.dtype == torch.float32
            and x.ndim == 4
            and x.shape[0] > 0
            and x.shape[1] == self.in_channels
            and not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters(False))))
            and not torch.is_autocast_enabled("cpu")
            and self.weight.is_cpu
            and not self.weight.is_inference()  # inference tensors have no version counter
            and bool(torch.backends.mkldnn.enabled)
            and is_packing_supported()
        )
