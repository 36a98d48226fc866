"""Optimizations that make a trained model faster without changing its outputs."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from .attach import has_external_hooks, remove_attached_layers, replace_module
from .boundary_conv import BoundaryConv2d
from .convolution import ExtendedConv2d, PackedConv2d
from .copying import copy_model
from .dataflow import Dataflow
from .erasing import Eraser
from .norms import FoldedNorm


@torch.inference_mode(False)
def for_inference[Model: nn.Module](model: Model, *, channels_last: bool = True) -> Model:
    """Return a faster, frozen copy in evaluation mode that gives the same outputs, up to rounding.

    Each batch norm is folded into the preceding convolution if nothing else uses that convolution's output, and
    inserted erasing layers are removed. The class, the module paths, `forward_features`, `forward_head` and the
    gradients with respect to the input are preserved. The state dict keys are not, so save the original.

    Args:
        channels_last: Also run convolutions in channels-last layout, unless the model's code depends on the
            layout, and cache a packed copy of each large weight on the CPU. Feature maps are then returned in
            that layout: use `reshape` on them, not `view`.
    """
    model = copy_model(model).eval().requires_grad_(False)
    remove_attached_layers(model, (Eraser, nn.Dropout2d))
    dataflow = Dataflow(model)
    for conv, norm in dataflow.iter_foldable_pairs():
        fold_norm(conv, norm)
    if channels_last and not dataflow.depends_on_layout:
        for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d | ExtendedConv2d)):
            for parameter in conv.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
            if PackedConv2d.is_supported(conv) and not has_external_hooks(conv):
                conv.__class__ = PackedConv2d
    return model


def fold_norm(conv: Any, norm: Any) -> None:
    """Fold the batch norm `norm` into `conv` in place. `conv` gets new, frozen parameters: the old may be tied."""
    dtype = torch.promote_types(conv.weight.dtype, torch.float32)
    mean, variance = norm.running_mean.to(dtype), norm.running_var.to(dtype)
    fused = fuse_conv_bn_weights(conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias)
    conv.weight, conv.bias = (parameter.requires_grad_(False) for parameter in fused)
    if isinstance(conv, BoundaryConv2d):
        conv.scale_borders((variance + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight))
    replace_module(norm, FoldedNorm(norm).eval())
