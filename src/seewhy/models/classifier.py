"""`Classifier`: preprocessing, backbone, head, unknown detector and metadata, complete at construction."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, cast

import msgspec
import numpy as np
import torch
from timm.data import resolve_input_data_config
from torch import Tensor, nn

from seewhy.data.images import INTERPOLATIONS
from seewhy.data.names import normalize_name
from seewhy.errors import ModelError, NonFiniteError, OptionError, OutOfMemoryError, StaleCalibrationError
from seewhy.models.backbone import Backbone, create_backbone, is_timm
from seewhy.models.components import Components
from seewhy.models.destination import ModelDestination
from seewhy.models.digests import compute_weights_checksum, compute_weights_digest
from seewhy.models.features import Features
from seewhy.models.heads import Head, LinearHead
from seewhy.models.labels import get_default_labels
from seewhy.models.network import Network
from seewhy.models.output import ModelOutput
from seewhy.models.runtime import is_out_of_memory, use_fast_kernels
from seewhy.models.training_record import TrainingRecord
from seewhy.openset import Detector
from seewhy.schemas import Compression, Preprocessing, TrainingSummary
from seewhy.utils.modules import eval_mode, move_to_model

_READ_ONLY_NAMES = frozenset(field.name for field in fields(Components)) | {"components", "module", "network"}
_HEAD_BATCH_SIZE = 4096


class Classifier(nn.Module):
    """Wraps any module that maps normalized (N, C, H, W) images to class scores. The module is not copied.

    Its attributes are read-only; `replace` returns a classifier with other ones.

    Args:
        module: May return logits or probabilities, as a tensor or under `.logits`.
        labels: A name for each class; two for a single logit, the negative class first. By default those that
            timm knows for the model, and otherwise "0", "1" and so on.
        img_size: The input's size, as one number or (height, width).
        mean, std: The normalization of pixels from 0 to 1; one value each for a grayscale model.
            The last three default to a timm model's own, and otherwise to 224 and ImageNet's statistics.
    """

    # See `Components`.
    preprocessing: Preprocessing
    backbone: Backbone
    head: Head
    labels: list[str]
    aliases: Mapping[str, Sequence[str]]
    detector: Detector | None
    box_threshold: float | None
    training_record: TrainingRecord | None
    summary: TrainingSummary | None
    compression: Compression | None
    unreadable: dict[str, str]
    components: Components

    def __init__(
        self,
        module: nn.Module,
        labels: Sequence[object] | None = None,
        *,
        img_size: int | tuple[int, int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise ModelError(
                f"a {type(module).__name__} is not a module; build the model, load its weights, and pass that. "
                "For a model directory or a timm name, use seewhy.load"
            )
        preprocessing = _resolve_preprocessing(module, img_size, mean, std)
        backbone = create_backbone(module, preprocessing.input_shape)
        given_labels, aliases = get_default_labels(backbone) if labels is None else (labels, {})
        names = [normalize_name(label) for label in given_labels]
        head = LinearHead(backbone, backbone.num_classes)
        self._initialize(Components(preprocessing, backbone, head, names, aliases))

    @classmethod
    def from_components(cls, components: Components) -> "Classifier":
        classifier = cls.__new__(cls)
        classifier._initialize(components)
        return classifier

    def _initialize(self, components: Components) -> None:
        super().__init__()
        # As plain attributes, so that no submodule is registered twice.
        vars(self).update(vars(components), components=components)
        self._network = Network(components.backbone, components.head)
        self._detector = components.detector and components.detector.to(self.device)
        self._verified_checksum: Hashable = None
        self.training = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READ_ONLY_NAMES:
            raise AttributeError(f"{name} is read-only; use classifier.replace or classifier.with_module")
        super().__setattr__(name, value)

    def replace(self, **changes: Any) -> "Classifier":
        """Return a classifier that shares this one's weights, with other values for some of its `Components`.

        A new `detector` is taken to have been fitted to the weights as they are now.
        """
        components = replace(self.components, **changes)
        if "detector" in changes:
            digest = compute_weights_digest(components.get_weights()) if components.detector else None
            components = replace(components, weights_digest=digest)
        return self.from_components(components)

    def with_module(self, module: nn.Module, size: tuple[int, int] | None = None) -> "Classifier":
        """Return `module` under a linear head, with these labels and this preprocessing but nothing fitted."""
        preprocessing = msgspec.structs.replace(self.preprocessing, size=size or self.preprocessing.size)
        backbone = create_backbone(module, preprocessing.input_shape)
        head = LinearHead(backbone, len(self.labels))
        return self.from_components(Components(preprocessing, backbone, head, self.labels, self.aliases))

    @property
    def module(self) -> nn.Module:
        """The wrapped module."""
        return self.backbone.module

    @property
    def network(self) -> Network:
        """The backbone under the head, as a module that returns (N, K) logits."""
        return self._network

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.empty(0)).device

    def normalize(self, pixels: np.ndarray | Tensor) -> Tensor:
        """Convert (N, H, W, 3) `pixels` from 0 to 255 into the input of `forward`, on the model's device."""
        images = torch.as_tensor(pixels).to(self.device).float()
        if len(self.preprocessing.mean) == 1:
            images = images @ images.new_tensor([[0.299], [0.587], [0.114]])
        mean, std = images.new_tensor(self.preprocessing.mean), images.new_tensor(self.preprocessing.std)
        images = move_to_model((images - 255 * mean).div_(255 * std).permute(0, 3, 1, 2), self.module)
        # Channels-last convolutions are faster, but a custom module may call `view` on its features.
        return images if is_timm(self.module) else images.clone(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor, *, with_map: bool = False, classes: Tensor | None = None) -> ModelOutput:
        """Run normalized (N, C, H, W) `images`. `export` records this same pass.

        `with_map` adds the score map of each image's class in `classes`, which is (N,) or (1,). A negative
        class, or None, selects the predicted class.
        """
        output = self.network.compute_output(images, with_map=with_map, classes=classes)
        if self.detector is None:
            return replace(output, raw_score=None)
        verdict = self.detector(get_detector_logits(output), output.embedding)
        return replace(output, raw_score=verdict.score, unknown_score=verdict.unknown_score, is_unknown=verdict.unknown)

    @contextmanager
    def inference_mode(self, *, amp: bool = False) -> Iterator[None]:
        """Run in evaluation mode, without gradients and on fast kernels. The model is restored afterwards."""
        try:
            with eval_mode(self.network), torch.no_grad(), use_fast_kernels(self.device, amp=amp):
                yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemoryError("out of memory; choose a smaller batch size") from error

    def extract_features(self, pixels: np.ndarray, *, amp: bool = False) -> Features:
        """Return the features that the head reads, on the CPU, for (N, H, W, 3) `pixels` from 0 to 255."""
        with self.inference_mode(amp=amp):
            features = self.backbone(self.normalize(pixels), self.head.layers).map_tensors(Tensor.cpu)
        check_finite(features.pooled)
        return features

    def apply_head(self, features: Features) -> ModelOutput:
        """Return the head's `logits` and `raw_score` for any number of `features`, on the CPU."""
        outputs = []
        with self.inference_mode():
            for start in range(0, max(len(features), 1), _HEAD_BATCH_SIZE):
                batch = features[start : start + _HEAD_BATCH_SIZE]
                output = self.network.apply_head(batch.map_tensors(lambda tensor: tensor.to(self.device)))
                outputs.append(ModelOutput(logits=output.logits, raw_score=output.raw_score))
        raw_scores = [output.raw_score for output in outputs if output.raw_score is not None]
        logits = torch.cat([output.logits for output in outputs]).cpu()
        return ModelOutput(logits=logits, raw_score=torch.cat(raw_scores).cpu() if raw_scores else None)

    def has_stale_threshold(self) -> bool:
        """Return whether the weights differ from those that the unknown threshold was set for."""
        if self.detector is None:
            return False
        if (checksum := compute_weights_checksum(self.network)) == self._verified_checksum:
            return False
        if compute_weights_digest(self.components.get_weights()) != self.components.weights_digest:
            return True
        self._verified_checksum = checksum
        return False

    def check_calibration(self) -> None:
        if self.has_stale_threshold():
            raise StaleCalibrationError(
                "the weights have changed since the unknown threshold was set; set it again with calibrate"
            )

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model directory. A previous model there stays intact until the new one is complete.

        Replacing a fine-tuned or compressed model that has other weights requires `overwrite`, unless both
        were compressed from the same original.
        """
        destination = ModelDestination(folder, overwrite=overwrite)
        self.check_calibration()
        destination.save(self.components)


def get_detector_logits(output: ModelOutput) -> Tensor:
    """Return the logits that the detector reads. A head's own score is passed as the one logit of `max-logit`."""
    return output.logits if output.raw_score is None else -output.raw_score[:, None]


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise NonFiniteError("the model returned NaN or infinity; check its weights, and run it without amp")


def _resolve_preprocessing(
    module: nn.Module,
    img_size: int | tuple[int, int] | None,
    mean: float | Sequence[float] | None,
    std: float | Sequence[float] | None,
) -> Preprocessing:
    default = Preprocessing((224, 224))
    if is_timm(module):
        config: Any = resolve_input_data_config(module)
        channels, height, width = config["input_size"]
        interpolation = config["interpolation"] if config["interpolation"] in INTERPOLATIONS else "bicubic"
        timm_mean, timm_std = (tuple(np.resize(config[key], channels).tolist()) for key in ("mean", "std"))
        default = Preprocessing((height, width), timm_mean, timm_std, cast(Any, interpolation))
    height, width = (img_size, img_size) if isinstance(img_size, int) else img_size or default.size
    means = tuple(np.ravel(default.mean if mean is None else mean).astype(float).tolist())
    stds = tuple(np.ravel(default.std if std is None else std).astype(float).tolist())
    if len(means) not in (1, 3) or len(stds) != len(means) or min(stds) <= 0:
        raise OptionError(f"mean is {means} and std is {stds}; give 3 values each, or 1 for a grayscale model")
    return Preprocessing((int(height), int(width)), means, stds, default.interpolation)
