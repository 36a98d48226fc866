"""Attribution maps and their faithfulness curves, for `explain` and `evaluate`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seewhy import saliency
from seewhy.errors import ModelError, NoFeatureGridError, OptionError
from seewhy.inference.predictor import ImageResult, Predictor
from seewhy.models.heads import LinearHead
from seewhy.models.output_layers import record_calls
from seewhy.nn.acol import ACoL

METHODS = ("attention", *saliency.METHODS)
BLACK_BOX_METHODS = ("occlusion", "rise")
# As the RISE authors use over a dataset: 1,792 pixels for each step at 224 x 224.
_CURVE_STEP_COUNT = 28


def parse_map_method(method: str) -> str:
    """Return the canonical spelling of `method`, which may be "auto"."""
    name = method.lower().replace("_", "-").replace("gradcam", "grad-cam")
    if name != "auto" and name not in METHODS:
        raise OptionError(f"there is no method {method!r}; choose auto, or from {', '.join(METHODS)}")
    return name


class Attributor:
    """One attribution method, set up for the model of `predictor`."""

    def __init__(self, predictor: Predictor, method: str, *, num_masks: int | None = None, seed: int = 0) -> None:
        if predictor.classifier is None:
            raise ModelError(
                "attribution maps need the model itself; give the directory that the file was exported from"
            )
        self._classifier, self._predictor = predictor.classifier, predictor
        self.method = self._choose_method() if (name := parse_map_method(method)) == "auto" else name
        if self.method == "attention" and not self._classifier.network.has_attention_map:
            raise OptionError("attention needs a plain timm ViT that reads its class token; choose grad-cam or cam")
        # The number of images that is worth passing to `compute_maps` together.
        self.batch_size = 1 if self.method in BLACK_BOX_METHODS else predictor.batch_size
        self._options: dict[str, Any] = {}
        if self.method in BLACK_BOX_METHODS:
            self._options = {"output": "logits", "batch_size": predictor.batch_size}
        if self.method == "rise":
            self._options |= {"seed": seed} | ({} if num_masks is None else {"num_masks": num_masks})
            for option, minimum in (("num_masks", 2), ("seed", 0)):
                value = self._options.get(option, minimum)
                if not isinstance(value, Integral) or int(value) < minimum:
                    raise OptionError(f"{option} is {value!r}; pass an integer of at least {minimum}")

    def compute_maps(self, results: Sequence[ImageResult], targets: Sequence[int], *, reuse: bool = False) -> Tensor:
        """Return the (N, H, W) maps of readable `results`, each for its class in `targets`.

        `reuse` declares that `results` were computed with boxes for `targets`, which saves `attention` a pass.
        """
        classifier = self._classifier
        classes = torch.tensor(targets, device=classifier.device)
        with classifier.inference_mode(amp=self._predictor.options.amp):
            images = self._normalize_pixels(results)
            if self.method == "attention":
                maps = [result.output.attribution_map for result in results if reuse and result.output]
                maps = maps or [classifier(images, with_map=True, classes=classes).attribution_map]
                if any(values is None for values in maps):
                    raise NoFeatureGridError("the model's tokens form no grid; choose occlusion or rise")
                return _upsample_maps(torch.from_numpy(np.stack(maps)) if reuse else maps[0], images)
            if self.method == "cam" and (fused := self._compute_acol_maps(images, classes)) is not None:
                return _upsample_maps(fused, images)
            return saliency.METHODS[self.method](classifier.network, images, classes, **self._options)

    def compute_curves(
        self, result: ImageResult, values: Tensor, target: int
    ) -> tuple[saliency.Curves, saliency.Curves]:
        """Return the deletion and insertion curves of the (H, W) map `values`."""
        step, classifier = -(-values.numel() // _CURVE_STEP_COUNT), self._classifier
        options: dict[str, Any] = {"step": step, "output": "logits", "batch_size": self._predictor.batch_size}
        with classifier.inference_mode(amp=self._predictor.options.amp):
            arguments = classifier.network, self._normalize_pixels([result]), values[None], target
            return saliency.deletion(*arguments, **options), saliency.insertion(*arguments, **options)

    def _normalize_pixels(self, results: Sequence[ImageResult]) -> Tensor:
        return self._classifier.normalize(np.array([result.pixels for result in results]))

    def _choose_method(self) -> str:
        """Return the single-pass method that scores best on this kind of model."""
        if self._classifier.network.has_attention_map:
            return "attention"
        names = (name for name, _ in self._classifier.module.named_parameters())
        return "grad-cam" if any(name.endswith(("cls_token", "class_token")) for name in names) else "cam"

    def _compute_acol_maps(self, images: Tensor, classes: Tensor) -> Tensor | None:
        """Return the fused maps of a model with ACoL, whose second head a plain pass never runs."""
        network, head = self._classifier.network, self._classifier.head
        layers = [layer for layer in network.modules() if isinstance(layer, ACoL)]
        if not layers or not isinstance(head, LinearHead) or (linear := head.to_linear()) is None:
            return None
        with record_calls(layers[-1:]) as calls:
            network(images)
        return layers[-1].fused_maps(calls[-1].input, linear.weight[classes])


def _upsample_maps(maps: Tensor, images: Tensor) -> Tensor:
    return F.interpolate(maps[:, None].float().to(images.device), images.shape[2:], mode="bilinear")[:, 0]
