"""Opening a path or a binary stream, for the readers and writers of this package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from seewhy.errors import SeewhyError, UnreadableError
from seewhy.utils.files import atomic_file

type File = str | os.PathLike[str] | IO[bytes]


@contextmanager
def open_for_writing(file: File) -> Iterator[IO[bytes]]:
    """Yield a stream. If `file` is a path, it is replaced atomically when the block completes."""
    if isinstance(file, str | os.PathLike):
        with atomic_file(Path(file)) as temporary_path, temporary_path.open("wb") as stream:
            yield stream
    else:
        yield file


@contextmanager
def open_for_parsing(file: File, format_name: str, remedy: str) -> Iterator[IO[bytes]]:
    """Yield a stream, and convert the parser's exceptions to `UnreadableError`."""
    try:
        with open(file, "rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
            yield stream
    except SeewhyError as error:
        raise UnreadableError(str(error)) from error
    except Exception as error:  # on damaged files the parsers raise anything from IndexError to zlib.error
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(f"{error.strerror.lower()}; check the path") from error
        raise UnreadableError(f"it is not {format_name}, or is damaged ({error}); {remedy}") from error
