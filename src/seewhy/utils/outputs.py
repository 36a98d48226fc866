"""A directory of result files, in which only an unmodified result of the same source is ever replaced."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from seewhy.utils.files import check_writable, convert_write_errors, lock_directory, write_atomically

RESULTS_MANIFEST, OVERLAYS_MANIFEST = ".seewhy-outputs", ".seewhy-overlays"
UNNAMED_STEM = "picture"  # for the results of an image in memory; reruns find their files by this name
_MAX_STEM_BYTES = 180

# File contents by suffix, such as ".axis.png", or by (subdirectory, suffix).
type OutputFiles = Mapping[str | tuple[str, str], bytes]


def compute_short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def truncate_stem(stem: str) -> str:
    """Return `stem`, shortened so that a number and a suffix still fit into a file name."""
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem


class Manifest:
    """The files that seewhy has written into a directory, as a log that each run compacts before it appends.

    Each line is the JSON array [relative name, owner, digest of the content]. An owner identifies the source by
    digests, so the log reveals no path. A line is appended before its file is replaced, and the line of the
    previous content stays valid, so the file is recognized at whichever point a run is killed.
    """

    def __init__(self, directory: str | os.PathLike[str], file_name: str = RESULTS_MANIFEST) -> None:
        self.directory, self._path = Path(directory), Path(directory, file_name)
        self.entries = _parse_entries(self._read_log())  # name: {content digest: owner}, oldest first
        self._is_compacted = False

    def get_owner(self, name: str) -> str | None:
        """Return the owner that `name` was written for; None if it is missing or modified."""
        if name not in self.entries or (digest := self._compute_digest(name)) is None:
            return None
        return self.entries[name].get(digest)

    def is_modified(self, name: str) -> bool:
        """Return whether `name` exists, with content that seewhy did not write."""
        return os.path.lexists(self.directory / name) and self.get_owner(name) is None

    def write_file(self, name: str, content: bytes, owner: str) -> None:
        """Record the file `name`, and then write it atomically."""
        if not self._is_compacted:
            self.compact_log()
        digest = compute_short_digest(content)
        with self._lock_log():
            if self.entries.get(name, {}).get(digest) != owner:
                with self._path.open("ab") as file:
                    file.write(_format_line(name, owner, digest))
                self.entries.setdefault(name, {})[digest] = owner
            write_atomically(self.directory / name, content, sync=False)

    def remove_file(self, name: str) -> None:
        """Delete the file `name`, unless it is modified or a link leads out of the directory."""
        path = self.directory / name
        with convert_write_errors(path):
            if path.resolve().is_relative_to(self.directory.resolve()) and self.get_owner(name) is not None:
                path.unlink()

    def compact_log(self) -> None:
        """Keep one line for each existing file, and delete the temporary files of killed runs."""
        with self._lock_log():
            entries = _parse_entries(log := self._read_log())  # another run may have appended lines
            # Other writers, such as that of a report, do not hold the lock. Their files have other suffixes.
            paths = [self._path, *(self.directory / name for name in entries)]
            for directory, suffix in {(path.parent, path.suffix) for path in paths}:
                for temporary in directory.glob(".seewhy-tmp-*"):
                    if temporary.suffix == suffix:
                        temporary.unlink(missing_ok=True)
            self.entries, lines = {}, []
            for name, owners in entries.items():
                if os.path.lexists(self.directory / name):
                    digest = self._compute_digest(name) if len(owners) > 1 else None
                    digest = digest if digest is not None and digest in owners else next(reversed(owners))
                    self.entries[name] = {digest: owners[digest]}
                    lines.append(_format_line(name, owners[digest], digest))
            if (compacted := b"".join(lines)) != log:
                write_atomically(self._path, compacted)
        self._is_compacted = True

    @contextmanager
    def _lock_log(self) -> Iterator[None]:
        """Keep a concurrent run from compacting away a line, or a temporary file, that is being written."""
        with convert_write_errors(self.directory), lock_directory(self.directory, "-outputs"):
            yield

    def _read_log(self) -> bytes:
        return self._path.read_bytes() if os.path.exists(self._path) else b""

    def _compute_digest(self, name: str) -> str | None:
        path = self.directory / name
        return compute_short_digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else None


def _parse_entries(log: bytes) -> dict[str, dict[str, str]]:
    entries: dict[str, dict[str, str]] = {}
    for line in log.splitlines():
        with suppress(ValueError, TypeError):  # a line that an interrupted run truncated
            name, owner, digest = map(str, json.loads(line))
            entries.setdefault(name, {})[digest] = owner
    return entries


def _format_line(name: str, owner: str, digest: str) -> bytes:
    return json.dumps([name, owner, digest]).encode() + b"\n"


class OutputDirectory:
    """Call `add_files` from one thread and in input order, so that file names do not depend on timing."""

    def __init__(self, path: str | os.PathLike[str], manifest_name: str = RESULTS_MANIFEST) -> None:
        resolved = Path(path).resolve()
        # `new/../mine` does not exist as it is spelled, which would hide the files in `mine`.
        self.path = resolved if ".." in Path(path).parts and not os.path.exists(path) else Path(path)
        check_writable(resolved)
        self.manifest = Manifest(self.path, manifest_name)
        self.written_names: set[str] = set()  # casefolded, of this run
        self._attempt_counts: Counter[tuple[str, ...]] = Counter()

    def is_previous_output(self, path: object, *, allow_modified: bool = False) -> bool:
        """Return whether `path` names a result of a previous run into this directory, by default an unmodified one."""
        if not isinstance(path, str | os.PathLike) or not self.manifest.entries:
            return False
        resolved, root = Path(path).resolve(), self.path.resolve()
        if not resolved.is_relative_to(root):
            return False
        name = resolved.relative_to(root).as_posix()
        return name in self.manifest.entries if allow_modified else self.manifest.get_owner(name) is not None

    def add_files(self, source_id: bytes, stem: str, files: OutputFiles) -> tuple[Path, ...]:
        """Write one source's `files` under one name: `stem`, or stem-2, stem-3 and so on if that is taken."""
        owner = compute_short_digest(source_id)
        locations = [("", key) if isinstance(key, str) else key for key in files]
        with convert_write_errors(self.path):
            names = self._find_free_names(truncate_stem(stem), locations, owner)
        for name, content in zip(names, files.values(), strict=True):
            self.manifest.write_file(name, content, owner)
            self.written_names.add(name.casefold())
        return tuple(self.path / name for name in names)

    def _find_free_names(self, stem: str, locations: list[tuple[str, str]], owner: str) -> list[str]:
        series = (stem, *(directory for directory, _ in locations))
        while True:
            self._attempt_counts[series] += 1
            number = self._attempt_counts[series]
            numbered_stem = stem if number == 1 else f"{stem}-{number}"
            names = [Path(directory, numbered_stem + suffix).as_posix() for directory, suffix in locations]
            if all(self._is_free(name, owner) for name in names):
                return names

    def _is_free(self, name: str, owner: str) -> bool:
        if name.casefold() in self.written_names:
            return False
        return not os.path.lexists(self.path / name) or self.manifest.get_owner(name) == owner
