"""The interface of the out-of-distribution scorers, and the combination of their scores."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.errors import DatasetError

type Values = Tensor | np.ndarray

_CHUNK_SIZE = 1024  # bounds the memory of `score`


class NotFittedError(RuntimeError):
    """A trainable scorer was used before `fit`."""


class Scorer(nn.Module):
    """Maps (N, D) logits or features to (N,) scores. A higher score is always more out-of-distribution.

    A row's score never depends on the other rows. `fit` stores its result in buffers, and the constructor its
    arguments in `options`, so a scorer moves between devices and is saved as tensors and JSON.
    """

    input_kind: ClassVar[Literal["logits", "features"]] = "logits"
    is_trainable: ClassVar[bool] = True

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def fit(self, values: Values, labels: Values) -> Self:
        """Fit to in-distribution (N, D) `values` and their (N,) class indices."""
        values = as_matrix(values, self.input_kind).detach()
        labels = as_labels(labels, len(values)).to(values.device)
        if not values.sum().isfinite():
            raise DatasetError(f"the {self.input_kind} contain NaN or infinity; remove those rows")
        if self.is_trainable:
            self.load_buffers(self._fit_buffers(values, labels) | {"width": torch.tensor(values.shape[1])})
        return self

    def score(self, values: Values) -> Tensor:
        """Return the (N,) scores of (N, D) `values`."""
        return torch.cat([self(chunk) for chunk in self._validate_input(values).split(_CHUNK_SIZE)])

    def load_buffers(self, state_dict: dict[str, Tensor]) -> Self:
        """Register the tensors in the `state_dict` of a fitted scorer."""
        for name, tensor in state_dict.items():
            self.register_buffer(name, tensor)
        return self

    def _fit_buffers(self, values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _validate_input(self, values: Values) -> Tensor:
        """Return `values` as a matrix on the device and in the dtype of the buffers."""
        kind, buffers = self.input_kind, dict(self.named_buffers())
        values = as_matrix(values, kind)
        if self.is_trainable and "width" not in buffers:
            raise NotFittedError(f"{type(self).__name__} is not fitted; call fit({kind}, labels) first")
        if "width" in buffers and values.shape[1] != int(buffers["width"]):
            raise DatasetError(f"got {values.shape[1]} {kind} per row; pass {int(buffers['width'])}, as in fit")
        return values.to(next((tensor for tensor in buffers.values() if tensor.is_floating_point()), values))


def fit_score_scale(scores: Tensor) -> Tensor:
    """Return the (2, S) means and standard deviations of the (N, S) in-distribution `scores` of S scorers."""
    min_std = 1e-3 * (1 + scores.abs().mean(0))  # identical images differ only by rounding
    return torch.stack([scores.mean(0), scores.std(0, correction=0).clamp(min=min_std)])


def combine_scores(scores: Tensor, scale: Tensor) -> Tensor:
    """Standardize (N, S) `scores` by `scale`, and combine them to (N,). For S = 1, the order is preserved.

    The softplus lets high scores add up while low ones saturate. In a plain sum, a confident softmax would
    cancel a large distance.
    """
    total = F.softplus(2 * (scores - scale[0]) / scale[1]).sum(1).clamp(min=1e-30)
    return (total + (-torch.expm1(-total)).log()) / 2  # the inverse of the softplus


def as_matrix(values: Values, name: str) -> Tensor:
    """Return `values` as an (N, D) tensor. Any dtype but float64 becomes float32."""
    values = torch.as_tensor(values)
    if values.ndim != 2 or values.shape[1] == 0:
        raise DatasetError(f"the {name} have shape {tuple(values.shape)}; pass (N, D), one row per image")
    return values if values.dtype == torch.float64 else values.float()


def as_labels(labels: Values, row_count: int) -> Tensor:
    """Return `labels` as (row_count,) class indices."""
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError) as error:
        raise DatasetError("the labels are not numbers; pass each class's index in the logits") from error
    if labels.shape != (row_count,) or row_count == 0 or labels.is_floating_point() or labels.min() < 0:
        raise DatasetError(
            f"the labels have shape {tuple(labels.shape)} and type {labels.dtype}; "
            f"pass one class index of 0 or more for each of the {row_count} rows, and at least one row"
        )
    return labels.long()


def compute_class_means(values: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return the (K, D) mean and the (K,) row count of each class. An empty class has a mean of zero."""
    counts = torch.bincount(labels, minlength=num_classes)
    return F.embedding_bag(labels.argsort(stable=True), values, counts.cumsum(0) - counts), counts


def rank_within_classes(order: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices `order`, stably sorted by class, and the rank of each within its class."""
    rows = order[labels[order].argsort(stable=True)]
    classes = labels[rows]
    return rows, torch.arange(len(rows), device=rows.device) - torch.searchsorted(classes, classes)
