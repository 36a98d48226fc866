"""Magnet loss (Rippel et al., 2016, arXiv 1511.05939), with its cluster index, batch sampler and classifier."""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from torch import Tensor, nn
from torch.utils.data import Sampler

from seewhy.pacing.arrays import Values, as_array, as_vector

_MAX_SAMPLES_PER_CLUSTER = 64  # more do not move a centroid
_CHUNK_SIZE = 1024


def magnet_loss(
    embeddings: Tensor, labels: Tensor, clusters: Tensor | None = None, *, alpha: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the (B,) losses of (B, D) `embeddings`, and their variance around their clusters' means.

    The loss attracts each example to its cluster's mean in the batch, and repels it from the means of other classes
    up to the margin `alpha`. A cluster is a pair of label and cluster index, so the indices may restart in each
    class. By default each class is one cluster. Without another class in the batch, the loss is 0.
    """
    clusters = labels if clusters is None else clusters
    if embeddings.ndim != 2 or not labels.shape == clusters.shape == embeddings.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (embeddings, labels, clusters))
        raise ValueError(f"got shapes {shapes}; pass (B, D) embeddings, (B,) labels and (B,) clusters")
    labels = labels.to(embeddings.device)
    pair_keys = labels.long() * len(labels) + clusters.unique(return_inverse=True)[1].to(labels.device)
    keys, clusters, sizes = pair_keys.unique(return_inverse=True, return_counts=True)
    with torch.autocast(embeddings.device.type, enabled=False):
        points = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
        points = points - points.mean(0)  # distances by matrix product lose precision far from the origin
        means = points.new_zeros(len(keys), points.shape[1]).index_add(0, clusters, points) / sizes[:, None]
        own_distances = (points - means[clusters]).square().sum(1)
        variance = (own_distances.sum() / max(len(points) - 1, 1)).clamp(min=1e-12)
        distances = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
        is_same_class = labels[:, None] == keys // len(labels)
        # A finite substitute for -inf keeps the gradient finite when there is no other class.
        logits = (-distances / (2 * variance)).masked_fill(is_same_class, torch.finfo(points.dtype).min / 2)
        return (own_distances / (2 * variance) + alpha + logits.logsumexp(1)).relu(), variance


class MagnetLoss(nn.Module):
    """`magnet_loss` as a module, which tracks the running `variance` that `ClusterIndex.probabilities` needs."""

    variance: Tensor
    batches: Tensor  # the number of batches tracked

    def __init__(self, alpha: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is {reduction!r}; choose mean, sum or none")
        self.alpha, self.reduction = alpha, reduction
        self.register_buffer("variance", torch.ones(()))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, embeddings: Tensor, labels: Tensor, clusters: Tensor | None = None) -> Tensor:
        losses, variance = magnet_loss(embeddings, labels, clusters, alpha=self.alpha)
        if self.training:
            self.batches += 1
            self.variance.lerp_(variance.detach().to(self.variance), (1 / self.batches).clamp(min=0.02))
        return losses if self.reduction == "none" else getattr(losses, self.reduction)()


class ClusterIndex:
    """k-means++ clusters within each class. Rebuild it when the embedding has changed, such as once an epoch.

    Args:
        embeddings: (N, D).
        labels: (N,) class indices from 0.
        clusters_per_class: The maximum. A class gets at most one cluster for every 4 distinct examples.
        losses: (N,) the latest Magnet losses, such as those of the previous index. NaN means not yet measured.
    """

    clusters: Tensor  # (N,) the cluster of each example
    centroids: Tensor  # (C, D)
    classes: Tensor  # (C,) the class of each cluster

    def __init__(
        self,
        embeddings: Values,
        labels: Values,
        clusters_per_class: int = 8,
        *,
        losses: Values | None = None,
        seed: int = 0,
    ) -> None:
        points = as_array(embeddings).astype(np.float32, copy=False)
        if points.ndim != 2 or not points.size or not np.isfinite(points).all():
            raise ValueError(f"got embeddings of shape {points.shape}; pass (N, D) finite numbers")
        labels = as_vector(labels, "labels", len(points))
        if labels.dtype.kind not in "iu" or labels.min() < 0 or clusters_per_class < 1:
            raise ValueError("pass class indices from 0 as labels, and clusters_per_class of at least 1")
        rng = np.random.default_rng(seed)
        clusters = np.empty(len(points), np.int64)
        centroids: list[np.ndarray] = []
        for rows in filter(len, _group_indices(labels)):
            assignments, class_centroids = _run_kmeans(points[rows], clusters_per_class, rng)
            clusters[rows] = len(centroids) + assignments
            centroids.extend(class_centroids)
        self.members = _group_indices(clusters)
        self.clusters, self.centroids = torch.from_numpy(clusters), torch.from_numpy(np.stack(centroids))
        self.classes = torch.tensor([int(labels[rows[0]]) for rows in self.members])
        losses = np.full(len(points), np.nan) if losses is None else losses
        self.losses = as_vector(losses, "losses", len(points)).astype(np.float32)
        self._cluster_losses = np.array([_compute_finite_mean(self.losses[rows]) for rows in self.members])

    def update(self, indices: Values, losses: Values) -> None:
        """Record the Magnet `losses` of some examples, so that hard clusters seed more batches."""
        rows = as_vector(indices, "indices")
        self.losses[rows] = as_vector(losses, "losses", len(rows))
        for cluster in np.unique(self.clusters.numpy()[rows]):
            self._cluster_losses[cluster] = _compute_finite_mean(self.losses[self.members[cluster]])

    def sample_neighborhood(self, cluster_count: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return `size` indices each from a cluster sampled by its loss, and from the nearest of other classes."""
        weights = self._cluster_losses
        weights = np.where(np.isnan(weights), np.nanmax(np.append(weights, 0)), weights) + 1e-9
        anchor = rng.choice(len(weights), p=weights / weights.sum())
        centroids, classes = self.centroids.numpy(), self.classes.numpy()
        impostors = np.flatnonzero(classes != classes[anchor])
        impostors = impostors[np.square(centroids[impostors] - centroids[anchor]).sum(1).argsort()]
        members = [self.members[cluster] for cluster in (anchor, *impostors[: cluster_count - 1])]
        return np.concatenate([rng.choice(rows, size, replace=len(rows) < size) for rows in members])

    def probabilities(self, embeddings: Tensor, variance: float | Tensor, *, nearest: int = 128) -> Tensor:
        """Return (N, K) class probabilities from the `nearest` clusters, given `MagnetLoss.variance`."""
        centroids, classes = self.centroids.to(embeddings.device), self.classes.to(embeddings.device)
        center, chunks = centroids.mean(0), []
        for points in embeddings.float().split(_CHUNK_SIZE):
            distances = torch.cdist(points - center, centroids - center)
            distances, clusters = distances.topk(min(nearest, len(classes)), largest=False)
            weights = (-distances.square() / (2 * variance)).softmax(1)
            totals = points.new_zeros(len(points), int(classes.max()) + 1)
            chunks.append(totals.scatter_add_(1, classes[clusters], weights))
        return torch.cat(chunks)


class NeighborhoodSampler(Sampler[list[int]]):
    """A `batch_sampler` of neighboring `clusters` with `examples` each. By default an epoch has N examples."""

    def __init__(
        self, index: ClusterIndex, clusters: int = 8, examples: int = 8, *, batches: int | None = None, seed: int = 0
    ) -> None:
        if clusters < 2 or examples < 2:
            raise ValueError(f"clusters is {clusters} and examples is {examples}; pass at least 2 for each")
        self.index, self.clusters, self.examples = index, clusters, examples
        self.batches = math.ceil(len(index.clusters) / (clusters * examples)) if batches is None else batches
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.batches):
            yield self.index.sample_neighborhood(self.clusters, self.examples, self._rng).tolist()


def _group_indices(codes: np.ndarray) -> list[np.ndarray]:
    return np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])


def _compute_finite_mean(losses: np.ndarray) -> float:
    finite = losses[np.isfinite(losses)]
    return float(finite.mean()) if len(finite) else np.nan


def _run_kmeans(points: np.ndarray, max_k: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's cluster and the centroids, without empty clusters."""
    center = points.mean(0)
    points = points - center
    sample = points[rng.permutation(len(points))[: max_k * _MAX_SAMPLES_PER_CLUSTER]]
    if (k := min(max_k, len({row.tobytes() for row in sample}) // 4)) < 2:
        return np.zeros(len(points), np.int64), center[None]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centroids, _ = kmeans2(sample, k, minit="++", rng=rng, check_finite=False)
    nonempty, assignments = np.unique(vq(points, centroids, check_finite=False)[0], return_inverse=True)
    return assignments, centroids[nonempty] + center
