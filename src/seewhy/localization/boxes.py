"""Boxes and masks of the connected components of a thresholded map."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from seewhy.localization.level_sets import box_area, label_components
from seewhy.localization.resizing import normalize_map, resize_map

type Box = tuple[int, int, int, int]

THRESHOLD = 0.46
# Maps are coarse. Upsampling them to this size lets an edge fall between two cells.
_MIN_MAP_SIZE = 112
# A secondary object needs this peak value, and this fraction of the main object's strength.
_MIN_PEAK, _MIN_RELATIVE_STRENGTH = 0.85, 0.12
# Two boxes are merged if more than this fraction of the smaller one is inside the other.
_MAX_OVERLAP = 0.5


@dataclass(frozen=True)
class Objects:
    """The objects in one map. Boxes are x0, y0, x1, y1 in image pixels; right and bottom are exclusive."""

    boxes: tuple[Box, ...]  # at least one, the strongest first
    scores: tuple[float, ...] = field(compare=False)  # the map's peak in each box, in [0, 1]
    map: np.ndarray = field(repr=False, compare=False)
    width: int
    height: int
    threshold: float

    def mask(self) -> np.ndarray:
        """Return the boolean (height, width) mask of the pixels that are in a box and above the threshold."""
        image = Image.fromarray((_upsample_map(self.map) * 255).round().astype(np.uint8))
        pixels = np.asarray(image.resize((self.width, self.height), Image.Resampling.BILINEAR))
        mask = np.zeros(pixels.shape, bool)
        for (x0, y0, x1, y1), score in zip(self.boxes, self.scores, strict=True):
            crop = pixels[y0:y1, x0:x1]
            mask[y0:y1, x0:x1] |= crop >= min(self.threshold * 255, crop.max()) if score else True
        return mask


def find_objects(values: ArrayLike, width: int, height: int, *, threshold: float | None = None) -> Objects:
    """Return the objects in an (h, w) map that covers an image of `width` x `height` pixels.

    An object is a connected component above `threshold`, a fraction of the map's range. Small and weak
    components are dropped. A constant map gives the full image, with a score of 0.
    """
    threshold = THRESHOLD if threshold is None else threshold
    if not 0 <= threshold < 1:
        raise ValueError(f"threshold is {threshold}; pass a fraction of the map's range in [0, 1)")
    values = np.array(values, np.float32)
    upsampled = _upsample_map(values)
    image_size, map_size = np.array([width, height]), np.array(upsampled.shape[::-1])
    components = _select_components(upsampled, threshold) or [(np.array([0, 0, *map_size]), 0.0)]
    boxes = []
    for box, _ in components:  # round outward
        (x0, y0), (x1, y1) = box[:2] * image_size // map_size, -(-box[2:] * image_size // map_size)
        boxes.append((int(x0), int(y0), int(x1), int(y1)))
    return Objects(tuple(boxes), tuple(peak for _, peak in components), values, width, height, threshold)


def _upsample_map(values: np.ndarray) -> np.ndarray:
    height, width = np.atleast_2d(values).shape[:2]
    return normalize_map(resize_map(values, max(height, _MIN_MAP_SIZE), max(width, _MIN_MAP_SIZE)))


def _select_components(values: np.ndarray, threshold: float) -> list[tuple[np.ndarray, float]]:
    """Return the box and the peak of each object, the strongest first."""
    rows, columns = np.nonzero(foreground := values > threshold)
    if not len(rows):
        return []
    labels, values = label_components(foreground)[rows, columns], values[rows, columns]
    # The fourth power ranks a bright object above a larger one of another class, which the map attenuates.
    strengths = np.bincount(labels, np.square(np.square(values)))
    candidates = np.flatnonzero(strengths >= _MIN_RELATIVE_STRENGTH * strengths.max())
    selected: list[tuple[np.ndarray, float]] = []
    for label in candidates[np.argsort(-strengths[candidates], kind="stable")]:
        x, y, peak = columns[labels == label], rows[labels == label], float(values[labels == label].max())
        if selected and peak < _MIN_PEAK:
            continue
        box = np.array([x.min(), y.min(), x.max() + 1, y.max() + 1])
        for other, _ in selected:
            if _compute_intersection(box, other) > _MAX_OVERLAP * min(box_area(box), box_area(other)):
                other[:2], other[2:] = np.minimum(other[:2], box[:2]), np.maximum(other[2:], box[2:])
                break
        else:
            selected.append((box, peak))
    return selected


def box_iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return the intersection over union of broadcastable (..., 4) boxes; right and bottom are exclusive."""
    first, second = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    intersection = _compute_intersection(first, second)
    return intersection / np.maximum(box_area(first) + box_area(second) - intersection, np.finfo(float).tiny)


def _compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sizes = (np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])).clip(0)
    return sizes[..., 0] * sizes[..., 1]
