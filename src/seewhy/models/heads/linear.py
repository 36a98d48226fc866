"""The default head: a linear discriminant, stored in the module's own output layer so that timm can load it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.models.backbone import Backbone
from seewhy.models.features import Features, FeatureSet
from seewhy.models.heads.base import CrossValidation, Head
from seewhy.models.heads.discriminant import cross_validate
from seewhy.models.output import ModelOutput
from seewhy.openset.examples import make_linear


class LinearHead(Head):
    """Applies the backbone's output layers. If the module has none, its own logits pass through."""

    format_version = 1

    def __init__(self, backbone: Backbone, num_classes: int) -> None:
        super().__init__(backbone, num_classes)
        self.output_layers = backbone.output_layers

    def fit(self, feature_set: FeatureSet, on_fold: Callable[[], None]) -> CrossValidation:
        features, labels, folds = feature_set.features.pooled, feature_set.labels, feature_set.get_folds()
        fold_heads, predictions = cross_validate(features, labels, folds, on_fold=on_fold)
        layer = fold_heads.config.fit_layer(features, labels)
        self.output_layers.set_parameters(layer.weight, layer.bias)
        output = ModelOutput(logits=fold_heads.compute_logits(features, folds))
        description = f"linear discriminant, shrinkage {fold_heads.config.shrinkage}"
        return CrossValidation(description, output, predictions, fold_heads)

    def forward(self, features: Features) -> ModelOutput:
        if not self.output_layers:
            return ModelOutput(logits=features.pooled)
        with torch.autocast(features.pooled.device.type, enabled=False):  # logits in the tens need float32
            return ModelOutput(logits=F.linear(features.pooled, *self.output_layers.get_parameters()))

    def to_linear(self) -> nn.Linear | None:
        """Return the head as a frozen float32 layer; None if the module does not end in a linear layer."""
        return make_linear(*self.output_layers.get_parameters()) if self.output_layers else None

    @torch.no_grad()
    def scale_logits(self, factor: float | Tensor) -> None:
        for layer in self.output_layers.layers:
            layer.weight.mul_(factor)
            layer.bias.mul_(factor)
