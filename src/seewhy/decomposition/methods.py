"""Each method on its own, for a layer or a model. All return a copy in evaluation mode with batch norms folded."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from seewhy.decomposition import tracing
from seewhy.decomposition.factored import Factored, replace_layer
from seewhy.decomposition.factorization import Decoupling
from seewhy.decomposition.geometry import DECOUPLING_ORDERS, Geometry, Scheme, Split, find_rank_for_speedup
from seewhy.decomposition.int8 import Int8
from seewhy.decomposition.quantization import quantize_in_place
from seewhy.decomposition.recipes import fold_batch_norms
from seewhy.decomposition.rewriter import Plan, Rewriter
from seewhy.decomposition.statistics import MAX_DIMENSION, collect_statistics, is_too_wide
from seewhy.decomposition.tracing import TargetLayer, find_skip_reasons, get_rewritable_paths
from seewhy.nn.checks import check_integer

type Layers = Collection[str] | None
type _Reasons = dict[str, str | None]  # see `find_skip_reasons`

# Truncation errors compound across layers: 0.99 changes 9% of ResNet-18's predictions, and 0.999 changes 7% of
# them in depthwise-first order.
_DEFAULT_ENERGY = 0.9999
_SKIP_REASONS_ATTRIBUTE = "_seewhy_left_alone"
_TOO_WIDE = f"it reads or writes more than {MAX_DIMENSION} values at a position"

logger = logging.getLogger(__name__)


@torch.inference_mode(False)
def decouple(
    model: nn.Module,
    *,
    rank: int | None = None,
    energy: float | None = None,
    order: Split = "pointwise-first",
    layers: Layers = None,
) -> nn.Module:
    """Replace convolutions by sums of pointwise and depthwise pairs. It needs no data.

    Args:
        rank: The number of pairs in each layer. At the kernel's area, 9 for 3x3, the result is exact.
        energy: Instead of `rank`, the fraction of the squared weights to retain. The default, 0.9999, preserves the
            predictions but usually adds operations.
        order: "pointwise-first" or "depthwise-first".
        layers: The paths of the layers to rewrite, or of modules that contain them. By default all.
    """
    if order not in DECOUPLING_ORDERS:
        raise ValueError(f"order is {order!r}; pass {' or '.join(map(repr, DECOUPLING_ORDERS))}")
    if rank is not None and energy is not None:
        raise ValueError(f"rank={rank} conflicts with energy={energy}; pass only one of them")
    rank = rank if rank is None else check_integer("rank", rank)
    energy = _check_fraction("energy", _DEFAULT_ENERGY if energy is None else energy)
    model = fold_batch_norms(model)
    reasons = _select_layers(model, layers, include_linear=False)
    for path in get_rewritable_paths(reasons):
        conv: Any = model.get_submodule(path)
        if (geometry := Geometry.from_layer(conv)).kernel_area == 1:
            reasons[path] = "its kernel is 1x1"
            continue
        decoupling = Decoupling(conv.weight, order)
        layer_rank = decoupling.find_rank(energy) if rank is None else min(rank, decoupling.full_rank)
        stages = Scheme(order, (layer_rank,)).split_geometry(geometry)
        parameters = decoupling.compute_parameters(layer_rank, conv.bias)
        replace_layer(conv, Factored.from_parameters(stages, parameters))
    return _store_skip_reasons(model, reasons)


def decompose_spatial(
    model: nn.Module, images: Tensor, *, rank: int | None = None, speedup: float = 3, layers: Layers = None
) -> nn.Module:
    """Replace each k x k convolution by a k x 1 and a 1 x k convolution, refitted on `images`.

    Args:
        images: A few hundred of the model's inputs.
        rank: The number of channels between the two. By default, as many as leave 1 / `speedup` of the operations.
        layers: As in `decouple`.
    """
    return _decompose_layers(model, images, "spatial", rank, speedup, layers)


def decompose_channels(
    model: nn.Module, images: Tensor, *, rank: int | None = None, speedup: float = 2, layers: Layers = None
) -> nn.Module:
    """Replace each convolution or linear layer by one with `rank` outputs and a 1 x 1 layer that expands them.

    The arguments are those of `decompose_spatial`.
    """
    return _decompose_layers(model, images, "channel", rank, speedup, layers)


@torch.inference_mode(False)
def prune_channels(model: nn.Module, images: Tensor, *, keep: float = 0.7, layers: Layers = None) -> nn.Module:
    """Remove input channels of each layer, with the filters that produce them, and refit it on `images`.

    Only channels that pass from one layer to exactly one other, through activations and pooling, can be removed.

    Args:
        keep: The fraction of the channels to retain.
        layers: As in `decouple`; these are the layers that consume the channels.
    """
    _check_fraction("keep", keep)
    model = fold_batch_norms(model)
    reasons, in_channels = _select_layers(model, layers), {}
    targets = _trace_targets(model, images, reasons, get_rewritable_paths(find_skip_reasons(model)))
    for path in get_rewritable_paths(reasons):
        if (producer := targets[path].producer) is None:
            reasons[path] = "its input does not come from a single layer, or has other consumers"
        elif is_too_wide(targets[path]) or is_too_wide(targets[producer]):
            reasons[path] = _TOO_WIDE
        else:
            in_channels[path] = max(round(keep * targets[path].geometry.in_channels), 1)
    return _store_skip_reasons(_apply_plan(model, images, targets, Plan(in_channels=in_channels)), reasons)


@torch.inference_mode(False)
def quantize(model: nn.Module, images: Tensor, *, layers: Layers = None) -> nn.Module:
    """Make convolutions and linear layers compute in int8, with input ranges calibrated on `images`."""
    model = fold_batch_norms(model)
    reasons = _select_layers(model, layers)
    for path in get_rewritable_paths(reasons):
        if not Int8.is_supported(Geometry.from_layer(model.get_submodule(path))):
            reasons[path] = "its padding is not symmetric zero padding"
    _trace_targets(model, images, reasons, get_rewritable_paths(reasons))
    quantize_in_place(model, images, get_rewritable_paths(reasons))
    return _store_skip_reasons(model, reasons)


def left_alone(model: nn.Module) -> dict[str, str]:
    """Return the reason for each layer that the method which returned `model` skipped, by path."""
    return dict(vars(model).get(_SKIP_REASONS_ATTRIBUTE, {}))


@torch.inference_mode(False)
def _decompose_layers(
    model: nn.Module, images: Tensor, split: Split, rank: int | None, speedup: float, layers: Layers
) -> nn.Module:
    if not speedup >= 1:
        raise ValueError(f"speedup is {speedup}; pass 1 or more")
    rank = rank if rank is None else check_integer("rank", rank)
    model = fold_batch_norms(model)
    reasons, schemes = _select_layers(model, layers, include_linear=split == "channel"), {}
    targets = _trace_targets(model, images, reasons, get_rewritable_paths(reasons))
    for path in get_rewritable_paths(reasons):
        geometry = targets[path].geometry
        if split == "spatial" and min(geometry.kernel_size) == 1:
            reasons[path] = "its kernel is one pixel high or wide"
        elif is_too_wide(targets[path]):
            reasons[path] = _TOO_WIDE
        else:
            layer_rank = rank or find_rank_for_speedup(geometry, targets[path].input_size, split, speedup)
            schemes[path] = Scheme(split, (min(layer_rank, geometry.compute_full_rank(split)),))
    return _store_skip_reasons(_apply_plan(model, images, targets, Plan(schemes)), reasons)


def _apply_plan(model: nn.Module, images: Tensor, targets: dict[str, TargetLayer], plan: Plan) -> nn.Module:
    paths = plan.refitted_paths | {targets[path].producer for path in plan.in_channels}
    statistics = collect_statistics(model, images, [targets[path] for path in targets if path in paths])
    return Rewriter(model, images, statistics).apply_plan(plan)


def _select_layers(model: nn.Module, layers: Layers, *, include_linear: bool = True) -> _Reasons:
    """Return the entries of `find_skip_reasons` that are at or under the paths `layers`."""
    reasons = find_skip_reasons(model)
    if layers is not None:
        prefixes = tuple(f"{name}." for name in ([layers] if isinstance(layers, str) else layers))
        reasons = {path: reason for path, reason in reasons.items() if f"{path}.".startswith(prefixes)}
        for prefix in prefixes:
            if not any(f"{path}.".startswith(prefix) for path in reasons):
                raise ValueError(f"layers: the model has no convolution or linear layer at {prefix[:-1]!r}")
    excluded_types = () if include_linear else nn.Linear
    return {path: reasons[path] for path in reasons if not isinstance(model.get_submodule(path), excluded_types)}


def _trace_targets(model: nn.Module, images: Tensor, reasons: _Reasons, paths: list[str]) -> dict[str, TargetLayer]:
    """Trace `paths`, and add to `reasons` the classifier head and the layers that do not run exactly once."""
    if not isinstance(images, Tensor) or images.ndim < 2 or not len(images) or not images.isfinite().all():
        raise ValueError("images must be a non-empty batch of the model's inputs, without NaN or infinity")
    targets = tracing.trace_layers(model, images[:1], paths)
    reasons |= {path: tracing.NOT_CALLED_ONCE for path in get_rewritable_paths(reasons) if path not in targets}
    head = next(reversed(targets.values()), None)
    if head and head.path and head.geometry.is_linear and head.position_count == 1 and head.path in reasons:
        reasons[head.path] = "it makes the class scores"
    return targets


def _store_skip_reasons(model: nn.Module, reasons: _Reasons) -> nn.Module:
    setattr(model, _SKIP_REASONS_ATTRIBUTE, {path: reason for path, reason in reasons.items() if reason})
    for path, reason in left_alone(model).items():
        logger.info("Skipped %s: %s.", path or "the layer", reason)
    return model


def _check_fraction(name: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name} is {value}; pass a fraction above 0 and up to 1")
    return value
