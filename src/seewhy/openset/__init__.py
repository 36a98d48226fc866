"""Open-set recognition: out-of-distribution scorers, a threshold with a guaranteed reject rate, and metrics."""

import lazy_loader

# The metrics need no PyTorch, so each name in __init__.pyi is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
