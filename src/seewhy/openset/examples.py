"""A classifier's activations on labeled images, and their cross-validated scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from seewhy.errors import DatasetError
from seewhy.openset.registry import SCORERS, create_scorer
from seewhy.openset.scorer import Scorer


@dataclass(frozen=True)
class Activations:
    """The (N, K) logits of N images, and the (N, D) features before the head if the model has any."""

    logits: Tensor
    features: Tensor | None = None

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.logits[rows], None if self.features is None else self.features[rows])

    def read_by(self, scorer: Scorer) -> Tensor:
        """Return the input of `scorer`: the logits or the features."""
        values = self.logits if scorer.input_kind == "logits" else self.features
        if values is None:
            raise DatasetError(f"{type(scorer).__name__} needs features; pass them as well as the logits")
        return values

    def compute_scores(self, scorers: Iterable[Scorer]) -> Tensor:
        """Return the (N, S) scores of S `scorers`."""
        return torch.stack([scorer.score(self.read_by(scorer)) for scorer in scorers], dim=1)


@dataclass(frozen=True)
class Examples:
    """In-distribution rows, split into folds. No row's logits come from a head that was fitted on it."""

    activations: Activations
    labels: Tensor
    folds: Tensor
    head: nn.Linear | None = None
    refit: Callable[[Tensor, Tensor], nn.Linear] | None = None  # fits such a head to features and labels
    fold_heads: Sequence[nn.Linear] | None = None  # the head that gave each fold's logits, if not `head`
    training_mask: Tensor | None = None  # (N,) rows that trained the weights: valid for fitting, not for testing

    def get_unsupported_reason(self, name: str) -> str | None:
        """Return why the scorer `name` cannot be used on these rows, or None if it can."""
        if SCORERS[name].input_kind == "features" and self.activations.features is None:
            return "it needs the features before the last linear layer, and none were found"
        if name == "scale" and self.head is None:
            return "it needs a model that ends in a linear layer"
        num_classes = self.activations.logits.shape[1]
        rows = slice(None) if self.training_mask is None else self.training_mask
        class_fold_pairs = torch.stack([self.labels[rows], self.folds[rows]]).unique(dim=1)
        small_count = int((class_fold_pairs[0].bincount(minlength=num_classes) < 2).sum())
        if SCORERS[name].is_trainable and small_count:
            return f"it needs 2 distinct images of every class, and {small_count} of {num_classes} have fewer"
        return None

    def fit_scorer(self, name: str, rows: Tensor | None = None, head: nn.Linear | None = None) -> Scorer:
        """Return the scorer `name`, fitted on `rows` or on all rows."""
        scorer, index = create_scorer(name, head or self.head), slice(None) if rows is None else rows
        if not scorer.is_trainable:
            return scorer
        return scorer.fit(self.activations.read_by(scorer)[index], self.labels[index])

    def compute_out_of_fold_scores(self, name: str) -> Tensor:
        """Return the (N,) scores from scorers fitted on the other folds, or on `training_mask` if there is one."""
        if self.training_mask is not None:
            scorer = self.fit_scorer(name, self.training_mask)
            return scorer.score(self.activations.read_by(scorer)).float()
        scores = torch.empty(len(self.labels))
        for fold in self.folds.unique().tolist():
            in_fold = self.folds == fold
            scorer = self.fit_scorer(name, ~in_fold, self.fold_heads[fold] if self.fold_heads else None)
            scores[in_fold] = scorer.score(self.activations.read_by(scorer)[in_fold]).float()
        return scores


def make_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Return a frozen layer with the (K, D) `weight`, without using the global random state."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    layer.weight, layer.bias = nn.Parameter(weight.detach(), False), nn.Parameter(bias.detach(), False)
    return layer
