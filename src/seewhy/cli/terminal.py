"""Printing to the terminal. Users' text is escaped, so that it cannot send control sequences."""

import logging
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import typer

from seewhy.utils.text import escape_controls


def print_stderr(message: str) -> None:
    print(escape_controls(message), file=sys.stderr)


def exit_if_unreadable(count: int) -> None:
    """Exit with status 1 if `count` files could not be read."""
    if count:
        print_stderr(f"{count:,} {'file' if count == 1 else 'files'} could not be read.")
        raise typer.Exit(1)


def format_command(*arguments: object) -> str:
    """Return a seewhy command that can be pasted into this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return escape_controls(join(["seewhy", *map(str, arguments)]))


def measure_width(cells: Iterable[str]) -> int:
    """Return the number of terminal columns that the widest of `cells` takes."""
    from rich.cells import cell_len

    return max((cell_len(escape_controls(cell)) for cell in cells), default=0)


def print_row(cells: Sequence[str], widths: Sequence[int]) -> None:
    """Print `cells` padded to their `widths`; a negative width aligns right. Nothing is truncated."""
    padded = []
    for cell, width in zip(cells, widths, strict=True):
        text, padding = escape_controls(cell), " " * (abs(width) - measure_width([cell]))
        padded.append(padding + text if width < 0 else text + padding)
    print("  ".join(padded).rstrip())


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def log_to_terminal() -> Iterator[None]:
    """Show seewhy's log, but not Pillow's warnings about files that get a message of ours."""
    logger, handler = logging.getLogger("seewhy"), _TerminalHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
