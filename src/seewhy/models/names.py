"""The forms of a MODEL argument. Importing this module loads no PyTorch."""

import os
from pathlib import Path
from typing import TypeGuard

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
LOCAL_PREFIX = "local-dir:"
ONNX_SUFFIX = ".onnx"


def is_onnx_path(model: object) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `model` names an ONNX file, whether or not that exists."""
    if not isinstance(model, str | os.PathLike) or os.fspath(model).startswith(HUB_PREFIXES):
        return False
    return Path(model).suffix.lower() == ONNX_SUFFIX and not os.path.isdir(model)


def get_local_path(model: object) -> Path | None:
    """Return the resolved path that `model` names; None for a timm name, a Hub name or a module."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(os.fspath(model).removeprefix(LOCAL_PREFIX))
    return path.resolve() if path.exists() else None
