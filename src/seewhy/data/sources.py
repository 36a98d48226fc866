"""Expanding files, directories and glob patterns to images, except those that seewhy wrote."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, cast

from PIL import Image

from seewhy.data.decoding import FORMAT_NAMES, SUFFIXES
from seewhy.data.images import Source, get_source_path, is_file_object, materialize_source, read_file_object
from seewhy.errors import DatasetError
from seewhy.schemas import CALIBRATION_FILE, HISTORY_PLOT_FILE
from seewhy.utils.outputs import OVERLAYS_MANIFEST, Manifest

type Sources = Source | Iterable[Source]
type _Directory = str | os.PathLike[str]

# Created by archivers, Windows and network drives.
_IGNORED = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}


def has_image_suffix(name: str, extra_suffixes: tuple[str, ...] = ()) -> bool:
    suffix = name[name.rfind(".") :].lower()
    return suffix in SUFFIXES or suffix in extra_suffixes


def list_directory(directory: _Directory, extra_suffixes: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """Return the sorted names of the images and of the subdirectories directly in `directory`."""
    try:
        with os.scandir(directory) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name not in _IGNORED]
        subdirectories = {entry.name for entry in entries if entry.is_dir()}
        images = {entry.name for entry in entries if has_image_suffix(entry.name, extra_suffixes)}
        return sorted(images - subdirectories - _list_generated_images(directory)), sorted(subdirectories)
    except OSError as error:
        raise DatasetError(f"cannot list {directory}: {error.strerror}; make it readable or move it") from error


def walk_images(
    directory: _Directory, extra_suffixes: tuple[str, ...] = (), _ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yield the images in and below `directory`, in a fixed order. Symlinks are followed, except in a cycle."""
    if (resolved := Path(directory).resolve()) in _ancestors:
        return
    if _ancestors and not os.access(directory, os.R_OK | os.X_OK):
        yield os.fspath(directory)  # reading it fails later, and gives one error row
        return
    images, subdirectories = list_directory(directory, extra_suffixes)
    # Joined as strings: pathlib would intern every name, and remove the caller's "./".
    yield from (os.path.join(directory, name) for name in images)
    for name in subdirectories:
        yield from walk_images(os.path.join(directory, name), extra_suffixes, (*_ancestors, resolved))


def expand_sources(sources: Sources, also: tuple[str, ...] = ()) -> Iterator[Source]:
    """Return the images one by one, in input order. Files with a suffix in `also` count as images.

    A missing file is passed on, to be reported in its own row. An encoded image becomes `bytes`.

    Raises:
        DatasetError: if a directory or pattern has no image, or a file object is not readable and binary.
            A list or tuple is validated before any image is returned.
    """
    is_single = isinstance(sources, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
    is_single = is_single or is_file_object(sources) or getattr(sources, "ndim", None) in (2, 3)
    items = cast(Iterable[Source], [sources] if is_single else sources)
    for source in items if isinstance(items, list | tuple) else ():
        if is_file_object(source):
            read_file_object(cast(IO[bytes], source), 0)
        elif get_source_path(source) is not None:
            next(_expand_source(source, also))
    return chain.from_iterable(_expand_source(source, also) for source in items)


def _expand_source(source: Source, extra_suffixes: tuple[str, ...]) -> Iterator[Source]:
    path = get_source_path(source)
    if path is not None and os.path.isdir(path):
        paths = walk_images(path, extra_suffixes)
        if (first_path := next(paths, None)) is None:
            check_not_model_directory(path)
            formats = ", ".join([*(suffix[1:].upper() for suffix in extra_suffixes), FORMAT_NAMES])
            exception = " except seewhy's overlays" if os.path.exists(Path(path, OVERLAYS_MANIFEST)) else ""
            raise DatasetError(f"there are no images in {path}{exception}; put {formats} files there")
    elif path is not None and not os.path.lexists(path) and any(wildcard in path for wildcard in "*?["):
        paths = _glob_images(path, extra_suffixes)
        # Without a match, a bracket is more likely to belong to the name of a missing file.
        if (first_path := next(paths, None if "*" in path or "?" in path else path)) is None:
            raise DatasetError(f"no image matches {path}; check the pattern")
    else:
        yield materialize_source(source)
        return
    yield from chain([first_path], paths)


def _glob_images(pattern: str, extra_suffixes: tuple[str, ...]) -> Iterator[str]:
    matches_descendants = "**" in pattern and pattern.endswith("*")  # walking would list them twice
    for path in sorted(glob.iglob(pattern, recursive=True)):
        if _IGNORED.intersection(path.split(os.sep)):
            continue
        if os.path.isdir(path):
            yield from () if matches_descendants else walk_images(path, extra_suffixes)
        elif has_image_suffix(path, extra_suffixes):
            yield path


def _list_generated_images(directory: _Directory) -> set[str]:
    """Return the names of the overlays and plots that seewhy wrote directly in `directory`."""
    manifest = Manifest(directory, OVERLAYS_MANIFEST)
    names = {name for name in manifest.entries if manifest.get_owner(name) is not None}
    return names | {HISTORY_PLOT_FILE} if _is_model_directory(directory) else names


def check_not_model_directory(directory: _Directory) -> None:
    """Explain why `directory` has no images, if the user has swapped the MODEL and DATA arguments."""
    if _is_model_directory(directory):
        raise DatasetError(
            f"{directory} is a model, but images are expected; give the model first, and then the images. "
            "For train, give only the images"
        )


def _is_model_directory(directory: _Directory) -> bool:
    return os.path.exists(os.path.join(directory, CALIBRATION_FILE))
