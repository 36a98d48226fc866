"""The unknown threshold for a reject rate. It needs only NumPy, so that it also serves an ONNX file."""

import math
from dataclasses import dataclass

import numpy as np

# In standard deviations. Scores this close differ only by rounding.
_TIE_MARGIN = 1e-3
# The maximum of too few scores is too low a threshold, so a score must exceed it by this much.
_SMALL_SAMPLE_MARGIN = 0.25


def count_required_samples(reject_rate: float) -> int:
    """Return the minimum number of in-distribution scores that guarantees `reject_rate`."""
    return math.ceil(1 / reject_rate - 1 - 1e-9)


def get_threshold_rank(count: int, reject_rate: float) -> int:
    """Return the rank of the threshold among `count` in-distribution scores. The smallest has rank 1."""
    return min(max(math.ceil((count + 1) * (1 - reject_rate) - 1e-9), 1), count)


def get_margin(count: int, reject_rate: float) -> float:
    """Return by how much a score must exceed the one at the threshold's rank to be rejected."""
    return _TIE_MARGIN if count >= count_required_samples(reject_rate) else _SMALL_SAMPLE_MARGIN


@dataclass(frozen=True)
class Threshold:
    """Decides from a detector's score whether an image is unknown."""

    method: str
    reject_rate: float
    reference: np.ndarray  # the scores of held-out in-distribution images, in ascending order

    @property
    def expected_reject_rate(self) -> float:
        return 1 - get_threshold_rank(len(self.reference), self.reject_rate) / (len(self.reference) + 1)

    def get_cutoff(self, reject_rate: float) -> float:
        """Return the score above which an image would be unknown at `reject_rate`."""
        count = len(self.reference)
        return float(self.reference[get_threshold_rank(count, reject_rate) - 1]) + get_margin(count, reject_rate)
