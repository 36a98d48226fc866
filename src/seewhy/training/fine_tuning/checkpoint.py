"""The checkpoint of an unfinished run, in a subdirectory of the model directory. Each save is atomic.

A model directory gets shared, so the options that hold local paths are stored in the user's cache directory.
"""

import hashlib
import json
import logging
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import timm
from safetensors import SafetensorError
from safetensors.torch import load as decode_tensors, save as encode_tensors
from torch import Tensor

from seewhy import schemas
from seewhy.errors import OutputError, ResumeError, summarize_exception
from seewhy.models.classifier import Classifier
from seewhy.models.digests import compute_weights_digest
from seewhy.models.features import FeatureSet
from seewhy.models.names import HUB_PREFIXES, LOCAL_PREFIX
from seewhy.schemas import CheckpointState, InputDigests, LocalPaths, TrainConfig, from_dict, to_dict
from seewhy.utils.distributed import run_on_main
from seewhy.utils.files import atomic_file_set, get_cache_directory, get_committed_path, write_atomically

logger = logging.getLogger(__name__)


class Checkpoint:
    """A `CheckpointState` and named files of tensors. Without a model directory, nothing is stored."""

    def __init__(self, model_directory: Path | None) -> None:
        self.directory = None if model_directory is None else model_directory / schemas.CHECKPOINT_DIRECTORY
        # A resumed run writes a new record of its paths, since copies of the checkpoint may need the previous one.
        self._paths_id = secrets.token_hex(16)

    def exists(self) -> bool:
        return self.directory is not None and self._get_path(schemas.CHECKPOINT_STATE_FILE).exists()

    def find_run(self, given: Mapping[str, Any], *, resume: bool) -> CheckpointState | None:
        """Return the state of the run to `resume`, if there is one. A new fine-tuning must not replace one.

        `given` holds the options that the caller passed, which make up for local paths that are not on record.
        """
        state = run_on_main(lambda: self._read_state(given) if resume or given.get("epochs") else None)
        if state is not None and not resume and state.progress is not None:
            remedy = "continue it with --resume, or delete that directory to start again"
            raise ResumeError(f"{self.directory} holds an unfinished run; {remedy}")
        if state is not None and resume and state.local_options:
            flags = " and ".join(f"--{name}" for name in state.local_options)
            raise ResumeError(
                f"a checkpoint stores no local paths, and this machine has no record of them; pass {flags} again"
            )
        return state if resume else None

    def check_inputs(self, state: CheckpointState, inputs: InputDigests) -> None:
        if state.inputs != inputs:
            difference = "other images or labels" if state.inputs.dataset != inputs.dataset else "another --model"
            raise ResumeError(
                f"the unfinished run had {difference}; give the same, or delete {self.directory} to start again"
            )

    def read_tensors(self, name: str) -> dict[str, Tensor]:
        try:
            return decode_tensors(self._get_path(f"{name}.safetensors").read_bytes())
        except (OSError, SafetensorError) as error:
            raise self.create_damage_error(error) from error

    def create_damage_error(self, error: Exception) -> ResumeError:
        return ResumeError(
            f"cannot resume from {self.directory} ({summarize_exception(error)}); delete that directory to start again"
        )

    def save(self, state: CheckpointState, **files: Mapping[str, Tensor]) -> None:
        """Replace the state and the named `files`, and keep the other files."""

        def write_files(directory: Path) -> None:
            state_text = json.dumps(to_dict(self._move_local_paths(state)), indent=2)
            with atomic_file_set(directory) as staging:
                (staging / schemas.CHECKPOINT_STATE_FILE).write_text(state_text, encoding="utf-8")
                for name, tensors in files.items():
                    stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
                    (staging / f"{name}.safetensors").write_bytes(encode_tensors(stored))

        if (directory := self.directory) is not None:
            try:
                run_on_main(lambda: write_files(directory))
            except OutputError as error:
                remedy = "The previous checkpoint is intact, and --resume continues from it"
                raise OutputError(f"{error}. {remedy}") from error

    def remove_files(self) -> None:
        def remove_directory(directory: Path) -> None:
            # The state goes first, so that what a killed removal leaves is not a checkpoint.
            (directory / schemas.CHECKPOINT_STATE_FILE).unlink(missing_ok=True)
            self._get_path(schemas.CHECKPOINT_STATE_FILE).unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):
                _get_local_paths_file(self._paths_id).unlink()

        if (directory := self.directory) is not None:
            run_on_main(lambda: remove_directory(directory))

    def remove_local_paths(self) -> None:
        """Before another run saves its model here, move out the paths that release 0.1 stored in a checkpoint."""
        try:
            state = run_on_main(lambda: self._read_state({}))
        except ResumeError:
            logger.warning("%s is damaged and may hold local paths; delete it", self.directory)
            return
        if state is None:
            self.remove_files()  # a killed first save leaves its staging directory
            return
        if state.paths_id is None:
            self.save(state)
        logger.warning("%s holds an unfinished run; resume it or delete it", self.directory)

    def _get_path(self, name: str) -> Path:
        return get_committed_path(self.directory or Path(), name)

    def _read_state(self, given: Mapping[str, Any]) -> CheckpointState | None:
        """Return the state with its local paths restored. `local_options` then names those that are missing."""
        if not self.exists():
            return None
        try:
            content = self._get_path(schemas.CHECKPOINT_STATE_FILE).read_bytes()
            state = from_dict(json.loads(content), CheckpointState)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise self.create_damage_error(error) from error
        values = {name: given[name] for name in LocalPaths.__struct_fields__ if name in given}
        with suppress(OSError, ValueError, msgspec.ValidationError):
            paths = from_dict(json.loads(_get_local_paths_file(state.paths_id).read_bytes()), LocalPaths)
            values = msgspec.structs.asdict(paths) | values
        restored = {name: values[name] for name in state.local_options if name in values}
        missing = tuple(name for name in state.local_options if name not in values)
        config = msgspec.structs.replace(state.config, **restored)
        return msgspec.structs.replace(state, config=config, local_options=missing)

    def _move_local_paths(self, state: CheckpointState) -> CheckpointState:
        """Store the local paths of `state` in the cache directory, and return the state without them."""
        config = state.config
        paths = LocalPaths(_get_model_path(config.model), tuple(map(os.path.abspath, config.unknowns)))
        empty_values: dict[str, Any] = {"model": None, "unknowns": ()}
        cleared = {name: value for name, value in empty_values.items() if getattr(paths, name)}
        if cleared:
            with suppress(OSError, OutputError):  # `find_run` then asks for the options again
                get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
                write_atomically(_get_local_paths_file(self._paths_id), json.dumps(to_dict(paths)).encode())
        config = msgspec.structs.replace(config, **cleared)
        return msgspec.structs.replace(state, config=config, paths_id=self._paths_id, local_options=tuple(cleared))


