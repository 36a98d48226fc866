"""Labeled images from class directories, a CSV file, or pairs in memory."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from seewhy.data.decoding import FORMAT_NAMES
from seewhy.data.images import Source, materialize_source
from seewhy.data.names import normalize_name
from seewhy.data.sources import check_not_model_directory, list_directory, walk_images
from seewhy.data.tables import read_label_table
from seewhy.errors import DatasetError
from seewhy.utils.outputs import Manifest
from seewhy.utils.text import format_names

type Data = str | os.PathLike[str] | Iterable[tuple[Source, object]]
type Split = Literal["train", "val", "test", "all"]

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_DATA_HINT = "give a directory of class directories, a CSV of path and label, or (image, label) pairs"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Images and their class names, as parallel sequences."""

    sources: Sequence[Source]
    labels: Sequence[str]

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[Source, object]]) -> Self:
        """Collect (source, label) `pairs`. An encoded image becomes `bytes` before the next pair is requested."""
        sources, labels = [], []
        for index, pair in enumerate(pairs):
            try:
                source, label = pair
            except (TypeError, ValueError) as error:
                raise DatasetError(f"item {index} of the data is not a pair; {_DATA_HINT}") from error
            sources.append(materialize_source(source))
            labels.append(normalize_name(label))
        return cls(sources, labels)

    def __add__(self, other: "Dataset") -> "Dataset":
        return Dataset([*self.sources, *other.sources], [*self.labels, *other.labels])


def read_splits(data: Data) -> dict[Split, Dataset]:
    """Return the train, val and test splits that `data` has, or all of it under "all"."""
    if hasattr(data, "samples") and hasattr(data, "classes"):  # torchvision's ImageFolder
        data = [(path, data.classes[index]) for path, index in data.samples]
    if not isinstance(data, str | os.PathLike):
        is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if not is_iterable or not (dataset := Dataset.from_pairs(data)).sources:
            raise DatasetError(f"the data, of type {type(data).__name__}, has no images; {_DATA_HINT}")
        return {"all": dataset}
    path = Path(data)
    if path.is_dir():
        return _read_directory(path)
    if not path.exists():
        raise DatasetError(f"{path} does not exist; give a directory of class directories, or a CSV file")
    if path.suffix.lower() == ".mat":
        raise DatasetError(f"{path} has no images; render its line drawings first, with seewhy contours")
    return _read_table(path)


def select_split(splits: dict[Split, Dataset], *names: Split) -> Dataset:
    """Return all of the data if it is not split, and otherwise the first of the splits `names` that exists."""
    if "all" in splits:
        return splits["all"]
    for name in names:
        if name in splits:
            logger.info("Using the %s split of the data.", name)
            return splits[name]
    raise DatasetError(
        f"the data has no {' or '.join(names)} split, only {format_names(list(splits))}; "
        "to use one of those, give its own directory"
    )


def _group_by_split(rows: Sequence[tuple[str, str, str]]) -> dict[Split, Dataset]:
    """Group (path, label, split name) `rows`. The split names are keys of `_SPLITS`."""
    return {
        split: Dataset.from_pairs((path, label) for path, label, name in rows if _SPLITS[name] == split)
        for split in dict.fromkeys(_SPLITS[name] for _, _, name in rows)
    }


def _read_table(file: Path) -> dict[Split, Dataset]:
    rows = read_label_table(file)
    split_names = {split for _, _, split in rows}
    if split_names.isdisjoint(_SPLITS):
        return {"all": Dataset.from_pairs((path, label) for path, label, _ in rows)}
    if invalid_names := sorted(split_names.difference(_SPLITS)):
        raise DatasetError(f"{file}: the split column has {format_names(invalid_names)}; use train, val or test")
    return _group_by_split(rows)


def _read_directory(root: Path) -> dict[Split, Dataset]:
    names = _list_nonempty_subdirectories(root)
    # "train" may be a class of vehicles, and "valid" a class of forms. A split contains class directories.
    candidates = [name for name in names if name.lower() in _SPLITS]
    without_images = [name for name in candidates if not list_directory(root / name)[0]]
    with_classes = [name for name in candidates if len(_list_nonempty_subdirectories(root / name)) > 1]
    split_names = [name for name in candidates if name in without_images or name in with_classes]
    if split_names and (len(candidates) > 1 or candidates == names):
        rows = [(*pair, name.lower()) for name in split_names for pair in _read_classes(root / name)]
        if skipped := [name for name in names if name not in split_names]:
            logger.warning("skipped %s in %s: not a train, val or test split", format_names(skipped), root)
        return _group_by_split(rows)
    for name in candidates:
        if _SPLITS[name.lower()] == "train" and name in without_images and name in with_classes:
            raise DatasetError(
                f"{root / name} may be a class or the training set; if it is the training set, give that "
                "directory itself or name its sibling val or test, and if it is a class, rename it"
            )
    if len(candidates) > 1 and candidates == names:
        raise DatasetError(
            f"the images in {format_names(candidates)} of {root} have no labels; "
            "sort them into one directory for each class, or give a CSV of path and label"
        )
    return {"all": Dataset.from_pairs(_read_classes(root))}


def _list_nonempty_subdirectories(directory: Path) -> list[str]:
    return [name for name in list_directory(directory)[1] if next(walk_images(directory / name), None)]


def _read_classes(root: Path) -> list[tuple[str, str]]:
    """Return the (path, label) pairs of the class directories in `root`."""
    unlabeled, names = list_directory(root)
    # `contours` and `annotate` create one subdirectory for each kind of result.
    if results := sorted({name.partition("/")[0] for name in Manifest(root).entries if "/" in name} & set(names)):
        if results == names:
            example = root / ("intact" if "intact" in results else results[0])
            raise DatasetError(
                f"the directories in {root} are kinds of result, not classes; give one, such as {example}"
            )
        logger.warning("skipped %s in %s: seewhy's own results", format_names(results), root)
    classes = {name: list(walk_images(root / name)) for name in names if name not in results}
    if not any(classes.values()):
        check_not_model_directory(root)
        problem = "has images but no class directories" if unlabeled else f"has no {FORMAT_NAMES} images"
        raise DatasetError(f"{root} {problem}; make one directory for each class, like {root / 'cat' / '1.jpg'}")
    if unlabeled:
        logger.warning("skipped %s in %s: not inside a class directory", format_names(unlabeled), root)
    if empty := [name for name, paths in classes.items() if not paths]:
        logger.warning("skipped %s in %s: no images inside, or only seewhy's own", format_names(empty), root)
    return [(path, name) for name, paths in classes.items() for path in paths]
