"""What a report shows: counts that cover every image in constant memory, and a selection of records."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seewhy.openset.threshold import Threshold, count_required_samples
from seewhy.report.records import NO_LABEL, ReportRecord, UnreadableFile
from seewhy.schemas import Evaluation, TrainingSummary
from seewhy.utils.statistics import wilson_interval

_REJECT_RATES = (0.001, 0.002, 0.005, *(percent / 100 for percent in (*range(1, 21), *range(25, 51, 5))))
_CONFIDENCE_BIN_COUNT, _SCORE_BIN_COUNT = 10, 48
# Raw scores are counted on a fine asinh axis, centered on the reference scores and clipped at this offset.
_AXIS_RESOLUTION, _MAX_SCORE_OFFSET = 200, 1e4


class ResultCounts:
    """Histograms of all records. A "known" image is labeled with one of the model's `num_classes` classes."""

    def __init__(self, num_classes: int, threshold: Threshold | None) -> None:
        self.num_classes, self.threshold = num_classes, threshold
        self.cells: Counter[tuple[int, int, bool]] = Counter()  # by label, prediction and is_rejected
        self.confidence_bins = np.zeros((_CONFIDENCE_BIN_COUNT, 3))  # count, confidence sum, correct count
        self.unknown_score_sum = 0.0
        self._score_counts: dict[str, Counter[int]] = {"known": Counter(), "other": Counter()}
        if threshold is not None:
            rates = [rate for rate in _REJECT_RATES if count_required_samples(rate) <= len(threshold.reference)]
            self._rates = sorted({*rates, threshold.reject_rate})
            self._cutoffs = np.array([threshold.get_cutoff(rate) for rate in self._rates])
            self._rejections = {key: np.zeros(len(self._rates), int) for key in ("correct", "wrong", "other")}
            self._center = float(np.median(threshold.reference))
            positions = map(self._to_axis, threshold.reference.tolist())
            self._score_counts["reference"] = Counter(map(round, positions))

    def add_record(self, record: ReportRecord) -> None:
        is_known, is_correct = 0 <= record.label < self.num_classes, record.label == record.prediction
        self.cells[record.label, record.prediction, record.is_rejected] += 1
        if is_known or (record.label == NO_LABEL and not record.is_rejected):
            row = min(int(record.confidence * _CONFIDENCE_BIN_COUNT), _CONFIDENCE_BIN_COUNT - 1)
            self.confidence_bins[row] += 1, record.confidence, is_correct
        if record.raw_score is not None:
            self.unknown_score_sum += record.unknown_score or 0
            outcome = "correct" if is_correct else "wrong" if is_known else "other"
            self._rejections[outcome] += record.raw_score > self._cutoffs
            self._score_counts["known" if is_known else "other"][round(self._to_axis(record.raw_score))] += 1

    def count_images(
        self, *, known: bool | None = None, rejected: bool | None = None, correct: bool | None = None
    ) -> int:
        """Return the number of images that meet the given conditions."""
        return sum(
            count
            for (label, prediction, is_rejected), count in self.cells.items()
            if known in (None, 0 <= label < self.num_classes)
            and rejected in (None, is_rejected)
            and correct in (None, label == prediction)
        )

    def summarize_scores(self) -> dict[str, Any]:
        """Return the histograms of the raw scores and the stops of the slider. Requires a threshold.

        A stop has a reject rate, its cutoff, the cutoff's `x` from 0 to 1 on the histograms' axis, and the numbers
        of images that it rejects: known ones with a `correct` or a `wrong` prediction, and all `other` ones.
        """
        cutoff_positions = [self._to_axis(cutoff) for cutoff in self._cutoffs]
        positions = [*cutoff_positions, *(key for counts in self._score_counts.values() for key in counts)]
        low, high = min(positions) - _AXIS_RESOLUTION / 20, max(positions) + _AXIS_RESOLUTION / 20
        histograms = {
            name: np.histogram([*counts], _SCORE_BIN_COUNT, (low, high), weights=[*counts.values()])[0].tolist()
            for name, counts in self._score_counts.items()
        }
        stops = [
            {"rate": rate, "cutoff": self._cutoffs[row], "x": (cutoff_positions[row] - low) / (high - low)}
            | {outcome: int(counts[row]) for outcome, counts in self._rejections.items()}
            for row, rate in enumerate(self._rates)
        ]
        return {"histograms": histograms, "stops": stops}

    def _to_axis(self, score: float) -> float:
        offset = max(min(score - self._center, _MAX_SCORE_OFFSET), -_MAX_SCORE_OFFSET)
        return _AXIS_RESOLUTION * math.asinh(offset / 2)


def summarize_bin(count: float, confidence_sum: float, correct: float) -> dict[str, Any]:
    """Return the means of a nonempty row of `ResultCounts.confidence_bins`, and the accuracy's interval."""
    means = {"confidence": confidence_sum / count, "accuracy": correct / count}
    return {"count": count, **means, "interval": wilson_interval(correct / count, int(count))}


@dataclass
class AuditSummary:
    """Which searches for duplicates of training images ran, and what the checks found."""

    compares_features: bool = False
    compares_pixels: bool = False
    duplicate_count: int = 0
    known_duplicate_count: int = 0
    correct_duplicate_count: int = 0
    mislabeled_count: int = 0


@dataclass
class ReportContents:
    """Everything that the page is rendered from."""

    model_name: str
    class_names: list[str]  # the model's classes, and then those that only the data has
    counts: ResultCounts
    records: list[ReportRecord] = field(default_factory=list)
    unreadable: list[UnreadableFile] = field(default_factory=list)  # the first ones only
    unreadable_count: int = 0
    has_maps: bool = False
    is_exported: bool = False
    training: TrainingSummary | None = None
    # Only `evaluate` sets the remaining fields.
    data_name: str | None = None
    maps_true_class: bool = False  # the maps are of the label, not of the prediction
    evaluation: Evaluation | None = None
    audit: AuditSummary = field(default_factory=AuditSummary)
