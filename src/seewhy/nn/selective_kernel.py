"""Selective Kernel convolution (arXiv 1903.06586): each channel selects its receptive field from the input."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.utils.modules import eval_mode, thread_local_hook

from .attention import average_spatially
from .checks import IntOrPair, check_input_shape, check_integer
from .convolution import ExtendedConv2d
from .norms import FallbackBatchNorm2d, build_conv_bn_relu

_MIN_HIDDEN_WIDTH = 32  # the paper's L


class BranchAttention(nn.Module):
    """Map the (N, C) pooled sum of the branches to (N, branches, C) weights that sum to 1 over the branches."""

    def __init__(self, channels: int, branches: int, reduction: int) -> None:
        super().__init__()
        width = max(channels // check_integer("reduction", reduction), _MIN_HIDDEN_WIDTH)
        self.fc_reduce = nn.Conv2d(channels, width, 1, bias=False)
        self.bn = FallbackBatchNorm2d(width)
        self.fc_select = nn.Conv2d(width, branches * channels, 1, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.fc_reduce.weight, std=0.01)
        nn.init.normal_(self.fc_select.weight, std=0.01)

    def forward(self, pooled: Tensor) -> Tensor:
        logits = self.fc_select(self.bn(self.fc_reduce(pooled[:, :, None, None])).relu())
        return logits.flatten(1).unflatten(1, (-1, pooled.shape[1])).softmax(1)


def _mix_branches(outputs: list[Tensor], attention: BranchAttention, gain: int = 1) -> Tensor:
    """Return the attention-weighted sum of `outputs`, without stacking them or pooling a full-size sum."""
    first_mean, *other_means = map(average_spatially, outputs)
    weights = attention(sum(other_means, first_mean)).to(outputs[0].dtype)[..., None, None]
    if len(outputs) == 2 and gain == 1:  # one pass over memory instead of two
        return torch.lerp(outputs[0], outputs[1], weights[:, 1])
    weights = weights * gain
    mixed = outputs[0] * weights[:, 0]
    for branch in range(1, len(outputs)):
        mixed = mixed.add_(outputs[branch] * weights[:, branch])
    return mixed


class SelectiveKernel(nn.Module):
    """The paper's unit: an attention-weighted sum of 3x3 convolutions, each with its own batch norm and ReLU.

    Every branch takes all channels of the (N, in_channels, H, W) input. The state dict is that of timm's
    `SelectiveKernel` with `split_input=False`. `branch_attention` returns the attention weights.

    Args:
        out_channels: Defaults to `in_channels`.
        dilation: The dilation of the first branch; that of branch m is m times as large.
        groups: The groups of every branch. SKNet uses 32.
        reduction: The attention has `max(out_channels // reduction, 32)` hidden units.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        branches: int = 2,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        reduction: int = 16,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels)
        out_channels = in_channels if out_channels is None else out_channels
        self.out_channels = check_integer("out_channels", out_channels)
        stride, dilation = check_integer("stride", stride), check_integer("dilation", dilation)
        self.paths = nn.ModuleList(
            build_conv_bn_relu(in_channels, self.out_channels, 3, stride, m * dilation, m * dilation, groups)
            for m in range(1, check_integer("branches", branches) + 1)
        )
        self.attn = BranchAttention(self.out_channels, branches, reduction)

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.in_channels)
        return _mix_branches([path(x) for path in self.paths], self.attn)


class SelectiveConv2d(ExtendedConv2d):
    """The variant of Selective Kernel that can replace a trained convolution; see `from_conv`.

    The convolution is the first branch. The wider branches start at zero, the attention starts uniform, and the
    sum is multiplied by the number of branches, so the output starts unchanged. Unlike in the paper, the
    branches have no norm or ReLU of their own: they share those that follow the convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair = 3,
        *,
        branches: int = 2,
        reduction: int = 16,
        **conv_options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, **conv_options)
        if self.kernel_size == (1, 1) or any(size % 2 == 0 for size in self.kernel_size):
            raise ValueError(f"kernel_size must be odd and larger than 1x1, not {self.kernel_size}")
        branches = check_integer("branches", branches, minimum=2)
        self.wider_weights = nn.ParameterList(torch.zeros_like(self.weight) for _ in range(branches - 1))
        self.attn = BranchAttention(out_channels, branches, reduction)
        nn.init.zeros_(self.attn.fc_select.weight)

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.in_channels)
        outputs = [self.apply_base_conv(x)]
        for branch, weight in enumerate(self.wider_weights, start=1):
            dilation = [d * (branch + 1) for d in self.dilation]
            padding = [p + branch * same for p, same in zip(self.padding, self.same_padding, strict=True)]
            outputs.append(F.conv2d(x, weight, None, self.stride, padding, dilation, self.groups))
        return _mix_branches(outputs, self.attn, gain=len(outputs))


def branch_attention(model: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """Return the attention weights of every Selective Kernel layer in `model`, by the layer's path.

    Each tensor is (N, branches, C) and sums to 1 over the branches, narrowest first. `model` may be a single
    layer, whose path is "". It runs in evaluation mode and is left unchanged. Other threads may share it.
    """
    attention: dict[str, Tensor] = {}

    def record_weights(path: str, _module: nn.Module, _args: object, weights: Tensor) -> None:
        attention[path.rpartition(".")[0]] = weights

    with ExitStack() as hooks, eval_mode(model), torch.no_grad():
        for path, module in model.named_modules():
            if isinstance(module, BranchAttention):
                hooks.enter_context(thread_local_hook(module, partial(record_weights, path)))
        model(images)
    if not attention:
        raise ValueError(
            f"{type(model).__name__} ran no Selective Kernel layer of seewhy's; "
            "use timm.create_model('sknet50') or insert(model, 'sk')"
        )
    return attention
