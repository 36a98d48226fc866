"""Checking that the files of a model directory were saved together, and have not been edited."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from msgspec import UNSET
from safetensors import safe_open
from torch import Tensor

from seewhy import schemas
from seewhy.errors import ModelFormatError
from seewhy.models.components import Components
from seewhy.models.digests import compute_weights_digest
from seewhy.openset import Detector
from seewhy.schemas import CalibrationHeader, ModelConfig, from_dict, to_dict

# With fewer folds there are 4 images, and the fold heads may agree with each other but not with the final head.
_MIN_COMPARED_FOLDS = 5
_ANGLE_MARGIN_DEGREES = 20


def create_mismatch_error(directory: Path, cause: str) -> ModelFormatError:
    return ModelFormatError(
        f"cannot open the model in {directory}: {cause}; restore the files as they were saved, or retrain it"
    )


def check_calibration_file(directory: Path, path: Path, config: ModelConfig, timm_config: dict[str, Any]) -> None:
    """Compare `config` with the calibration file at `path`, and with every other copy of its preprocessing."""
    with safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
    has_detector = any(name.startswith(schemas.DETECTOR_PREFIX) for name in names)
    is_foreign = has_detector != (config.open_set is not None)
    if config.calibration_digest is not UNSET:
        is_foreign |= config.calibration_digest != hashlib.sha256(path.read_bytes()).hexdigest()
    copies = {}
    if header_text := metadata.get(schemas.CALIBRATION_HEADER_KEY):  # release 0.1 wrote no header
        header = from_dict(json.loads(header_text), CalibrationHeader)
        is_foreign |= header.weights_digest != (config.open_set and config.open_set.weights_digest)
        copies[path.name] = to_dict(header.preprocessing)
    if is_foreign:
        raise create_mismatch_error(directory, f"{path.name} is damaged or belongs to another model")
    if data_config := timm_config.get("pretrained_cfg"):
        copies["pretrained_cfg"] = {key: data_config[key] for key in ("mean", "std", "interpolation")}
        copies["pretrained_cfg"]["size"] = data_config["input_size"][1:]
    if config.compression is not None:
        copies["compression.after"] = {"size": config.compression.after.input_size}
    preprocessing = to_dict(config.preprocessing)
    for source, values in copies.items():
        for key, value in values.items():
            if preprocessing[key] != (tuple(value) if isinstance(value, list) else value):
                actual, expected = json.dumps(preprocessing[key]), json.dumps(value)
                cause = f"preprocessing.{key} in {schemas.CONFIG_FILE} is {actual}, but {source} has {expected}"
                raise create_mismatch_error(directory, cause)


def check_calibration_content(directory: Path, components: Components) -> None:
    """Compare a calibration file of release 0.1, which has no digest, with what the other files say about it."""
    if (mismatch := next(_find_mismatches(components), None)) is not None:
        raise create_mismatch_error(
            directory, f"{schemas.CALIBRATION_FILE} belongs to another model ({mismatch} does not match)"
        )


def _find_mismatches(components: Components) -> Iterator[str]:
    record, summary, detector = components.training_record, components.summary, components.detector
    fold_heads, backbone = record and record.fold_heads, components.backbone
    if summary is not None:
        if record is None or (fold_heads is None) == (summary.held_out is None):
            yield "its kind of training"
        elif not summary.pictures - (summary.held_out or 0) <= len(record.index) <= summary.pictures:
            yield "its number of training images"
        elif fold_heads and not summary.head.endswith(f"shrinkage {fold_heads.config.shrinkage}"):
            yield "its shrinkage"
    widths = {"logits": backbone.num_classes, "features": backbone.feature_size}
    if detector is not None and not _has_scorer_tensors(detector, widths):
        yield "its set of scorers, or their input size,"
    if not backbone.output_layers:
        return
    weight = backbone.output_layers.get_parameters()[0].detach().cpu()
    if fold_heads and fold_heads.weights.shape[1:] != weight.shape:
        yield "the shape of its heads"
    head_copy = None if detector is None else detector.state_dict().get("scorers.scale.weight")
    is_other_head = head_copy is not None and not torch.allclose(head_copy, weight, rtol=0.02, atol=1e-4)
    # Edited weights are another fault, which `calibrate` repairs, so that directory must still open.
    if (is_other_head or (fold_heads and not _is_near_fold_heads(weight, fold_heads.weights))) and (
        components.weights_digest == compute_weights_digest(components.get_weights())
    ):
        yield "its head"


def _has_scorer_tensors(detector: Detector, widths: dict[str, int]) -> bool:
    """Return whether each scorer has been fitted, to inputs of the size that `widths` gives for its kind."""
    scorers: list[Any] = list(detector.scorers.values())
    return detector.scale.shape[1] == len(scorers) and all(
        int(scorer.width) == widths[scorer.input_kind] if hasattr(scorer, "width") else not scorer.is_trainable
        for scorer in scorers
    )


def _is_near_fold_heads(weight: Tensor, fold_weights: Tensor) -> bool:
    """A fold's head shares more images with the final head than with another fold's, so it is closer to it."""
    if len(fold_weights) < _MIN_COMPARED_FOLDS:
        return True
    weights = torch.cat([weight[None], fold_weights])
    directions = F.normalize((weights - weights.mean(1, keepdim=True)).flatten(1))
    angles = (directions @ directions.T).clamp(-1, 1).acos().rad2deg()
    return bool(angles[0, 1:].min() <= angles[1:, 1:].max() + _ANGLE_MARGIN_DEGREES)
