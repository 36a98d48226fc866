"""Matching ground-truth boxes and masks to a dataset's images, and scoring and tuning a model's boxes on them."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from seewhy.data.box_table import BoxRow, read_box_table
from seewhy.data.datasets import Dataset
from seewhy.data.images import get_source_path, read_image
from seewhy.data.names import fold_name
from seewhy.data.sources import walk_images
from seewhy.errors import DatasetError, UnreadableError
from seewhy.inference.backend import match_classes
from seewhy.inference.predictor import Predictor
from seewhy.localization import THRESHOLD, BoxAccuracy, Objects, PixelPrecision, box_iou, find_objects
from seewhy.schemas import LocalizationMetrics
from seewhy.utils.progress import track_progress
from seewhy.utils.text import format_names

_CANDIDATE_THRESHOLDS = np.arange(10, 91, 4) / 100
_MIN_TUNING_SIZE = 3
_MAX_WARNINGS = 20
_MAX_SUFFIX_LENGTH = 4  # path components

logger = logging.getLogger(__name__)


class GroundTruth:
    """The boxes of a table and the masks of a directory, by the index of their image in `dataset`.

    Names are looked up in all `splits` of the data, so that one split never gets another's boxes.
    """

    def __init__(
        self,
        dataset: Dataset,
        splits: Iterable[Dataset],
        boxes: str | os.PathLike[str] | None,
        masks: str | os.PathLike[str] | None = None,
    ) -> None:
        self.problems: list[str] = []
        self._table_path, self._paths = boxes, [get_source_path(source) for source in dataset.sources]
        self._dataset_size, dataset_paths = len(self._paths), set(self._paths)
        split_paths = (get_source_path(source) for split in splits for source in split.sources)
        self._paths += [path for path in split_paths if path not in dataset_paths]
        self.box_rows = {} if boxes is None else self._match_rows(read_box_table(boxes), dataset.labels)
        self._mask_paths = {} if masks is None else self._match_masks(masks)

    def __contains__(self, index: int) -> bool:
        return index in self.box_rows or index in self._mask_paths

    def get_boxes(self, index: int, width: int, height: int) -> np.ndarray:
        """Return an image's (N, 4) valid boxes, clipped to its upright size. N may be 0."""
        boxes = []
        for row in self.box_rows.get(index, ()):
            box = np.array(row.box)
            clipped = box.clip(0, [width, height] * 2)
            is_valid = (clipped[2:] > clipped[:2]).all()
            subject = f"the box {' '.join(f'{value:g}' for value in box)} of {row.name}"
            if not (box[2:] > box[:2]).all():
                self._add_problem(f"{subject} is empty or inverted, and is skipped; give x0, y0, x1, y1", row)
            elif not is_valid or np.abs(clipped - box).max() > 0.01:  # sums of decimals are not exact
                action = "clipped" if is_valid else "skipped"
                self._add_problem(f"{subject} lies outside its image of {width} x {height}, and is {action}", row)
            boxes += [clipped] if is_valid else []
        return np.reshape(boxes, (-1, 4))

    def read_mask(self, index: int, width: int, height: int) -> np.ndarray | None:
        """Return an image's (height, width) boolean mask, in which black is background; None if it has none."""
        if (path := self._mask_paths.get(index)) is None:
            return None
        try:
            mask = read_image(path)
        except UnreadableError as error:
            self._add_problem(f"cannot read the mask {path}: {error}")
            return None
        if (mask.width, mask.height) != (width, height):
            sizes = f"{mask.width} x {mask.height}, but its image is {width} x {height}"
            self._add_problem(f"the mask {path} is {sizes}; it is skipped")
            return None
        return np.asarray(mask.pixels.any(2))

    def _match_rows(self, rows: list[BoxRow], labels: Sequence[str]) -> dict[int, list[BoxRow]]:
        path_index = _PathIndex(self._paths)
        matched: defaultdict[int, list[BoxRow]] = defaultdict(list)
        unused_names = []
        for row in rows:
            exists = os.path.exists(row.path)
            indices = path_index.find_path(row.path) if exists else path_index.find_suffix(row.name)
            if not exists and not indices:
                self._add_problem(f"{row.name} matches no image", row)
            elif not exists and len(indices) > 1:
                paths = self._format_paths(indices)
                self._add_problem(f"{row.name} could be any of {paths}; give its directory too", row)
            elif not (indices := [index for index in indices if index < self._dataset_size]):
                unused_names.append(row.name)
            elif row.box is None:
                self._add_problem(f"{row.name} has no box", row)
            else:
                for index in indices:
                    matched[index].append(row)
        if not matched:
            raise DatasetError(
                f"{self._table_path} has no box for any of the images used, such as {self._format_paths([0])}; it "
                f"names {format_names([row.name for row in rows], 2)}. Give paths relative to the table's directory"
            )
        if unused_names:
            logger.info("Skipping the boxes of images that are not used: %s.", format_names(unused_names, 2))
        # A table made for a detector also lists the objects of other classes.
        return {
            index: [row for row in image_rows if fold_name(row.label or "") == fold_name(labels[index])] or image_rows
            for index, image_rows in matched.items()
        }

    def _match_masks(self, directory: str | os.PathLike[str]) -> dict[int, str]:
        if not os.path.isdir(directory):
            raise DatasetError(f"there is no directory {directory}; give one of PNG masks, named like the images")
        path_index = _PathIndex([path and os.path.splitext(path)[0] for path in self._paths])
        matched: dict[int, str] = {}
        for path in (path for path in walk_images(directory) if path.lower().endswith(".png")):
            indices = path_index.find_suffix(os.path.splitext(os.path.relpath(path, directory))[0])
            if len(indices) > 1:
                self._add_problem(f"the mask {path} could be for any of {self._format_paths(indices)}; it is skipped")
            elif not indices:
                self._add_problem(f"the mask {path} matches no image")
            elif indices[0] < self._dataset_size:
                matched[indices[0]] = max(matched.get(indices[0], ""), path, key=len)
        if not matched:
            raise DatasetError(
                f"{directory} has no PNG named like any of the images used, such as {self._format_paths([0])}; "
                "name each mask like its image, in the same class directories or in none"
            )
        return matched

    def _format_paths(self, indices: list[int]) -> str:
        return format_names([self._paths[index] or "an image in memory" for index in indices], 2)

    def _add_problem(self, problem: str, row: BoxRow | None = None) -> None:
        self.problems.append(problem if row is None else f"{self._table_path}, line {row.line}: {problem}")
        if len(self.problems) <= _MAX_WARNINGS:
            logger.warning("%s", self.problems[-1])
        elif len(self.problems) == _MAX_WARNINGS + 1:
            logger.warning("there are more such problems; evaluate --format json lists them all")


