"""The command `export`: one ONNX file, verified to give the model's outputs without PyTorch."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from seewhy.data.loader import load_pixels
from seewhy.data.sources import Sources, expand_sources
from seewhy.decomposition import is_quantized
from seewhy.errors import ExportError
from seewhy.inference.backend import Backend
from seewhy.inference.onnx_backend import ExportedModel, import_onnx_library
from seewhy.inference.torch_backend import TorchBackend
from seewhy.models.classifier import Classifier
from seewhy.models.factory import Model, load
from seewhy.models.output import ModelOutput
from seewhy.nn.copying import copy_model
from seewhy.options import RuntimeOptions
from seewhy.schemas import ONNX_OUTPUTS
from seewhy.utils.progress import Progress, track_progress

_BATCH_SIZES = (1, 4)  # neither is a size at which the model was traced
_PERTURBATION = np.float32(0.01)  # a change in brightness, out of 255, that no meaningful map responds to
_MIN_PROBABILITY = 1e-20  # logarithms are compared, since a confident model's probabilities are all near 0 or 1
_MAX_FILE_BYTES = 2**31 - 1  # the limit of a protocol buffer, which an ONNX file is

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tolerance:
    """The largest differences for one image that rounding explains."""

    log_probability: float  # relative to their range
    raw_score: float  # relative to 1 plus its magnitude
    unknown_score: float
    score_map: float  # on average


_FLOAT_TOLERANCE = Tolerance(0.01, 0.01, 0.01, 0.02)
# A difference in a float's last digit can move an int8 layer's input by a full step, and that propagates.
_INT8_TOLERANCE = Tolerance(0.15, 0.5, 0.2, 0.15)


@torch.inference_mode(False)
def export(
    model: Model,
    output: str | os.PathLike[str],
    *,
    boxes: bool = True,
    check: Sources | None = None,
    img_size: int | None = None,
    progress: Progress = True,
) -> ExportedModel:
    """Write `model` to the ONNX file `output`, and return that file, opened.

    The file appears only after it has reproduced the model's outputs at several batch sizes.

    Args:
        model: A model directory, a timm name, a classifier or any module. It is not modified.
        output: A name that ends in `.onnx`. Of existing files, only a previous export is replaced.
        boxes: Include the score map that boxes are computed from.
        check: Images on which the file must agree with the model, besides generated ones.
        img_size, progress: See `RuntimeOptions`.
    """
    for library in ("onnx", "onnxruntime", "onnxscript"):
        import_onnx_library(library)
    from seewhy.deploy.onnx.model import ONNX_FILE, build_onnx_model

    options, path = RuntimeOptions(img_size=img_size, progress=progress), Path(output)
    ONNX_FILE.check_path(path)
    sources = [] if check is None else list(expand_sources(check))
    backend = TorchBackend(_load_on_cpu(model, img_size))
    preprocessing = backend.preprocessing
    pixels = generate_pixels(preprocessing.size)
    backend.run(pixels[:1])  # a model that cannot run raises its own error, rather than the exporter's
    with track_progress("Exporting", 3, progress) as advance:
        with_map = boxes and backend.supports_maps()
        if boxes and not with_map:
            logger.warning("the model has no grid of features to find an object in, so the file gives no boxes")
        content = build_onnx_model(backend, pixels, with_map, advance).SerializeToString()
        batch_size = options.get_batch_size("cpu", preprocessing)
        batches = load_pixels(sources, preprocessing, batch_size=batch_size, workers=None)
        with ONNX_FILE.stage_file(path) as staged:
            staged.write_bytes(content)
            del content
            exported = ExportedModel(staged, device="cpu")
            exported.path = path
            _verify_file(backend, exported, batches)
        advance()
    return exported


def _load_on_cpu(model: Model, img_size: int | None) -> Classifier:
    """Return the classifier in float32 on the CPU; a copy, if the caller's own is not."""
    classifier = load(model, img_size=img_size, device=None if isinstance(model, torch.nn.Module) else "cpu")
    tensors = [*classifier.parameters(), *classifier.buffers()]
    dtypes = [torch.float32 if tensor.is_floating_point() else tensor.dtype for tensor in tensors]
    pairs = list(zip(tensors, dtypes, strict=True))
    if (byte_count := sum(tensor.numel() * dtype.itemsize for tensor, dtype in pairs)) > _MAX_FILE_BYTES:
        raise ExportError(
            f"the model takes {byte_count / 2**30:.1f} GiB, and one ONNX file holds 2; "
            "compress it, or choose a smaller one"
        )
    is_usable = all(tensor.is_cpu and tensor.dtype == dtype and not tensor.is_inference() for tensor, dtype in pairs)
    return classifier if is_usable else copy_model(classifier).to("cpu", torch.float32)


