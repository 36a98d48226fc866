"""Reading a CSV file of image paths and boxes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from seewhy.data.names import normalize_name
from seewhy.data.tables import LABEL_COLUMNS, Table
from seewhy.errors import DatasetError
from seewhy.utils.text import format_names

# Pairs of column names, in order of precedence.
_TOP_LEFT = [("x0", "y0"), ("xmin", "ymin"), ("x min", "y min"), ("left", "top"), ("x1", "y1"), ("x", "y")]
_BOTTOM_RIGHT = [("x1", "y1"), ("xmax", "ymax"), ("x max", "y max"), ("right", "bottom"), ("x2", "y2")]
_SIZE = [("w", "h"), ("width", "height")]
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[1-9][.,]\d{3}")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")


@dataclass(frozen=True)
class BoxRow:
    line: int
    name: str  # the path as the table spells it
    path: str
    box: tuple[float, ...] | None  # xyxy in pixels; None if all four cells are empty
    label: str | None


def read_box_table(file: str | os.PathLike[str]) -> list[BoxRow]:
    """Return one row for each box. Paths in the file are relative to its directory."""
    if not os.path.isfile(file):
        raise DatasetError(f"there is no file {file}; give a CSV with the columns path, x0, y0, x1, y1")
    table = Table(Path(file), [x_name for x_name, _ in _TOP_LEFT], "a box, like cats/1.jpg,10,20,110,90")
    box_columns, is_xywh = _find_box_columns(table)
    label_column, table_rows = table.find_column(LABEL_COLUMNS), list(table.iter_rows())
    _check_number_format(table, [(line, cells[i]) for line, _, cells in table_rows for i in box_columns])
    rows = []
    for line, path, cells in table_rows:
        box = _parse_box([cells[i] for i in box_columns], is_xywh, location=f"{table.file}, line {line}")
        label = None if label_column is None else normalize_name(cells[label_column])
        rows.append(BoxRow(line, cells[table.path_column], path, box, label))
    if max((max(row.box) for row in rows if row.box), default=2) < 2:
        raise DatasetError(f"{file} seems to give its boxes as fractions of the image; give them in pixels")
    return rows


def _find_box_columns(table: Table) -> tuple[list[int], bool]:
    """Return the indices of the four columns, and whether the last two are the box's width and height."""
    # Corners take precedence: beside them, a width and a height are the image's.
    for last_pairs in (_BOTTOM_RIGHT, _SIZE):
        for names in (first_pair + last_pair for first_pair in _TOP_LEFT for last_pair in last_pairs):
            columns = [i for name in dict.fromkeys(names) if (i := table.find_column([name])) is not None]
            if len(columns) == 4:
                _check_row_lengths(table)
                return columns, last_pairs is _SIZE
    rows = table.image_rows
    columns = [i for i in range(len(rows[0])) if any(_NUMBER.fullmatch(cells[i]) for cells in rows)]
    if len(columns) != 4 or (table.header and any(table.header[i] for i in columns)):
        candidates = format_names([cell for cell in table.header or rows[0] if cell], 8)
        raise DatasetError(
            f"{table.file}: cannot identify the box columns among {candidates}; "
            "name them x0, y0, x1, y1 or x, y, width, height"
        )
    return columns, False


def _check_row_lengths(table: Table) -> None:
    """Refuse a number beyond the last named column, where an unquoted decimal comma would have shifted it."""
    column_count = max(i for i, name in enumerate(table.header) if name) + 1
    for line, cells in table.body.items():
        if any(map(_NUMBER.fullmatch, cells[column_count:])):
            raise DatasetError(
                f"{table.file}, line {line} has more numbers than the header has columns; "
                "write decimals with a point, or name the extra column"
            )


def _check_number_format(table: Table, cells: list[tuple[int, str]]) -> None:
    """Refuse 1,250 among the (line, text) `cells`, unless another shows that its separator is a decimal one."""
    # With three decimals throughout, no number is a bare integer.
    has_integer = any(text.isdigit() for _, text in cells)
    for separator in ".,":
        matches = [(line, text) for line, text in cells if separator in text]
        if has_integer and matches and all(_AMBIGUOUS_NUMBER.fullmatch(text) for _, text in matches):
            raise DatasetError(
                f"{table.file}, line {matches[0][0]}: {matches[0][1]} may have a decimal or a thousands "
                "separator; save the numbers without thousands separators"
            )


def _parse_box(cells: list[str], is_xywh: bool, location: str) -> tuple[float, ...] | None:
    if not any(cells):
        return None
    numbers = [_THOUSANDS_SEPARATOR.sub("", cell).replace("\u2212", "-") for cell in cells]
    for cell, number in zip(cells, numbers, strict=True):
        if not _NUMBER.fullmatch(number):
            raise DatasetError(f"{location}: {cell!r} is not a number; give all four box coordinates in pixels")
    x0, y0, x1, y1 = (float(number.replace(",", ".")) for number in numbers)
    return (x0, y0, x0 + x1, y0 + y1) if is_xywh else (x0, y0, x1, y1)
