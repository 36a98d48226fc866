"""Finding the layers that can be rewritten, and the data flow between them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seewhy.decomposition.geometry import Geometry, Pair
from seewhy.nn.code_names import collect_forward_names
from seewhy.nn.convolution import ExtendedConv2d, PackedConv2d

NOT_CALLED_ONCE = "it does not run exactly once in a forward pass"

# Exact types: a subclass may transform its weights, as weight standardization does.
_SUPPORTED_TYPES = (nn.Conv2d, PackedConv2d, nn.Linear)
_OTHER_TYPES = nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_ELEMENTWISE = {"relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "mish", "hardswish", "elu", "tanh"}
_ELEMENTWISE |= {"dropout", "dropout2d", "contiguous"}
_POOLING = {"max_pool2d", "avg_pool2d"}


@dataclass
class TargetLayer:
    """A layer that runs exactly once in a forward pass."""

    path: str
    geometry: Geometry
    input_shape: tuple[int, ...]  # for one image
    input_size: Pair  # height and width; a linear layer's tokens form one column
    channels_last: bool
    feeds_relu: bool = False  # a ReLU is the only consumer of its output
    producer: str | None = None  # the path of the layer whose output channels only this layer consumes

    @property
    def position_count(self) -> int:
        """The number of output positions for one image."""
        height, width = self.geometry.compute_output_size(self.input_size)
        return self.input_shape[0] * height * width


def find_skip_reasons(model: nn.Module, exclude: Collection[str] = ()) -> dict[str, str | None]:
    """Return the path of each convolution and linear layer, with the reason why it cannot be rewritten or None."""
    reasons: dict[str, str | None] = {}
    forward_names = {path: collect_forward_names(module) for path, module in model.named_modules()}
    weight_readers = {path: names for path, names in forward_names.items() if "weight" in names}
    for path, layer in model.named_modules():
        if path in exclude or not isinstance(layer, (*_SUPPORTED_TYPES, *_OTHER_TYPES, ExtendedConv2d)):
            continue
        names = path.split(".") if path else []
        if type(layer) not in _SUPPORTED_TYPES:
            reasons[path] = f"it is a {type(layer).__name__}"
        elif not isinstance(layer.weight, nn.Parameter) or "forward" in vars(layer):
            reasons[path] = "a hook computes its weight or replaces its forward method"
        elif any(name in weight_readers.get(".".join(names[:depth]), ()) for depth, name in enumerate(names)):
            reasons[path] = "the model's code may read its weights"
        else:
            reasons[path] = "it has groups" if getattr(layer, "groups", 1) > 1 else None
    return reasons


def get_rewritable_paths(skip_reasons: dict[str, str | None]) -> list[str]:
    return [path for path, reason in skip_reasons.items() if reason is None]


def trace_layers(model: nn.Module, image: Tensor, paths: Collection[str]) -> dict[str, TargetLayer]:
    """Return those of `paths` that run exactly once on the (1, C, H, W) `image`, in execution order."""
    with ExitStack() as hooks, torch.no_grad(), _Tracer() as tracer:
        for path in paths:
            layer = model.get_submodule(path)
            hooks.enter_context(layer.register_forward_pre_hook(partial(tracer.enter_layer, path)))
            hooks.enter_context(layer.register_forward_hook(tracer.exit_layer, prepend=True))
        model(image.clone())
    calls = [(node, node.target) for node in tracer.layer_nodes if node.target]
    call_counts = Counter(target.path for _, target in calls)
    calls = [(node, target) for node, target in calls if call_counts[target.path] == 1]
    for node, target in calls:
        target.feeds_relu = [user.name for user in node.users] == ["relu"]
        consumer = node.find_consumer(_ELEMENTWISE if target.geometry.is_linear else _ELEMENTWISE | _POOLING)
        if consumer and consumer.geometry.is_linear == target.geometry.is_linear:
            consumer.producer = target.path
    return {target.path: target for _, target in calls}


@dataclass
class _Node:
    name: str
    target: TargetLayer | None = None
    users: list[Self] = field(default_factory=list)

    def find_consumer(self, channelwise_names: set[str]) -> TargetLayer | None:
        """Return the only layer that this node feeds through one or more channelwise operations."""
        node = self
        while len(node.users) == 1 and node.users[0].name in channelwise_names:
            node = node.users[0]
        return node.users[0].target if len(node.users) == 1 and node is not self else None


class _Tracer(TorchFunctionMode):
    """Records the data flow graph of a forward pass, with each hooked layer as a single node."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_nodes: list[_Node] = []
        self._producers: dict[int, tuple[_Node, Tensor]] = {}  # the reference prevents reuse of the id
        self._is_inside_layer = False

    def enter_layer(self, path: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._is_inside_layer = True
        geometry, target = Geometry.from_layer(layer), None
        if args and ((x := args[0]).ndim == 4 or (geometry.is_linear and x.ndim > 1)):
            _, height, width, _ = geometry.to_nhwc(x).shape
            target = TargetLayer(path, geometry, tuple(x.shape), (height, width), x.stride(-1) != 1)
        self.layer_nodes.append(self._connect_inputs(_Node("layer", target), args))

    def exit_layer(self, _layer: nn.Module, _args: Any, output: Tensor) -> None:
        self._is_inside_layer = False
        self._producers[id(output)] = self.layer_nodes[-1], output

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs, name = list(_iter_tensors(result)), getattr(func, "__name__", "").strip("_")
        if not self._is_inside_layer and (outputs or name == "setitem"):
            node = self._connect_inputs(_Node(name), (args, kwargs))
            self._producers |= {id(output): (node, output) for output in outputs}
        return result

    def _connect_inputs(self, node: _Node, arguments: object) -> _Node:
        for tensor in _iter_tensors(arguments):
            if id(tensor) in self._producers:
                self._producers[id(tensor)][0].users.append(node)
        return node


def _iter_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(item)
