"""Normalizing class names, and matching those of a dataset to those of a model."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from seewhy.errors import DatasetError
from seewhy.utils.text import format_names


def normalize_name(name: object) -> str:
    """Return a class name in composed Unicode (NFC), because macOS stores names decomposed."""
    name = name.item() if hasattr(name, "item") else name  # a label from a tensor or an array
    return unicodedata.normalize("NFC", str(name)).strip()


def fold_name(name: str) -> str:
    """Return `name` casefolded, with spaces as word separators, and without the ".0" that a spreadsheet adds."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return re.sub(r"(?<=.)[\s_-]+", " ", re.sub(r"\.0*$", "", name))


class ClassIndex:
    """Looks up a model's class by its label, then by an alias, and then by either after `fold_name`."""

    def __init__(self, labels: Sequence[str], aliases: Mapping[str, Sequence[str]]) -> None:
        self._labels = labels
        self._tables: list[defaultdict[str, set[int]]] = [defaultdict(set) for _ in range(4)]
        by_label, by_alias, by_folded_label, by_folded_alias = self._tables
        for index, label in enumerate(labels):
            by_label[label].add(index)
            by_folded_label[fold_name(label)].add(index)
            for alias in aliases.get(label, ()):
                by_alias[alias].add(index)
                by_folded_alias[fold_name(alias)].add(index)

    def find(self, name: str) -> int | None:
        """Return the index of the class, or None if the model has no such class."""
        name = normalize_name(name)
        for table, key in zip(self._tables, (name, name, fold_name(name), fold_name(name)), strict=True):
            matches = sorted(table.get(key, ()))
            if len(matches) > 1:
                candidates = format_names([self._labels[index] for index in matches])
                raise DatasetError(f"the class {name!r} could be any of {candidates}; use one of those names")
            if matches:
                return matches[0]
        return None

    def find_all(self, names: Sequence[str]) -> np.ndarray:
        """Return the class index of each name, or -1 if the model has no such class."""
        indices = {name: self.find(name) for name in set(names)}
        return np.array([-1 if indices[name] is None else indices[name] for name in names], dtype=np.int64)
