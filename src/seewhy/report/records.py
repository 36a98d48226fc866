"""The result of one image, and the choice of the results that a report retains when there are too many."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from seewhy.report.thumbnails import Thumbnail

NO_LABEL = -1
_RANK_KEYS = ("index", "label", "prediction", "confidence", "is_rejected", "raw_score", "label_odds", "original_index")

# The (K,) probabilities, the embedding (given a training record) and the pixel descriptor (given a train split).
type AuditInputs = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]


@dataclass(slots=True)
class InputFile:
    index: int  # in the input
    name: str | None  # the path, if it has one, until the report replaces it with a display name


@dataclass(slots=True)
class UnreadableFile(InputFile):
    error: str


@dataclass(slots=True)
class TrainingImage(InputFile):
    """The original of a duplicate. `index` is into the train split."""

    size: tuple[int, int]
    label: str
    thumbnail: Thumbnail


@dataclass(slots=True)
class ReportRecord(InputFile):
    """One image's result. A class is an index into `ReportContents.class_names`."""

    size: tuple[int, int]  # width and height of the upright original
    label: int
    top: tuple[tuple[int, float], ...]  # the most probable classes with their probabilities
    is_rejected: bool = False
    raw_score: float | None = None
    unknown_score: float | None = None
    thumbnail: Thumbnail | None = None
    # The audit consumes `audit_inputs`, and sets the fields after it.
    audit_inputs: AuditInputs | None = None
    suggested_label: int = NO_LABEL  # set if the image is probably mislabeled
    label_odds: float = 0.0  # the probability of `suggested_label` over that of `label`
    original_index: int = -1  # of the training image that this one duplicates
    is_pixel_match: bool = False  # `original_index` is into the train split, not into the training record
    original: TrainingImage | None = None

    @property
    def prediction(self) -> int:
        return self.top[0][0]

    @property
    def confidence(self) -> float:
        return self.top[0][1]


def select_records(
    records: Sequence[ReportRecord], num_classes: int, *, max_records: int = 10_000, max_thumbnails: int = 2_000
) -> list[ReportRecord]:
    """Return the first `max_records` by priority, and drop all their thumbnails but the first `max_thumbnails`.

    More records can only lower a record's priority, so a stream may be pruned repeatedly.
    """
    if not records:
        return []
    order = _compute_ranks(records, num_classes).argsort(kind="stable")
    selected = [records[row] for row in order[:max_records]]
    for record in [record for record in selected if record.thumbnail is not None][max_thumbnails:]:
        record.thumbnail = None
    return selected


def _compute_ranks(records: Sequence[ReportRecord], num_classes: int) -> np.ndarray:
    """Return each record's best rank in several queues, where a queue's ranks are divided by its weight."""
    table = np.nan_to_num(np.array(list(map(attrgetter(*_RANK_KEYS), records)), float))  # None becomes 0
    index, label, prediction, confidence, rejected, raw_score, odds, original_index = table.T
    shuffle_key = index * 0.6180339887498949 % 1  # evenly spread over the input, and deterministic
    is_rejected = rejected > 0
    is_mistake = (label != NO_LABEL) & (label != prediction) & ((label < num_classes) | ~is_rejected)
    is_ordinary = ~is_mistake & ~is_rejected
    cell, one_group = (label * num_classes + prediction) * 2 + rejected, np.zeros(len(records))
    queues = (  # members, groups that are served round-robin, sort key, weight
        (is_mistake, one_group, -confidence, 3),
        (odds > 0, one_group, -odds, 2),
        (original_index >= 0, label, shuffle_key, 0.5),
        (is_rejected, one_group, -raw_score, 1),
        (is_ordinary, one_group, confidence, 0.5),
        (~is_ordinary, cell, -confidence, 3),
        (is_ordinary, cell, shuffle_key, 3),
        (np.ones(len(records), bool), cell, shuffle_key, 0.5),
    )
    ranks = np.full(len(records), np.inf)
    for members, groups, key, weight in queues:
        rows = np.flatnonzero(members)
        rows = rows[np.lexsort((index[rows], key[rows], groups[rows]))]
        rank_in_group = np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])
        rows = rows[np.lexsort((index[rows], key[rows], rank_in_group))]
        ranks[rows] = np.minimum(ranks[rows], np.arange(1, len(rows) + 1) / weight)
    return ranks
