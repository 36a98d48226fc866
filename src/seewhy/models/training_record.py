"""Which images a model was trained on, so that later commands can keep them out of their metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seewhy.data.duplicates import DuplicateIndex
from seewhy.models.features import FeatureSet
from seewhy.models.heads.discriminant import DiscriminantConfig, FoldHeads
from seewhy.schemas import TrainingTensors


@dataclass(frozen=True)
class TrainingRecord:
    """The training images by their embeddings. Its methods take (N, D) pooled features on the CPU."""

    index: DuplicateIndex
    folds: Tensor  # (N,)
    fold_heads: FoldHeads | None  # None if no head can score a training image fairly, as after fine-tuning
    # Other images, which trained the backbone in a previous fine-tuning or in distillation.
    inherited: DuplicateIndex = field(default_factory=DuplicateIndex.create_empty)

    @classmethod
    def from_feature_set(cls, feature_set: FeatureSet, fold_heads: FoldHeads | None) -> "TrainingRecord":
        index = DuplicateIndex.from_features(feature_set.features.pooled, feature_set.groups)
        folds = torch.zeros_like(feature_set.labels) if fold_heads is None else feature_set.get_folds()
        return cls(index, folds, fold_heads)

    @property
    def unusable(self) -> DuplicateIndex:
        """The images that cannot validate the model: they trained the backbone, or a head without fold heads."""
        return self.inherited + self.index if self.fold_heads is None else self.inherited

    def is_training_sample(self, features: ArrayLike) -> Tensor:
        """Return (N,) booleans: whether the head or the backbone was trained on each image."""
        return torch.from_numpy((self.index + self.inherited).find_duplicates(features) >= 0)

    def is_unusable(self, features: ArrayLike) -> Tensor:
        """Return (N,) booleans: whether each image is in `unusable`."""
        return torch.from_numpy(self.unusable.find_duplicates(features) >= 0)

    def find_folds(self, features: ArrayLike) -> Tensor:
        """Return each image's cross-validation fold, or -1 if the head was not fitted on it."""
        rows = torch.from_numpy(self.index.find_duplicates(features))
        return torch.where(rows >= 0, self.folds[rows], -1)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the record by the names that it is stored under."""
        heads = self.fold_heads
        stored = TrainingTensors(
            folds=self.folds,
            fold_weights=torch.empty(0) if heads is None else heads.weights,
            fold_biases=torch.empty(0) if heads is None else heads.biases,
            embeddings=torch.from_numpy(self.index.embeddings),
            neighbor_distances=torch.from_numpy(self.index.neighbor_distances),
            inherited_embeddings=torch.from_numpy(self.inherited.embeddings),
            inherited_neighbor_distances=torch.from_numpy(self.inherited.neighbor_distances),
            shrinkage=heads and torch.tensor(heads.config.shrinkage, dtype=torch.float64),
            inverse_temperature=heads and torch.tensor(heads.config.inverse_temperature, dtype=torch.float64),
        )
        named = {field.encode_name: getattr(stored, field.name) for field in msgspec.structs.fields(stored)}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "TrainingRecord":
        stored = msgspec.convert(tensors, TrainingTensors)
        fold_heads = None
        if len(stored.fold_weights):
            config = DiscriminantConfig(float(stored.shrinkage), float(stored.inverse_temperature))
            fold_heads = FoldHeads(stored.fold_weights, stored.fold_biases, config)
        index = DuplicateIndex(stored.embeddings.numpy(), stored.neighbor_distances.numpy())
        inherited = DuplicateIndex(stored.inherited_embeddings.numpy(), stored.inherited_neighbor_distances.numpy())
        return cls(index, stored.folds, fold_heads, inherited)
