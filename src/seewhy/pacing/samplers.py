"""Samplers that select a growing fraction of each class, easiest examples first."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from seewhy.pacing.arrays import Values, as_array, as_codes, as_vector
from seewhy.pacing.magnet import ClusterIndex, magnet_loss

# Relative to the epoch's size. A pass without gradients costs a third of a training step, so this adds about 7%.
_OVERDUE_FRACTION = 0.2
# `Advise` randomly projects wider features to this dimension, so that a million of them take half a gigabyte.
_MAX_FEATURE_DIM = 128
_EMBEDDING_DIM = 32
_EXAMPLES_PER_STEP, _MIN_STEPS = 512, 10
_CLUSTERS_PER_BATCH = _EXAMPLES_PER_CLUSTER = 8


@dataclass(frozen=True)
class Pace:
    """The quantile of each class's losses below which examples are selected, in the first and the last epoch."""

    start: float = 0.7
    end: float = 0.9

    def __post_init__(self) -> None:
        if not (0 < self.start <= 1 and 0 < self.end <= 1):
            raise ValueError(f"start is {self.start} and end is {self.end}; pass fractions in (0, 1]")

    def get_fraction(self, epoch: int, epochs: int) -> float:
        return self.start + (self.end - self.start) * (min(epoch / (epochs - 1), 1) if epochs > 1 else 1)


class Indexed(Dataset[tuple[Any, int]]):
    """Yields (item, index), so that a training loop can report each example's loss to a sampler."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.dataset[index], index


class Uniform(Sampler[int]):
    """Every example once an epoch, shuffled; the base of the other samplers. `labels` are N class names or numbers.

    The epoch advances after a full iteration, or with `set_epoch`. Its order depends on the seed, the epoch and the
    calls of `update`, and never on the global random state.
    """

    _STATE_KEYS: tuple[str, ...] = ()

    def __init__(self, labels: Values, *, seed: int = 0) -> None:
        self.labels = as_codes(labels, "labels")
        if not len(self.labels):
            raise ValueError("labels is empty; pass one label per example")
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[int]:
        epoch = self.epoch
        yield from self.draw().tolist()
        self.epoch = epoch + 1

    def draw(self) -> Tensor:
        """Return the current epoch's indices, shuffled."""
        rng = np.random.default_rng([self.seed, self.epoch])
        return torch.from_numpy(rng.permutation(self._select_indices(rng)))

    def update(self, indices: Values, losses: Values, features: Values | None = None) -> None:
        """Record the (B,) `losses` of some examples, and their (B, D) `features` if the sampler uses any."""

    def overdue(self) -> Tensor:
        """Return the indices of unselected examples whose losses should be measured before the next epoch."""
        return torch.empty(0, dtype=torch.long)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in ("epoch", *self._STATE_KEYS)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.epoch = int(state["epoch"])
        for name in self._STATE_KEYS:
            setattr(self, name, state[name].numpy(force=True).copy())

    def _select_indices(self, rng: np.random.Generator) -> np.ndarray:
        return np.arange(len(self.labels))


class Curriculum(Uniform):
    """Selects the same fraction of each class, and at least one example, by a fixed order (Bengio et al., 2009).

    `difficulty` has N values, such as the losses under another model; higher is harder. The fraction goes from
    `pace.start` to `pace.end` over `epochs`.
    """

    def __init__(
        self, labels: Values, difficulty: Values, epochs: int, *, pace: Pace | None = None, seed: int = 0
    ) -> None:
        super().__init__(labels, seed=seed)
        if epochs < 1:
            raise ValueError(f"epochs is {epochs}; pass at least 1")
        self.losses = as_vector(difficulty, "difficulty", len(self.labels)).astype(np.float32)
        self.epochs, self.pace = epochs, pace or Pace()
        self._class_sizes = np.bincount(self.labels)

    def __len__(self) -> int:
        return int(self._compute_quotas().sum())

    def _get_fraction(self) -> float:
        return self.pace.get_fraction(self.epoch, self.epochs)

    def _compute_quotas(self) -> np.ndarray:
        return np.ceil(self._get_fraction() * self._class_sizes * (1 - 1e-12)).astype(np.int64)

    def _compute_costs(self) -> np.ndarray:
        return self.losses

    def _select_indices(self, rng: np.random.Generator) -> np.ndarray:
        ranks = _rank_within_groups(self._compute_costs(), self.labels)
        return np.flatnonzero(ranks < self._compute_quotas()[self.labels])


