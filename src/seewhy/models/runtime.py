"""Choosing the device, the kernels and the random state under which a model runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seewhy.errors import OptionError

# Below this many rows, reordering the weights costs more than the faster kernel saves.
_MIN_CONVOLUTION_ROWS = 128


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device; by default the accelerator if there is one, and otherwise the CPU."""
    if name is None or name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the missing backend
        reason = str(error).splitlines()[0].split(". ")[0]
        raise OptionError(f"cannot use the device {str(name)!r} ({reason}); use cpu, or omit it") from error
    return torch.device(name)


def is_out_of_memory(error: Exception) -> bool:
    # On CPUs and Apple GPUs, PyTorch raises a plain RuntimeError.
    phrases = ("allocate memory", "out of memory", "not enough memory")
    has_phrase = any(phrase in str(error).lower() for phrase in phrases)
    return has_phrase or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def fork_seed(seed: int = 0) -> Iterator[None]:
    """Seed the CPU's generator within the block, so that building a model leaves the caller's state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def use_fast_kernels(device: torch.device, *, amp: bool) -> AbstractContextManager[Any]:
    """Speed up the models that this thread runs. Without `amp`, results change by rounding only."""
    if amp:
        return torch.autocast(device.type)
    return LinearAsConvolution() if device.type == "cpu" and _is_convolution_faster() else nullcontext()


@cache
def _is_convolution_faster() -> bool:
    """PyTorch multiplies matrices with MKL, which leaves AVX-512 unused on AMD; oneDNN's convolutions use it."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


class LinearAsConvolution(TorchFunctionMode):
    """Computes large float32 linear layers on the CPU as oneDNN 1x1 convolutions."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_apply_linear if function is F.linear else function)(*args, **(kwargs or {}))


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = type(input) is Tensor and input.is_cpu and input.dtype == torch.float32 and not input.is_nested
    is_eager = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    if not (is_plain and is_eager) or input.shape[:-1].numel() < _MIN_CONVOLUTION_ROWS:
        return F.linear(input, weight, bias)
    column = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)  # channels-last, so no copy
    # On one thread, `conv2d` would pass a 1x1 kernel back to MKL.
    output = torch.mkldnn_convolution(column, weight[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 1)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
