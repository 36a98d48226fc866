"""The vecLD struct of the MATLAB Mid-Level Vision toolbox (Walther, Farzanfar, Han and Rezanejad, 2023)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.io import loadmat, savemat, whosmat

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing, contour_lengths, curvatures, lengths, orientations
from seewhy.contours.files import File, open_for_parsing, open_for_writing
from seewhy.contours.junction_detection import junctions
from seewhy.contours.symmetry import SCORES, Scores
from seewhy.errors import OptionError, UnreadableError

_TOOLBOX_NAMES = {"ribbon": "parallelism", "arrow": "Arrow", "star": "Star"}
_JUNCTION_FIELDS = ("position", "contourIDs", "segmentIDs", "angles", "minAngle", "maxAngle", "type")


def read_vecld(file: File) -> list[Drawing]:
    """Return the drawings in all variables of a MAT-file. Stored properties are not read.

    Raises `UnreadableError` with the cause and the remedy.
    """
    with open_for_parsing(file, "a MAT-file", "save it again with save(name, 'vecLD', '-v7')") as stream:
        try:
            variables = loadmat(stream)
        except NotImplementedError as error:
            raise UnreadableError("it is a version 7.3 MAT-file; save it again with '-v7'") from error
        drawings = [_parse_record(record) for value in variables.values() for record in _iter_records(value)]
    if not drawings:
        raise UnreadableError("it contains no vecLD; save a struct with the fields contours and imsize")
    return drawings


def estimate_drawing_count(file: File) -> int:
    """Count the structs and cells in the headers of a MAT-file. An unreadable file counts as 1."""
    with suppress(UnreadableError), open_for_parsing(file, "a MAT-file", "") as stream:
        return sum(math.prod(shape) for _, shape, kind in whosmat(stream) if kind in ("struct", "cell")) or 1
    return 1


def _iter_records(value: Any) -> Iterator[np.void]:
    """Yield the vecLD structs in a variable, including those nested in cells and other structs."""
    if not isinstance(value, np.ndarray) or not value.dtype.hasobject:
        return
    fields = value.dtype.names or ()
    for item in value.ravel(order="F"):
        if {"contours", "imsize"} <= set(fields):
            yield item
        else:
            for child in item if fields else [item]:
                yield from _iter_records(child)


def _parse_record(record: np.void) -> Drawing:
    def get_string(field: str) -> str:
        value = record[field] if field in (record.dtype.names or ()) else np.empty(0)
        while value.dtype == object and value.size:
            value = value.flat[0]
        return str(value.flat[0]) if value.size and value.dtype.kind == "U" else ""

    cells, size = record["contours"], tuple(record["imsize"].ravel()[:2].tolist())
    contours = cells.ravel(order="F") if cells.dtype == object or not cells.size else [cells]
    return Drawing.of(contours, size, get_string("originalImage"), get_string("lineMethod"))


def write_vecld(file: File, drawings: Drawing | Scores | Iterable[Drawing | Scores]) -> None:
    """Save the variable `vecLD`: a 1 by N struct array with the contours, properties and junctions.

    Pass a drawing's `Scores` instead of the drawing to save the scores too.
    """
    records = list(map(_build_record, [drawings] if isinstance(drawings, Drawing | Scores) else drawings))
    if not records:
        raise OptionError("drawings is empty; give at least one drawing")
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = [[record.get(name, np.empty((0, 0))) for name in names] for record in records]
    with open_for_writing(file) as stream:
        savemat(stream, {"vecLD": _to_struct_array(names, rows)}, do_compression=True)


def _build_record(source: Drawing | Scores) -> dict[str, Any]:
    """Integers are stored as doubles, because MATLAB's integer arithmetic rounds."""
    drawing = source if isinstance(source, Drawing) else source.raster.drawing
    contour_ids, junction_rows = drawing.contour_ids, []
    for junction in junctions(drawing):
        segment_ids, angles, kind = np.array(junction.segments), junction.angles, junction.kind
        contours = contour_ids[segment_ids]
        arrays = [junction.position, contours + 1.0, segment_ids - drawing.offsets[contours] + 1.0, angles]
        scalars = [min(angles), max(angles), _TOOLBOX_NAMES.get(kind, kind)]
        junction_rows.append([*map(np.array, arrays), *scalars])
    record = {
        "originalImage": drawing.name,
        "imsize": np.array(drawing.size, float),
        "lineMethod": drawing.method,
        "numContours": float(drawing.num_contours),
        "contours": _to_cell_array(drawing.segments, drawing.offsets),
        "orientations": _to_cell_array(orientations(drawing), drawing.offsets),
        "lengths": _to_cell_array(lengths(drawing)[:, None], drawing.offsets),
        "contourLengths": contour_lengths(drawing)[:, None],
        "curvatures": _to_cell_array(curvatures(drawing), drawing.offsets),
        "junctions": _to_struct_array(_JUNCTION_FIELDS, junction_rows),
    }
    if isinstance(source, Scores):
        pixel_offsets = np.searchsorted(source.raster.segment_ids, drawing.offsets)
        for name in SCORES:
            field = _TOOLBOX_NAMES.get(name, name)
            record[field] = _to_cell_array(source[name][:, None].astype(np.float32), pixel_offsets)
            record[f"{field}Means"] = source.compute_contour_means(name)
    return record


def _to_cell_array(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.fromiter(ragged.split_sequences(values, offsets), object, len(offsets) - 1)[None]


def _to_struct_array(names: Sequence[str], rows: list[list[Any]]) -> np.ndarray:
    return np.array(list(map(tuple, rows)), [(name, object) for name in names])[None]
