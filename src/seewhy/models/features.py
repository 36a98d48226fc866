"""What a backbone computes for a batch, and the table of those features that every fitting step reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from seewhy.openset.folds import assign_folds, group_near_duplicates


@dataclass(frozen=True)
class Features:
    """The float32 features of N images."""

    pooled: Tensor  # (N, D), the input of the module's last linear layer; its logits if it has no such layer
    patch_grids: tuple[Tensor, ...] = ()  # (N, C, h, w) for each requested layer
    feature_map: Tensor | None = None  # the output of timm's `forward_features`; only a forward pass has it

    def __len__(self) -> int:
        return len(self.pooled)

    def __getitem__(self, rows: Tensor | slice) -> "Features":
        return self.map_tensors(lambda tensor: tensor[rows])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Features":
        """Return `function` applied to the pooled features and to each patch grid, without `feature_map`."""
        return Features(function(self.pooled), tuple(map(function, self.patch_grids)))

    @classmethod
    def concat(cls, batches: Sequence["Features"]) -> "Features":
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        grids = zip(*(batch.patch_grids for batch in batches), strict=True)
        return cls(torch.cat([batch.pooled for batch in batches]), tuple(map(torch.cat, grids)))


@dataclass(frozen=True)
class FeatureSet:
    """One row for each readable image of a dataset, on the CPU."""

    features: Features
    labels: Tensor  # (N,) class indices; -1 for an image of no known class
    indices: Tensor  # (N,) the index of each row's source
    digests: Tensor  # (N, 16) uint8, of each image's content
    is_cached: Tensor  # (N,) whether the features came from the cache
    groups: Tensor  # (N,) the first row of each row's group; a group is always held out together
    folds: Tensor | None = None  # (N,) cross-validation folds, from 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "FeatureSet":
        _, first_rows, inverse = np.unique(self.groups[rows].numpy(), return_index=True, return_inverse=True)
        labels, indices, digests, is_cached = (column[rows] for column in self._get_columns())
        groups = torch.from_numpy(first_rows[inverse])
        folds = None if self.folds is None else self.folds[rows]
        return FeatureSet(self.features[rows], labels, indices, digests, is_cached, groups, folds)

    def __add__(self, other: "FeatureSet") -> "FeatureSet":
        """Return the rows of both sets, grouped again so that near-duplicates between them are found."""
        if not len(other):
            return self
        labels, indices, digests, is_cached = map(
            torch.cat, zip(self._get_columns(), other._get_columns(), strict=True)
        )
        features = Features.concat([self.features, other.features])
        return FeatureSet(features, labels, indices, digests, is_cached, labels).with_groups()

    @property
    def group_count(self) -> int:
        return len(self.groups.unique())

    def with_groups(self) -> "FeatureSet":
        """Return the set with near-duplicates grouped. Every label must be 0 or more."""
        return replace(self, groups=group_near_duplicates(self.features.pooled, self.labels))

    def with_folds(self, seed: int) -> "FeatureSet":
        """Return the set with stratified folds that keep each group together."""
        return replace(self, folds=assign_folds(self.labels, self.groups, seed=seed))

    def get_folds(self) -> Tensor:
        if self.folds is None:
            raise RuntimeError("the feature set has no folds; call with_folds first")
        return self.folds

    def _get_columns(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.labels, self.indices, self.digests, self.is_cached
