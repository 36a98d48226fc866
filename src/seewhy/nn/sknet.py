"""SKNet-26, -50 and -101 (arXiv 1903.06586), registered with timm on import."""

from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import ConvNormAct
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnet import ResNet
from torch import Tensor, nn

from .selective_kernel import BranchAttention, SelectiveKernel


class SKBlock(nn.Module):
    """A ResNeXt bottleneck around a Selective Kernel, with the arguments that timm's `ResNet` passes."""

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int,
        downsample: nn.Module | None,
        *,
        cardinality: int,
        base_width: int,
        first_dilation: int,
        drop_path: nn.Module | None,
        branches: int = 2,
        **resnet_options: Any,
    ) -> None:
        super().__init__()
        width = planes * base_width // 64 * cardinality
        self.conv1 = ConvNormAct(inplanes, width, 1)
        self.conv2 = SelectiveKernel(
            width, branches=branches, stride=stride, dilation=first_dilation, groups=cardinality
        )
        self.conv3 = ConvNormAct(width, planes * self.expansion, 1, apply_act=False)
        self.drop_path = drop_path or nn.Identity()
        self.downsample = downsample or nn.Identity()
        self.act = nn.ReLU(inplace=True)
        self.to(device=resnet_options.get("device"), dtype=resnet_options.get("dtype"))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.drop_path(self.conv3(self.conv2(self.conv1(x))))
        branch += self.downsample(x)
        return self.act(branch)


class SKNet(ResNet):
    """timm's `ResNet`, with the paper's small initial attention weights."""

    def init_weights(self, zero_init_last: bool = True) -> None:
        super().init_weights(zero_init_last)
        for module in self.modules():
            if isinstance(module, BranchAttention):
                module.reset_parameters()


_CONFIG = {
    "num_classes": 1000,
    "input_size": (3, 224, 224),
    "pool_size": (7, 7),
    "crop_pct": 0.875,
    "interpolation": "bicubic",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "first_conv": "conv1",
    "classifier": "fc",
}
_SKNET50_CONFIG = _CONFIG | {"hf_hub_id": "timm/skresnext50_32x4d.ra_in1k", "license": "apache-2.0"}

# `register_model` looks up this name. timm raises for `pretrained=True` if a config has no weights.
default_cfgs = generate_default_cfgs(
    {"sknet26.untrained": _CONFIG, "sknet50.ra_in1k": _SKNET50_CONFIG, "sknet101.untrained": _CONFIG}
)


def _build_sknet(name: str, depths: tuple, pretrained: bool, branches: int = 2, **options: Any) -> SKNet:
    # SKBlock would silently ignore these options.
    for option in ("act_layer", "norm_layer", "aa_layer", "drop_block_rate", "block_args"):
        if options.get(option):
            raise ValueError(f"{name} does not take {option}; timm's skresnext50_32x4d does")
    if pretrained and branches != 2:
        raise ValueError(f"no pretrained weights exist for {branches} branches; pass pretrained=False")
    options = {"block": SKBlock, "layers": depths, "cardinality": 32, "base_width": 4, **options}
    options["block_args"] = {"branches": branches}
    return build_model_with_cfg(SKNet, name, pretrained, **options)


@register_model
def sknet26(pretrained: bool = False, **options: Any) -> SKNet:
    """SKNet-26. No pretrained weights exist."""
    return _build_sknet("sknet26", (2, 2, 2, 2), pretrained, **options)


@register_model
def sknet50(pretrained: bool = False, **options: Any) -> SKNet:
    """SKNet-50. Its pretrained weights are those of timm's `skresnext50_32x4d`."""
    return _build_sknet("sknet50", (3, 4, 6, 3), pretrained, **options)


@register_model
def sknet101(pretrained: bool = False, **options: Any) -> SKNet:
    """SKNet-101, with the paper's attention widths; the authors' release narrows one stage. No weights exist."""
    return _build_sknet("sknet101", (3, 4, 23, 3), pretrained, **options)
