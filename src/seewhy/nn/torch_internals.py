"""The only uses of private PyTorch API in `seewhy.nn`. Each has a self-test, since any release may break it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Outside the modules, because packed tensors can be neither copied nor pickled. Each entry is
# (key, packed weight, weight); the reference to the weight prevents the reuse of its address.
_packed_weights: WeakKeyDictionary[nn.Module, tuple[tuple, Tensor, Tensor]] = WeakKeyDictionary()


def is_tracing() -> bool:
    """Whether a compiler, an exporter, a dispatch mode or a `torch.func` transform is active; True if unknown."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # torch.onnx.export(dynamo=False) uses the JIT tracer
        return True
    try:
        return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()
    except (AttributeError, TypeError):  # callers then use public tensor operations only
        return True


def is_eager_cpu_call(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor and nothing is tracing, so that a custom kernel is safe."""
    return not is_tracing() and type(x) is Tensor and x.device.type == "cpu"


@cache
def _find_hook_table_names() -> list[str]:
    probe = nn.Module()
    probe.register_forward_pre_hook(print, with_kwargs=True)
    probe.register_forward_hook(print, with_kwargs=True, always_call=True)
    tables = {name: value for name, value in vars(probe).items() if isinstance(value, dict) and value}
    if sum(print in table.values() for table in tables.values()) != 2:
        raise RuntimeError(f"cannot find the forward hooks in PyTorch {torch.__version__}; upgrade seewhy")
    return list(tables)


def get_hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Return, by attribute name, the dicts that map IDs to forward hooks, pre-hooks and their boolean flags."""
    return {name: vars(module)[name] for name in _find_hook_table_names()}


def get_packed_weight(layer: Any, x: Tensor, pack: Callable[[], Tensor]) -> Tensor:
    """Return `pack()`, cached until `layer.weight` or the shape of `x` changes."""
    weight = layer.weight
    key = weight.data_ptr(), weight.is_inference() or weight._version, x.shape
    entry = _packed_weights.get(layer)  # read once, because another thread may replace it
    if entry is None or entry[0] != key:
        entry = _packed_weights[layer] = key, pack(), weight.detach()
    return entry[1]


def convolve_packed(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Return `conv(x)`, computed with a cached copy of its weight in oneDNN's layout."""
    ops, geometry = torch.ops.mkldnn, (conv.padding, conv.stride, conv.dilation, conv.groups)
    pack = partial(ops._reorder_convolution_weight, conv.weight.detach(), *geometry, list(x.shape))
    return ops._convolution_pointwise(x, get_packed_weight(conv, x, pack), conv.bias, *geometry, "none", [], "")


@cache
@torch.inference_mode(False)
def is_packing_supported() -> bool:
    """Test the two functions above. Their operators exist for `torch.compile`, and not in every build."""
    values = torch.arange(144, dtype=torch.float32, device="cpu").sin()
    x, conv = values.view(1, 4, 6, 6), nn.Conv2d(4, 4, 3, bias=False, device="meta")
    conv.weight = weight = nn.Parameter(values.view(4, 4, 3, 3), requires_grad=False)
    try:
        is_correct = torch.allclose(convolve_packed(conv, x), F.conv2d(x, weight), atol=1e-4)
        return is_correct and weight._version != weight.zero_()._version
    except (AttributeError, RuntimeError):
        return False
