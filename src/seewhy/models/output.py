"""The result of one batch, from either backend. Importing this module loads no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

# In place of a class index, this selects each image's most probable class.
PREDICTED_CLASS = -1


@dataclass(frozen=True)
class ModelOutput:
    """What one forward pass computes for N images: tensors from a `Classifier`, and arrays from a backend.

    A field is None if the model does not compute it, or if it was not requested.
    """

    probabilities: Any = None  # (N, K)
    logits: Any = None  # (N, K); an ONNX file has none
    embedding: Any = None  # (N, D), the input of the module's last linear layer; an ONNX file has none
    raw_score: Any = None  # (N,), unbounded; higher is further out of distribution
    unknown_score: Any = None  # (N,), the fraction of in-distribution images with a lower raw score
    is_unknown: Any = None  # (N,) bool
    score_map: Any = None  # (N, h, w) from 0 to 1, spanning the image; boxes are computed from it
    attribution_map: Any = None  # (N, h, w), signed; a ViT computes it along with the score map

    def __getitem__(self, rows: Any) -> "ModelOutput":
        return self.map_values(lambda value: value[rows])

    def map_values(self, function: Callable[[Any], Any]) -> "ModelOutput":
        """Return the output with `function` applied to each field that is not None."""
        values = (getattr(self, field.name) for field in fields(self))
        return ModelOutput(*(None if value is None else function(value) for value in values))
