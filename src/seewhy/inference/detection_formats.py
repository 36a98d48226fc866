"""The files that detectors train on: COCO's JSON, and YOLO's labels, image lists and data.yaml."""

import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from seewhy.localization.boxes import Box, Objects

YOLO_CONFIG = "data.yaml"
YOLO_LISTS = {split: f"{split}.txt" for split in ("train", "val", "test")}
_VALIDATION_FRACTION = 0.2


def encode_yolo_labels(objects: Objects, class_index: int) -> bytes:
    """Return a line for each box: the class, then the center, width and height as fractions of the image."""
    corners = np.array(objects.boxes).reshape(-1, 2, 2) / (objects.width, objects.height)
    rows = np.concatenate([corners.mean(1), corners[:, 1] - corners[:, 0]], axis=1)
    return "".join(f"{class_index} {' '.join(f'{value:.6f}' for value in row)}\n" for row in rows).encode()


def encode_yolo_list(image_files: Sequence[str]) -> bytes:
    """Return a line for each image. Ultralytics resolves a path against the list's directory only after "./"."""
    return b"".join(os.fsencode(f"./{name}\n") for name in image_files)


def encode_yolo_config(labels: Sequence[str], splits: Sequence[str]) -> bytes:
    """Return data.yaml. It has no `path` key, so its paths are relative to the file."""
    config = {split: YOLO_LISTS[split] for split in splits} | {"names": dict(enumerate(labels))}
    return yaml.safe_dump(config, encoding="utf-8", allow_unicode=True, sort_keys=False)


def read_yolo_classes(path: Path) -> dict[str, str] | None:
    """Return the class names of a data.yaml by their index as text; None if it is missing or lists none."""
    try:
        names = yaml.load(path.read_bytes(), yaml.BaseLoader)["names"]  # this loader leaves every value a string
    except (FileNotFoundError, yaml.YAMLError, LookupError, TypeError):
        return None
    return names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}


def read_yolo_list(path: Path) -> set[str]:
    """Return the images that the list `path` names, relative to its directory; none if it is missing."""
    lines = map(os.fsdecode, path.read_bytes().splitlines()) if path.is_file() else ()
    return {Path(os.path.relpath(path.parent / line.strip(), path.parent)).as_posix() for line in lines}


def select_validation_images(
    classes: Mapping[str, int], *, previous_val: Set[str], previous_train: Set[str], excluded: Set[str]
) -> set[str]:
    """Return the digests of a fifth of each class's images, given each image's class by its digest.

    An image stays in its previous split, unless its class would then be missing from one of the two. Images in
    `excluded` are never selected.
    """

    def get_priority(digest: str) -> tuple[bool, bool, str]:
        return digest not in previous_val, digest in previous_train, digest

    digests_by_class, selected = defaultdict(set), set()
    for digest, class_index in classes.items():
        digests_by_class[class_index].add(digest)
    for digests in digests_by_class.values():
        count, candidates = max(round(_VALIDATION_FRACTION * len(digests)), 1), digests - excluded
        if previous_count := len(candidates & previous_val):
            count = max(previous_count, min(count, len(candidates - previous_train)))
        selected.update(sorted(candidates, key=get_priority)[: min(count, len(digests) - 1)])
    if not selected and len(classes) > 1:  # every class has a single image
        return set(sorted(classes.keys() - excluded, key=get_priority)[:1])
    return selected


def get_coco_name(split: str) -> str:
    return f"{split or 'annotations'}.json"


def read_coco_images(path: Path) -> set[str] | None:
    """Return the images that the COCO file `path` names, relative to its directory; None if it is invalid."""
    directory = "images" if path.stem.startswith("annotations") else f"images/{path.stem.partition('-')[0]}"
    try:
        images = json.loads(path.read_bytes())["images"]
        return {posixpath.normpath(posixpath.join(directory, image["file_name"])) for image in images}
    except (ValueError, LookupError, TypeError):
        return None


class CocoFile:
    """The COCO instances of one `split`. IDs start at 1, so a category's ID is its class index plus 1."""

    def __init__(self, labels: Sequence[str], split: str) -> None:
        self._labels, self._image_directory = labels, f"images/{split}"
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add_image(self, image_file: str, objects: Objects, class_index: int, regions: list[dict[str, Any]]) -> None:
        """Add the image whose path in the dataset is `image_file`, with the `encode_coco_regions` of `objects`."""
        image_id, file_name = len(self._images) + 1, posixpath.relpath(image_file, self._image_directory)
        self._images.append({"id": image_id, "file_name": file_name, "width": objects.width, "height": objects.height})
        for region in regions:
            ids = {"id": len(self._annotations) + 1, "image_id": image_id, "category_id": class_index + 1}
            self._annotations.append(ids | region)

    def to_bytes(self) -> bytes:
        categories = [{"id": index + 1, "name": label} for index, label in enumerate(self._labels)]
        info = {"description": "Boxes and masks that seewhy found from class labels alone"}
        tables = {"images": self._images, "annotations": self._annotations, "categories": categories}
        return json.dumps({"info": info, "licenses": [], **tables}).encode()  # ASCII, which any locale reads


def encode_coco_regions(objects: Objects, mask: np.ndarray) -> list[dict[str, Any]]:
    """Return each object's box, area and run-length mask, given the (H, W) boolean `mask` of all objects."""
    return [
        {
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "area": int(np.count_nonzero(mask[y0:y1, x0:x1])),
            "segmentation": {"size": list(mask.shape), "counts": _encode_runs(mask, (x0, y0, x1, y1))},
            "iscrowd": 0,
            "score": round(score, 4),
        }
        for (x0, y0, x1, y1), score in zip(objects.boxes, objects.scores, strict=True)
    ]


def _encode_runs(mask: np.ndarray, box: Box) -> str:
    """Return COCO's compressed run lengths of `mask` within `box`: background and object in turn, by column."""
    x0, y0, x1, y1 = box
    columns = np.zeros((x1 - x0, len(mask)), bool)
    columns[:, y0:y1] = mask[y0:y1, x0:x1].T
    changes = np.flatnonzero(np.diff(columns.ravel(), prepend=False, append=False)) + x0 * len(mask)
    runs, codes = np.diff(changes, prepend=0, append=mask.size).tolist(), []
    for index, run in enumerate(runs if runs[-1] else runs[:-1]):
        # From the fourth run on, the difference to the run before last is stored, in signed groups of five bits.
        value = run - runs[index - 2] if index > 2 else run
        while not -16 <= value < 16:
            codes.append(value & 31 | 32)
            value >>= 5
        codes.append(value & 31)
    return bytes(code + 48 for code in codes).decode("ascii")