class SelfPaced(Curriculum):
    """SPL: the difficulty is each example's latest loss, which the training loop reports with `update`.

    Without (N,) initial `losses`, the first epoch selects every example.
    """

    _STATE_KEYS: tuple[str, ...] = ("losses", "measured", "drawn")

    def __init__(
        self, labels: Values, epochs: int, *, losses: Values | None = None, pace: Pace | None = None, seed: int = 0
    ) -> None:
        self._has_initial_losses = losses is not None
        # An example without a loss ranks first, so it is selected and gets one.
        losses = np.full(len(labels), -np.inf) if losses is None else losses
        super().__init__(labels, losses, epochs, pace=pace, seed=seed)
        self.measured = np.full(len(self.labels), -1)  # the epoch of each loss
        self.drawn = np.array(-1)  # the epoch in progress; a prefetching loader advances `epoch` early

    def update(self, indices: Values, losses: Values, features: Values | None = None) -> None:
        rows = as_vector(indices, "indices")
        self.losses[rows] = as_vector(losses, "losses", len(rows))
        self.measured[rows] = self.drawn

    def overdue(self) -> Tensor:
        stale = np.flatnonzero(self.measured < self.drawn)
        max_count = int(_OVERDUE_FRACTION * (len(self.labels) - len(stale)))
        oldest_first = np.lexsort((self.losses[stale], self.measured[stale]))
        return torch.from_numpy(stale[oldest_first[:max_count]])

    def _get_fraction(self) -> float:
        return super()._get_fraction() if self._has_initial_losses or self.epoch else 1.0

    def _select_indices(self, rng: np.random.Generator) -> np.ndarray:
        self.drawn = np.array(self.epoch)
        if self._get_fraction() == 1:
            return np.arange(len(self.labels))
        if np.isneginf(self.losses).all():
            raise ValueError("the sampler has no losses; call its update(indices, losses) after each batch")
        return super()._select_indices(rng)


