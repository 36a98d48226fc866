"""Selecting the images on which `compress` refits layers, and those on which it validates the result."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seewhy.data.datasets import Dataset, Split, select_split
from seewhy.data.images import Source
from seewhy.data.loader import load_pixels
from seewhy.errors import DatasetError
from seewhy.inference.backend import match_classes
from seewhy.models.classifier import Classifier
from seewhy.models.features import FeatureSet
from seewhy.openset.registry import SCORERS
from seewhy.options import RuntimeOptions
from seewhy.training.calibrate import assign_recorded_folds
from seewhy.training.extraction import extract_features
from seewhy.training.fitting import find_rare_classes
from seewhy.utils.text import format_names

_MIN_FITTING_COUNT, _SUFFICIENT_FITTING_COUNT, _MAX_FITTING_COUNT = 4, 96, 256
_MIN_VALIDATION_COUNT, _SUFFICIENT_VALIDATION_COUNT, _MAX_VALIDATION_COUNT = 10, 300, 600
_FITTING_FRACTION = 0.4
_MAX_FITTING_PIXELS = 256 * 320 * 320
_MAX_SPLIT_SIZE = 2000  # unless the model has a training record, whose every image needs new features

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    """The readable images of the model's classes, with the original model's features."""

    sources: Sequence[Source]  # by `feature_set.indices`
    feature_set: FeatureSet  # has folds only if some of its images trained the head
    is_backbone_sample: Tensor  # (N,) whether the image trained the weights, and so cannot validate them
    fitting_rows: Tensor
    validation_rows: Tensor  # none is a near-duplicate of another, or of a fitting row
    unreadable: dict[str, str]

    def load_pixels(self, model: Classifier, rows: Tensor, options: RuntimeOptions) -> Iterator[np.ndarray]:
        """Yield batches of the images in `rows`, at the input size of `model`."""
        sources = [self.sources[index] for index in self.feature_set.indices[rows].tolist()]
        batch_size = options.get_batch_size(model.device.type, model.preprocessing)
        return load_pixels(sources, model.preprocessing, batch_size=batch_size, workers=options.workers)


def select_samples(
    classifier: Classifier, splits: dict[Split, Dataset], options: RuntimeOptions, *, seed: int, cache: bool
) -> Samples:
    """Read train and val, never test. The images least likely to have trained the model validate it."""
    generator, record = torch.Generator().manual_seed(seed), classifier.training_record
    has_both = {"train", "val"} <= splits.keys()
    datasets = [splits["train"], splits["val"]] if has_both else [select_split(splits, "train", "val")]
    if record is None:
        datasets = [_subsample_dataset(dataset, generator) for dataset in datasets]
    dataset = sum(datasets, Dataset([], []))
    labels = match_classes(dataset.labels, classifier, "are skipped")
    known = np.flatnonzero(labels >= 0)
    sources = [dataset.sources[index] for index in known.tolist()]
    unreadable: dict[str, str] = {}
    rows = extract_features(classifier, sources, labels[known], options, cache=cache, unreadable=unreadable)
    _check_validation_count(len(rows) - _MIN_FITTING_COUNT, len(rows))
    rows, is_val = rows.with_groups(), torch.from_numpy(known)[rows.indices] >= len(datasets[0].sources)

    if record is not None:
        rows, is_unusable = assign_recorded_folds(rows, record, seed), record.is_unusable(rows.features.pooled)
    else:
        is_unusable, is_calibrated = ~is_val & has_both, classifier.detector is not None
        if "val" not in splits:
            claim = "The measured drop and the reject rate hold" if is_calibrated else "The measured drop holds"
            level = logging.WARNING if is_calibrated or "train" in splits else logging.INFO
            logger.log(level, "%s only if the model was not trained on these images.", claim)
    is_unusable = torch.isin(rows.groups, rows.groups[is_unusable])
    max_count = min(_MAX_FITTING_COUNT, max(_MAX_FITTING_PIXELS // math.prod(classifier.preprocessing.size), 16))
    fitting_rows, validation_rows = _split_rows(rows.groups, is_unusable, is_val, max_count, generator)
    _check_validation_count(count := len(validation_rows), len(rows))
    _check_class_counts(classifier, rows.labels)
    if count < _SUFFICIENT_VALIDATION_COUNT // 3:
        logger.warning("only %d images can validate the drop, so it may be several times as large", count)
    return Samples(sources, rows, is_unusable, fitting_rows, validation_rows, unreadable)


def _subsample_dataset(dataset: Dataset, generator: torch.Generator) -> Dataset:
    """Return a random subset of a large `dataset`, with a few images of every class."""
    class_counts, indices = Counter[str](), []
    for rank, index in enumerate(torch.randperm(len(dataset.sources), generator=generator).tolist()):
        if rank < _MAX_SPLIT_SIZE or class_counts[dataset.labels[index]] < 3:
            class_counts[dataset.labels[index]] += 1
            indices.append(index)
    indices.sort()
    return Dataset([dataset.sources[index] for index in indices], [dataset.labels[index] for index in indices])


def _split_rows(
    groups: Tensor, is_unusable: Tensor, is_val: Tensor, max_fitting_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sort one row of each group by its suitability for validation. Fit on the first, and validate on the last."""
    distinct = groups.unique()
    priority = torch.where(is_unusable, 0, 1 + is_val)[distinct]
    order = distinct[(priority + torch.rand(len(distinct), generator=generator) / 2).argsort()]
    unusable_count, _, val_count = priority.bincount(minlength=3).tolist()
    target_count = max(int(_FITTING_FRACTION * len(order)), _MIN_FITTING_COUNT)
    spare_count = len(order) - val_count if val_count >= _SUFFICIENT_VALIDATION_COUNT else unusable_count
    has_enough_spare = spare_count >= min(_SUFFICIENT_FITTING_COUNT, target_count)
    fitting_count = min(spare_count if has_enough_spare else target_count, max_fitting_count)
    validation_rows = order[max(fitting_count, spare_count) :][-_MAX_VALIDATION_COUNT:]
    return order[:fitting_count], validation_rows[torch.randperm(len(validation_rows), generator=generator)]


def _check_validation_count(validation_count: int, image_count: int) -> None:
    if validation_count < _MIN_VALIDATION_COUNT:
        raise DatasetError(
            f"too few of the {image_count} readable images are distinct and new to the model's weights: measuring "
            f"the drop takes {_MIN_VALIDATION_COUNT} besides those for refitting, and is reliable from "
            f"{_SUFFICIENT_VALIDATION_COUNT}; add images, preferably in a val directory"
        )


def _check_class_counts(classifier: Classifier, labels: Tensor) -> None:
    """Refuse, before the search, data on which the scorers could not be refitted after it."""
    scorers = () if classifier.detector is None else classifier.detector.scorers
    rare = find_rare_classes(labels, classifier.labels, 2)
    if rare and any(SCORERS[name].is_trainable for name in scorers):
        raise DatasetError(
            f"recalibrating the unknown threshold takes 2 images of every class; add some of {format_names(rare)}"
        )
