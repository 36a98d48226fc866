"""Finding the target layer of CAM and Grad-CAM: the last feature grid that the class scores depend on.

That is the final feature map of a CNN, Swin or pooled ViT. A ViT that classifies from its class token
ignores its final patch tokens, so there it is the input of the last attention.
"""

import difflib
import weakref
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seewhy.errors import NoFeatureGridError
from seewhy.saliency.layouts import Layout, infer_layout
from seewhy.saliency.models import compute_gradients, compute_scores, read_scores
from seewhy.utils.modules import thread_local_hook

# A module with such a child is an attention. The per-head tensors inside it only resemble feature maps.
_KEY_PROJECTIONS = {"qkv", "kv", "k", "wk", "k_proj", "key", "to_qkv", "to_kv", "to_k"}
# Classes of PyTorch, timm and torchvision that process each token independently.
_TOKENWISE_CLASSES = {"Linear", "LayerNorm", "Mlp", "GluMlp", "SwiGLU", "MLPBlock"}


@dataclass
class TargetLayer:
    """A layer's name in the model, the layout of its output, and which shortcuts the forward pass may take."""

    name: str
    layout: Layout
    prefix_only_modules: tuple[str, ...] = ()  # later modules whose patch tokens are never read
    can_defer_autograd: bool = True  # autograd may stay off until this layer has run


@dataclass
class _Activation:
    name: str
    layout: Layout
    features: Tensor
    is_eligible: bool  # may be selected without being named
    is_connected: bool = False  # the scores were computed from it
    has_gradient: bool = False  # the gradient is nonzero at some position


_cache: weakref.WeakKeyDictionary[nn.Module, tuple[Hashable, TargetLayer]] = weakref.WeakKeyDictionary()


def get_layer_name(model: nn.Module, layer: str | nn.Module) -> str:
    """Return the canonical name of `layer`, which is a submodule of `model` or the name of one."""
    if not isinstance(layer, str | nn.Module):
        raise TypeError(f"layer is a {type(layer).__name__}; pass one submodule of the model, or its name")
    modules = dict(model.named_modules(remove_duplicate=False))
    requested = layer if isinstance(layer, nn.Module) else modules.get(layer)
    for name, module in modules.items():
        if module is requested:
            return name
    if isinstance(layer, nn.Module):
        raise ValueError(f"layer {type(layer).__name__} is not in the model; pass one of its submodules")
    suggestions = difflib.get_close_matches(layer, modules) or [name for name, _ in model.named_children()]
    raise ValueError(f"the model has no layer {layer!r}; try one of {', '.join(suggestions)}")


def find_target_layer(model: nn.Module, image: Tensor, name: str | None, *, use_cache: bool) -> TargetLayer:
    """Return the layer called `name`, or else the last one that the scores of a (1, C, H, W) `image` depend on.

    The result is cached until the image size, `name` or any submodule changes.
    """
    key = (name, image.shape, tuple(map(weakref.ref, model.modules())))
    if use_cache and (entry := _cache.get(model)) and entry[0] == key:
        return entry[1]
    _cache.pop(model, None)
    activations = _trace_activations(model, image)
    connected = [activation for activation in activations if activation.is_connected]
    eligible = [activation for activation in connected if activation.is_eligible]
    candidates = eligible if name is None else [item for item in connected if item.name == name]
    if not candidates and not eligible:
        raise NoFeatureGridError(
            "the model has no feature grid that its scores have a gradient for; if its forward "
            "uses no_grad or detach, remove that, or else use rise or occlusion"
        )
    if not candidates:
        raise ValueError(
            f"layer {name!r} returns no feature grid that the scores depend on; name one that returns "
            "(N, C, h, w), (N, h, w, C) or (N, tokens, C), or omit layer"
        )
    if target := next((item for item in reversed(candidates) if item.has_gradient), None):
        layer = TargetLayer(target.name, target.layout, _find_prefix_only(model, target.layout, activations))
        _cache[model] = key, layer
        return layer
    if alternatives := [item.name for item in eligible if item.has_gradient]:
        raise ValueError(
            f"layer {name!r} has no gradient at any position, like the final patch tokens of a ViT that "
            f"reads its class token; name {alternatives[-1]!r} or a layer before it"
        )
    # All gradients are zero, as under a zero-initialized head. Training changes that, so do not cache it.
    return TargetLayer(candidates[-1].name, candidates[-1].layout)


