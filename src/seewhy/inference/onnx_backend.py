"""Running an exported file with ONNX Runtime, without PyTorch. See docs/export.md."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import UNSET

from seewhy import schemas
from seewhy.errors import (
    DependencyError,
    ModelError,
    ModelFormatError,
    NoFeatureGridError,
    NonFiniteError,
    OptionError,
    summarize_exception,
)
from seewhy.inference.backend import Backend
from seewhy.models.output import ModelOutput
from seewhy.openset.threshold import Threshold
from seewhy.utils.concurrency import count_cores

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class ExportedModel(Backend):
    """A file from `seewhy.export`, opened once for many calls of `predict` or `evaluate`.

    Args:
        device: "cpu", "cuda" or "cuda:1"; by default CUDA if ONNX Runtime was built for it.
    """

    def __init__(self, path: str | os.PathLike[str], *, device: object = None) -> None:
        self.path = Path(path)
        self._session = _create_session(self.path, device)
        self.device_type = "cuda" if _CUDA in self._session.get_providers() else "cpu"
        self._output_shapes = {output.name: output.shape for output in self._session.get_outputs()}
        metadata = self._read_metadata(self._session.get_modelmeta().custom_metadata_map)
        self.labels, self.aliases = metadata.labels, metadata.label_aliases
        self.preprocessing, self.box_threshold = metadata.preprocessing, metadata.box_threshold
        self.threshold = None
        if (stored := metadata.unknown_threshold) is not UNSET:
            self.threshold = Threshold(stored.method, stored.reject_rate, np.array(stored.reference, np.float32))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"ExportedModel({os.fspath(self)!r})"

    def supports_maps(self) -> bool:
        return schemas.ONNX_MAP in self._output_shapes

    def run(self, pixels: np.ndarray, *, with_map: bool = False, classes: np.ndarray | None = None) -> ModelOutput:
        if with_map and not self.supports_maps():
            raise NoFeatureGridError(f"{self.path} was exported without a map; omit boxes, or export it with one")
        inputs = {schemas.ONNX_PIXELS: np.ascontiguousarray(pixels, np.float32)}
        if self.supports_maps():
            inputs[schemas.ONNX_WITH_MAP] = np.array(with_map)
            inputs |= {} if classes is None else {schemas.ONNX_CLASSES: np.asarray(classes, np.int64)}
        names = [name for name in schemas.ONNX_OUTPUTS if name in self._output_shapes]
        names = [name for name in names if with_map or name != schemas.ONNX_MAP]
        try:
            arrays = self._session.run(names, inputs)
        except Exception as error:  # ONNX Runtime's errors have no other common base
            raise ModelError(
                f"cannot run {self.path} on {len(pixels)} images ({_get_reason(error)}); "
                "choose a smaller batch size, or export the model again"
            ) from error
        output = ModelOutput(**{schemas.ONNX_OUTPUTS[name]: array for name, array in zip(names, arrays, strict=True)})
        if not np.isfinite(output.probabilities).all():
            raise NonFiniteError(f"{self.path} returned NaN or infinity; check the model, and export it again")
        return output

    def _read_metadata(self, properties: Mapping[str, str]) -> schemas.OnnxMetadata:
        if "seewhy_version" not in properties:
            raise ModelError(
                f"{self.path} was not made by seewhy, so its labels and preprocessing are unknown; "
                "make the file with seewhy export"
            )
        version = properties.get("format_version", "none")
        number = int(version) if version.isdecimal() else version
        schemas.check_format_version(self.path, number, schemas.ONNX_FORMAT_VERSION)
        try:
            keys = properties.keys() & set(schemas.OnnxMetadata.__struct_encode_fields__)  # tools add their own
            metadata = schemas.from_dict({key: json.loads(properties[key]) for key in keys}, schemas.OnnxMetadata)
            if (num_classes := self._output_shapes["probabilities"][1]) != len(metadata.labels):
                raise ValueError(f"{len(metadata.labels)} labels for {num_classes} classes")
            if (size := tuple(self._session.get_inputs()[0].shape[1:3])) != metadata.preprocessing.size:
                raise ValueError(f"preprocessing.size is {metadata.preprocessing.size}, but the graph takes {size}")
            if ("unknown" in self._output_shapes) == (metadata.unknown_threshold is UNSET):
                raise ValueError("unknown_threshold does not match the graph's outputs")
        except (LookupError, ValueError) as error:
            raise ModelFormatError(
                f"the metadata of {self.path} is damaged ({summarize_exception(error)}); export the model again"
            ) from error
        return metadata


def import_onnx_library(name: str) -> Any:
    """Return one of the libraries that the extra `onnx` installs."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise DependencyError(f'ONNX files need {error.name}; install it with: pip install "seewhy[onnx]"') from error


def _create_session(path: Path, device: object) -> Any:
    if not path.is_file():
        raise ModelError(f"there is no file {path}; check the path, or make it with seewhy export")
    runtime = import_onnx_library("onnxruntime")
    providers = _choose_providers(device, runtime.get_available_providers())
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # its errors are also raised
    options.intra_op_num_threads = _get_thread_limit()
    try:
        return runtime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no other common base
        raise ModelFormatError(
            f"cannot open {path} as an ONNX model ({_get_reason(error)}); copy or export it again, "
            "or upgrade onnxruntime if the file is from a newer release"
        ) from error


def _choose_providers(device: object, available: Sequence[str]) -> list[Any]:
    name = ("cuda" if _CUDA in available else "cpu") if device in (None, "auto") else str(device)
    if name == "cpu":
        return [_CPU]
    if (match := re.fullmatch(r"cuda(?::(\d+))?", name)) and _CUDA in available:
        return [(_CUDA, {"device_id": int(match[1] or os.environ.get("LOCAL_RANK", 0))}), _CPU]
    raise OptionError(f"cannot run an exported file on {name!r}; use cpu, or cuda with onnxruntime-gpu installed")


def _get_thread_limit() -> int:
    """Respect the limits that PyTorch respects. Without one, 0 lets ONNX Runtime use every core."""
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(limit)
    return count_cores() if count_cores() < (os.cpu_count() or 0) else 0


def _get_reason(error: Exception) -> str:
    """Return ONNX Runtime's message without its status code."""
    return " ".join(str(error).split(" : ", 3)[-1].split())[:200]
