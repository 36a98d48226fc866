"""Display names that distinguish files, and reveal nothing about the machine or its user."""

import getpass
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import PurePath

_MAX_NAME_LENGTH = 160

type _PathComponents = dict[str, tuple[str, ...]]  # by path


def create_display_names(paths: Iterable[str], public_names: Collection[str] = ()) -> dict[str, str]:
    """Return each path relative to the paths' common directory. The page shows `public_names` in any case.

    Paths whose common directory is the root, or lies above a directory named after the user, are split into
    numbered groups, each relative to its own common directory.
    """
    components = {path: PurePath(os.path.abspath(path)).parts for path in paths}
    groups = _group_paths(components, _get_user_names() - set(public_names))
    return {
        path: _truncate_text("/".join([f"place {number}", *relative] if len(groups) > 1 else relative))
        for number, group in enumerate(groups, 1)
        for path, relative in group.items()
    }


def get_base_name(path: object) -> str | None:
    """Return the last component of `path`; None if that is the user's name, or if `path` is not a path."""
    name = os.path.basename(os.path.abspath(path)) if isinstance(path, str | os.PathLike) else ""
    return None if name in _get_user_names() else _truncate_text(name) or None


def replace_path(message: str, path: str, display_name: str) -> str:
    """Return a decoder's `message` with `display_name` in place of `path`."""
    for spelling in (os.path.abspath(path), path):
        message = message.replace(repr(spelling)[1:-1], display_name).replace(spelling, display_name)
    return _truncate_text(message, 2 * _MAX_NAME_LENGTH)


def _group_paths(components: _PathComponents, private_names: set[str]) -> list[_PathComponents]:
    levels = zip(*(parts[:-1] for parts in components.values()), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))  # of the common directory
    relative_paths = {path: parts[depth:] for path, parts in components.items()}
    directories = {name for parts in relative_paths.values() for name in parts[:-1]}
    if not directories or (depth > 1 and not directories & private_names):
        return [relative_paths]
    subtrees: defaultdict[tuple[str, ...], _PathComponents] = defaultdict(dict)
    for path, parts in relative_paths.items():
        subtrees[parts[:-1][:1]][path] = components[path]
    return [group for subtree in subtrees.values() for group in _group_paths(subtree, private_names)]


def _get_user_names() -> set[str]:
    names = {os.path.basename(os.path.expanduser("~"))}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names


def _truncate_text(text: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    text = unicodedata.normalize("NFC", text)  # macOS stores Korean and accented names decomposed
    return text if len(text) <= max_length else f"{text[: max_length // 4]}…{text[-3 * max_length // 4 :]}"
