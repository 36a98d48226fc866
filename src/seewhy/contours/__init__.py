"""Line drawings: their properties, junctions, medial axis and symmetry. Nothing here imports PyTorch."""

import lazy_loader

# Numba and SciPy are slow to import, so each name in __init__.pyi is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
