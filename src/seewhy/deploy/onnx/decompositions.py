"""Decompositions of the ATen operators that ONNX lacks or translates inexactly.

A decomposition that returns `NotImplemented` leaves the call unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seewhy.deploy.onnx import torch_internals as internals

aten = torch.ops.aten


class AvoidAsStrided(TorchFunctionMode):
    """Prevents autograd from using `as_strided`, which ONNX lacks."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.adaptive_avg_pool2d and args[1:] in ((1,), ((1, 1),), ([1, 1],)):
            return args[0].mean((-2, -1), keepdim=True)  # the pooling would restride its output
        # For views that are modified in place. It is set for each call, because `inference_mode` resets it.
        with internals.track_views(True):
            return func(*args, **(kwargs or {}))


def _decompose_searchsorted(sorted_sequence: Tensor, values: Tensor, **options: Any) -> Any:
    if sorted_sequence.ndim != 1 or any(options.values()):
        return NotImplemented
    return (sorted_sequence < values[..., None]).sum(-1)


def _decompose_expm1(x: Tensor) -> Tensor:
    """exp(x) - 1 would round the small unknown probability of an in-distribution image to 0."""
    return (x / 2).tanh() * (x.exp() + 1)


def _decompose_log1p(x: Tensor) -> Tensor:
    """log(1 + x) would lose the digits that a large Weibull exponent amplifies."""
    return torch.where(x.abs() < 0.01, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), (1 + x).log())


def _decompose_split(x: Tensor, size: int, dim: int = 0) -> Any:
    """Chunking a batch only saves memory. Tracing it would limit the batch size to one chunk."""
    return [aten.alias(x)] if dim == 0 and size > len(x) else NotImplemented


def _decompose_slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """As `_decompose_split`, for chunking by slices."""
    is_full_batch = dim == 0 and not start and step == 1 and end is not None and end > len(x)
    return aten.alias(x) if is_full_batch else NotImplemented


def _decompose_safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """An image model never masks a full attention row, so the check for one is omitted."""
    return x.softmax(dim, dtype=dtype)


def _decompose_convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """Compute only the input's gradient; a class map needs no other."""
    _, stride, padding, dilation, transposed, _, groups, _ = options
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    remainders = [(size + 2 * pad - rate * (kernel - 1) - 1) % step for size, kernel, step, pad, rate in axes]
    options = stride, padding, dilation, not transposed, [0] if transposed else remainders, groups
    return aten.convolution(gradient, weight, None, *options), None, None


def _decompose_max_pool_backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    indices = options[-1].flatten(2)
    return torch.zeros_like(x).flatten(2).scatter_add(2, indices, gradient.flatten(2)).view_as(x)


def _decompose_unfold_backward(gradient: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    one_hot = torch.eye(shape[dim])[torch.arange(shape[dim]).unfold(0, size, step).flatten()]
    dim %= len(shape)
    return (gradient.movedim(dim, -2).flatten(-2) @ one_hot.to(gradient)).movedim(-1, dim)


def _compute_matrices(operator: Any, size: Sequence[int], *options: Any) -> tuple[Tensor, Tensor]:
    """Return `rows` and `columns` with `operator(x, *options) == rows @ x @ columns.T` for maps x of `size`.

    Average pooling, upsampling and replication padding are all linear and separable.
    """
    height, width = size
    with internals.pause_tracing():  # the matrices become constants
        rows = operator(torch.eye(height)[:, None, :, None].repeat(1, 1, 1, width), *options)[:, 0, :, 0].T
        columns = operator(torch.eye(width)[:, None, None, :].repeat(1, 1, height, 1), *options)[:, 0, 0].T
        return rows, columns / rows[0].sum()  # the sum is below 1 if an average counts zero padding


def _decompose_avg_pool(x: Tensor, *options: Any) -> Any:
    """ONNX Runtime counts a window's overhang under `ceil_mode` as padding, and has no `divisor_override`."""
    defaults: tuple[Any, ...] = (None, (), 0, False, True, None)
    ceil_mode, count_include_pad, divisor_override = (options + defaults[len(options) :])[3:]
    if not (ceil_mode and count_include_pad) and divisor_override is None:
        return NotImplemented
    rows, columns = _compute_matrices(aten.avg_pool2d, x.shape[2:], *options)
    return rows @ x @ columns.T


def _decompose_separable_backward(operator: Any, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    rows, columns = _compute_matrices(operator, x.shape[2:], *options)
    return rows.T @ gradient @ columns


def _decompose_adaptive_avg_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return _decompose_separable_backward(F.adaptive_avg_pool2d, gradient, x, gradient.shape[2:])


def _decompose_upsample_backward(operator: Any, gradient: Tensor, size: Any, shape: Any, *options: Any) -> Any:
    rows, columns = _compute_matrices(operator, shape[2:], size, *options)
    return rows.T @ gradient @ columns


_UPSAMPLING_OPERATORS = {  # backward: forward
    aten.upsample_nearest2d_backward.default: aten.upsample_nearest2d.default,
    aten.upsample_bilinear2d_backward.default: aten.upsample_bilinear2d.default,
    aten.upsample_bicubic2d_backward.default: aten.upsample_bicubic2d.default,
    internals.UPSAMPLE_NEAREST_EXACT_BACKWARD: internals.UPSAMPLE_NEAREST_EXACT,
}
DECOMPOSITIONS: dict[Any, Callable] = {
    # PyTorch already decomposes the gradients of activations and norms.
    **{op: function for op, function in internals.decomposition_table.items() if "_backward" in str(op)},
    **{op: partial(_decompose_upsample_backward, forward) for op, forward in _UPSAMPLING_OPERATORS.items()},
    aten.searchsorted.Tensor: _decompose_searchsorted,
    aten.expm1.default: _decompose_expm1,
    aten.log1p.default: _decompose_log1p,
    aten.split.Tensor: _decompose_split,
    aten.slice.Tensor: _decompose_slice,
    internals.SAFE_SOFTMAX: _decompose_safe_softmax,
    aten.convolution_backward.default: _decompose_convolution_backward,
    aten.max_pool2d_with_indices_backward.default: _decompose_max_pool_backward,
    aten.adaptive_max_pool2d_backward.default: _decompose_max_pool_backward,
    aten.unfold_backward.default: _decompose_unfold_backward,
    aten.avg_pool2d.default: _decompose_avg_pool,
    aten.avg_pool2d_backward.default: partial(_decompose_separable_backward, aten.avg_pool2d),
    aten.replication_pad2d_backward.default: partial(_decompose_separable_backward, aten.replication_pad2d),
    internals.ADAPTIVE_AVG_POOL_BACKWARD: _decompose_adaptive_avg_pool_backward,
}
