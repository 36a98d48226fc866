"""Argument validation shared by the layers. Each function raises ValueError, or returns the valid value."""

from collections.abc import Sequence
from numbers import Integral, Real

from torch import Tensor, fx

type IntOrPair = int | Sequence[int]


def check_integer(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def check_pair(name: str, value: object, *, minimum: int = 1) -> tuple[int, int]:
    """Return (height, width) from one integer or two."""
    sizes = value if isinstance(value, tuple | list) else (value, value)
    if len(sizes) != 2:
        raise ValueError(f"{name} must be an integer or (height, width), not {value!r}")
    return check_integer(name, sizes[0], minimum=minimum), check_integer(name, sizes[1], minimum=minimum)


def check_odd(name: str, value: object) -> int:
    size = check_integer(name, value)
    if size % 2 == 0:
        raise ValueError(f"{name} must be odd to have a center, not {size}; use {size - 1} or {size + 1}")
    return size


def check_fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def check_input_shape(layer: object, x: Tensor, channels: int | None = None) -> None:
    """Raise unless `x` is (N, channels, H, W). An FX proxy has no shape to check."""
    if not isinstance(x, fx.Proxy) and (x.ndim != 4 or (channels is not None and x.shape[1] != channels)):
        expected = f"(N, {channels or 'C'}, H, W)"
        raise ValueError(f"{type(layer).__name__} takes a tensor of shape {expected}, not {tuple(x.shape)}")
