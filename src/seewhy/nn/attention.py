"""Attention gates that map (N, channels, H, W) to the same shape: SE, CBAM, BAM and Residual Attention.

Each follows its paper by default. With `identity=True`, the sigmoid starts at 0.5, where its gradient is largest,
and the gate is rescaled to start at 1: SE and CBAM gates are doubled, and `1 + mask` is divided by 1.5.
The hidden width is `channels // reduction`, and at least 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import check_input_shape, check_integer, check_odd
from .norms import FallbackBatchNorm2d, build_conv_bn_relu


def average_spatially(x: Tensor) -> Tensor:
    """Return the (N, C) means of (N, C, H, W) feature maps."""
    # The gradient of a sum is a broadcast view; that of a mean is a full-size tensor. A float16 sum may overflow.
    if isinstance(x, Tensor) and x.requires_grad and x.dtype != torch.float16:
        return (x.sum((2, 3)) / (x.shape[2] * x.shape[3])).to(x.dtype)
    return x.mean((2, 3))


def _get_hidden_width(channels: int, reduction: int) -> int:
    return max(check_integer("channels", channels) // check_integer("reduction", reduction), 1)


def _build_mlp(channels: int, reduction: int) -> nn.Sequential:
    reduce = nn.Linear(channels, _get_hidden_width(channels, reduction))
    # Pooled ReLU features are highly correlated, so a unit that starts dead stays dead, which a narrow layer
    # cannot afford. Zero-sum rows cancel the common component, and the positive bias activates every unit.
    with torch.no_grad():
        reduce.weight -= reduce.weight.mean(1, keepdim=True)
        reduce.bias.fill_(0.5)
    return nn.Sequential(reduce, nn.ReLU(), nn.Linear(reduce.out_features, channels))


def _zero_parameters(*modules: nn.Module) -> None:
    for parameter in nn.ModuleList(modules).parameters():
        nn.init.zeros_(parameter)


class SqueezeExcite(nn.Module):
    """Squeeze-and-Excitation (arXiv 1709.01507): `x * sigmoid(mlp(mean(x)))`, with one gate per channel."""

    def __init__(self, channels: int, *, reduction: int = 16, identity: bool = False) -> None:
        super().__init__()
        self.channels = channels
        self.gain = 2.0 if identity else 1.0
        self.mlp = _build_mlp(channels, reduction)
        if identity:
            _zero_parameters(self.mlp[-1])

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.channels)
        gate = self.mlp(average_spatially(x)).sigmoid() * self.gain
        return x * gate[:, :, None, None]


class CBAM(nn.Module):
    """Convolutional Block Attention Module (arXiv 1807.06521): a channel gate, then a spatial gate.

    The spatial gate is the paper's `sigmoid(conv([mean, max]))`, with a kernel of `kernel_size`. The authors' code
    swaps the two maps and adds a batch norm.
    """

    def __init__(self, channels: int, *, reduction: int = 16, kernel_size: int = 7, identity: bool = False) -> None:
        super().__init__()
        self.channels = channels
        self.gain = 2.0 if identity else 1.0
        self.mlp = _build_mlp(channels, reduction)
        kernel_size = check_odd("kernel_size", kernel_size)
        self.conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)
        if identity:
            _zero_parameters(self.mlp[-1], self.conv)

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.channels)
        # `amax` has the faster forward pass, but a maximum that saves its indices has a far faster backward pass.
        maxima = F.max_pool2d(x, x.shape[2:]).flatten(1) if self.training else x.amax((2, 3))
        pooled = torch.stack([average_spatially(x), maxima])
        x = x * (self.mlp(pooled).sum(0).sigmoid() * self.gain).to(x.dtype)[:, :, None, None]
        pooled = torch.stack([x.mean(1), x.max(1).values if self.training else x.amax(1)], dim=1)
        return x * (self.conv(pooled).sigmoid() * self.gain)


class BAM(nn.Module):
    """Bottleneck Attention Module (arXiv 1807.06514): `x * (1 + sigmoid(channel + spatial))`.

    As in the paper, the branches are added and each ends in a batch norm. The authors' code multiplies them and
    has no final norms. `dilation` applies to the spatial branch's two 3x3 convolutions.
    """

    def __init__(self, channels: int, *, reduction: int = 16, dilation: int = 4, identity: bool = False) -> None:
        super().__init__()
        width, dilation = _get_hidden_width(channels, reduction), check_integer("dilation", dilation)
        self.channels = channels
        self.divisor = 1.5 if identity else 1.0
        # The convolutions have no bias, because a batch norm would cancel it.
        self.channel = nn.Sequential(
            build_conv_bn_relu(channels, width, 1),
            nn.Conv2d(width, channels, 1, bias=False),
            FallbackBatchNorm2d(channels),
        )
        self.spatial = nn.Sequential(
            build_conv_bn_relu(channels, width, 1),
            *(build_conv_bn_relu(width, width, 3, padding=dilation, dilation=dilation) for _ in range(2)),
            nn.Conv2d(width, 1, 1, bias=False),
            FallbackBatchNorm2d(1),
        )
        if identity:
            _zero_parameters(self.channel[-1], self.spatial[-1])

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.channels)
        logits = self.channel(average_spatially(x)[:, :, None, None]) + self.spatial(x)
        return x * ((1 + logits.sigmoid()) / self.divisor)


def _build_preactivated_convs(*shapes: tuple[int, int, int]) -> nn.Sequential:
    """Return a batch norm, a ReLU and a convolution for each (in_channels, out_channels, kernel_size)."""
    layers = nn.Sequential()
    for in_channels, out_channels, kernel_size in shapes:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        layers.extend([FallbackBatchNorm2d(in_channels), nn.ReLU(inplace=True), conv])
    return layers


class _PreActBottleneck(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        width = max(channels // 4, 1)
        self.branch = _build_preactivated_convs((channels, width, 1), (width, width, 3), (width, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class _Hourglass(nn.Module):
    """Downsample by 2 `depth` times and upsample again, with a skip connection at each intermediate size."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.down = _PreActBottleneck(channels)
        self.skip = _PreActBottleneck(channels) if depth > 1 else None
        self.deeper = _Hourglass(channels, depth - 1) if depth > 1 else None
        self.up = _PreActBottleneck(channels)

    def forward(self, x: Tensor) -> Tensor:
        downsampled = self.down(F.max_pool2d(x, 3, stride=2, padding=1))
        if self.deeper is not None and self.skip is not None:
            downsampled = self.deeper(downsampled) + self.skip(downsampled)
        return F.interpolate(self.up(downsampled), size=x.shape[2:], mode="bilinear")


class ResidualAttention(nn.Module):
    """Residual Attention (arXiv 1704.06904): `block((1 + mask) * trunk)`, with a mask value per element.

    `depth` is how often the mask branch halves the size; the paper uses 3, 2 and 1 at sizes 56, 28 and 14.
    With `identity=True`, the residual branches of the main path also start at zero.
    """

    def __init__(self, channels: int, *, depth: int = 1, identity: bool = False) -> None:
        super().__init__()
        self.channels = check_integer("channels", channels)
        self.divisor = 1.5 if identity else 1.0
        blocks = [_PreActBottleneck(channels) for _ in range(4)]
        self.first, self.trunk, self.last = blocks[0], nn.Sequential(*blocks[1:3]), blocks[3]
        self.hourglass = _Hourglass(channels, check_integer("depth", depth))
        self.mask = _build_preactivated_convs((channels, channels, 1), (channels, channels, 1))
        if identity:
            _zero_parameters(self.mask[-1], *(block.branch[-1] for block in blocks))

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.channels)
        x = self.first(x)
        mask = self.mask(self.hourglass(x)).sigmoid()
        return self.last(self.trunk(x) * ((1 + mask) / self.divisor))
