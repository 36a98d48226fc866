"""Converting per-example values from a tensor, an array or a sequence to NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Values = Tensor | np.ndarray | Sequence[Any]


def as_array(values: Values) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).numpy(force=True)


def as_vector(values: Values, name: str, length: int | None = None) -> np.ndarray:
    array = as_array(values)
    if array.ndim != 1 or length not in (None, len(array)):
        expected = "one value per example" if length is None else f"{length} values, one per example"
        hint = ', as reduction="none" returns them' if name == "losses" else ""
        raise ValueError(f"{name} has shape {array.shape}; pass {expected}{hint}")
    return array


def as_codes(values: Values, name: str, length: int | None = None) -> np.ndarray:
    """Encode N names or numbers as integers in [0, N), which need not be consecutive."""
    array = as_vector(values, name, length)
    if array.dtype.kind in "iu" and len(array) and array.min() >= 0 and array.max() < len(array):
        return array.astype(np.int64, copy=False)
    return np.unique(array, return_inverse=True)[1]
