"""CAM (Zhou et al. 2016) and Grad-CAM (Selvaraju et al. 2017): one forward pass, and a gradient of the head.

Other threads may run the model at the same time, so hooks act only on the thread that registered them,
and the graph is limited with the thread-local grad mode rather than with `requires_grad` of the weights.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.errors import NonFiniteError
from seewhy.saliency.arguments import Targets, check_images, check_targets, resolve_batch_size, resolve_targets
from seewhy.saliency.layers import TargetLayer, find_target_layer, get_layer_name, tap_features
from seewhy.saliency.models import compute_gradients, compute_scores
from seewhy.utils.modules import eval_mode, move_to_model, thread_local_hook

type _Formula = Callable[[Tensor, Tensor], Tensor]  # (N, C, h, w) features and their gradient to an (N, h, w) map

# Matched by name, to include the classes of timm and torchvision but not those with a built-in activation.
_NORM_CLASSES = {f"{kind}Norm{variant}" for kind in ("Layer", "RMS", "Rms") for variant in ("", "2d", "Fp32", "2dFp32")}


def cam(
    model: nn.Module,
    images: Tensor,
    targets: Targets = None,
    *,
    layer: str | nn.Module | None = None,
    hold_norms: bool = True,
    batch_size: int | None = None,
) -> Tensor:
    """Return class activation maps: the features at each position, multiplied by the weights of the head.

    Values are signed and in logit units. Under average pooling and a linear layer this is the paper's map,
    whose mean is the logit minus its bias. Any other head has no fixed weights, so its gradient at each
    position replaces them. `seewhy.saliency` describes the common arguments and the shape of the maps.

    Args:
        layer: The target layer or its name. By default, the last feature grid that the scores depend on.
            A model without one raises `NoFeatureGridError`.
        hold_norms: Treat the divisors of later layer norms as constants. Otherwise the attributions of a
            ViT, Swin or ConvNeXt sum to zero.
    """
    return _compute_maps(_weight_positions, model, images, targets, layer, hold_norms, batch_size)


def grad_cam(
    model: nn.Module,
    images: Tensor,
    targets: Targets = None,
    *,
    layer: str | nn.Module | None = None,
    hold_norms: bool | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Return Grad-CAM maps: the ReLU of the features, weighted by the mean gradient of their channel.

    Values are not rescaled. The arguments are those of `cam`, but the default is the true gradient, as in the
    paper. `hold_norms` defaults to true only if `layer` is omitted and the target layer returns tokens: the
    paper does not cover that case, and the true gradient often misses the object.
    """
    return _compute_maps(_weight_channels, model, images, targets, layer, hold_norms, batch_size)


def _weight_positions(features: Tensor, gradient: Tensor) -> Tensor:
    return (features * gradient).sum(1) * features.shape[2:].numel()


def _weight_channels(features: Tensor, gradient: Tensor) -> Tensor:
    return (features * gradient.mean((2, 3), keepdim=True)).sum(1).relu()


class _StaleLayerError(RuntimeError):
    """The model's computation has changed since its target layer was found."""


def _compute_maps(
    formula: _Formula,
    model: nn.Module,
    images: Tensor,
    targets: Targets,
    layer: str | nn.Module | None,
    hold_norms: bool | None,
    batch_size: int | None,
) -> Tensor:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nn.Module, or use rise or occlusion")
    images = check_images(images)
    targets = check_targets(targets, len(images))
    name = None if layer is None else get_layer_name(model, layer)
    with eval_mode(model), torch.inference_mode(False), torch.enable_grad():
        if any(parameter.is_inference() for parameter in model.parameters()):
            model = copy.deepcopy(model)  # autograd cannot save tensors that were created in inference mode
        first_image = move_to_model(images[:1], model)
        batch_size = resolve_batch_size(batch_size, first_image)
        target_layer = find_target_layer(model, first_image, name, use_cache=True)
        if hold_norms is None:
            hold_norms = name is None and target_layer.layout.kind == "tokens"
        chunks = []
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size].to(first_image)
            classes = None if targets is None else targets[start : start + batch_size]
            try:
                chunks.append(_compute_coarse_maps(formula, model, target_layer, hold_norms, batch, classes))
            except _StaleLayerError:
                target_layer = find_target_layer(model, batch[:1], name, use_cache=False)
                target_layer = replace(target_layer, prefix_only_modules=())
                chunks.append(_compute_coarse_maps(formula, model, target_layer, hold_norms, batch, classes))
    maps = F.interpolate(torch.cat(chunks).to(images.device), images.shape[2:], mode="bilinear")
    if not all(chunk.isfinite().all() for chunk in chunks):
        raise NonFiniteError(f"layer {target_layer.name!r} gave NaN or infinity; run the model in float32")
    return maps if targets is not None and targets.ndim == 2 else maps[:, 0]