def get_features(output: Any) -> Any:
    """Return the features in a module's `output`. Attention blocks often return them first in a tuple."""
    return output[0] if type(output) is tuple and output else output


def tap_features(output: Any) -> tuple[Tensor, Any]:
    """Return the features in `output` with `requires_grad` set, and the output that the model continues with.

    The model gets a copy, so that an in-place ReLU cannot overwrite the features.
    """
    features = get_features(output)
    with torch.enable_grad():  # the model may run a frozen backbone under no_grad
        features = features if features.requires_grad else features.detach().requires_grad_()
        copy = features.clone()
    return features, (copy, *output[1:]) if isinstance(output, tuple) else copy


def _trace_activations(model: nn.Module, image: Tensor) -> list[_Activation]:
    """Run `image` with a hook on every submodule, and return the feature grids in order of computation."""
    activations: list[_Activation] = []
    layouts: dict[int, tuple[Layout, Tensor]] = {}  # referencing the tensor prevents the reuse of its id
    ineligible = _find_ineligible_modules(model)

    def record_output(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        features = get_features(output)
        if not isinstance(features, Tensor) or not features.is_floating_point() or features.shape[:1] != (1,):
            return None
        latest = next((item.layout for item in reversed(activations) if item.is_eligible), None)
        incoming = layouts[id(inputs[0])][0] if inputs and id(inputs[0]) in layouts else None
        image_size = image.shape[2], image.shape[3]
        if not (layout := infer_layout(module, features.shape, image_size, latest=latest, incoming=incoming)):
            return None
        features, output = tap_features(output)
        activations.append(_Activation(name, layout, features, module not in ineligible))
        layouts[id(get_features(output))] = layout, get_features(output)
        return output

    # A model may cache functions of its weights in its first pass. With a graph, those would break `deepcopy`.
    with torch.no_grad():
        compute_scores(model, image)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module is not model:
                hooks.enter_context(thread_local_hook(module, partial(record_output, name)))
        scores = read_scores(model(image.clone()), 1)
    if activations and scores.requires_grad:
        weights = torch.linspace(1, 2, scores.shape[1])[None]  # unequal, as the classes' gradients may cancel
        gradients = compute_gradients(scores, weights, [activation.features for activation in activations])
        for activation, gradient in zip(activations, gradients, strict=True):
            activation.is_connected = gradient is not None
            activation.has_gradient = gradient is not None and bool(activation.layout.to_grid(gradient).any())
    return activations


def _find_ineligible_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that are selected only by name: adaptive pooling, and submodules of attentions."""
    modules: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d):
            modules.add(module)
        elif module is not model and any(name in _KEY_PROJECTIONS for name, _ in module.named_children()):
            modules.update(submodule for submodule in module.modules() if submodule is not module)
    return modules


def _find_prefix_only(model: nn.Module, layout: Layout, activations: list[_Activation]) -> tuple[str, ...]:
    """Return the names of the outermost token-wise modules whose patch tokens have no gradient."""
    call_counts = Counter(activation.name for activation in activations)
    names = [
        activation.name
        for activation in activations
        if activation.is_connected
        and not activation.has_gradient
        and activation.layout == layout
        and layout.kind == "tokens"
        and activation.features.shape[1] > layout.positions
        and call_counts[activation.name] == 1
        and type(model.get_submodule(activation.name)).__name__ in _TOKENWISE_CLASSES
    ]
    return tuple(name for name in names if not any(name.startswith(f"{parent}.") for parent in names))
