"""The interface of a model in PyTorch or in ONNX Runtime, and matching a dataset's classes to its own."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from seewhy.data.names import ClassIndex
from seewhy.errors import DatasetError
from seewhy.models.output import ModelOutput
from seewhy.openset.threshold import Threshold
from seewhy.schemas import Preprocessing
from seewhy.utils.text import format_names

if TYPE_CHECKING:
    from seewhy.models.classifier import Classifier

logger = logging.getLogger(__name__)


class Backend(ABC):
    """Arrays go in and come out. `run` may be called from several threads at once."""

    labels: Sequence[str]
    aliases: Mapping[str, Sequence[str]]
    preprocessing: Preprocessing
    box_threshold: float | None  # None selects the default
    threshold: Threshold | None  # None if the model never calls an image unknown
    device_type: str

    @abstractmethod
    def run(self, pixels: np.ndarray, *, with_map: bool = False, classes: np.ndarray | None = None) -> ModelOutput:
        """Run (N, H, W, 3) `pixels` from 0 to 255.

        `with_map` adds the score map of each image's class in (N,) `classes`, by default the predicted class.
        """

    @abstractmethod
    def supports_maps(self) -> bool:
        """Return whether `run` can compute score maps."""


def match_classes(
    names: Sequence[str], model: "Backend | Classifier", outcome: str | None, *, require_match: bool = True
) -> np.ndarray:
    """Return the model's class index for each of `names`, or -1. A warning states any `outcome` for those images."""
    targets = ClassIndex(model.labels, model.aliases).find_all(names)
    unmatched = sorted({name for name, target in zip(names, targets, strict=True) if target < 0})
    if require_match and (targets < 0).all():
        raise DatasetError(
            f"none of the classes {format_names(unmatched)} is among the model's, {format_names(model.labels)}; "
            "use the model's names, name its classes with seewhy.Classifier, or train it on these"
        )
    if unmatched and outcome:
        logger.warning("the model has no class %s; those images %s", format_names(unmatched), outcome)
    return targets
