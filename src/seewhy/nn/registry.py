"""The layers that `insert` accepts by name. Names and options are part of the recipe's file format."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from . import insertion_points as points
from .acol import ACoL
from .attach import AFTER, BEFORE
from .attention import BAM, CBAM, ResidualAttention, SqueezeExcite
from .boundary_conv import BoundaryConv2d
from .call_tree import Call
from .checks import check_fraction
from .erasing import ADL, HideAndSeek, MaxDrop
from .local_context_norm import LocalContextNorm
from .norms import convert_to_lcn
from .selective_kernel import SelectiveConv2d


@dataclass(frozen=True)
class LayerSpec:
    """How to insert one type of layer."""

    constructor: Callable[..., nn.Module]
    find_points: Callable[[Call], list[Call]]  # returns the paper's insertion points in a call tree
    requirement: str = "convolutional stages"  # what a model without such points lacks
    convert: Callable[..., nn.Module] | None = None  # builds a layer that replaces its host, from that host
    position: str = AFTER  # relative to a host that it does not replace
    # Returns the paper's model-dependent options for each of a number of default points.
    get_paper_options: Callable[[Call, int], list[dict[str, Any]]] = lambda root, count: [{}] * count

    @property
    def options(self) -> dict[str, Any]:
        """The options that a caller may set, with their defaults: the constructor's keyword-only parameters."""
        parameters = inspect.signature(self.constructor).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "identity"}

    def build_layer(self, host: nn.Module, channels: int, options: dict[str, Any]) -> nn.Module:
        if not self.convert:
            implied = {"channels": channels, "identity": True}
            accepted = implied.keys() & inspect.signature(self.constructor).parameters
            return self.constructor(**{name: implied[name] for name in accepted}, **options)
        layer = self.convert(host, **options)
        if (actual := getattr(layer, "in_channels", None) or layer.channels) != channels:
            raise ValueError(f"it has {actual} channels, not {channels}; the recipe is for another architecture")
        return layer


def _build_spatial_dropout(*, p: float = 0.5) -> nn.Module:
    return nn.Dropout2d(check_fraction("p", p))


def _get_mask_depths(_root: Call, count: int) -> list[dict[str, Any]]:
    return [{"depth": min(count - index, 3)} for index in range(count)]


def _get_adl_thresholds(root: Call, count: int) -> list[dict[str, Any]]:
    return [{"threshold": 0.9 if points.find_residual_blocks(root) else 0.8}] * count


_NEEDS_CONV = "a plain zero-padded convolution"
_NEEDS_NORM = "a norm layer on feature maps"
_NEEDS_POOLING = "feature maps that are averaged directly into one linear layer, as in ResNet or EfficientNet"

LAYERS: dict[str, LayerSpec] = {
    "se": LayerSpec(SqueezeExcite, points.find_branch_ends),
    "cbam": LayerSpec(CBAM, points.find_branch_ends),
    "bam": LayerSpec(BAM, points.find_stage_transitions),
    "residual_attention": LayerSpec(
        ResidualAttention, points.find_stage_transitions, get_paper_options=_get_mask_depths
    ),
    "sk": LayerSpec(SelectiveConv2d, points.find_sk_points, _NEEDS_CONV, SelectiveConv2d.from_conv),
    "boundary": LayerSpec(BoundaryConv2d, points.find_padded_convs, _NEEDS_CONV, BoundaryConv2d.from_conv),
    "lcn": LayerSpec(LocalContextNorm, points.find_spatial_norms, _NEEDS_NORM, convert_to_lcn),
    "adl": LayerSpec(ADL, points.find_adl_points, get_paper_options=_get_adl_thresholds),
    "maxdrop": LayerSpec(MaxDrop, points.find_last_stage_end),
    "spatial_dropout": LayerSpec(_build_spatial_dropout, points.find_last_stage_end),
    "hide_and_seek": LayerSpec(HideAndSeek, points.find_input_layer, "a layer that takes the image", position=BEFORE),
    "acol": LayerSpec(ACoL, points.find_classifier_input, _NEEDS_POOLING),
}

_ALIASES = {
    "squeezeexcite": "se",
    "selectivekernel": "sk",
    "boundaryconv": "boundary",
    "boundaryconv2d": "boundary",
    "localcontextnorm": "lcn",
    "dropout2d": "spatial_dropout",
    "has": "hide_and_seek",
} | {name.replace("_", ""): name for name in LAYERS}


def get_canonical_name(name: object) -> str:
    """Return the key in `LAYERS` for a layer name or class name, ignoring case, hyphens and underscores."""
    key = name.lower().replace("_", "").replace("-", "") if isinstance(name, str) else None
    if key not in _ALIASES:
        raise ValueError(f"unknown layer {name!r}; choose from {', '.join(LAYERS)}")
    return _ALIASES[key]