def generate_pixels(size: tuple[int, int]) -> np.ndarray:
    """Return (5, H, W, 3) float32 images of colored patches, from coarse to fine."""
    rng, images = np.random.default_rng(0), []
    for cell_count in np.geomspace(3, 48, sum(_BATCH_SIZES)).astype(int):
        patches = Image.fromarray(rng.integers(0, 256, (cell_count, cell_count, 3), np.uint8))
        images.append(np.asarray(patches.resize(size[::-1], Image.Resampling.BICUBIC)))
    return np.stack(images).astype(np.float32)


def _verify_file(model: TorchBackend, file: Backend, batches: Iterable[np.ndarray]) -> None:
    """Raise `ExportError` unless `file` agrees with `model` on generated images, and on `batches` of pixels."""
    generated = np.split(generate_pixels(model.preprocessing.size), np.cumsum(_BATCH_SIZES)[:-1])
    tolerance = _INT8_TOLERANCE if is_quantized(model.classifier) else _FLOAT_TOLERANCE
    for pixels in chain(generated, batches):
        if mismatch := find_mismatch(model, file, pixels, tolerance):
            raise ExportError(
                f"the file does not reproduce the model ({mismatch} in a batch of {len(pixels)}), so it was not "
                "saved; remove any randomness from the model's evaluation mode, or upgrade onnxscript and onnxruntime"
            )


def find_mismatch(
    model: Backend, file: Backend, pixels: np.ndarray, tolerance: Tolerance = _FLOAT_TOLERANCE
) -> str | None:
    """Describe the first output for `pixels` that differs by more than rounding; None if there is none."""
    # The classes are explicit, because a tie for the predicted class may be broken either way.
    with_map = file.supports_maps()
    classes = np.arange(len(pixels)) % len(model.labels)
    expected, actual = (backend.run(pixels, with_map=with_map, classes=classes) for backend in (model, file))
    for name, field in ONNX_OUTPUTS.items():
        if (value := getattr(actual, field)) is not None and value.shape != getattr(expected, field).shape:
            return f"{name} has shape {value.shape} instead of {getattr(expected, field).shape}"
    for name, errors, limit in _iter_errors(expected, actual, tolerance):
        if not np.all(errors <= limit):
            return f"{name} is off by {np.max(errors):.2g}"
    errors = np.abs(expected.score_map - actual.score_map).mean((1, 2)) if with_map else 0
    if np.all(errors <= tolerance.score_map):
        return None
    # Where the model detects nothing, its map is constant, or is rounding noise scaled to the range 0 to 1.
    # Such a map changes with a perturbation of the input and of the batch size.
    perturbed = np.concatenate([pixels, pixels[:1]]) + _PERTURBATION
    perturbed_map = model.run(perturbed, with_map=True, classes=np.append(classes, 0)).score_map[:-1]
    is_noise = np.abs(expected.score_map - perturbed_map).mean((1, 2)) > tolerance.score_map / 2
    is_explained = (errors <= tolerance.score_map) | is_noise | ~expected.score_map.any((1, 2))
    return None if is_explained.all() else f"map is off by {np.max(errors):.2g}"


def _iter_errors(expected: ModelOutput, actual: ModelOutput, tolerance: Tolerance) -> Iterator[tuple[str, Any, Any]]:
    """Yield, for each output but the map, its name, each image's error and the limit."""
    logs, actual_logs = (np.log(output.probabilities.clip(_MIN_PROBABILITY)) for output in (expected, actual))
    limit = tolerance.log_probability * np.ptp(logs, axis=1) + 1e-5
    yield "the log of probabilities", np.abs(actual_logs - logs).max(1), limit
    if expected.raw_score is not None:
        limit = tolerance.raw_score * (1 + np.abs(expected.raw_score))
        yield "raw_score", np.abs(actual.raw_score - expected.raw_score), limit
        # Occasionally, rounding moves a score past a reference score, and with it past the threshold.
        errors = np.abs(actual.unknown_score - expected.unknown_score)
        yield "unknown_score", np.sort(errors)[: len(errors) - len(errors) // 4], tolerance.unknown_score
        yield "unknown", 1.0 * ((actual.is_unknown != expected.is_unknown) & (errors == 0)), 0
