"""Compiling loops with Numba. The kernels are cached on disk and release the GIL."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(nogil=True, error_model="numpy")(function)
