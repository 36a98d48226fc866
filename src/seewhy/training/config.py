"""Checking the options of `train`, and merging them with those of the run that it resumes."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from seewhy import defaults
from seewhy.errors import OptionError, ResumeError
from seewhy.nn.registry import get_canonical_name
from seewhy.schemas import TrainConfig
from seewhy.training.fitting import CalibrationConfig

# A resumed run may change these: the remedies for NaN and for lack of memory, and what acts after training.
_MUTABLE_OPTIONS = ("model", "lr", "batch_size", "amp", "keep", "reject_rate", "method", "unknowns")
_FINE_TUNING_OPTIONS = ("sampler", "lr", "unfreeze", "scratch", "augment", "hflip", "keep")
_CHOICES = {"sampler": defaults.SAMPLERS, "augment": defaults.AUGMENTATIONS, "keep": defaults.KEEP_CHOICES}
_MAX_EPOCHS = 100_000


def parse_options(**options: Any) -> dict[str, Any]:
    """Return the fields of `TrainConfig` that are not None, checked and in the types that a checkpoint restores."""
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
    if "insert" in given:
        names = [given["insert"]] if isinstance(given["insert"], str) else given["insert"]
        try:
            given["insert"] = tuple(map(get_canonical_name, names))
        except ValueError as error:
            raise OptionError(str(error)) from error
    _check_values(TrainConfig(**given))
    return given | {name: float(given[name]) for name in ("lr", "hflip") if name in given}


def resolve_config(given: Mapping[str, Any], saved: TrainConfig | None) -> TrainConfig:
    """Return the `given` options over the `saved` ones of an unfinished run, or else over the defaults."""
    for name, value in given.items():
        if saved is not None and name not in _MUTABLE_OPTIONS and value != getattr(saved, name):
            raise ResumeError(
                f"the unfinished run has {_get_flag(name)} {getattr(saved, name)}, not {value}; "
                "omit the option to resume it, or choose another output directory"
            )
    default = TrainConfig()
    config = msgspec.structs.replace(saved or default, **given)
    for name in _FINE_TUNING_OPTIONS:
        if not config.epochs and getattr(config, name) != getattr(default, name):
            raise OptionError(f"{_get_flag(name)} is for fine-tuning; add --epochs, such as --epochs 10")
    return config


def get_calibration_config(config: TrainConfig) -> CalibrationConfig:
    return CalibrationConfig(config.method, config.reject_rate, config.seed)


def _get_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_values(config: TrainConfig) -> None:
    get_calibration_config(config)
    for name, choices in _CHOICES.items():
        if getattr(config, name) not in (*choices, None):
            raise OptionError(f"{name} is {getattr(config, name)!r}; choose from {', '.join(choices)}")
    epochs = config.epochs
    for name, is_valid, expected in (
        ("epochs", isinstance(epochs, int) and 0 <= epochs <= _MAX_EPOCHS, f"0 to {_MAX_EPOCHS:,}"),
        ("lr", config.lr is None or 0 < config.lr < math.inf, "a number above 0, such as 0.0003"),
        ("unfreeze", config.unfreeze is None or config.unfreeze >= 0, "a number of blocks, such as 2"),
        ("seed", 0 <= config.seed <= 2**32, "0 to 2**32"),
        ("hflip", 0 <= config.hflip <= 1, "a probability, such as 0.5"),
        ("output_stride", config.output_stride in (None, 8, 16, 32), "8, 16 or 32"),
    ):
        if not is_valid:
            raise OptionError(f"{name} is {getattr(config, name)}; give {expected}")
    if config.scratch and config.unfreeze is not None:
        raise OptionError("training from scratch would leave the frozen blocks random; omit --unfreeze")
