"""Opening a model by its directory, its timm name or its Hub repository. Every command opens models here."""

import difflib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from seewhy.errors import ModelError, OptionError, summarize_exception
from seewhy.models import hub
from seewhy.models.classifier import Classifier
from seewhy.models.labels import get_numbered_labels, is_embedding_model
from seewhy.models.names import HUB_PREFIXES, LOCAL_PREFIX, is_onnx_path
from seewhy.models.runtime import choose_device, fork_seed
from seewhy.models.serialization import read_config, read_model
from seewhy.nn.copying import copy_model
from seewhy.schemas import CALIBRATION_FILE, CONFIG_FILE, WEIGHTS_FILE

type Model = str | os.PathLike[str] | nn.Module

# DINOv2 is published at 518 pixels. Above this size it costs more and classifies no better.
_DINOV2_SIZE = 280

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildOptions:
    """How a timm model is to differ from the published one."""

    scratch: bool = False  # random weights
    output_stride: int | None = None
    seed: int = 0


def load(
    model: Model,
    *,
    module: nn.Module | None = None,
    img_size: int | None = None,
    device: str | torch.device | None = None,
) -> Classifier:
    """Return a model as a `Classifier`.

    Args:
        model: A model directory, a timm name (also `hf-hub:...` or `local-dir:...`), a module, or a classifier,
            which is returned as it is.
        module: For a directory that was saved from a custom module, an instance of it to load the weights into.
        img_size: The input's size, for a model that seewhy has not trained or calibrated.
        device: By default the accelerator if there is one. A module stays where it is unless this is given.
    """
    classifier = open_model(model, module=module, img_size=img_size, device=device)
    is_numbered = classifier.labels == get_numbered_labels(len(classifier.labels))
    if is_numbered and classifier.detector is None and is_embedding_model(classifier.module):
        subject, name = ("the model", "NAME") if isinstance(model, nn.Module) else (model, model)
        raise ModelError(
            f"{subject} outputs an embedding, not class scores; "
            f"give it classes with: seewhy train DATA --model {name} -o MODEL"
        )
    return classifier


def copy_if_module(model: Model) -> Model:
    """Return a `model` that a command may modify. One that is opened by name is a new object anyway."""
    return copy_model(model) if isinstance(model, nn.Module) else model


def open_model(
    model: Model,
    *,
    module: nn.Module | None = None,
    img_size: int | None,
    device: str | torch.device | None,
    build: BuildOptions | None = None,
) -> Classifier:
    """Like `load`, but accept a backbone without classes."""
    if is_onnx_path(model):
        raise ModelError(
            "an exported file serves only predict, evaluate and annotate (in Python, seewhy.Predictor opens it); "
            "give the model directory that it was exported from"
        )
    is_in_memory = isinstance(model, nn.Module) or module is not None
    target_device = None if is_in_memory and device is None else choose_device(device)
    if isinstance(model, nn.Module):
        classifier = model if isinstance(model, Classifier) else Classifier(model, img_size=img_size)
    else:
        classifier = _open_by_name(os.fspath(model), module, img_size, build or BuildOptions())
    height, width = classifier.preprocessing.size
    if img_size and (height != width or width not in (img_size, _round_to_patches(classifier.module, img_size))):
        raise OptionError(f"the model was made for {width} x {height} pixels; omit the image size")
    if target_device is not None:
        classifier.to(target_device)
    # The caller may have moved only the wrapped module.
    for submodule in (classifier.head, classifier.detector):
        if submodule is not None:
            submodule.to(classifier.device)
    return classifier


def _open_by_name(name: str, module: nn.Module | None, img_size: int | None, build: BuildOptions) -> Classifier:
    is_hub_name = name.startswith(HUB_PREFIXES)
    directory = _download_repository(name) if is_hub_name else Path(name.removeprefix(LOCAL_PREFIX))
    if directory is not None and (config := read_config(directory)) is not None:
        if build.scratch or build.output_stride is not None:
            raise OptionError(f"{name} is built already; for --scratch or --output-stride, give a timm name")
        return Classifier.from_components(read_model(directory, config, module))
    if module is not None:
        raise ModelError(f"{name} is not a seewhy model directory; to wrap a module, use seewhy.Classifier(module)")
    if directory is not None and (directory / CONFIG_FILE).is_file():
        name = f"{LOCAL_PREFIX}{directory}"
    elif directory is not None and directory.exists() and not timm.is_model(name):
        raise ModelError(f"{directory} is not a model directory: it has no {CONFIG_FILE}; make one with seewhy train")
    elif directory is not None and directory.name != name:
        raise ModelError(f"there is no model directory {directory}; check the path, or make it with seewhy train")
    created = _create_timm_model(name, img_size, build)
    return Classifier(created, img_size=img_size and _round_to_patches(created, img_size))


