"""The interface of a head: what turns a backbone's features into scores, and how it is fitted."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from seewhy.models.backbone import Backbone
from seewhy.models.features import Features, FeatureSet
from seewhy.models.heads.discriminant import FoldHeads
from seewhy.models.output import ModelOutput


@dataclass(frozen=True)
class CrossValidation:
    """What `Head.fit` measured. Each row's values come from a head that was fitted without the row's fold."""

    description: str  # of the fitted head, for the training summary
    output: ModelOutput  # `logits`, `raw_score` or both; the unknown threshold is set on these
    predictions: Tensor  # (N,) class indices
    fold_heads: FoldHeads | None = None  # if present, `calibrate` can use the training images again


class Head(nn.Module, ABC):
    """Maps `Features` to scores. It is saved as its registered name, `get_options()` and its `state_dict`.

    A subclass creates its buffers in `__init__`, from the backbone, `num_classes` and its own options.
    """

    format_version: ClassVar[int] = 2  # of a model directory with this head
    min_classes: ClassVar[int] = 2
    layers: tuple[int, ...] = ()  # the backbone's blocks whose patch grids the head reads

    def __init__(self, backbone: Backbone, num_classes: int) -> None:
        super().__init__()
        self.num_classes, self.training = num_classes, False

    @abstractmethod
    def fit(self, feature_set: FeatureSet, on_fold: Callable[[], None]) -> CrossValidation:
        """Fit the head to all rows of `feature_set`, which has folds, on the CPU. Call `on_fold` after each fold."""

    @abstractmethod
    def forward(self, features: Features) -> ModelOutput:
        """Return any of these fields, computed with operations that ONNX can export:

        - `logits`, (N, K). A head of one class needs none.
        - `raw_score`, (N,), higher for anomalies. It then replaces the open-set scorers.
        - `score_map`, (N, K, h, w) on any scale. A head that reads patch grids must return it.
        """

    def get_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `__init__` that rebuild this head, as JSON values."""
        return {}
