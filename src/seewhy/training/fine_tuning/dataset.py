"""The images of a fine-tuning run: their decoded pixels, and their division into training and validation rows."""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor

from seewhy.errors import DatasetError, OutputError
from seewhy.models.classifier import Classifier
from seewhy.models.features import Features, FeatureSet
from seewhy.options import RuntimeOptions
from seewhy.schemas import TrainConfig
from seewhy.training.fitting import find_rare_classes
from seewhy.utils.distributed import map_distributed
from seewhy.utils.text import format_names

_VALIDATION_FRACTION, _MAX_VALIDATION_FRACTION = 0.15, 1 / 3
# More validation images than this, or than 5 for each class, add little and slow every epoch.
_MAX_VALIDATION_SIZE = 2000
_MIN_TRAINING_GROUPS = 2  # for each class

logger = logging.getLogger(__name__)


class PixelStore:
    """Images of one size in a temporary file, so that no epoch decodes and memory does not grow with the data."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._shape: tuple[int, ...] = ()
        self._offsets = [0]
        self._dtypes: list[np.dtype] = []  # images of more than 8 bits are float32

    def append_pixels(self, pixels: np.ndarray) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  closed by `close`
            self._file.seek(self._offsets[-1])
            self._file.write(pixels.tobytes())
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"cannot store the decoded images in {tempfile.gettempdir()} ({error}); "
                "free some space there, or name another directory in TMPDIR"
            ) from error
        self._shape = pixels.shape
        self._offsets.append(self._offsets[-1] + pixels.nbytes)
        self._dtypes.append(pixels.dtype)

    def read_pixels(self, rows: Sequence[int]) -> np.ndarray:
        """Return (N, H, W, 3) pixels. Unlike a memory map, reading leaves no pages resident."""
        assert self._file is not None
        images = []
        for row in rows:
            self._file.seek(self._offsets[row])
            content = self._file.read(self._offsets[row + 1] - self._offsets[row])
            images.append(np.frombuffer(content, self._dtypes[row]).reshape(self._shape))
        return np.stack(images)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


@dataclass(frozen=True)
class TrainingSet:
    """`store` and `feature_set` have the same rows: the train split, and then the val split."""

    store: PixelStore
    feature_set: FeatureSet  # of the backbone before fine-tuning
    train_rows: Tensor
    validation_rows: Tensor

    def get_train_set(self, seed: int) -> FeatureSet:
        """Return the training rows of `feature_set`, with folds."""
        return self.feature_set[self.train_rows].with_folds(seed)

    def load_images(self, classifier: Classifier, rows: Tensor) -> Tensor:
        return classifier.normalize(self.store.read_pixels(rows.tolist()))

    def extract_features(self, classifier: Classifier, rows: Tensor, options: RuntimeOptions) -> Features:
        """Return the current features of `rows`, without augmentation. They may be NaN after divergence."""

        def extract_shard(batches: Iterable[Tensor]) -> Iterator[np.ndarray]:
            for batch in batches:
                with classifier.inference_mode(amp=options.amp):
                    pooled = classifier.backbone(self.load_images(classifier, batch)).pooled
                yield pooled.cpu().numpy()

        batches = rows.split(options.get_batch_size(classifier.device.type, classifier.preprocessing))
        return Features(torch.from_numpy(np.concatenate(list(map_distributed(extract_shard, batches)))))


def choose_validation_rows(
    train_set: FeatureSet, feature_set: FeatureSet, is_inherited: Tensor, labels: list[str], config: TrainConfig
) -> Tensor:
    """Return rows that no weight is trained on a duplicate of: the val split, and training rows if it is too small.

    Args:
        feature_set: `train_set`, followed by the val split.
        is_inherited: Marks the rows that a previous fine-tuning trained the backbone on.
    """
    groups, targets = feature_set.groups, feature_set.labels
    in_train = torch.arange(len(feature_set)) < len(train_set)
    is_validation = ~torch.isin(groups, groups[in_train | is_inherited])
    if duplicate_count := int((~in_train).sum() - is_validation.sum()):
        logger.warning("%d val images look like duplicates of training images, and are skipped", duplicate_count)
    is_large_enough = len(groups[is_validation].unique()) >= 1 / config.reject_rate - 1
    needs_rows = ~torch.isin(targets, targets[is_validation]) if is_large_enough else in_train
    if needs_rows.any():
        sample = sample_validation_mask(
            train_set.labels, train_set.groups, ~is_inherited[in_train], config.reject_rate, config.seed
        )
        is_validation[in_train] = sample & needs_rows[in_train]
    if len(groups[is_validation].unique()) < 2:
        remedy = "images that it was not trained on" if is_inherited.any() else "images or a val directory"
        raise DatasetError(f"too few distinct images to validate a fine-tuned model on; add {remedy}")
    if missing := find_rare_classes(targets[is_validation], labels, 1):
        message = "no image of %s can be held out, so neither the metrics nor the reject rate hold for them"
        logger.warning(message, format_names(missing))
    return is_validation.nonzero()[:, 0]


def sample_validation_mask(labels: Tensor, groups: Tensor, is_allowed: Tensor, reject_rate: float, seed: int) -> Tensor:
    """Mark about 15% of each class's groups, among those whose rows are all allowed.

    A small dataset gives up to a third, so that there are enough images to keep `reject_rate`.
    """
    first_rows = groups.unique()
    class_sizes, group_count = labels[first_rows].bincount(), len(first_rows)
    default_count = min(_VALIDATION_FRACTION * group_count, max(_MAX_VALIDATION_SIZE, 5 * len(class_sizes)))
    count = max(default_count, min(math.ceil(1 / reject_rate), _MAX_VALIDATION_FRACTION * group_count), 2)

    candidates = first_rows[~torch.isin(first_rows, groups[~is_allowed])]
    candidates = candidates[torch.randperm(len(candidates), generator=torch.Generator().manual_seed(seed))]
    candidates = candidates[labels[candidates].argsort(stable=True)]
    classes = labels[candidates]
    ranks = torch.arange(len(candidates)) - torch.searchsorted(classes, classes)  # within the class
    is_spare = ranks < class_sizes[classes] - _MIN_TRAINING_GROUPS
    # Every class gives one group before any gives a second, and then each gives in proportion to its size.
    order = (ranks / class_sizes[classes])[is_spare].argsort(stable=True)
    return torch.isin(groups, candidates[is_spare][order[: round(count)]])
