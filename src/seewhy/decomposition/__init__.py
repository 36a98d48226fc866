"""Model compression: network decoupling, low-rank decomposition, pruning and int8. See docs/compression.md."""

from seewhy.decomposition.distillation import distill
from seewhy.decomposition.factored import Factored
from seewhy.decomposition.int8 import Int8
from seewhy.decomposition.methods import (
    decompose_channels,
    decompose_spatial,
    decouple,
    left_alone,
    prune_channels,
    quantize,
)
from seewhy.decomposition.recipes import fold_batch_norms, is_quantized, is_rewritten, recipe, replay
from seewhy.decomposition.timing import count_operations

__all__ = [
    "Factored",
    "Int8",
    "count_operations",
    "decompose_channels",
    "decompose_spatial",
    "decouple",
    "distill",
    "fold_batch_norms",
    "is_quantized",
    "is_rewritten",
    "left_alone",
    "prune_channels",
    "quantize",
    "recipe",
    "replay",
]
