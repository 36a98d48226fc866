"""Batch norm folding, and recipes: JSON descriptions from which a rewritten architecture is rebuilt.

    {"folded": {"conv1": "bn1"}, "layers": {"conv1": {"branches": [[STAGE, STAGE]], "channels_last": false}}}

A stage has "branches" of its own, or else a `Geometry` with "bias" if it is float or "signed" if it is int8.
Recipes are stored in users' model directories, so their keys must never change.
"""

from dataclasses import fields
from typing import Any

import torch
from torch import nn

from seewhy.decomposition.factored import Factored, copy_with_shared_weights, replace_layer
from seewhy.decomposition.geometry import Geometry
from seewhy.decomposition.int8 import Int8
from seewhy.nn.copying import copy_model
from seewhy.nn.dataflow import Dataflow
from seewhy.nn.inference import fold_norm

_FOLDED_ATTRIBUTE = "_seewhy_folded"
_RENAMED_FIELDS = {"in_channels": "inputs", "out_channels": "outputs", "kernel_size": "kernel", "is_linear": "linear"}
_GEOMETRY_FIELDS = {_RENAMED_FIELDS.get(field.name, field.name): field for field in fields(Geometry)}  # by stored key


def fold_batch_norms[Model: nn.Module](model: Model, *, share_weights: bool = False) -> Model:
    """Return a copy in evaluation mode, with each batch norm folded into the convolution that feeds only it.

    With `share_weights`, the unchanged parameters belong to both models.
    """
    model = (copy_with_shared_weights if share_weights else copy_model)(model).eval()
    paths = {module: path for path, module in model.named_modules()}
    _fold_pairs(model, {paths[conv]: paths[norm] for conv, norm in Dataflow(model).iter_foldable_pairs()})
    return model


def is_rewritten(model: nn.Module) -> bool:
    """Return whether any layer of `model` is split, pruned, quantized or folded."""
    return any(isinstance(layer, Factored) or vars(layer).get(_FOLDED_ATTRIBUTE) for layer in model.modules())


def is_quantized(model: nn.Module) -> bool:
    """Return whether any layer of `model` computes in int8."""
    return any(isinstance(layer, Int8) for layer in model.modules())


def recipe(model: nn.Module) -> dict[str, Any]:
    """Return how `model` differs from its original architecture, in JSON types; empty if it does not."""
    layers: dict[str, Any] = {}
    for path, layer in model.named_modules():
        prefixes = (f"{outer_path}.branches.".lstrip(".") for outer_path in layers)
        if isinstance(layer, Factored) and not path.startswith(tuple(prefixes)):
            layers[path] = _encode_stage(layer)
    folded = dict(vars(model).get(_FOLDED_ATTRIBUTE, {}))
    return {"folded": folded, "layers": layers} if folded or layers else {}


def replay[Model: nn.Module](model: Model, recipe: dict[str, Any]) -> Model:
    """Return a copy of the original `model` with the layers of `recipe`, ready for `load_state_dict`."""
    model = copy_model(model)
    try:
        _fold_pairs(model, recipe.get("folded", {}))
        for path, values in recipe.get("layers", {}).items():
            replace_layer(model.get_submodule(path), _decode_stage(values))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the recipe is damaged, or is for another architecture ({error})") from error
    return model


@torch.no_grad()
def _fold_pairs(model: nn.Module, pairs: dict[str, str]) -> None:
    for conv_path, norm_path in pairs.items():
        conv = model.get_submodule(conv_path)
        requires_grad = conv.get_parameter("weight").requires_grad
        fold_norm(conv, model.get_submodule(norm_path))
        conv.requires_grad_(requires_grad)
    if pairs:
        setattr(model, _FOLDED_ATTRIBUTE, vars(model).get(_FOLDED_ATTRIBUTE, {}) | pairs)


def _encode_stage(stage: nn.Module) -> dict[str, Any]:
    if isinstance(stage, Factored):
        branches = [list(map(_encode_stage, branch)) for branch in stage.branches]
        return {"branches": branches, "channels_last": stage.channels_last}
    geometry, values = stage.geometry if isinstance(stage, Int8) else Geometry.from_layer(stage), {}
    for key, field in _GEOMETRY_FIELDS.items():
        if (value := getattr(geometry, field.name)) != field.default:
            values[key] = list(value) if isinstance(value, tuple) else value
    return values | ({"signed": stage.signed} if isinstance(stage, Int8) else {"bias": stage.bias is not None})


def _decode_stage(values: dict[str, Any]) -> Any:
    if "branches" in values:
        branches = [map(_decode_stage, branch) for branch in values["branches"]]
        return Factored(branches, channels_last=values["channels_last"])
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    signed, has_bias = values.pop("signed", None), values.pop("bias", False)
    geometry = Geometry(**{_GEOMETRY_FIELDS[key].name: value for key, value in values.items()})
    if signed is not None:
        return Int8(geometry, signed=signed)
    return geometry.build_layer(bias=torch.zeros(geometry.out_channels) if has_bias else None)