def _compute_coarse_maps(
    formula: _Formula, model: nn.Module, layer: TargetLayer, hold_norms: bool, images: Tensor, targets: Tensor | None
) -> Tensor:
    """Return (N, T, h, w) maps at the resolution of the target layer."""
    scores, features, placeholders = _run_with_hooks(model, layer, hold_norms, images)
    grid = layer.layout.to_grid(features.detach()).float()
    maps = []
    for classes in resolve_targets(targets, scores).reshape(len(images), -1).T:
        weights = F.one_hot(classes, scores.shape[1])
        gradient, *patch_gradients = compute_gradients(scores, weights, [features, *placeholders])
        if gradient is None or any(values is not None and values.any() for values in patch_gradients):
            raise _StaleLayerError(f"the scores no longer depend on layer {layer.name!r} as they did")
        maps.append(formula(grid, layer.layout.to_grid(gradient).float()))
    return torch.stack(maps, dim=1)


def _run_with_hooks(
    model: nn.Module, layer: TargetLayer, hold_norms: bool, images: Tensor
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the (N, K) scores, the target layer's features, and the placeholders of skipped patch tokens."""
    outputs: list[Tensor] = []
    placeholders: list[Tensor] = []
    defer_autograd, num_patches = layer.can_defer_autograd, layer.layout.positions

    def record_features(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        if defer_autograd:
            torch.set_grad_enabled(True)
        features, output = tap_features(output)
        outputs[:] = [features]  # if the module runs twice, its last call counts
        return output

    def pad_patches(_module: nn.Module, _inputs: Any, prefix: Tensor) -> Tensor:
        placeholders.append(prefix.new_zeros(len(prefix), num_patches, prefix.shape[2], requires_grad=True))
        return torch.cat([prefix, placeholders[-1]], dim=1)

    with ExitStack() as hooks, torch.set_grad_enabled(not defer_autograd):
        hooks.enter_context(thread_local_hook(model.get_submodule(layer.name), record_features))
        for module in model.modules() if hold_norms else ():  # before `pad_patches`, to see unpadded outputs
            if type(module).__name__ in _NORM_CLASSES and hasattr(module, "normalized_shape"):
                hooks.enter_context(thread_local_hook(module, _detach_divisor))
        # Running the layers after a ViT's last attention on the prefix tokens alone saves about what the
        # gradient of that attention costs. The scores are unchanged while the placeholders have no gradient.
        for module in map(model.get_submodule, layer.prefix_only_modules):
            hooks.enter_context(thread_local_hook(module, lambda _, inputs: inputs[0][:, :-num_patches], pre=True))
            hooks.enter_context(thread_local_hook(module, pad_patches))
        scores = compute_scores(model, images)
        is_graph_complete = torch.is_grad_enabled()
    if not outputs:
        raise _StaleLayerError(f"layer {layer.name!r} did not run on the calling thread")
    if defer_autograd and not is_graph_complete:
        # The layer is inside the model's own `no_grad` or `enable_grad` block, whose exit undid the switch.
        layer.can_defer_autograd = False
        return _run_with_hooks(model, layer, hold_norms, images)
    return scores, outputs[0], placeholders


def _detach_divisor(norm: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Return the `output` of a layer norm or RMS norm, with the gradient that a constant divisor would give.

    A norm is invariant to the scale of its input, so the true attributions sum to zero, and the most
    discriminative regions come out negative. With a constant divisor the norm is linear.
    """
    if not inputs or not inputs[0].requires_grad:
        return output
    class_name, values = type(norm).__name__, inputs[0].float()
    dims = (1,) if "2d" in class_name else tuple(range(-len(norm.normalized_shape), 0))
    if class_name.startswith("Layer"):
        values = values - values.mean(dims, keepdim=True)
    variance = values.square().mean(dims, keepdim=True) + (norm.eps or torch.finfo(torch.float32).eps)
    scaled = output
    if getattr(norm, "bias", None) is not None:
        scaled = output - (norm.bias[:, None, None] if "2d" in class_name else norm.bias)
    # This adds exactly zero, with a gradient that cancels the one through the divisor.
    return output + (scaled.detach() * (variance / variance.detach()).log() / 2).to(output.dtype)