def _download_repository(name: str) -> Path | None:
    """Return the cached directory of `hf-hub:owner/name[@revision]`; None if only timm can read its weights."""
    repository, _, revision = name.partition(":")[2].partition("@")
    if (config_path := hub.download_file(repository, CONFIG_FILE, revision or None, refresh=True)) is None:
        raise ModelError(f"{name} has no {CONFIG_FILE}; check the name")
    directory = config_path.parent  # named after the commit, so that all files come from one revision
    has_weights = hub.download_file(repository, WEIGHTS_FILE, directory.name) is not None
    if read_config(directory) is None:
        return directory if has_weights else None
    hub.download_file(repository, CALIBRATION_FILE, directory.name)
    return directory


def _create_timm_model(name: str, img_size: int | None, build: BuildOptions) -> nn.Module:
    weights_options = {}
    if ":" not in name and not (build.scratch and timm.is_model(name)):
        _check_pretrained_name(name)
        weights_options = _download_weights(name)
    try:
        options = timm.models.resolve_model_input_args(name)
        architecture = options["model_name"]
        if img_size is None and "_dinov2" in architecture and "img_size" not in options:
            img_size = _DINOV2_SIZE
        if img_size is not None:
            options = timm.models.resolve_model_input_args(
                name, {"img_size": _round_to_patches(architecture, img_size)}
            )
        if build.output_stride is not None:
            options["output_stride"] = build.output_stride
        with fork_seed(build.seed):
            return timm.create_model(**options | weights_options, pretrained=not build.scratch).eval()
    except Exception as error:  # timm rejects a bad config, checkpoint or size with errors of any type
        if hub.is_network_error(error):
            raise hub.create_download_error(name, error) from error
        if build.output_stride is not None and isinstance(error, TypeError | AssertionError):
            raise OptionError(
                f"{name} has no output stride of {build.output_stride}; omit it, or choose a ResNet"
            ) from error
        remedy = (
            f"give a directory with timm's {CONFIG_FILE} and {WEIGHTS_FILE}" if ":" in name else "check the image size"
        )
        raise ModelError(f"cannot build {name} ({summarize_exception(error)}); {remedy}") from error


def _download_weights(name: str) -> dict[str, Any]:
    """Return timm's options for loading the weights of `name` from the cache; none if timm must fetch them."""
    config = timm.models.get_pretrained_cfg(name)
    repository, _, revision = ((config and config.hf_hub_id) or "").partition("@")
    if config is None or not repository or config.hf_hub_filename:
        return {}
    if hub.find_cached_file(repository, WEIGHTS_FILE, revision or None) is None:
        logger.info("Downloading the weights of %s, once.", name)
    path = hub.download_file(repository, WEIGHTS_FILE, revision or None)
    return {} if path is None else {"pretrained_cfg_overlay": {"file": str(path), "custom_load": False}}


def _round_to_patches(model: nn.Module | str, size: int) -> int:
    """Round `size` up to a multiple of a transformer's patch size, since it would ignore the remainder."""
    architecture = model if isinstance(model, str) else getattr(model, "pretrained_cfg", {}).get("architecture", "")
    patch_size = int(match[1]) if (match := re.search(r"_patch(\d+)", architecture)) else 1
    return -(-size // patch_size) * patch_size


def _check_pretrained_name(name: str) -> None:
    names = timm.list_pretrained()
    architectures = {pretrained.partition(".")[0] for pretrained in names}
    if name in names or name in architectures:
        return
    if "." not in name and timm.is_model(name):
        raise ModelError(f"{name} has no pretrained weights; choose one that has, such as resnet18, or use --scratch")
    matches = difflib.get_close_matches(name, names if "." in name else sorted(architectures), cutoff=0.75)
    remedy = f"did you mean {' or '.join(matches)}?" if matches else "check the name, or make one with seewhy train"
    raise ModelError(f"{name} is neither a model directory nor a pretrained timm model; {remedy}")
