"""Atomic writes. A full disk or a killed process leaves either the previous content or the new content."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from seewhy.errors import OutputError

# Release 0.1 may have left these in a model directory, so the names are part of the format.
_STAGING_DIRECTORY, _COMMITTED_DIRECTORY, _LOCK_FILE = ".seewhy-writing", ".seewhy-written", ".seewhy-lock"
# What a file system raises for an operation that it lacks, such as `flock` or `fsync`.
_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


def get_cache_directory() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("SEEWHY_CACHE") or user_cache_path("seewhy"))


def is_internal_file(name: str) -> bool:
    """Return whether `name` is one of the locks and temporary files that a killed writer leaves."""
    return name in (_STAGING_DIRECTORY, _COMMITTED_DIRECTORY) or name.startswith((_LOCK_FILE, ".seewhy-tmp"))


def check_writable(directory: Path) -> None:
    """Raise `OutputError` unless the resolved path `directory` can be created or written to."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise OutputError(f"{existing} is a file, not a directory; choose another output path")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OutputError(f"cannot write to {existing}: permission denied; choose another output path")


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `OutputError` that names `path`, the cause and the matching remedy."""
    try:
        yield
    except OSError as error:
        remedy = "free some space or " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        cause = error.strerror or error
        raise OutputError(f"cannot write {path} ({cause}); {remedy}choose another output path") from error


@contextmanager
def atomic_file(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block completes.

    `sync` flushes the file to the disk first, so that it also survives a power failure.
    """
    target = path.resolve()  # a symbolic link keeps pointing at the file
    if target.exists() and not target.is_file():  # renaming would replace a device such as /dev/null
        raise OutputError(f"{path} is not a regular file; choose another output path")
    temporary = target.with_name(f".seewhy-tmp-{secrets.token_hex(8)}{target.suffix}")
    with convert_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if sync:
                _sync_file(temporary)
            with suppress(OSError):  # there may be no previous file, and some file systems have no modes
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, *, sync: bool = True) -> None:
    with atomic_file(path, sync=sync) as temporary:
        temporary.write_bytes(content)


@contextmanager
def atomic_file_set(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose files replace those of the same names in `directory`, all or none.

    Renaming the staging directory commits the set; `get_committed_path` finds its files while they move.
    `directory` itself is never renamed or emptied, so it may be a mount point and hold the user's own files.
    """
    staging = directory / _STAGING_DIRECTORY
    with convert_write_errors(directory), lock_directory(directory):
        _move_committed_files(directory)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            for path in staging.iterdir():
                _sync_file(path)
            staging.rename(directory / _COMMITTED_DIRECTORY)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_committed_files(directory)


def get_committed_path(directory: Path, name: str) -> Path:
    """Return the path of the file `name` in the last set that `atomic_file_set` committed."""
    pending = directory / _COMMITTED_DIRECTORY / name
    return pending if pending.exists() else directory / name


def read_committed_file(directory: Path, name: str) -> bytes:
    """Return the content of `get_committed_path`, also if a concurrent writer moves the file."""
    try:
        return (directory / _COMMITTED_DIRECTORY / name).read_bytes()
    except FileNotFoundError:
        return (directory / name).read_bytes()


@contextmanager
def lock_directory(directory: Path, suffix: str = "", *, blocking: bool = True) -> Iterator[None]:
    """Create `directory` and hold the lock that `suffix` names. Raises `TimeoutError` unless `blocking`."""
    from filelock import FileLock, SoftFileLock

    directory.mkdir(parents=True, exist_ok=True)
    path = directory / (_LOCK_FILE + suffix)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=blocking, fallback_to_soft=False))
            stack.callback(_remove_lock_file, path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            # Some network drives have no flock. There the existence of a file is the lock.
            _remove_lock_file(path)
            stack.enter_context(SoftFileLock(f"{path}.soft", blocking=blocking))
        yield


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):  # on Windows, releasing the lock removes it
        path.unlink()


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise


def _move_committed_files(directory: Path) -> None:
    committed = directory / _COMMITTED_DIRECTORY
    if committed.is_dir() and not committed.is_symlink():
        for path in list(committed.iterdir()):
            path.replace(directory / path.name)
        committed.rmdir()


@dataclass(frozen=True)
class FileType:
    """A kind of output file, such as a report, that may only replace a previous file of its own kind."""

    name: str  # as messages call it
    example: str
    suffixes: tuple[str, ...]
    is_instance: Callable[[Path], bool]  # whether an existing file is of this kind

    def check_path(self, path: Path) -> None:
        """Raise `OutputError` if `path` has another suffix, holds another kind of file or is not writable."""
        target = path.resolve()
        if path.suffix.lower() not in self.suffixes or target.is_dir():
            raise OutputError(f"cannot write the {self.name} to {path}; give a file name, such as {self.example}")
        is_readable = target.is_file() and os.access(target, os.R_OK)
        if target.exists() and not (is_readable and (not target.stat().st_size or self.is_instance(target))):
            raise OutputError(f"{path} exists and is not a previous {self.name}; choose another name, or remove it")
        check_writable(target.parent)

    @contextmanager
    def stage_file(self, path: Path) -> Iterator[Path]:
        """Like `atomic_file`, but check `path` again before replacing it."""
        with atomic_file(path) as temporary:
            yield temporary
            self.check_path(path)
