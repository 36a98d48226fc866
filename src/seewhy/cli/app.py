"""The program, with its commands in the order that `--help` lists them."""

import os
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import wraps
from typing import Annotated, Any

import typer

from seewhy import __version__
from seewhy.cli.commands import amat, contours, deploy, inference, training
from seewhy.errors import SeewhyError
from seewhy.utils.distributed import is_launched, is_main_process, together

COMMANDS = (
    training.demo,
    training.train,
    training.calibrate,
    inference.predict,
    inference.explain,
    inference.annotate,
    inference.evaluate,
    deploy.compress,
    deploy.export,
    contours.contours,
    amat.amat,
)
_DISTRIBUTED_COMMANDS = (training.train, training.calibrate, inference.predict, inference.evaluate)
_EXIT_DELAY_SECONDS = 10

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help appears three times sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"seewhy {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn labeled images into a classifier that says what it sees, where, why, and when it doesn't know."""


def _support_launchers(command: Callable[..., None]) -> Callable[..., None]:
    """Under a launcher, only the main process prints. It also runs alone a command that cannot be distributed."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        if not is_launched() or command not in _DISTRIBUTED_COMMANDS:
            if not is_launched() or os.environ.get("RANK", "0") == "0":
                command(**arguments)
            return
        with together(arguments.get("device")), open(os.devnull, "w", encoding="utf-8") as null_file:
            if is_main_process():
                command(**arguments)
                return
            try:
                with redirect_stdout(null_file), redirect_stderr(null_file), suppress(typer.Exit):
                    command(**arguments)
            except SeewhyError:
                # A launcher kills the others when one process fails, so the main one must exit first and print.
                time.sleep(_EXIT_DELAY_SECONDS)
                raise

    return run_command


for _command in COMMANDS:
    app.command()(_support_launchers(_command))
