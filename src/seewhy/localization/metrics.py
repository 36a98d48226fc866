"""Box and pixel metrics of the WSOL evaluation protocol (Choe et al., arXiv 2001.07437).

Every map is first resized to 224 x 224 and normalized to [0, 1]. All rates are in [0, 1].
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from seewhy.localization.boxes import box_iou
from seewhy.localization.level_sets import NUM_LEVELS, find_contour_boxes
from seewhy.localization.resizing import normalize_map, resize_map

IOUS = (0.3, 0.5, 0.7)
_MAP_SIZE = 224
_NUM_THRESHOLDS = 1000
_ONE_PIXEL = np.array([0, 0, 1, 1])  # extends a box to the right and the bottom


def preprocess_map(values: ArrayLike) -> np.ndarray:
    """Return an (h, w) map as the protocol scores it. A constant map, or one with NaN, gives zeros."""
    return normalize_map(resize_map(np.asarray(values, dtype=np.float64), _MAP_SIZE, _MAP_SIZE))


def _make_thresholds(count: int) -> np.ndarray:
    if count < 1:
        raise ValueError(f"thresholds is {count}; pass at least 1")
    return np.arange(count) * (1 / count)


class BoxAccuracy:
    """Counts the maps whose contours match a ground-truth box, at each of `thresholds` values in [0, 1)."""

    def __init__(self, thresholds: int = _NUM_THRESHOLDS) -> None:
        self.thresholds = _make_thresholds(thresholds)
        self.image_count = 0
        self._any_hits = np.zeros((len(IOUS), thresholds), np.int64)
        self._largest_hits = np.zeros((2, thresholds), np.int64)  # of all images, and of the correct ones

    def add(self, values: ArrayLike, boxes: ArrayLike, size: Sequence[float], *, correct: bool = True) -> None:
        """Count one image.

        Args:
            values: The (h, w) map of the true class, which covers the full image.
            boxes: The (N, 4) ground-truth boxes: x0, y0, x1, y1 in image pixels.
            size: The image's width and height.
            correct: Whether the model's top-1 prediction is the true class.
        """
        targets = (np.reshape(boxes, (-1, 4)) * float(_MAP_SIZE) / [*size, *size]).astype(np.int64)
        if not len(targets):
            raise ValueError("boxes is empty; pass at least one ground-truth box, or omit the image")
        image = preprocess_map(values) * (NUM_LEVELS - 1)
        levels = (self.thresholds * int(image.max())).astype(np.int64)
        best_ious, largest_ious = _compute_level_ious(image, targets)[:, levels]
        self._any_hits += best_ious >= np.array(IOUS)[:, None]
        self._largest_hits[: 1 + correct] += largest_ious >= 0.5
        self.image_count += 1

    def compute_curve(self, iou: float = 0.5) -> np.ndarray:
        """Return, for each threshold, the fraction of images in which any contour reaches `iou`."""
        if iou not in IOUS:
            raise ValueError(f"iou is {iou}; choose from {IOUS}")
        return self._to_rates(self._any_hits[IOUS.index(iou)])

    def compute_largest_curve(self) -> np.ndarray:
        """Return, for each threshold, the fraction of images whose largest contour reaches an IoU of 0.5."""
        return self._to_rates(self._largest_hits[0])

    def max_box_acc(self) -> float:
        return float(self.compute_largest_curve().max())

    def max_box_acc_v2(self) -> float:
        return float(np.mean([self.compute_curve(iou).max() for iou in IOUS]))

    def gt_known(self, threshold: float) -> float:
        """Return the fraction of images whose largest contour at `threshold` reaches an IoU of 0.5."""
        return float(self.compute_largest_curve()[np.abs(self.thresholds - threshold).argmin()])

    def top1(self, threshold: float) -> float:
        """Return the fraction of images that count for `gt_known` and are also classified correctly."""
        return float(self._to_rates(self._largest_hits[1])[np.abs(self.thresholds - threshold).argmin()])

    def _to_rates(self, hits: np.ndarray) -> np.ndarray:
        if not self.image_count:
            raise ValueError("no image has been added; call add first")
        return hits / self.image_count


def _compute_level_ious(image: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return (2, 256): at each level, the best IoU of any contour, and that of the largest contour."""

    def match_boxes(boxes: np.ndarray) -> np.ndarray:
        # The protocol's boxes end one pixel past the contour, and its IoU counts both edges as inside.
        boxes = np.minimum(boxes + _ONE_PIXEL, _MAP_SIZE - 1)
        return box_iou((boxes + _ONE_PIXEL)[:, None], targets + _ONE_PIXEL).max(1)

    contours = find_contour_boxes(image)
    if not len(contours.boxes):  # the protocol then uses the first pixel as the box
        return np.full((2, NUM_LEVELS), box_iou(_ONE_PIXEL, targets + _ONE_PIXEL).max())
    ious = np.zeros((2, NUM_LEVELS))
    np.maximum.at(ious[0], contours.levels, match_boxes(contours.boxes))
    ious[1, : len(contours.largest)] = match_boxes(contours.largest)
    return ious


class PixelPrecision:
    """PxAP: the area under the precision-recall curve of the pixels of all images."""

    def __init__(self, thresholds: int = _NUM_THRESHOLDS) -> None:
        self._bin_edges = np.append(_make_thresholds(thresholds), 1)
        self._histograms = np.zeros((2, thresholds + 1), np.int64)  # of background and of foreground pixels

    def add(self, values: ArrayLike, mask: ArrayLike, ignore: ArrayLike | None = None) -> None:
        """Count one image: its (h, w) map, its (H, W) object `mask`, and a mask of pixels to `ignore`."""
        bins = np.searchsorted(self._bin_edges, preprocess_map(values), side="right") - 1
        foreground = _resize_mask(mask)
        background = ~foreground if ignore is None else ~foreground & ~_resize_mask(ignore)
        for histogram, selected in zip(self._histograms, (background, foreground), strict=True):
            histogram += np.bincount(bins[selected], minlength=len(histogram))

    @property
    def object_pixels(self) -> int:
        return int(self._histograms[1].sum())

    def pxap(self) -> float:
        if not self.object_pixels:
            raise ValueError("no mask has an object pixel; add an image with a nonempty mask")
        false_positives, true_positives = self._histograms[:, ::-1].cumsum(1)
        precision = true_positives / np.maximum(true_positives + false_positives, 1)
        return float(precision @ self._histograms[1, ::-1] / true_positives[-1])


def _resize_mask(mask: ArrayLike) -> np.ndarray:
    """Resize to 224 x 224 like OpenCV's INTER_NEAREST, which does not align pixel centers."""
    mask = np.asarray(mask) != 0
    if mask.ndim != 2:
        raise ValueError(f"a mask must have shape (H, W), not {mask.shape}")
    rows, columns = ((np.arange(_MAP_SIZE) * (1 / (_MAP_SIZE / size))).astype(int) for size in mask.shape)
    return mask[rows][:, columns]
