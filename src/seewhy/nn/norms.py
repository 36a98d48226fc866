"""Norm layers, and the conversion of those of PyTorch, torchvision and timm."""

from collections import OrderedDict
from typing import Any

import torch.nn.functional as F
from timm import layers
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from .local_context_norm import LocalContextNorm


class FallbackBatchNorm2d(nn.BatchNorm2d):
    """`BatchNorm2d` that falls back to its running statistics when the batch has one value per channel.

    Attention branches normalize pooled vectors, so an epoch's last batch would otherwise raise if its size is 1.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() == self.num_features:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


def build_conv_bn_relu(*args: Any, **kwargs: Any) -> nn.Sequential:
    """Return a `Conv2d` without bias, a batch norm and a ReLU, under the names in timm's checkpoints."""
    conv = nn.Conv2d(*args, **kwargs, bias=False)  # type: ignore[misc]
    norm = FallbackBatchNorm2d(conv.out_channels)
    return nn.Sequential(OrderedDict(conv=conv, bn=norm, act=nn.ReLU(inplace=True)))


# Compare by exact type, because a subclass may compute anything.
BATCH_NORMS: set[type] = {nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d, FallbackBatchNorm2d}
BATCH_NORMS |= {layers.BatchNormAct2d, layers.SyncBatchNormAct, layers.FrozenBatchNormAct2d}
_GROUP_NORMS = {nn.GroupNorm, layers.GroupNorm, layers.GroupNorm1, layers.GroupNormAct, layers.GroupNorm1Act}
_NORMS = BATCH_NORMS | _GROUP_NORMS | {nn.InstanceNorm2d, layers.LayerNorm2d, layers.LayerNormAct2d}


def get_norm_channels(norm: Any) -> int | None:
    """Return the channel count of a known norm for (N, C, H, W) inputs, or None for any other module."""
    if type(norm) not in _NORMS:
        return None
    if isinstance(norm, nn.LayerNorm):
        return norm.normalized_shape[0]
    return getattr(norm, "num_features", None) or getattr(norm, "num_channels", None) or len(norm.weight)


class LocalContextNormAct(LocalContextNorm):
    """LCN that replaces one of timm's fused norms, with that norm's dropout and activation."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(x)))


def convert_to_lcn(norm: nn.Module, **options: Any) -> LocalContextNorm:
    """Return an LCN with the affine parameters of `norm`, and its activation if it has one."""
    channels = get_norm_channels(norm)
    if channels is None:
        raise ValueError(f"LCN replaces a batch, group, instance or layer norm, not {type(norm).__name__}")
    layer = (LocalContextNormAct if hasattr(norm, "act") else LocalContextNorm)(channels, **options)
    if hasattr(norm, "act"):
        layer.drop, layer.act = getattr(norm, "drop", nn.Identity()), norm.act
    for name in ("weight", "bias"):
        if (tensor := getattr(norm, name, None)) is not None:
            setattr(layer, name, nn.Parameter(tensor.detach(), tensor.requires_grad))
    return layer


class FoldedNorm(nn.Module):
    """Replaces a batch norm that was folded into the preceding convolution. Only timm's fused activation remains."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.num_features = get_norm_channels(norm)
        self.act = getattr(norm, "act", None)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.act is None else self.act(x)
