"""The command line. `--help` imports no PyTorch."""

import io
import os
import sys

from seewhy.cli.app import app
from seewhy.cli.terminal import log_to_terminal, print_stderr
from seewhy.errors import SeewhyError


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 on success, 1 on failure or if a file was unreadable, and 2 on a usage error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Files and pipes get UTF-8 on every system, and no file name can make printing fail.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace", line_buffering=True)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        # PyTorch's idle threads spin 100 times as long by default, which doubles the time on a busy machine.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        with log_to_terminal():
            # seewhy expands globs itself, and only in the arguments that name images.
            app(arguments, prog_name="seewhy", windows_expand_args=False)
    except (SeewhyError, OSError) as error:
        print_stderr(f"error: {error}")
        sys.exit(1)
