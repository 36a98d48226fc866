"""Rendering a report's contents as one HTML page, with its styles, scripts and images inline."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps

from seewhy import __version__
from seewhy.inference.overlay import PALETTE
from seewhy.report.contents import ReportContents, summarize_bin
from seewhy.report.files import GENERATOR_TAG
from seewhy.report.names import get_base_name
from seewhy.report.records import ReportRecord
from seewhy.report.summary import compute_findings, compute_headlines, format_count, get_secondary_metrics
from seewhy.report.thumbnails import serialize_thumbnail
from seewhy.schemas import to_dict
from seewhy.utils.concurrency import get_default_workers
from seewhy.utils.statistics import wilson_interval
from seewhy.utils.text import escape_controls, round_float

MAX_PAGE_BYTES = 16_000_000  # email encoding adds a third, and most servers accept 25 MB
_MIN_THUMBNAIL_BYTES = 2_500  # the page shows fewer thumbnails rather than smaller ones
_OVERHEAD_BYTES = 400_000  # for the template, the styles, the scripts and the unreadable files
_STYLES = ("base", "sections", "images")
_SCRIPTS = ("common", "images", "dialogs", "classes", "matrix", "charts", "audit", "gallery")


def render_page(contents: ReportContents) -> bytes:
    data = _serialize_contents(contents)
    used_bytes = _OVERHEAD_BYTES + len(_encode_json(data).encode(errors="replace"))
    _add_thumbnails(contents.records, data["records"], MAX_PAGE_BYTES - used_bytes)
    style, script = _read_assets(_STYLES, "css"), f'"use strict";\n{_read_assets(_SCRIPTS, "js")}'
    loader = PackageLoader("seewhy.report", "assets")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"format_count": format_count, "number": "{:,}".format, "percent": "{:.1%}".format}
    environment.filters |= {"base_name": get_base_name, "escape_controls": escape_controls}
    page = environment.get_template("page.html").render(
        vars(contents),
        generator_tag=GENERATOR_TAG,
        headlines=compute_headlines(contents),
        findings=compute_findings(contents),
        secondary_metrics=get_secondary_metrics(contents.evaluation) if contents.evaluation else {},
        thumbnail_count=sum("webp" in row for row in data["records"]),
        date=date.today().isoformat(),
        version=__version__,
        policy=f"default-src 'none'; img-src data:; style-src {_compute_csp_hash(style)}; "
        f"script-src {_compute_csp_hash(script)}; base-uri 'none'; form-action 'none'",
        style=style,
        script=script,
        data=_encode_json(data),
    )
    return page.encode(errors="replace")  # a file name need not be valid Unicode


def _serialize_contents(contents: ReportContents) -> dict[str, Any]:
    """Return the `report` object of common.js, without the thumbnails."""
    counts, threshold = contents.counts, contents.counts.threshold
    model_classes = contents.class_names[: counts.num_classes]
    indices: dict[str | None, int] = {name: index for index, name in enumerate(model_classes)}
    per_class = [
        {key: round_float(value) for key, value in to_dict(metrics).items() if key != "confused_with"}
        | {"index": indices[name], "confusedWith": indices.get(metrics.confused_with)}
        | {"interval": [round(bound, 6) for bound in wilson_interval(metrics.accuracy, metrics.count)]}
        for name, metrics in (contents.evaluation.per_class.items() if contents.evaluation else ())
    ]
    return {
        "classNames": [escape_controls(name) for name in contents.class_names],
        "numClasses": counts.num_classes,
        "hasLabels": contents.evaluation is not None,
        "perClass": per_class,
        "cells": [[*map(int, cell), count] for cell, count in counts.cells.items()],
        "confidenceBins": [summarize_bin(*row) if row[0] else {"count": 0} for row in counts.confidence_bins.tolist()],
        "threshold": threshold
        and {"rate": threshold.reject_rate, "method": threshold.method, **counts.summarize_scores()},
        "mislabeledCount": contents.audit.mislabeled_count,
        "duplicateCount": contents.audit.duplicate_count,
        "palette": PALETTE.round().astype(int).ravel().tolist(),
        "records": [_serialize_record(record) for record in contents.records],
    }


def _serialize_record(record: ReportRecord) -> dict[str, Any]:
    row: dict[str, Any] = {"name": escape_controls(record.name), "index": record.index, "size": record.size}
    row |= {"label": record.label, "top": [(index, round(value, 6)) for index, value in record.top]}
    if record.unknown_score is not None:
        row |= {"rawScore": record.raw_score, "unknownScore": round(record.unknown_score, 3)}
    if record.label_odds:
        row |= {"labelOdds": round(record.label_odds), "suggestedLabel": record.suggested_label}
    if (original := record.original) is not None:
        name, label = escape_controls(original.name), escape_controls(original.label)
        row["original"] = {"name": name, "label": label, "size": original.size}
    flags = {"isRejected": record.is_rejected, "isDuplicate": record.original_index >= 0}
    return row | {flag: 1 for flag, is_set in flags.items() if is_set}


def _add_thumbnails(records: list[ReportRecord], rows: list[dict[str, Any]], budget: int) -> None:
    """Add the thumbnails of `records` to their serialized `rows`. They divide `budget` bytes equally."""
    pairs = list(zip(records, rows, strict=True))
    jobs = [(record.original.thumbnail, row["original"]) for record, row in pairs if record.original]
    jobs += [(record.thumbnail, row) for record, row in pairs if record.thumbnail]
    del jobs[max(budget // _MIN_THUMBNAIL_BYTES, 0) :]
    with ThreadPoolExecutor(get_default_workers()) as pool:
        results = pool.map(lambda job: serialize_thumbnail(job[0], job[1]["size"], budget // len(jobs) - 20), jobs)
        for (_, row), fields in zip(jobs, results, strict=True):
            row.update(fields)


def _encode_json(data: dict[str, Any]) -> str:
    return htmlsafe_json_dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)


def _read_assets(names: tuple[str, ...], suffix: str) -> str:
    return "\n".join((files("seewhy.report") / f"assets/{name}.{suffix}").read_text("utf-8") for name in names)


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