class _PathIndex:
    """Finds the indices of paths, by the full path or by its last components."""

    def __init__(self, paths: Sequence[str | None]) -> None:
        self._by_path: defaultdict[str, list[int]] = defaultdict(list)
        self._by_suffix: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, path in enumerate(paths):
            if path is not None:
                self._by_path[os.path.realpath(path)].append(index)
                components = _split_path(os.path.abspath(path))
                for length in range(1, min(len(components), _MAX_SUFFIX_LENGTH) + 1):
                    self._by_suffix[components[-length:]].append(index)

    def find_path(self, path: str) -> list[int]:
        return self._by_path.get(os.path.realpath(path), [])

    def find_suffix(self, path: str) -> list[int]:
        return self._by_suffix.get(_split_path(path)[-_MAX_SUFFIX_LENGTH:], [])


def _split_path(path: str) -> tuple[str, ...]:
    return Path(unicodedata.normalize("NFC", path).replace("\\", "/")).parts


class LocalizationEvaluator:
    """Accumulates the localization metrics of `evaluate`, one image at a time."""

    def __init__(self, ground_truth: GroundTruth) -> None:
        self.ground_truth = ground_truth
        self._boxes, self._pixels = BoxAccuracy(), PixelPrecision()
        self._image_count = self._box_count = self._main_box_hits = self._mask_count = 0
        self._threshold = THRESHOLD

    def add_image(self, index: int, objects: Objects | None, *, is_correct: bool) -> None:
        """Count an image of one of the model's classes. `objects` are of its true class, if it has ground truth."""
        self._image_count += 1
        if objects is None:
            return
        size, self._threshold = (objects.width, objects.height), objects.threshold
        if len(boxes := self.ground_truth.get_boxes(index, *size)):
            self._boxes.add(objects.map, boxes, size, correct=is_correct)
            self._box_count += 1
            self._main_box_hits += bool(box_iou(objects.boxes[0], boxes).max() >= 0.5)
        if (mask := self.ground_truth.read_mask(index, *size)) is not None:
            self._pixels.add(objects.map, mask)
            self._mask_count += 1

    def compute_metrics(self) -> LocalizationMetrics:
        boxes, count, has_masks = self._boxes, self._box_count or None, bool(self._pixels.object_pixels)
        if not count and not has_masks:
            raise DatasetError("no image of the model's classes has a usable box or mask; see the reasons above")
        for kind, scored_count in (("box", self._box_count), ("mask", self._mask_count)):
            if scored_count and (missing_count := self._image_count - scored_count):
                logger.warning("%d of %d images have no %s to be scored on", missing_count, self._image_count, kind)
        return LocalizationMetrics(
            max_box_acc=count and boxes.max_box_acc(),
            max_box_acc_v2=count and boxes.max_box_acc_v2(),
            gt_known=count and boxes.gt_known(self._threshold),
            top1=count and boxes.top1(self._threshold),
            main_box=count and self._main_box_hits / count,
            threshold=count and self._threshold,
            image_count=count,
            pxap=self._pixels.pxap() if has_masks else None,
            mask_count=self._mask_count if has_masks else None,
            problems=self.ground_truth.problems,
        )


