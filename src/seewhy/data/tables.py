"""Reading a CSV file with an image path in each row, as people and spreadsheets save it, and its labels."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from seewhy.data.names import fold_name, normalize_name
from seewhy.data.sources import has_image_suffix
from seewhy.errors import DatasetError
from seewhy.utils.text import format_names

_DELIMITERS = ",;\t|"
# Column names, in order of precedence.
_PATH_COLUMNS = ("path", "file path", "filepath", "image path", "file", "filename", "file name", "image")
LABEL_COLUMNS = ("label", "labels", "class", "class name", "category", "species", "wnid", "target")
_SPLIT_COLUMNS = ("split", "subset", "set")

logger = logging.getLogger(__name__)


class Table:
    """The rows of a CSV file, padded to equal length.

    Of the rows above the first image path, the header is the last with one of `expected_columns`, or else the last.
    `row_description` tells error messages what a row holds besides a path.
    """

    def __init__(self, file: Path, expected_columns: Sequence[str], row_description: str) -> None:
        rows = _read_rows(file, row_description)
        first_line = next(line for line, cells in rows.items() if _is_image_row(cells))
        candidates = [cells for line, cells in rows.items() if line < first_line and sum(map(bool, cells)) > 1]
        matches = [cells for cells in candidates if _find_column(cells, expected_columns) is not None]
        self.file = file
        self.header: list[str] = (matches or candidates or [[]])[-1]  # empty if there is none
        self.body = {line: cells for line, cells in rows.items() if line >= first_line}
        path_counts = Counter(
            column for cells in self.body.values() for column, cell in enumerate(cells) if has_image_suffix(cell)
        )
        path_column = self.find_column(_PATH_COLUMNS)
        if path_column is None or path_column not in path_counts:
            path_column = path_counts.most_common(1)[0][0]
        self.path_column = path_column
        self.image_rows = [cells for cells in self.body.values() if has_image_suffix(cells[path_column])]

    def find_column(self, names: Sequence[str]) -> int | None:
        """Return the index of the first of `names` that the header has."""
        return _find_column(self.header, names)

    def iter_rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Yield the line number, the image's path and the cells of each row. Paths are relative to the file."""
        for line, cells in self.body.items():
            name = cells[self.path_column]
            if any(map(_contains_other_rows, cells)):
                raise DatasetError(f"{self.file}: the row of {name[:80]} has an unclosed quote; close it")
            path = _resolve_path(self.file.parent, name)
            if has_image_suffix(name) or os.path.isfile(path):
                yield line, path, cells
            elif cells != self.header:
                logger.warning("%s, line %d has no image path and is skipped", self.file, line)


def read_label_table(file: Path) -> list[tuple[str, str, str]]:
    """Return the path, the label and the lowercase split of each distinct image. The split may be empty."""
    table = Table(file, LABEL_COLUMNS, "a label, like cats/1.jpg,cat")
    label_column, split_column = _find_label_column(table), table.find_column(_SPLIT_COLUMNS)
    # Text beyond the last named column would be the rest of a label with an unquoted delimiter.
    if table.header and not any(table.header[label_column + 1 :]):
        for cells in table.image_rows:
            if any(cells[label_column + 1 :]):
                raise DatasetError(
                    f"{file}: the row {format_names([cell for cell in cells if cell])} has more cells than the "
                    "header; put the label in quotes, or name the extra column"
                )
    rows: dict[str, tuple[str, str, str]] = {}
    for line, path, cells in table.iter_rows():
        name, label = cells[table.path_column], normalize_name(cells[label_column])
        if not label:
            raise DatasetError(f"{file}, line {line}: {name} has no label; add one or delete the row")
        split = "" if split_column is None else cells[split_column].lower()
        _, first_label, _ = rows.setdefault(path, (path, label, split))
        if first_label != label:
            raise DatasetError(
                f"{file}, line {line}: {name} is labeled both {first_label!r} and {label!r}; delete one row"
            )
    return list(rows.values())


def _find_label_column(table: Table) -> int:
    if (column := table.find_column(LABEL_COLUMNS)) is not None and column != table.path_column:
        return column
    header, rows = table.header, table.image_rows
    candidates = [i for i in range(len(rows[0])) if i != table.path_column and any(cells[i] for cells in rows)]
    if header and any(header[i] for i in candidates):  # an unnamed column beside named ones is a row index
        candidates = [i for i in candidates if header[i] and i != table.find_column(_SPLIT_COLUMNS)]
    if len(candidates) != 1:
        among = f" among {format_names([(header or rows[0])[i] for i in candidates])}" if candidates else ""
        raise DatasetError(f"{table.file}: cannot identify the label column{among}; name it 'label'")
    return candidates[0]


def _read_rows(file: Path, row_description: str) -> dict[int, list[str]]:
    """Return the nonempty rows by line number, split at the delimiter that gives the most image rows."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        candidates = [_parse_rows(text, delimiter) for delimiter in _DELIMITERS]
    except (UnicodeDecodeError, csv.Error) as error:
        raise DatasetError(f'{file} is not a CSV file in UTF-8; save the table as "CSV UTF-8"') from error
    rows = max(candidates, key=lambda candidate: sum(map(_is_image_row, candidate.values())))
    if not any(map(_is_image_row, rows.values())):
        raise DatasetError(f"{file} has no row with an image path and {row_description}")
    column_count = max(map(len, rows.values()))
    return {line: cells + [""] * (column_count - len(cells)) for line, cells in rows.items()}


def _parse_rows(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return {line: cells for line, cells in rows if any(cells)}


def _is_image_row(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(has_image_suffix, cells))


def _contains_other_rows(cell: str) -> bool:
    later_lines = cell.partition("\n")[2]
    return any(has_image_suffix(field.strip()) for field in re.split(f"[{_DELIMITERS}\n]", later_lines))


def _find_column(header: list[str], names: Sequence[str]) -> int | None:
    folded_header = [fold_name(cell) for cell in header]
    return next((folded_header.index(name) for name in names if name in folded_header), None)


def _resolve_path(directory: Path, name: str) -> str:
    """Return the path of `name`, which may have backslashes or another Unicode normalization than the file."""
    posix_name = name.replace("\\", "/")
    variants = (name, posix_name, *(unicodedata.normalize(form, posix_name) for form in ("NFC", "NFD")))
    paths = [str(directory / variant) for variant in dict.fromkeys(variants)]
    return next(filter(os.path.exists, paths), str(directory / posix_name))
