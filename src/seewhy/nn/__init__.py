"""Drop-in layers, SKNet, and layer insertion into trained models.

Importing this package registers `sknet26`, `sknet50` and `sknet101` with timm.
"""

from .acol import ACoL
from .attention import BAM, CBAM, ResidualAttention, SqueezeExcite
from .boundary_conv import BoundaryConv2d
from .erasing import ADL, HideAndSeek, MaxDrop
from .inference import for_inference
from .insertion import insert, recipe, replay
from .local_context_norm import LocalContextNorm
from .registry import LAYERS
from .selective_kernel import SelectiveConv2d, SelectiveKernel, branch_attention
from .sknet import sknet26, sknet50, sknet101

__all__ = [
    "ADL",
    "BAM",
    "CBAM",
    "LAYERS",
    "ACoL",
    "BoundaryConv2d",
    "HideAndSeek",
    "LocalContextNorm",
    "MaxDrop",
    "ResidualAttention",
    "SelectiveConv2d",
    "SelectiveKernel",
    "SqueezeExcite",
    "branch_attention",
    "for_inference",
    "insert",
    "recipe",
    "replay",
    "sknet26",
    "sknet50",
    "sknet101",
]
