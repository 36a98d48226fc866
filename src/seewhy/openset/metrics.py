"""How well scores separate in-distribution (`known`) from out-of-distribution (`unknown`, higher) images."""

import math

import numpy as np
from numpy.typing import ArrayLike


def auroc(known: ArrayLike, unknown: ArrayLike) -> float:
    """Return the probability that an unknown score exceeds a known one. A tie counts as one half."""
    return float(_compute_fraction_above(known, unknown).mean())


def fpr95(known: ArrayLike, unknown: ArrayLike) -> float:
    """Return the fraction of unknown images that are accepted when 95% of the known ones are.

    Known is the positive class. OpenOOD uses the opposite convention; for its value, negate and swap the arguments.
    """
    sorted_known = np.sort(_as_scores(known))
    return float((_as_scores(unknown) <= sorted_known[math.ceil(95 * len(sorted_known) / 100) - 1]).mean())


def oscr(known: ArrayLike, unknown: ArrayLike, correct: ArrayLike) -> float:
    """Return the area under the open-set classification rate curve (Dhamija et al. 2018).

    It plots the fraction of known images that are accepted and `correct` against that of unknown images accepted.
    """
    return float((_compute_fraction_above(known, unknown) * np.asarray(correct, dtype=bool)).mean())


def macro_f1(labels: ArrayLike, predictions: ArrayLike) -> float:
    """Return the mean F1 over the classes that occur in either argument. Give the unknown class its own index."""
    labels, predictions = np.asarray(labels), np.asarray(predictions)
    _, codes, counts = np.unique(np.concatenate([labels, predictions]), return_inverse=True, return_counts=True)
    true_positives = np.bincount(codes[: len(labels)][labels == predictions], minlength=len(counts))
    return float((2 * true_positives / counts).mean())


def _compute_fraction_above(known: ArrayLike, unknown: ArrayLike) -> np.ndarray:
    """Return for each known score the fraction of the unknown scores that are higher."""
    known, unknown = _as_scores(known), np.sort(_as_scores(unknown))
    rank_sums = np.searchsorted(unknown, known, "left") + np.searchsorted(unknown, known, "right")
    return 1 - rank_sums / (2 * len(unknown))


def _as_scores(values: ArrayLike) -> np.ndarray:
    scores = np.asarray(values).astype(float)
    if scores.ndim != 1 or scores.size == 0 or np.isnan(scores).any():
        raise ValueError(f"got scores of shape {scores.shape}; pass nonempty 1-D scores without NaN")
    return scores
