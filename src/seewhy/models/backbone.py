"""Backbones: one class for each family of modules, which turns normalized images into `Features`."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from seewhy.errors import ModelError, summarize_exception
from seewhy.models.attention_map import BLOCK_COUNT, compute_attention_maps
from seewhy.models.features import Features
from seewhy.models.gradient_map import Stage, compute_gradient_map, find_stages, tap_stages
from seewhy.models.output_layers import OutputLayers, expand_binary_logits, find_output_layers, is_linear, record_calls
from seewhy.models.runtime import is_out_of_memory
from seewhy.saliency.models import read_scores
from seewhy.utils.modules import eval_mode, has_hooks, move_to_model


class Localization(NamedTuple):
    """The features of a forward pass, with the (N, h, w) maps of the same pass; None if there is no map."""

    features: Features
    score_map: Tensor | None = None
    attribution_map: Tensor | None = None


class Backbone(nn.Module):
    """Any module that maps (N, C, H, W) images to class scores. `create_backbone` chooses the subclass.

    The features are the input of the module's last linear layer. An arbitrary module offers no way to read
    that input but a hook, which lasts for one call and ignores other threads.
    """

    def __init__(self, output_layers: OutputLayers, input_shape: tuple[int, int, int], scores: Tensor) -> None:
        super().__init__()
        self.module: Any = output_layers.module
        self.output_layers, self.input_shape = output_layers, input_shape
        self.num_classes = max(scores.shape[1], 2)
        is_distribution = bool((scores >= 0).all() and (scores.sum() - 1).abs() < 1e-4)
        self._returns_probabilities = not output_layers and scores.shape[1] > 1 and is_distribution
        self.training = False  # only the module's own mode matters

    @property
    def feature_size(self) -> int:
        """The length of `Features.pooled`."""
        return self.output_layers.get_parameters()[0].shape[1] if self.output_layers else self.num_classes

    def forward(self, images: Tensor, layers: Sequence[int] = ()) -> Features:
        """Return the features of `images`, with a patch grid for each of the block indices in `layers`."""
        if layers:
            raise ModelError("this head reads patch features, which need a timm model; choose another model")
        return Features(self._run_to_output_layers(self.module, images, len(images)))

    def localize(
        self, images: Tensor, classify: Callable[[Features], Tensor], choose: Callable[[Tensor], Tensor]
    ) -> Localization:
        """Map the object of each image's class, in one forward pass and a backward pass through the last stage.

        Args:
            classify: Computes (N, K) logits from the features, which must have no patch grids.
            choose: Selects the (N,) classes from those logits.
        """
        if not self._stages:
            return Localization(self(images))
        with tap_stages(self.module, self._stages) as outputs:
            features = self(images)
            logits = classify(features)
            margin = (logits.gather(1, choose(logits).clone()[:, None]) - logits.mean(1, keepdim=True)).sum()
        if features.feature_map is not None:  # timm's last feature map may come after its last stage
            outputs[-1] = features.feature_map
        score_map = compute_gradient_map(self.module, self._stages, outputs, margin, images)
        return Localization(features.map_tensors(Tensor.detach), score_map)

    @cached_property
    def _stages(self) -> list[Stage]:
        example = move_to_model(torch.zeros(1, *self.input_shape), self.module)
        return find_stages(self.module, None if is_timm(self.module) else example)

    def _run_to_output_layers(self, function: Callable[[Any], Any], values: Any, image_count: int) -> Tensor:
        with record_calls(self.output_layers.layers) as calls:
            output = function(values)
        if self.output_layers:
            return self.output_layers.read_inputs(calls)
        scores = read_scores(output, image_count).float()
        return expand_binary_logits(scores.clamp(min=1e-30).log() if self._returns_probabilities else scores)


class TimmBackbone(Backbone):
    """A timm model whose forward pass is `forward_head(forward_features(images))`."""

    has_pre_logits = False  # whether `forward_head(pre_logits=True)` returns the input of the output layer

    def forward(self, images: Tensor, layers: Sequence[int] = ()) -> Features:
        if layers and hasattr(self.module, "forward_intermediates"):
            feature_map, grids = self.module.forward_intermediates(images, indices=list(layers))
        elif layers or has_hooks(self.module):  # only a call of the model itself runs its hooks
            return super().forward(images, layers)
        else:
            feature_map, grids = self.module.forward_features(images), []
        if self.has_pre_logits and not has_hooks(self.output_layers.layers[0]):
            pooled = self.module.forward_head(feature_map, pre_logits=True).float()
        else:
            pooled = self._run_to_output_layers(self.module.forward_head, feature_map, len(images))
        patch_grids = tuple(grid.float() for grid in grids)
        return Features(pooled, patch_grids, feature_map if isinstance(feature_map, Tensor) else None)


class VitBackbone(TimmBackbone):
    """A plain timm ViT whose one linear layer reads the class token."""

    def localize_by_attention(
        self, images: Tensor, classify: Callable[[Features], Tensor], choose: Callable[[Tensor], Tensor]
    ) -> Localization:
        """Map objects from the class token's attention, for a `classify` that applies the output layer."""
        blocks = list(self.module.blocks)[-BLOCK_COUNT:]
        # `forward_intermediates` returns only the blocks' outputs; recomputing qkv would add 7% more operations.
        with record_calls([block.attn.qkv for block in blocks]) as calls:
            features = self(images)
        logits, weight = classify(features), self.output_layers.get_parameters()[0]
        projections = [call.output for call in calls]
        maps = compute_attention_maps(self.module, projections, weight, logits, choose(logits), images)
        return Localization(features, *maps)


