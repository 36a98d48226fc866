"""Local Context Normalization (arXiv 1912.05845), computed with summed-area tables."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import IntOrPair, check_input_shape, check_integer, check_pair
from .torch_internals import is_eager_cpu_call

_MIN_KERNEL_ELEMENTS = 1 << 14  # smaller inputs do not justify importing Numba
_MIN_SHARD_ELEMENTS = 1 << 17  # smaller shards do not justify waking a thread


def _average_windows(x: Tensor, dim: int, length: int) -> Tensor:
    """Average over every full window of `length` along `dim`, which is -1 or -2."""
    if length == x.shape[dim]:
        return x.mean(dim, keepdim=True)
    table = F.pad(x.cumsum(dim), (1, 0) if dim == -1 else (0, 0, 1, 0))
    count = x.shape[dim] - length + 1
    return (table.narrow(dim, length, count) - table.narrow(dim, 0, count)) / length


def _normalize_groups(x: Tensor, weight: Tensor, bias: Tensor, window: tuple[int, int], eps: float) -> Tensor:
    """Normalize (N, groups, channels, H, W) `x` with tensor operations, on any device and under any tracer."""
    # Centering first and summing one axis at a time keep the table entries small enough for float32.
    centered = x - x.detach().mean((2, 3, 4), keepdim=True)
    moments = torch.cat([centered.mean(2), centered.square().mean(2)], dim=1)
    mean, square = _average_windows(_average_windows(moments, -1, window[1]), -2, window[0]).chunk(2, dim=1)
    statistics = torch.stack([mean, ((square - mean.square()).clamp(min=0) + eps).rsqrt()])
    # Indexing replaces replicate padding, on whose gradient Inductor fails in channels-last layout.
    for dim, length in ((-1, window[1]), (-2, window[0])):
        starts = torch.arange(x.shape[dim], device=x.device) - length // 2
        statistics = statistics.index_select(dim, starts.clamp(0, x.shape[dim] - length))
    mean, scale = statistics[:, :, :, None]
    return (centered - mean) * scale * weight[..., None, None] + bias[..., None, None]


@lru_cache(maxsize=1)
def _get_thread_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return the shared pool. `process_id` is a cache key, because a forked process inherits no threads."""
    return ThreadPoolExecutor(worker_count, thread_name_prefix="seewhy-lcn")


def _run_kernel(kernel: Callable[..., None], window: tuple[int, int], eps: float, *tensors: Tensor) -> None:
    """Run `kernel` on shards of contiguous (N, groups, channels, ...) `tensors`, on PyTorch's thread count."""
    x, thread_count = tensors[0], torch.get_num_threads()
    arrays = [(t.flatten(3) if t.ndim > 3 else t).flatten(0, 1).detach().numpy() for t in tensors]
    shard_count = max(min(thread_count, len(arrays[0]), x.numel() // _MIN_SHARD_ELEMENTS), 1)
    shards = zip(*(np.array_split(array, shard_count) for array in arrays), strict=True)
    run_first, *jobs = (partial(kernel, tuple(x.shape[3:]), window, eps, *shard) for shard in shards)
    futures = [_get_thread_pool(thread_count - 1, os.getpid()).submit(job) for job in jobs]
    run_first()
    # The caller takes back the jobs that no worker has started: the pool may be busy, or short of cores while
    # PyTorch's OpenMP threads spin after a tensor operation.
    for job, future in zip(jobs[::-1], futures[::-1], strict=True):
        if future.cancel():
            job()
        else:
            future.result()


class _NormalizeGroupsCpu(torch.autograd.Function):
    """`_normalize_groups` with compiled loops. It saves only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, window: tuple[int, int], eps: float) -> Tensor:
        from . import lcn_kernels

        ctx.save_for_backward(x, weight, bias)
        ctx.window, ctx.eps = window, eps
        output = torch.empty_like(x)
        weights, biases = weight.repeat(len(x), 1, 1), bias.repeat(len(x), 1, 1)
        _run_kernel(lcn_kernels.forward, window, eps, x, weights, biases, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from . import lcn_kernels

        x, weight, bias = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_eager_cpu_call(grad):  # double backward, or a transform
            function = partial(_normalize_groups, window=ctx.window, eps=ctx.eps)
            vjp = torch.func.vjp(function, x, weight, bias)[1]
            return (*vjp(grad), None, None)
        weights = weight.repeat(len(x), 1, 1)
        dx, dweights = torch.empty_like(x), torch.empty_like(weights)
        _run_kernel(lcn_kernels.backward, ctx.window, ctx.eps, x, weights, grad.contiguous(), dx, dweights)
        return dx, dweights.sum(0), grad.sum((0, 3, 4)), None, None


class LocalContextNorm(nn.Module):
    """Normalize each value of an (N, channels, H, W) tensor by the statistics of a window in its channel group.

    The cost does not depend on the window, and training and evaluation are identical. Windows are centered (an
    even one extends further up and left), and a pixel near the border uses the nearest full window. Along an
    axis that the window covers, the statistics are global; along both axes, this is `GroupNorm`.

    This follows the paper where the authors' code does not: that code omits row and column 0, makes both axes
    global once either is, gives the statistics no gradient, and overwrites its input.

    Args:
        channels_per_group: The number of consecutive channels that share their statistics.
        window: The window size in pixels, or its (height, width).
        eps: Added to the biased variance.
    """

    def __init__(
        self, channels: int, *, channels_per_group: int = 2, window: IntOrPair = 227, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.channels = check_integer("channels", channels)
        self.channels_per_group = check_integer("channels_per_group", channels_per_group)
        if channels % channels_per_group:
            raise ValueError(f"channels_per_group must be a divisor of {channels}, not {channels_per_group}")
        if not isinstance(eps, int | float) or not eps > 0:
            raise ValueError(f"eps must be a positive number, not {eps!r}")
        self.window = check_pair("window", window)
        self.eps = float(eps)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.channels)
        # In half precision, the squares overflow and the table differences cancel. PyTorch's channels-last
        # GroupNorm loses the variance under a large mean, so the input is also made contiguous.
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight, bias = self.weight.to(dtype), self.bias.to(dtype)
        output = self._normalize_contiguous(x.to(dtype).contiguous(), weight, bias)
        layout = torch.channels_last if x.stride(1) == 1 and self.channels > 1 else torch.contiguous_format
        return output.to(x.dtype).contiguous(memory_format=layout)

    def _normalize_contiguous(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        height, width = x.shape[2:]
        shape = self.channels // self.channels_per_group, self.channels_per_group
        # group_norm raises for a group with a single value.
        if self.window[0] >= height and self.window[1] >= width and shape[1] * height * width > 1:
            return F.group_norm(x, shape[0], weight, bias, self.eps)
        window = min(self.window[0], height), min(self.window[1], width)
        uses_kernel = is_eager_cpu_call(x) and x.numel() >= _MIN_KERNEL_ELEMENTS
        function = _NormalizeGroupsCpu.apply if uses_kernel else _normalize_groups
        output = function(x.unflatten(1, shape), weight.view(shape), bias.view(shape), window, self.eps)
        return output.flatten(1, 2)

    def extra_repr(self) -> str:
        return f"{self.channels}, channels_per_group={self.channels_per_group}, window={self.window}"
