"""Localization maps, the boxes and masks that they yield, and metrics for both.

The names here need only NumPy and Pillow. `seewhy.localization.maps` computes the maps, with PyTorch.
"""

from seewhy.localization.boxes import THRESHOLD, Objects, box_iou, find_objects
from seewhy.localization.metrics import BoxAccuracy, PixelPrecision

__all__ = ["THRESHOLD", "BoxAccuracy", "Objects", "PixelPrecision", "box_iou", "find_objects"]
