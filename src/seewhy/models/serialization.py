"""The files of a model directory: timm's two, and a calibration file. See docs/model-folder.md."""

import copy
import hashlib
import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import timm
from msgspec import UNSET
from safetensors import SafetensorError
from safetensors.torch import load_file, save as encode_tensors
from torch import Tensor, nn

import seewhy.nn
from seewhy import __version__, decomposition, schemas
from seewhy.errors import ModelError, ModelFormatError, SeewhyError, summarize_exception
from seewhy.models.backbone import create_backbone, is_timm
from seewhy.models.components import Components
from seewhy.models.heads import HEADS
from seewhy.models.integrity import check_calibration_content, check_calibration_file, create_mismatch_error
from seewhy.models.runtime import fork_seed
from seewhy.models.training_record import TrainingRecord
from seewhy.openset import Detector
from seewhy.schemas import CalibrationHeader, HeadConfig, ModelConfig, OpenSetConfig, from_dict, to_dict
from seewhy.utils.files import get_committed_path, read_committed_file

logger = logging.getLogger(__name__)


def read_config(directory: Path) -> dict[str, Any] | None:
    """Return the decoded config.json of a seewhy model, or None if `directory` holds no such model."""
    try:
        config = json.loads(read_committed_file(directory, schemas.CONFIG_FILE))
    except (OSError, ValueError):
        return None
    if not isinstance(config, dict) or "seewhy_version" not in config:
        return None
    max_version = max(head.format_version for head in HEADS.values())
    schemas.check_format_version(directory, config.get("format_version"), max_version)
    return config


def encode_model(components: Components) -> dict[str, bytes]:
    """Return the content of the model's files, by name."""
    detector, record = components.detector, components.training_record
    tensors = {} if detector is None else detector.state_dict(prefix=schemas.DETECTOR_PREFIX)
    if record is not None:
        tensors |= {schemas.TRAINING_PREFIX + name: tensor for name, tensor in record.to_tensors().items()}
    header = json.dumps(to_dict(CalibrationHeader(components.weights_digest, components.preprocessing)))
    calibration = encode_tensors(_make_storable(tensors), {schemas.CALIBRATION_HEADER_KEY: header})
    timm_config = _describe_module(components)
    config = _create_config(components, timm_config, hashlib.sha256(calibration).hexdigest())
    config_text = json.dumps((timm_config if config.head is UNSET else {}) | to_dict(config), indent=2)
    if not timm_config and is_timm(components.backbone.module):
        logger.warning(
            "timm cannot rebuild this model, so its directory opens only in Python, with seewhy.load(path, module=...)"
        )
    return {
        schemas.CONFIG_FILE: config_text.encode(),
        schemas.WEIGHTS_FILE: encode_tensors(_make_storable(components.get_weights())),
        schemas.CALIBRATION_FILE: calibration,
    }


def read_model(directory: Path, values: dict[str, Any], module: nn.Module | None) -> Components:
    """Return the model in `directory`, given the `values` of `read_config`. Weights go into `module` if given."""
    try:
        config = from_dict(values, ModelConfig)
        timm_config = values if config.head is UNSET else config.head.backbone
        if module is None and "architecture" not in timm_config:
            raise ModelError(
                f"{directory} holds the weights of a custom module, but not its code; open it in Python "
                f"with seewhy.load({str(directory)!r}, module=YourModule())"
            )
        path = get_committed_path(directory, schemas.CALIBRATION_FILE)
        check_calibration_file(directory, path, config, timm_config)
        base = _build_module(timm_config) if module is None else module
        base = _replay_recipes(base, config.recipe, config.decomposition)
        components = _assemble_components(directory, config, base, load_file(path))
        if config.calibration_digest is UNSET:
            check_calibration_content(directory, components)
        return components
    except SeewhyError:
        raise
    # timm, `load_state_dict` and the recipes reject inconsistent files with errors of all these types.
    except (OSError, SafetensorError, RuntimeError, LookupError, TypeError, ValueError, AssertionError) as error:
        remedy = "copy it again or retrain it" if module is None else "pass the module that it was saved from"
        raise ModelFormatError(
            f"cannot open the model in {directory} ({summarize_exception(error)}); {remedy}"
        ) from error


def _assemble_components(
    directory: Path, config: ModelConfig, module: nn.Module, tensors: dict[str, Tensor]
) -> Components:
    weights = load_file(get_committed_path(directory, schemas.WEIGHTS_FILE))
    module.load_state_dict({name: value for name, value in weights.items() if not name.startswith(schemas.HEAD_PREFIX)})
    backbone = create_backbone(module, config.preprocessing.input_shape)
    labels, open_set = config.label_names, config.open_set
    name, options = ("linear", {}) if config.head is UNSET else (config.head.name, config.head.options)
    if name not in HEADS:
        raise ModelFormatError(f"{directory} has the head {name!r}, which this release lacks; upgrade seewhy")
    num_classes = backbone.num_classes if config.head is UNSET else len(labels)
    if not len(set(labels)) == len(labels) == num_classes:
        raise create_mismatch_error(directory, f"label_names does not name {num_classes} distinct classes")
    with fork_seed():
        head = HEADS[name](backbone, num_classes, **options)
    head.load_state_dict(_select_prefix(weights, schemas.HEAD_PREFIX))
    detector_tensors = _select_prefix(tensors, schemas.DETECTOR_PREFIX)
    training_tensors = _select_prefix(tensors, schemas.TRAINING_PREFIX)
    return Components(
        config.preprocessing,
        backbone,
        head,
        labels,
        config.label_aliases,
        detector=Detector.from_config(to_dict(open_set), detector_tensors) if open_set else None,
        weights_digest=open_set.weights_digest if open_set else None,
        box_threshold=config.box_threshold,
        training_record=TrainingRecord.from_tensors(training_tensors) if training_tensors else None,
        summary=config.summary,
        compression=config.compression,
        original_digest=config.original_digest or None,
    )


