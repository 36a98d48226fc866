"""Min-max normalization of NumPy arrays and PyTorch tensors. This module imports neither library."""

from types import ModuleType
from typing import Any


def normalize_min_max(maps: Any, namespace: ModuleType) -> Any:
    """Rescale each floating-point (..., H, W) map to [0, 1]. `namespace` is `numpy` or `torch`.

    A map that is constant up to rounding error gives zeros, so that noise is not amplified. NaN propagates.
    """
    low, high = namespace.amin(maps, (-2, -1), keepdims=True), namespace.amax(maps, (-2, -1), keepdims=True)
    rounding_error = 4 * namespace.finfo(maps.dtype).eps * namespace.maximum(abs(low), abs(high))
    return namespace.where(high - low <= rounding_error, 0, (maps - low) / (high - low))
