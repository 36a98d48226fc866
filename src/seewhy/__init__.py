"""A classifier that says what it sees, where, why, and when it doesn't know."""

import os

import lazy_loader

# ONNX Runtime reads this when it is first imported, which PyTorch's exporter and onnxscript also do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# PyTorch takes seconds to import, so each name in __init__.pyi is fetched when it is first used.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# Without the packages, so that a star import leaves the caller's `nn` alone.
__all__ = [name for name in _names if name != "errors" and not os.path.isdir(os.path.join(__path__[0], name))]

__version__ = "0.2.0"