def _build_module(config: dict[str, Any]) -> nn.Module:
    """Return the timm architecture that `config` describes, with random weights."""
    if not timm.is_model(config["architecture"]):
        raise ModelFormatError(f"the installed timm has no model {config['architecture']!r}; upgrade timm")
    # A model directory must not be able to name other files to read.
    loading_options = ("pretrained", "checkpoint_path", "cache_dir")
    options = {key: value for key, value in config.get("model_args", {}).items() if not key.startswith(loading_options)}
    pretrained_cfg = config["pretrained_cfg"] | {key: config[key] for key in ("architecture", "num_classes")}
    with fork_seed():
        options["num_classes"] = config["num_classes"]
        return timm.create_model(config["architecture"], pretrained_cfg=pretrained_cfg, **options).eval()


def _replay_recipes(module: nn.Module, inserted: list[Any], rewritten: dict[str, Any]) -> nn.Module:
    """Return `module` with the `inserted` and `rewritten` layers, unless it has them already."""
    if missing_steps := inserted[len(seewhy.nn.recipe(module)) :]:
        with fork_seed():
            module = seewhy.nn.replay(module, missing_steps)
    if rewritten and decomposition.recipe(module) != rewritten:
        module = decomposition.replay(module, rewritten)
    return module


def _describe_module(components: Components) -> dict[str, Any]:
    """Return timm's config for the module; an empty one if it would not rebuild the same module."""
    backbone = components.backbone
    if not is_timm(backbone.module) or not backbone.output_layers:
        return {}
    view = copy.copy(backbone.module)
    view.num_classes = len(backbone.output_layers.layers[0].weight)  # the caller may have swapped the layer
    view.state_dict = dict  # timm's public function also writes the weights, which are not needed here
    preprocessing = components.preprocessing
    data_config = {key: getattr(preprocessing, key) for key in ("mean", "std", "interpolation")}
    data_config |= {"input_size": preprocessing.input_shape, "crop_pct": 1.0, "crop_mode": "squash"}
    try:
        with tempfile.TemporaryDirectory() as temporary:
            timm.models.save_for_hf(view, temporary, data_config=data_config)
            config: dict[str, Any] = json.loads(Path(temporary, schemas.CONFIG_FILE).read_bytes())
        rebuilt = _replay_recipes(_build_module(config), seewhy.nn.recipe(view), decomposition.recipe(view))
    except (ValueError, TypeError, RuntimeError, KeyError):  # timm cannot describe or rebuild this model
        return {}
    return config if _get_structure(rebuilt) == _get_structure(backbone.module) else {}


def _get_structure(module: nn.Module) -> tuple[str, dict[str, Any]]:
    return repr(module), {name: tensor.shape for name, tensor in module.state_dict().items()}


def _create_config(components: Components, timm_config: dict[str, Any], calibration_digest: str) -> ModelConfig:
    head, module, detector = components.head, components.backbone.module, components.detector
    head_name = next((name for name, head_class in HEADS.items() if type(head) is head_class), None)
    if head_name is None:
        raise ModelError(f"the head {type(head).__name__} is not registered; add it to seewhy.models.heads.HEADS")
    open_set = detector and detector.get_config() | {"weights_digest": components.weights_digest}
    return ModelConfig(
        format_version=head.format_version,
        seewhy_version=__version__,
        preprocessing=components.preprocessing,
        recipe=seewhy.nn.recipe(module),
        decomposition=decomposition.recipe(module),
        compression=components.compression,
        open_set=msgspec.convert(open_set, OpenSetConfig) if open_set else None,
        box_threshold=components.box_threshold,
        label_names=components.labels,
        label_aliases={label: list(names) for label, names in components.aliases.items()},
        summary=components.summary,
        calibration_digest=calibration_digest,
        original_digest=components.original_digest or UNSET,
        head=UNSET if head_name == "linear" else HeadConfig(head_name, head.get_options(), timm_config),
    )


def _make_storable(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return contiguous tensors on the CPU, no two of which share memory."""
    addresses: set[int] = set()
    stored = {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        stored[name] = (tensor.clone() if address in addresses else tensor).cpu().contiguous()
        addresses.add(address)
    return stored


def _select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return copies, because a file stays mapped while its tensors live, and Windows could not replace it."""
    return {name.removeprefix(prefix): value.clone() for name, value in tensors.items() if name.startswith(prefix)}
