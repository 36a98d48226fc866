"""The tree of module calls in one forward pass."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seewhy.utils.modules import eval_mode, move_to_model, thread_local_hook

type Shape = tuple[int, ...]

_COMMON_INPUT_SIZES = (224, 32, 28, 64, 96, 128, 256, 299, 384, 512)
_ADDITIONS = {"add", "add_", "__add__", "__iadd__", "__radd__"}


@dataclass(eq=False)
class Call:
    """One call of a module. `input` and `output` are shapes of (N, C, H, W) feature maps, or else None."""

    path: str
    module: Any
    input: Shape | None
    output: Shape | None = None
    children: list["Call"] = field(default_factory=list)
    has_spatial_conv: bool = False  # whether it or a descendant ran a convolution with overlapping windows
    branch_ends: list["Call"] = field(default_factory=list)  # the calls whose output it adds to a shortcut
    is_unique: bool = True  # whether the module is called only once

    def iter_calls(self, skip: tuple[type, ...] = ()) -> Iterator["Call"]:
        """Yield this call and its descendants in preorder, without the subtrees of module types in `skip`."""
        if not isinstance(self.module, skip):
            yield self
            for child in self.children:
                yield from child.iter_calls(skip)


def _is_spatial(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any, **__: Any) -> bool:
    """Whether the windows of a `conv2d` call overlap. Those of 1x1 kernels and patch embeddings do not."""
    return max(weight.shape[2:]) > (stride if isinstance(stride, int) else max(stride))


class _CallTracer(TorchFunctionMode):
    """Builds the call tree of one thread: the nodes from module hooks, and the shortcuts from tensor functions."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self.thread_id = threading.get_ident()
        self.stack = [Call("", nn.Identity(), None)]
        self.spatial_sizes = {tuple(example.shape[2:])}
        self.conv_depths: dict[Tensor, int] = {}  # tensors hash by identity
        self.producers: dict[Tensor, Call] = {}

    def get_map_shape(self, value: object) -> Shape | None:
        # Tokens and channels-last activations can have four dimensions too, but not a known spatial size.
        if isinstance(value, Tensor) and value.ndim == 4 and tuple(value.shape[2:]) in self.spatial_sizes:
            return tuple(value.shape)
        return None

    def enter_module(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self.thread_id:
            call = Call(path, module, self.get_map_shape(args[0]) if args else None)
            self.stack[-1].children.append(call)
            self.stack.append(call)

    def exit_module(self, _module: nn.Module, _args: object, output: object) -> None:
        call = self.stack.pop()
        call.output = self.get_map_shape(output)
        self.stack[-1].has_spatial_conv |= call.has_spatial_conv
        if isinstance(output, Tensor):
            self.producers[output] = call

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        name = getattr(func, "__name__", "")
        flat_args = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        inputs = [(self.conv_depths.get(item, 0), item) for item in flat_args if isinstance(item, Tensor)]
        inputs.sort(key=lambda item: item[0])
        if name in _ADDITIONS and len(inputs) == 2 and inputs[0][0] < inputs[1][0]:
            (_, shortcut), (_, branch) = inputs  # the residual branch has passed through more convolutions
            if self.get_map_shape(branch) and branch.shape == shortcut.shape and branch in self.producers:
                self.stack[-1].branch_ends.append(self.producers[branch])
        if result.ndim == 4 and any(word in name for word in ("conv", "pool2d", "interpolate", "shuffle")):
            self.spatial_sizes.add(tuple(result.shape[2:]))
        if name == "conv2d" and _is_spatial(*args, **(kwargs or {})):
            self.stack[-1].has_spatial_conv = True
        self.conv_depths[result] = (inputs[-1][0] if inputs else 0) + (name == "conv2d")
        return result


def _trace_example(model: nn.Module, example: Tensor) -> Call:
    tracer = _CallTracer(example)
    with ExitStack() as hooks, eval_mode(model), torch.no_grad():
        for path, module in model.named_modules():
            pre_hook = partial(tracer.enter_module, path)
            hooks.enter_context(module.register_forward_pre_hook(pre_hook, prepend=True))
            hooks.enter_context(thread_local_hook(module, tracer.exit_module))
        with tracer:
            model(example)
    root = tracer.stack[0].children[0]
    call_counts = Counter(call.module for call in root.iter_calls())
    for call in root.iter_calls():
        call.is_unique = call_counts[call.module] == 1
    return root


def trace_calls(model: nn.Module, example: Tensor | None = None) -> Call:
    """Return the root of the call tree of `model(example)`. The default is a zero image of an accepted size."""
    if example is not None:
        return _trace_example(model, example)
    channels: Any = next((m.in_channels for m in model.modules() if hasattr(m, "in_channels")), 3)
    channels = getattr(model, "in_chans", channels)
    declared = (getattr(model, "pretrained_cfg", None) or {}).get("input_size")
    sizes = ([declared[1:]] if declared else []) + [(size, size) for size in _COMMON_INPUT_SIZES]
    errors = []
    for size in sizes:
        try:
            return _trace_example(model, move_to_model(torch.zeros(1, channels, *size), model))
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:  # size mismatches
            errors.append(error)
    raise ValueError(
        f"{type(model).__name__} does not run on an input of shape {(1, channels, *sizes[0])} or of another "
        f"common size ({errors[0]}). If it takes images, pass a batch of them as example="
    ) from errors[0]
