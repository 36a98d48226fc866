"""Progress reporting. Library code emits events; a callback shows them, by default as a bar on the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class ProgressEvent:
    """The state of one step of a command. The first event of a step has `completed` 0."""

    description: str
    completed: int
    total: int | None  # None if it is not known
    is_finished: bool = False  # True in the step's last event, also after an error


type ProgressCallback = Callable[[ProgressEvent], None]
# True shows a bar if standard error is a terminal, and False reports nothing.
type Progress = bool | ProgressCallback


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    from rich.console import Console

    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter


@contextmanager
def track_progress(description: str, total: int | None, progress: Progress) -> Iterator[Callable[..., None]]:
    """Report one step to `progress`. Yields `advance(count=1)`."""
    completed = 0

    def advance(count: int = 1, *, is_finished: bool = False) -> None:
        nonlocal completed
        completed += count
        if callable(progress):
            progress(ProgressEvent(description, completed, total, is_finished))

    with ExitStack() as stack:
        if progress is True and is_interactive():
            progress = stack.enter_context(_show_bar(description, total))
        advance(0)
        stack.callback(advance, 0, is_finished=True)
        yield advance


@contextmanager
def _show_bar(description: str, total: int | None) -> Iterator[ProgressCallback]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # results scroll above the bar, or go to their file unchanged
    ) as bar:
        task_id = bar.add_task(description, total=total)
        yield lambda event: bar.update(task_id, completed=event.completed)
