"""The intensity range that maps images of more than 8 bits to brightness."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from seewhy.errors import UnreadableError
from seewhy.schemas import IntensityRange

# An image that exceeds the model's intensity range by this factor was saved at another bit depth.
_MAX_OVERSHOOT = 4


@dataclass(frozen=True)
class ValueRange:
    """The values that one image uses. The `repr` enters the content digest of an array."""

    low: float
    high: float
    nominal_white: float  # the maximum of the smallest standard range that contains them

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Self:
        """Measure (H, W, C) `samples`, ignoring a few outliers such as hot or dead pixels."""
        outlier_count = min(max(samples.size // 10_000, 16), samples.size // 50)
        ranks = [outlier_count, samples.size - 1 - outlier_count]
        low, high = map(float, np.partition(samples, ranks, axis=None)[ranks])
        return cls(low, high, _estimate_nominal_white(samples, high))


def fit_intensity_range(value_ranges: Iterable[ValueRange]) -> IntensityRange | None:
    """Return one range for a dataset, or None if it has no image of more than 8 bits.

    Both ends are round numbers, so that a few more images seldom change them.
    """
    if not (ranges := list(value_ranges)):
        return None
    low, high = min(entry.low for entry in ranges), max(entry.high for entry in ranges)
    white = max(entry.nominal_white for entry in ranges)
    if low == high or (low >= 0 and high - low >= white / 8):
        return IntensityRange(min(low, 0.0), white)
    # Signed values, or a narrow band as from a thermal camera.
    step = 2.0 ** math.floor(math.log2((high - low) / 4))
    return IntensityRange(math.floor(low / step) * step, math.ceil(high / step) * step)


def resolve_intensity_range(values: ValueRange, intensity_range: IntensityRange | None) -> IntensityRange:
    """Return the image's own range for None. Refuse a range that would map the image to all white or all black."""
    if intensity_range is None:
        white = values.high if values.low < 0 < values.high else values.nominal_white
        return IntensityRange(min(values.low, 0.0), white)
    black, white = intensity_range.black, intensity_range.white
    is_normalized = values.nominal_white == 1 and values.high > 0
    if abs(values.high - black) > _MAX_OVERSHOOT * (white - black) or (is_normalized and white >= 255):
        raise UnreadableError(
            f"its values run from {values.low:g} to {values.high:g}, but the model's intensity range is "
            f"{black:g} to {white:g}; save it at the bit depth of the training images"
        )
    return intensity_range


def rescale_samples(samples: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Return float32 values with black at 0 and white at 255, unclipped."""
    black, white = intensity_range.black, intensity_range.white
    return (samples.astype(np.float32) - black) * np.float32(255 / (white - black))


def _estimate_nominal_white(samples: np.ndarray, high: float) -> float:
    if samples.dtype.kind == "f" and high <= 1.5:  # resampling leaves normalized values slightly above 1
        return 1.0
    is_16_bit = samples.dtype.kind == "u" and samples.dtype.itemsize == 2
    if is_16_bit and not (samples % 257).any() and samples.min() < samples.max():
        return 65535.0  # converted from 8 bits, however dark it is
    bit_count = max(math.ceil(high), 1).bit_length()
    return 2.0 ** max(bit_count + bit_count % 2, 4 if is_16_bit else 8) - 1  # cameras have an even bit depth
