"""The output directory of a model: deciding whether it may be written, and reserving it for a run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from seewhy import schemas
from seewhy.errors import OutputError, OutputInUseError, OverwriteError
from seewhy.models.components import Components
from seewhy.models.digests import compute_weights_digest
from seewhy.models.serialization import encode_model, read_config
from seewhy.utils.distributed import run_on_main
from seewhy.utils.files import (
    atomic_file_set,
    check_writable,
    convert_write_errors,
    get_committed_path,
    is_internal_file,
    lock_directory,
)

_HISTORY_FILES = (schemas.HISTORY_FILE, schemas.HISTORY_PLOT_FILE)


class ModelDestination:
    """A new or empty directory, or one that holds a seewhy model. Any other path raises `OutputError`.

    A fine-tuned or compressed model is expensive to reproduce. Without `overwrite`, it is replaced only by a
    model that has the same weights or is derived from it.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self.path, self.overwrite, self._name = Path(path).resolve(), overwrite, os.fspath(path)
        self._source_digests: set[str] = set()
        self._check_path()

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Refuse other runs for the duration of the block. Directories that stay empty are removed again."""

        def lock_path() -> None:
            missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
            for directory in reversed(missing):
                stack.callback(_remove_if_empty, directory)
            with convert_write_errors(self.path):
                try:
                    stack.enter_context(lock_directory(self.path, "-run", blocking=False))
                except TimeoutError as error:
                    raise OutputInUseError(
                        f"another run is writing to {self._name}; wait for it, or choose another output directory"
                    ) from error

        with ExitStack() as stack:
            run_on_main(lock_path)
            yield

    def has_model(self) -> bool:
        return read_config(self.path) is not None

    def read_tuning(self) -> dict[str, Any] | None:
        """Return the stored `FineTuningSummary` of the model in the directory, if it has one."""
        return ((read_config(self.path) or {}).get("summary") or {}).get("tuning")

    def add_source(self, components: Components) -> None:
        """Declare that the new model derives from `components`. Call this before their weights change."""
        if self._get_protected_kind():
            self._source_digests.add(compute_weights_digest(components.get_weights()))

    def check_overwrite(self, *, original_digest: str | None = None) -> None:
        """Raise `OverwriteError` if saving would replace a fine-tuned or compressed model that is not a source.

        `original_digest` lets a compressed model replace another one that was made from the same original.
        """
        if self.overwrite or not (kind := self._get_protected_kind()):
            return
        if original_digest and original_digest == (read_config(self.path) or {}).get("original_digest"):
            return
        if compute_weights_digest(self._read_tensors(schemas.WEIGHTS_FILE)) not in self._source_digests:
            raise OverwriteError(
                f"{self._name} holds a {kind} model, which an unrelated one would replace; choose another "
                "output directory, or pass --overwrite (overwrite=True in Python)"
            )

    def check_history_files(self) -> None:
        """Refuse to replace a user's own file that has the name of a fine-tuning history file."""
        for name in _HISTORY_FILES:
            if (self.path / name).exists() and self.read_tuning() is None:
                raise OutputError(f"fine-tuning would replace {self.path / name}; move it, or choose another directory")

    def save(self, components: Components, history_files: Mapping[str, bytes] | None = None) -> None:
        """Write the model. The history files of a replaced fine-tuned model are removed."""
        files = encode_model(components) | dict(history_files or {})
        # The checks run under the lock, so that they see what a concurrent save has written.
        with atomic_file_set(self.path) as staging:
            self._check_path()
            self.add_source(components)
            self.check_overwrite(original_digest=components.original_digest)
            previous_tuning = self.read_tuning()
            for name, content in files.items():
                (staging / name).write_bytes(content)
        if previous_tuning not in (None, self.read_tuning()) and not history_files:
            for name in _HISTORY_FILES:
                (self.path / name).unlink(missing_ok=True)

    def _check_path(self) -> None:
        check_writable(self.path)
        with convert_write_errors(self.path):
            names = set(os.listdir(self.path)) if self.path.exists() else set()
        # In this order, because a concurrent save commits its model before any of its files can be listed.
        is_empty = all(map(is_internal_file, names - {schemas.CHECKPOINT_DIRECTORY, ".DS_Store"}))
        if not self.has_model() and not is_empty:
            raise OutputError(f"{self._name} is neither empty nor a seewhy model; choose a new directory")

    def _get_protected_kind(self) -> str | None:
        if (config := read_config(self.path)) is None:
            return None
        if config.get("decomposition") or (config.get("compression") or {}).get("faster"):
            return "compressed"
        # A model that has a new head on a fine-tuned backbone has no history, but inherits the training images.
        inherited = self._read_tensors(schemas.CALIBRATION_FILE).get(schemas.INHERITED_TENSOR, ())
        return "fine-tuned" if self.read_tuning() or len(inherited) else None

    def _read_tensors(self, name: str) -> dict[str, Any]:
        with suppress(OSError, SafetensorError):  # a damaged model can still be replaced
            return load_file(get_committed_path(self.path, name))
        return {}


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
