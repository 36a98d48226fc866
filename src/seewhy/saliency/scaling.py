"""Min-max normalization of maps, for display."""

import torch

from seewhy.utils.normalization import normalize_min_max


def normalize(maps: torch.Tensor) -> torch.Tensor:
    """Rescale each (..., H, W) map to float32 in [0, 1]. A map that is constant up to rounding gives zeros."""
    return normalize_min_max(maps.float(), torch)
