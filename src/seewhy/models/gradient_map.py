"""The localization map of a network with stages, from one gradient through its last stage."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seewhy.localization.maps import localize_from_gradient
from seewhy.nn.call_tree import trace_calls
from seewhy.nn.insertion_points import find_stage_ends
from seewhy.saliency.layers import get_features, tap_features
from seewhy.saliency.layouts import Layout, infer_layout
from seewhy.utils.modules import thread_local_hook


class Stage(NamedTuple):
    path: str
    channels: int


def find_stages(module: Any, example: Tensor | None) -> list[Stage]:
    """Return the last three stages, or none; with fewer than three, the first repeats.

    They are traced on `example` if it is given, and otherwise read from timm's `feature_info`.
    """
    if example is None:
        info = getattr(module, "feature_info", [])
        stages = [Stage(info[index]["module"], info[index]["num_chs"]) for index in range(len(info))]
    else:
        calls = find_stage_ends(trace_calls(module, example))
        stages = [Stage(call.path, call.output[1]) for call in calls if call.output]
    paths = {path for path, _ in module.named_modules(remove_duplicate=False)}
    stages = [stage for stage in stages[-4:] if stage.path and stage.path in paths]
    return (stages[:1] * 2 + stages)[-3:]


@contextmanager
def tap_stages(module: nn.Module, stages: Sequence[Stage]) -> Iterator[list[Any]]:
    """Yield a list that collects this thread's outputs of `stages`. Autograd is on from the second stage on."""
    outputs: list[Any] = [None] * len(stages)
    layers = [module.get_submodule(stage.path) for stage in stages]

    def record_output(layer: nn.Module, _inputs: object, output: Any) -> Any:
        if not isinstance(features := get_features(output), Tensor):
            return None
        if layer in layers[1:]:
            torch.set_grad_enabled(True)
            features, output = tap_features(output)
        outputs[:] = [features if other is layer else old for other, old in zip(layers, outputs, strict=True)]
        return output

    with ExitStack() as hooks, torch.no_grad():
        for layer in set(layers):
            hooks.enter_context(thread_local_hook(layer, record_output))
        yield outputs


def compute_gradient_map(
    module: nn.Module, stages: Sequence[Stage], outputs: Sequence[Any], margin: Tensor, images: Tensor
) -> Tensor | None:
    """Return the (N, h, w) map for the gradient of `margin`; None if the `outputs` are no grids or have none."""
    channels = [stages[0].channels, stages[1].channels, getattr(module, "num_features", stages[2].channels)]
    layouts = [
        layout
        for output, count in zip(outputs, channels, strict=True)
        if (layout := _find_layout(module, output, count, images))
    ]
    if not margin.requires_grad or len(layouts) < len(outputs):
        return None
    middle_gradient, last_gradient = torch.autograd.grad(margin, outputs[1:], allow_unused=True)
    if middle_gradient is None or last_gradient is None:
        return None
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        fine, middle, last = (layout.to_grid(output.detach()) for layout, output in zip(layouts, outputs, strict=True))
        # Class and register tokens count too, for a head that reads nothing else.
        is_tokens = layouts[2].kind == "tokens"
        weights = last_gradient.sum(1) if is_tokens else layouts[2].to_grid(last_gradient).sum((2, 3))
        attribution = torch.einsum("nchw,nc->nhw", last.float(), weights.float())
        return localize_from_gradient(attribution, layouts[1].to_grid(middle_gradient), middle, fine)


def _find_layout(module: nn.Module, output: Any, channels: int, images: Tensor) -> Layout | None:
    if not isinstance(output, Tensor):
        return None
    if output.ndim == 4 and output.shape[1] == channels and getattr(module, "output_fmt", "") != "NHWC":
        return Layout("channels-first", output.shape[2], output.shape[3])
    return infer_layout(module, output.shape, (images.shape[2], images.shape[3]), latest=None, incoming=None)
