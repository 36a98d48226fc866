"""Classification metrics, from target and predicted class indices."""

import logging
from collections.abc import Sequence

import numpy as np

from seewhy.schemas import ClassMetrics

logger = logging.getLogger(__name__)


def compute_class_metrics(
    targets: np.ndarray, predictions: np.ndarray, labels: Sequence[str]
) -> dict[str, ClassMetrics]:
    """Return the metrics of each class that occurs in (N,) `targets`."""
    counts, predicted_counts = (np.bincount(indices, minlength=len(labels)) for indices in (targets, predictions))
    is_wrong = targets != predictions
    correct_counts = np.bincount(targets[~is_wrong], minlength=len(labels))
    pairs, pair_counts = np.unique(np.stack([targets, predictions], axis=1)[is_wrong], axis=0, return_counts=True)
    confusions = dict(pairs[np.argsort(pair_counts, kind="stable")].tolist())  # each class's most frequent is last
    return {
        labels[index]: ClassMetrics(
            count=int(counts[index]),
            accuracy=float(correct_counts[index] / counts[index]),
            precision=float(correct_counts[index] / predicted_counts[index]) if predicted_counts[index] else None,
            f1=float(2 * correct_counts[index] / (counts[index] + predicted_counts[index])),
            confused_with=labels[confusions[index]] if index in confusions else None,
        )
        for index in np.flatnonzero(counts).tolist()
    }


def compute_balanced_accuracy(per_class: dict[str, ClassMetrics]) -> float:
    return float(np.mean([metrics.accuracy for metrics in per_class.values()]))


def warn_of_training_samples(count: int, split: str) -> None:
    """Warn that `count` images of the named `split` are near-duplicates of training images."""
    if count:
        logger.warning("%d %s images look like duplicates of training images, which inflates the metrics", count, split)
