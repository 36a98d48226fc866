"""Resizing and normalizing maps that are NumPy arrays."""

from functools import lru_cache

import numpy as np

from seewhy.utils.normalization import normalize_min_max

_CUBIC_COEFFICIENT = -0.75  # as in OpenCV and PyTorch; Pillow uses -0.5


def resize_map(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an (h, w) map with the bicubic interpolation that the WSOL protocol uses."""
    if values.ndim != 2 or not values.size:
        raise ValueError(f"a map must have shape (h, w), not {values.shape}")
    rows = _compute_weights(values.shape[0], height, values.dtype)
    columns = _compute_weights(values.shape[1], width, values.dtype)
    minimum = values.min()  # subtracting it keeps a constant map exactly constant
    with np.errstate(invalid="ignore"):
        return rows @ (values - minimum) @ columns.T + minimum


def normalize_map(values: np.ndarray) -> np.ndarray:
    """Rescale a floating-point (h, w) map to [0, 1]. A constant map, or one with NaN or infinity, gives zeros."""
    with np.errstate(invalid="ignore"):
        return normalize_min_max(values, np) if np.isfinite(values).all() else np.zeros_like(values)


@lru_cache(maxsize=16)
def _compute_weights(input_size: int, output_size: int, dtype: np.dtype) -> np.ndarray:
    """Return the (output_size, input_size) matrix that resizes one axis, with replicate padding."""
    centers = (np.arange(output_size) + 0.5) * (input_size / output_size) - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    distances = np.abs(taps - centers[:, None])
    inner = ((_CUBIC_COEFFICIENT + 2) * distances - (_CUBIC_COEFFICIENT + 3)) * distances**2 + 1
    outer = _CUBIC_COEFFICIENT * (((distances - 5) * distances + 8) * distances - 4)
    weights = np.zeros((output_size, input_size), dtype)
    indices = np.arange(output_size)[:, None], taps.clip(0, input_size - 1)
    np.add.at(weights, indices, np.where(distances <= 1, inner, outer))
    return weights
