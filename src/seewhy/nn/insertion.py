"""Insertion of layers into a trained model, and the recipes that record and replay it.

A recipe is a JSON-compatible list of steps:

    {"layer": "se", "at": {"layer1.0.se": 64, "layer1.1.se": 64}, "options": {"reduction": 16}}

`at` maps each module path to the new layer's input channel count, and `options` is complete. Replaying therefore
needs no forward pass, and depends on neither the default insertion points nor the default options.
"""

import copy
import difflib
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import chain, groupby
from typing import Annotated, Any

import msgspec
from torch import Tensor, nn

from .attach import AFTER, attach_layer, replace_module
from .call_tree import Call, trace_calls
from .copying import copy_model
from .registry import LAYERS, LayerSpec, get_canonical_name

_RECIPE_ATTRIBUTE = "_seewhy_recipe"


class NoInsertionPointError(ValueError):
    """The model has no default insertion point for the layer. The message's first sentence is self-contained."""


class _Step(msgspec.Struct, forbid_unknown_fields=True):
    layer: str
    at: Annotated[dict[str, Annotated[int, msgspec.Meta(gt=0)]], msgspec.Meta(min_length=1)]
    options: dict[str, Any]


def insert[Model: nn.Module](
    model: Model, name: str, *, at: str | Sequence[str] | None = None, example: Tensor | None = None, **options: Any
) -> Model:
    """Return a copy of `model`, which takes (N, C, H, W) images, with the layer `name` of `LAYERS` inserted.

    Trained weights keep their values and keys. Attention, "sk" and "boundary" start as the identity, and erasing
    layers act in training only. "lcn" keeps the norms' affine parameters but not their statistics, so it changes
    the outputs and needs training. `recipe` returns the record of the insertion.

    Args:
        at: Paths as in `model.named_modules()`; `*` matches within one name, as in "layer4.*". "sk", "boundary"
            and "lcn" replace these modules, "hide_and_seek" precedes them, and the other layers follow them.
            The default is the paper's insertion points; `NoInsertionPointError` is raised if there are none.
        example: The batch for the forward pass that is traced; by default a zero image of a common size.
        **options: The layer's own options, such as `reduction=8`.
    """
    name = get_canonical_name(name)
    spec, model = LAYERS[name], copy_model(model)
    root = trace_calls(model, example)
    calls = {call.path: call for call in spec.find_points(root)}
    if at is not None:
        # The default points include the empty `se` slots of timm's blocks. Recipes name them, so callers may too.
        calls |= {call.path: call for call in root.iter_calls()}
        calls = _match_calls(calls, [at] if isinstance(at, str) else list(at), type(model).__name__)
    elif not calls:
        raise NoInsertionPointError(
            f"{type(model).__name__} has no insertion point for {name}, which needs {spec.requirement}. "
            "Use a convolutional network, or name modules with at="
        )
    defaults = spec.get_paper_options(root, len(calls)) if at is None else [{}] * len(calls)
    points = zip(calls.values(), defaults, strict=True)
    for step_options, group in groupby(points, key=lambda point: point[1] | options):
        channels = {call.path: _get_channels(call, spec) for call, _ in group}
        _apply_step(model, _Step(name, channels, step_options))
    return model


def recipe(model: nn.Module) -> list[dict[str, Any]]:
    """Return the JSON-compatible steps that `insert` applied to `model`; empty if there were none."""
    return copy.deepcopy(vars(model).get(_RECIPE_ATTRIBUTE, []))


def replay[Model: nn.Module](model: Model, recipe: list[dict[str, Any]]) -> Model:
    """Return a copy of `model` with the layers of `recipe`, into which the saved state dict loads strictly."""
    if not isinstance(recipe, list | tuple):
        raise ValueError(f"a recipe is a list of steps, not {recipe!r}")
    model = copy_model(model)
    for number, step in enumerate(recipe, start=1):
        try:
            _apply_step(model, msgspec.convert(step, _Step))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"step {number} of the recipe: {error}") from error
    return model


def _match_calls(calls: dict[str, Call], patterns: list[str], model_name: str) -> dict[str, Call]:
    if not patterns or not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ValueError(f"at must be one or more module paths, such as 'layer3', not {patterns!r}")
    matches: dict[str, Call] = {}
    for pattern in patterns:
        paths = [p for p in calls if p and fnmatchcase(p, pattern) and p.count(".") == pattern.count(".")]
        if not paths:
            similar = " or ".join(map(repr, difflib.get_close_matches(pattern, calls, cutoff=0.4)))
            hint = f"did you mean {similar}?" if similar else "see model.named_modules()"
            raise ValueError(f"{model_name} runs no module {pattern!r}; {hint}")
        matches |= {path: calls[path] for path in paths}
    return matches


def _get_channels(call: Call, spec: LayerSpec) -> int:
    """Return the input channel count of a layer at `call`. Raises ValueError if the layer cannot go there."""
    if not call.is_unique and not spec.convert:
        raise ValueError(f"{call.path!r} runs more than once in a forward pass; name a module that runs once")
    follows_host = not spec.convert and spec.position == AFTER
    action, shape = ("return", call.output) if follows_host else ("take", call.input)
    if shape is None:
        raise ValueError(f"{call.path!r} does not {action} (N, C, H, W) features; name a module that does")
    return shape[1]


def _apply_step(model: nn.Module, step: _Step) -> None:
    """Apply `step` to `model` in place, and append it to the model's recipe."""
    name, previous_steps = get_canonical_name(step.layer), recipe(model)
    spec, options = LAYERS[name], _complete_options(name, step.options)
    for path, channels in step.at.items():
        host = _get_host(model, path, creates_slot=not spec.convert)
        try:
            layer = spec.build_layer(host, channels, options)
        except ValueError as error:
            raise ValueError(f"cannot insert {name} at {path!r}: {error}") from error
        parameters = chain(host.parameters(), model.parameters())
        weight = next((parameter for parameter in parameters if parameter.is_floating_point()), None)
        (layer if weight is None else layer.to(weight.device, weight.dtype)).train(host.training)
        if spec.convert:
            replace_module(host, layer)
        else:
            attach_layer(host, name, layer, spec.position)
    setattr(model, _RECIPE_ATTRIBUTE, [*previous_steps, {"layer": name, "at": step.at, "options": options}])


def _complete_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with all defaults filled in, as they will be after a JSON round trip."""
    defaults = LAYERS[name].options
    if unknown := [option for option in options if option not in defaults]:
        raise ValueError(f"{name} has no option {unknown[0]!r}; it takes {', '.join(defaults) or 'none'}")
    try:
        return json.loads(json.dumps(defaults | options, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError(f"options must be plain numbers, strings or lists, not {options!r}") from None


def _get_host(model: nn.Module, path: str, *, creates_slot: bool) -> nn.Module:
    """Return the module at `path`. With `creates_slot`, an empty `se` slot of a timm block is filled first."""
    parent_path, _, name = path.rpartition(".")
    try:
        parent = model.get_submodule(parent_path)
        if creates_slot and name == "se" and parent.se is None:
            parent.se = nn.Sequential().train(parent.training)
        return model.get_submodule(path)
    except AttributeError:
        message = f"{type(model).__name__} has no module {path!r}; the recipe is for another architecture"
        raise ValueError(message) from None