def tune_box_threshold(predictor: Predictor, dataset: Dataset, ground_truth: GroundTruth) -> float | None:
    """Return the threshold whose main boxes have the best mean IoU, or None if none clearly beats the default."""
    targets = match_classes(dataset.labels, predictor.backend, None)
    indices = [index for index in sorted(ground_truth.box_rows) if targets[index] >= 0]
    sources, ious = [dataset.sources[index] for index in indices], []
    classes = targets[indices]
    results = predictor.map_results(lambda result: result.prediction.objects, sources, boxes=True, classes=classes)
    with track_progress("Tuning boxes", len(indices), predictor.options.progress) as advance:
        for index, objects in zip(indices, results, strict=True):
            if objects is not None and len(boxes := ground_truth.get_boxes(index, objects.width, objects.height)):
                main_boxes = (
                    find_objects(objects.map, objects.width, objects.height, threshold=threshold).boxes[0]
                    for threshold in (THRESHOLD, *_CANDIDATE_THRESHOLDS)
                )
                ious.append([box_iou(box, boxes).max() for box in main_boxes])
            advance()
    if len(ious) < _MIN_TUNING_SIZE:
        raise DatasetError(
            f"only {len(ious)} images of the model's classes have a usable box; give {_MIN_TUNING_SIZE} or more"
        )
    default_ious, candidate_ious = np.array(ious)[:, 0], np.array(ious)[:, 1:]
    # Smoothing keeps a chance peak in the curve of a few images from winning.
    best = int(np.convolve(np.pad(candidate_ious.mean(0), 1, "edge"), [1, 2, 1], "valid").argmax())
    gains = candidate_ious[:, best] - default_ious
    message = f"On {len(ious):,} images, the boxes have a mean IoU of {default_ious.mean():.2f}"
    if gains.mean() <= gains.std(ddof=1) / np.sqrt(len(gains)):
        logger.info("%s, and no other threshold does clearly better.", message)
        return None
    logger.info("%s at the default threshold, and of %.2f at the new one.", message, candidate_ious[:, best].mean())
    return float(_CANDIDATE_THRESHOLDS[best])
