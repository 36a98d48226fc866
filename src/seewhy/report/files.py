"""The report's file type. A report may replace only a previous report."""

import os
from pathlib import Path

from seewhy.utils.files import FileType

GENERATOR_TAG = '<meta name="generator" content="seewhy report">'


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return GENERATOR_TAG.encode() in file.read(200)


REPORT_FILE_TYPE = FileType("report", "report.html", (".html", ".htm"), _is_report)


def check_report_path(report: str | os.PathLike[str] | None) -> None:
    if report is not None:
        REPORT_FILE_TYPE.check_path(Path(report))