def is_timm(module: nn.Module) -> bool:
    """Return whether `module` is an instance of one of timm's model classes, or of seewhy's SKNet."""
    is_library_class = type(module).forward.__module__.startswith(("timm.", "seewhy."))
    return is_library_class and all(hasattr(module, name) for name in ("pretrained_cfg", "forward_head"))


def create_backbone(module: nn.Module, input_shape: tuple[int, int, int]) -> Backbone:
    """Run `module` on one (C, H, W) image, and wrap it in the backbone class that fits. It is not copied."""
    image = move_to_model(torch.randn(1, *input_shape, generator=torch.Generator().manual_seed(0)), module)
    with eval_mode(module), torch.no_grad():
        with record_calls([layer for layer in module.modules() if is_linear(layer)]) as calls:
            try:
                output, feature_map = _run_probe(module, image)
                scores = read_scores(output, 1).float()
            except (RuntimeError, AssertionError, TypeError, ValueError) as error:  # the caller's own code
                if is_out_of_memory(error):
                    raise
                raise ModelError(
                    f"the model returns no class scores for an image of shape {input_shape} "
                    f"({summarize_exception(error)}); check the image size, and for a grayscale model give "
                    "Classifier one mean and one std"
                ) from error
        output_layers = find_output_layers(module, calls, scores)
        if feature_map is None:
            return Backbone(output_layers, input_shape, scores)
        backbone_class = VitBackbone if _is_plain_vit(output_layers) else TimmBackbone
        backbone = backbone_class(output_layers, input_shape, scores)
        if [type(layer) for layer in output_layers.layers] == [nn.Linear]:
            expected = output_layers.read_inputs(calls)
            actual = backbone.module.forward_head(feature_map, pre_logits=True)
            backbone.has_pre_logits = isinstance(actual, Tensor) and torch.equal(actual.float(), expected)
        return backbone


def _run_probe(module: Any, image: Tensor) -> tuple[Any, Any]:
    """Return the model's output, and its feature map if nothing but the two halves of timm's API computed it.

    A hook on the model itself, such as one that normalizes the input, would be skipped by calling the halves.
    """
    if not is_timm(module):
        return module(image), None
    values: list[Any] = []

    def record_method(method: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        values.extend([value, result := method(value, *args, **kwargs)])
        return result

    view = copy.copy(module)  # shares the submodules and hooks, but not the attributes set here
    view.forward_features = partial(record_method, module.forward_features)
    view.forward_head = partial(record_method, module.forward_head)
    output = view(image)
    is_split = len(values) == 4 and values[0] is image and values[1] is values[2] and values[3] is output
    return output, values[1] if is_split else None


def _is_plain_vit(output_layers: OutputLayers) -> bool:
    module: Any = output_layers.module
    if not getattr(module, "has_class_token", False) or module.global_pool != "token":
        return False
    blocks = list(module.blocks)[-BLOCK_COUNT:]
    is_plain = all(type(block) is Block and type(block.attn) is Attention for block in blocks)
    return is_plain and [layer.weight.shape[1] for layer in output_layers.layers] == [module.num_features]
