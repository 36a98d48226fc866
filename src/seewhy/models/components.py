"""The components that a `Classifier` is made of, and that a model directory stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seewhy.errors import OptionError
from seewhy.models.backbone import Backbone
from seewhy.models.heads import Head
from seewhy.models.training_record import TrainingRecord
from seewhy.openset import Detector
from seewhy.schemas import HEAD_PREFIX, Compression, Preprocessing, TrainingSummary


@dataclass(frozen=True)
class Components:
    """Each field is also a read-only attribute of a `Classifier`."""

    preprocessing: Preprocessing
    backbone: Backbone
    head: Head
    labels: list[str]
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names, by label
    detector: Detector | None = None
    weights_digest: str | None = None  # of the weights that `detector` was fitted to
    box_threshold: float | None = None  # None unless it was tuned on ground-truth boxes
    training_record: TrainingRecord | None = None
    summary: TrainingSummary | None = None
    compression: Compression | None = None
    original_digest: str | None = None  # of the weights that `compress` started from
    unreadable: dict[str, str] = field(default_factory=dict)  # the files that a command skipped, with reasons

    def __post_init__(self) -> None:
        if not len(set(self.labels)) == len(self.labels) == self.head.num_classes:
            raise OptionError(
                f"the model has {self.head.num_classes} classes but {len(set(self.labels))} distinct labels "
                f"among {len(self.labels)}; give each class a name of its own"
            )

    def get_weights(self) -> dict[str, object]:
        """Return the tensors of the module and of the head, as the weights file stores them."""
        head_weights = self.head.state_dict(prefix=HEAD_PREFIX)
        return self.backbone.module.state_dict() | head_weights
