"""Printing one result for each image, as it arrives."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from seewhy.cli.terminal import measure_width, print_row, print_stderr
from seewhy.schemas import to_dict
from seewhy.utils.progress import track_progress
from seewhy.utils.text import CONTROL_CHARACTERS, escape_controls, format_csv_cell

if TYPE_CHECKING:
    from seewhy.inference.explain import Explanation
    from seewhy.inference.postprocessing import Prediction

_MAX_LABEL_WIDTH = 32


def format_json(value: Any) -> str:
    """Return one line of JSON that is readable in any script and has no raw control character."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def print_predictions(
    predictions: Iterable["Prediction"],
    labels: Sequence[str],
    format: str,
    *,
    boxes: bool,
    topk: int,
    total: int | None,
) -> int:
    """Print `predictions` as a "table", as "csv" or as "jsonl". Return the number of unreadable images."""
    label_width = min(measure_width([*labels, "(unknown)"]), _MAX_LABEL_WIDTH) if format == "table" else 0
    widths = [label_width, max(label_width, 10), -10, -13, *[19] * boxes, 0]
    if format == "table":
        print_row(["label", "best guess", "confidence", "unknown score", *["box"] * boxes, "path"], widths)
    elif format == "csv":
        box_columns = ["x0", "y0", "x1", "y1", "other_boxes"] * boxes
        top_columns = [f"{name}_{rank}" for rank in range(2, topk + 1) for name in ("guess", "confidence")]
        _print_csv_row(
            ["path", "label", "best_guess", "confidence", "unknown_score", *box_columns, *top_columns, "error"]
        )
    error_count = 0
    with track_progress("Predicting", total, True) as advance:
        for prediction in predictions:
            if format == "table":
                _print_table_rows(prediction, widths, boxes)
            elif format == "csv":
                _print_csv_row(_get_csv_cells(prediction, boxes, topk))
            else:
                print(format_json(to_dict(prediction.to_record(boxes=boxes, top=topk > 1))))
            if prediction.error is not None:
                error_count += 1
                if format != "table" or not sys.stdout.isatty():  # otherwise the row itself is visible
                    print_stderr(f"warning: cannot read {prediction.path}: {prediction.error}")
            advance()
    return error_count


def print_explanations(explanations: Iterable["Explanation"]) -> int:
    """Print each map's files. Return the number of unreadable images."""
    error_count = 0
    for explanation in explanations:
        prediction = explanation.prediction
        if prediction.error is not None:
            error_count += 1
            print_stderr(f"warning: cannot read {prediction.path}: {prediction.error}")
            continue
        line = f"{prediction.path}: {'unknown, best guess ' * (prediction.label is None)}{prediction.best_guess}"
        line += f" {prediction.confidence:.1%}; {explanation.method} map of {explanation.label}"
        if explanation.deletion and explanation.insertion:
            line += f", deletion {float(explanation.deletion.areas):.3f}"
            line += f", insertion {float(explanation.insertion.areas):.3f}"
        print(escape_controls(f"{line} -> {', '.join(map(str, explanation.files))}"))
    return error_count


def _get_csv_cells(prediction: "Prediction", boxes: bool, topk: int) -> list[object]:
    cells: list[object] = [prediction.path, prediction.label, prediction.best_guess, prediction.confidence]
    cells.append(prediction.unknown_score)
    if boxes:
        cells += [*(prediction.box or [None] * 4), ", ".join(map(_format_box, prediction.boxes[1:]))]
    cells += [cell for pair in prediction.top[1:] for cell in pair] or [None] * (2 * topk - 2)
    return [*cells, prediction.error]


def _print_csv_row(cells: Sequence[object]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(map(format_csv_cell, cells))


def _print_table_rows(prediction: "Prediction", widths: list[int], boxes: bool) -> None:
    if prediction.error is not None:
        print_row(["(error)", f"{prediction.path}: {prediction.error}"], [widths[0], 0])
        return
    label = "(unknown)" if prediction.label is None else prediction.label
    score = "-" if prediction.unknown_score is None else f"{prediction.unknown_score:.2f}"
    box_cells = [_format_box(prediction.box or ())] * boxes
    (best_class, confidence), *other_classes = prediction.top
    print_row([label, best_class, f"{confidence:.1%}", score, *box_cells, prediction.path or ""], widths)
    for box in prediction.boxes[1:]:
        print_row(["", "", "", "", _format_box(box)], widths[:5])
    for name, probability in other_classes:
        print_row(["", name, f"{probability:.1%}"], widths[:3])


def _format_box(box: Sequence[int]) -> str:
    return " ".join(map(str, box))