class DiverseSelfPaced(SelfPaced):
    """SPLD: like `SelfPaced`, but the easiest examples of each of the (N,) `groups`, such as clusters, get a bonus.

    `diversity` is the bonus at the median rank of an average group, as a fraction of the loss at the pace's quantile.
    """

    _STATE_KEYS: tuple[str, ...] = (*SelfPaced._STATE_KEYS, "groups")

    def __init__(
        self,
        labels: Values,
        groups: Values,
        epochs: int,
        *,
        diversity: float = 0.5,
        losses: Values | None = None,
        pace: Pace | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(labels, epochs, losses=losses, pace=pace, seed=seed)
        if not diversity >= 0:
            raise ValueError(f"diversity is {diversity}; pass 0 or more")
        self.groups, self.diversity = as_codes(groups, "groups", len(self.labels)), diversity

    def _compute_costs(self) -> np.ndarray:
        """Return each loss minus its bonus. `select` selects exactly the examples where that is below `pace`."""
        finite_losses = self.losses[np.isfinite(self.losses)]
        loss_scale = abs(np.quantile(finite_losses, self._get_fraction())) if len(finite_losses) else 0.0
        median_rank = len(self.groups) / np.count_nonzero(np.bincount(self.groups)) / 2
        weight = self.diversity * loss_scale / _compute_diversity_bonus(np.asarray(median_rank))
        bonus = weight * _compute_diversity_bonus(_rank_within_groups(self.losses, self.groups))
        return (self.losses - bonus).astype(np.float32)


class Advise(DiverseSelfPaced):
    """SPL-ADVisE (Thangarasa and Taylor, 2018, arXiv 1807.09200): SPLD on the clusters of a learned embedding.

    The embedding is trained with Magnet loss between epochs. The paper's is a second network, which doubles the cost
    of training; this one is a linear map of the classifier's features. Report them with each batch's losses:
    `update(indices, losses, features)`.
    """

    _STATE_KEYS: tuple[str, ...] = (*DiverseSelfPaced._STATE_KEYS, "features", "embedding", "magnet_losses")

    def __init__(
        self,
        labels: Values,
        epochs: int,
        *,
        clusters_per_class: int = 8,
        diversity: float = 0.5,
        losses: Values | None = None,
        pace: Pace | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(labels, labels, epochs, diversity=diversity, losses=losses, pace=pace, seed=seed)
        self.clusters_per_class = clusters_per_class
        self.features = np.zeros((len(self.labels), 0), np.float32)
        self.embedding = np.zeros((0, _EMBEDDING_DIM), np.float32)
        self.magnet_losses = np.full(len(self.labels), np.nan, np.float32)
        self._projection: torch.Tensor | None = None

    def update(self, indices: Values, losses: Values, features: Values | None = None) -> None:
        rows = as_vector(indices, "indices")
        features = torch.tensor(as_array([] if features is None else features), dtype=torch.float32)
        if features.ndim != 2 or len(features) != len(rows):
            raise ValueError("Advise needs (B, D) features; call update(indices, losses, features)")
        super().update(rows, losses)
        if features.shape[1] > _MAX_FEATURE_DIM:
            if self._projection is None:
                self._projection = self._create_projection(features.shape[1], _MAX_FEATURE_DIM)
            features = features @ self._projection
        if not self.features.size:
            self.features = np.zeros((len(self.labels), features.shape[1]), np.float32)
            self.embedding = self._create_projection(features.shape[1], _EMBEDDING_DIM).numpy()
        self.features[rows] = features.numpy()

    def _create_projection(self, in_dim: int, out_dim: int) -> torch.Tensor:
        return torch.randn(in_dim, out_dim, generator=torch.Generator().manual_seed(self.seed)) / in_dim**0.5

    def _select_indices(self, rng: np.random.Generator) -> np.ndarray:
        if self.features.size and self._get_fraction() < 1:
            self._train_embedding(rng)
        return super()._select_indices(rng)

    def _train_embedding(self, rng: np.random.Generator) -> None:
        features, labels = torch.from_numpy(self.features), torch.from_numpy(self.labels)
        weight = torch.tensor(self.embedding, requires_grad=True)
        embeddings, seed = features @ weight.detach(), int(rng.integers(2**32))
        index = ClusterIndex(embeddings, labels, self.clusters_per_class, losses=self.magnet_losses, seed=seed)
        optimizer = torch.optim.Adam([weight], lr=0.01)
        with torch.enable_grad():
            for _ in range(max(len(labels) // _EXAMPLES_PER_STEP, _MIN_STEPS)):
                rows = index.sample_neighborhood(_CLUSTERS_PER_BATCH, _EXAMPLES_PER_CLUSTER, rng)
                losses, _ = magnet_loss(features[rows] @ weight, labels[rows], index.clusters[rows])
                optimizer.zero_grad()
                losses.mean().backward()
                optimizer.step()
                index.update(rows, losses)
        self.embedding, self.magnet_losses = weight.detach().numpy(), index.losses
        self.groups = index.clusters.numpy()


def select(losses: Values, groups: Values | None = None, pace: float = 0.05, diversity: float = 0.0) -> Tensor:
    """Return an (N,) mask of the examples to train on, given their (N,) `losses` and `groups` (names or numbers).

    This is the rule of self-paced learning (Kumar et al., 2010) and of its diverse form (Jiang et al., 2014).
    The example with the i-th lowest loss of its group is selected if that loss is below
    `pace + diversity / (sqrt(i) + sqrt(i - 1))`. A NaN loss is never selected. By default there is one group.
    """
    if not diversity >= 0 or np.isnan(pace):
        raise ValueError(f"pace is {pace} and diversity is {diversity}; pass numbers, with diversity >= 0")
    values = as_vector(losses, "losses")
    values = values if values.dtype.kind == "f" else values.astype(float)
    codes = np.zeros(len(values), int) if groups is None else as_codes(groups, "groups", len(values))

    def compute_threshold(ranks: np.ndarray) -> np.ndarray:
        return (pace + diversity * _compute_diversity_bonus(ranks)).astype(values.dtype)

    mask = values < values.dtype.type(pace)
    if diversity > 0 and len(values):
        # Only the examples that could be selected next in their group need sorting.
        selected_counts = np.bincount(codes, mask)
        candidates = np.flatnonzero(~mask & (values < compute_threshold(selected_counts)[codes]))
        ranks = selected_counts[codes[candidates]] + _rank_within_groups(values[candidates], codes[candidates])
        mask[candidates] = values[candidates] < compute_threshold(ranks)
    return torch.from_numpy(mask).to(losses.device if isinstance(losses, Tensor) else "cpu")


def _compute_diversity_bonus(ranks: np.ndarray) -> np.ndarray:
    """Return the factor of `diversity` in the loss threshold, for `ranks` from 0 within a group."""
    return 1 / (np.sqrt(ranks + 1) + np.sqrt(ranks))


def _rank_within_groups(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the ascending rank, from 0, of each value among those with the same code."""
    group_sizes = np.bincount(codes)
    order = np.argsort(values)
    # NumPy sorts integers of up to 16 bits in linear time.
    order = order[np.argsort(codes.astype(np.min_scalar_type(len(group_sizes)))[order], kind="stable")]
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - np.repeat(group_sizes.cumsum() - group_sizes, group_sizes)
    return ranks
