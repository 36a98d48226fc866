"""A backbone under a head: the forward pass that yields the class scores and the maps."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from seewhy import saliency
from seewhy.errors import NoFeatureGridError
from seewhy.models.backbone import Backbone, Localization, VitBackbone
from seewhy.models.features import Features
from seewhy.models.heads import Head, LinearHead
from seewhy.models.output import ModelOutput
from seewhy.nn.copying import copy_model


class Network(nn.Module):
    """Calling it returns (N, K) logits, which is what the saliency methods and the optimizer expect."""

    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone, self.head, self.training = backbone, head, False

    @property
    def has_attention_map(self) -> bool:
        """Whether the maps come from a ViT's attention, in which case `attribution_map` comes with them."""
        return isinstance(self.backbone, VitBackbone) and isinstance(self.head, LinearHead)

    def forward(self, images: Tensor) -> Tensor:
        return self._classify(self.backbone(images, self.head.layers))

    def apply_head(self, features: Features) -> ModelOutput:
        """Return the head's output. A head of one class need not compute logits."""
        output = self.head(features)
        if output.logits is None:
            return replace(output, logits=torch.zeros_like(features.pooled[:, :1]))
        return output

    def compute_output(self, images: Tensor, *, with_map: bool, classes: Tensor | None) -> ModelOutput:
        """Return everything but the unknown verdict; see `Classifier.forward`."""

        def choose_classes(logits: Tensor) -> Tensor:
            predicted = logits.argmax(1)
            return predicted if classes is None else torch.where(classes < 0, predicted, classes)

        if with_map and not self.head.layers:
            features, score_map, attribution_map = self._localize(images, choose_classes)
        else:
            features, score_map, attribution_map = Localization(self.backbone(images, self.head.layers))
        output = self.apply_head(features)
        if with_map and output.score_map is not None:
            indices = choose_classes(output.logits)[:, None, None, None]
            score_map = saliency.normalize(output.score_map.take_along_dim(indices, 1)[:, 0])
        elif with_map and score_map is None:
            score_map = self._compute_cam(images, choose_classes(output.logits))
        return replace(
            output,
            probabilities=output.logits.softmax(1),
            embedding=features.pooled if self.backbone.output_layers else None,
            score_map=score_map,
            attribution_map=attribution_map,
        )

    def _classify(self, features: Features) -> Tensor:
        return self.apply_head(features).logits

    def _localize(self, images: Tensor, choose_classes: Callable[[Tensor], Tensor]) -> Localization:
        if isinstance(self.backbone, VitBackbone) and self.has_attention_map:
            return self.backbone.localize_by_attention(images, self._classify, choose_classes)
        with torch.inference_mode(False), torch.no_grad():
            # Autograd cannot save tensors that were created in inference mode.
            network = copy_model(self) if any(map(Tensor.is_inference, self.parameters())) else self
            return network.backbone.localize(images, network._classify, choose_classes)

    def _compute_cam(self, images: Tensor, classes: Tensor) -> Tensor:
        """A module without recognizable stages gets plain CAM, at the cost of a second pass."""
        try:
            return saliency.normalize(saliency.cam(self, images, classes, batch_size=len(images)))
        except NoFeatureGridError as error:
            raise NoFeatureGridError("the model has no grid of features to find an object in; omit boxes") from error