def _get_local_paths_file(paths_id: str | None) -> Path:
    return get_cache_directory() / "runs" / f"{paths_id}.json"


def _get_model_path(model: str | None) -> str | None:
    """Return the absolute path that `model` names, even if it no longer exists; None for a timm or Hub name."""
    if model is None or model.startswith(HUB_PREFIXES):
        return None
    path = Path(model.removeprefix(LOCAL_PREFIX))
    is_timm_name = path.name == model and timm.is_model(model) and not (path / schemas.CONFIG_FILE).is_file()
    return None if is_timm_name else os.path.abspath(path)


def compute_input_digests(classifier: Classifier, feature_set: FeatureSet) -> InputDigests:
    """Return digests of the images with their labels, and of the weights that training starts from."""
    arrays = [feature_set.digests.numpy().tobytes(), feature_set.labels.numpy().tobytes()]
    dataset_digest = hashlib.sha256(b"".join([*arrays, json.dumps(classifier.labels).encode()])).hexdigest()
    output_names = classifier.backbone.output_layers.names
    return InputDigests(dataset_digest, compute_weights_digest(classifier.module.state_dict(), exclude=output_names))


def compute_run_digest(config: TrainConfig, inputs: InputDigests) -> str:
    """Return a digest of everything that determines the finished model. It is stored, and involves no path."""
    options = msgspec.structs.replace(config, model=None, unknowns=(), amp=bool(config.amp), keep=config.keep or "best")
    return hashlib.sha256(json.dumps([to_dict(options), to_dict(inputs)]).encode()).hexdigest()
