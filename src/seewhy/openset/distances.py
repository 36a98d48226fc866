"""Scorers of the distance in feature space to the nearest in-distribution example or class mean."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seewhy.openset.gaussians import SharedGaussians
from seewhy.openset.scorer import Scorer, rank_within_classes

# The weight in `DistanceRatio` of the component that is orthogonal to the span of the class means.
_ORTHOGONAL_WEIGHT = 0.25


class NearestNeighbor(Scorer):
    """The cosine distance to the `k`-th nearest example, or to the farthest if there are fewer (Sun et al. 2022).

    Above `max_examples`, the largest classes are subsampled.
    """

    input_kind = "features"
    examples: Tensor

    def __init__(self, *, k: int = 1, max_examples: int = 20_000) -> None:
        if k < 1 or max_examples < 1:
            raise ValueError(f"k is {k} and max_examples is {max_examples}; pass at least 1 for each")
        super().__init__(k=k, max_examples=max_examples)

    def _fit_buffers(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).to(labels.device)
        rows, ranks = rank_within_classes(shuffled, labels)
        selected = rows[ranks.argsort(stable=True)[: self.options["max_examples"]]]
        return {"examples": F.normalize(features[selected])}

    def forward(self, features: Tensor) -> Tensor:
        similarities = F.normalize(features) @ self.examples.T
        return 1 - similarities.topk(min(self.options["k"], len(self.examples))).values[:, -1]


class Mahalanobis(Scorer):
    """The squared Mahalanobis distance to the nearest class (Lee et al. 2018).

    `shrinkage`, in (0, 1], moves the shared covariance toward a multiple of the identity. `normalize` scales the
    features to unit length first, which the paper does not.
    """

    input_kind = "features"
    center: Tensor
    means: Tensor
    precision: Tensor
    pulls: Tensor  # this and `offsets` are the result of `SharedGaussians.fit_discriminant`
    offsets: Tensor

    def __init__(self, *, shrinkage: float = 0.5, normalize: bool = True) -> None:
        if not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage is {shrinkage}; pass a value above 0 and at most 1")
        super().__init__(shrinkage=shrinkage, normalize=normalize)

    def _fit_buffers(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self._normalize_features(features)
        center = features.mean(0)
        gaussians = SharedGaussians(features - center, labels)
        directions, offsets = gaussians.fit_discriminant(self.options["shrinkage"])
        buffers = {"center": center, "means": gaussians.means, "precision": self._compute_precision(gaussians)}
        return buffers | {"pulls": directions, "offsets": offsets}

    def _normalize_features(self, features: Tensor) -> Tensor:
        return F.normalize(features) if self.options["normalize"] else features

    def _compute_precision(self, gaussians: SharedGaussians) -> Tensor:
        identity = torch.eye(gaussians.means.shape[1]).to(gaussians.means)
        return gaussians.solve(identity, self.options["shrinkage"]).contiguous()

    def forward(self, features: Tensor) -> Tensor:
        centered = self._normalize_features(features) - self.center
        nearest = (self.offsets - 2 * centered @ self.pulls.T).argmin(1)
        # Recomputed from that mean: the expanded square cancels catastrophically when classes are tight.
        means = self.means[nearest]
        correction = self.offsets[nearest] - (self.pulls[nearest] * means).sum(1)
        return _compute_squared_norm(centered - means, self.precision) + correction


class RelativeMahalanobis(Mahalanobis):
    """The Mahalanobis distance minus the distance to a single Gaussian over all classes (Ren et al. 2021)."""

    background: Tensor  # the precision matrix of that Gaussian

    def _fit_buffers(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        background = SharedGaussians(self._normalize_features(features), torch.zeros_like(labels))
        return super()._fit_buffers(features, labels) | {"background": self._compute_precision(background)}

    def forward(self, features: Tensor) -> Tensor:
        centered = self._normalize_features(features) - self.center
        return super().forward(features) - _compute_squared_norm(centered, self.background)


class DistanceRatio(Mahalanobis):
    """The squared distance to the nearest class, divided by the mean squared distance to all classes.

    It approaches 1 both between the classes and far from all of them. The component orthogonal to the span of the
    class means, such as an unusual background, adds equally to every distance, and has a lower weight.
    """

    span: Tensor  # (R, D) projects features to whitened coordinates in the span; empty if that is all of the space

    def _fit_buffers(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        buffers = super()._fit_buffers(features, labels)
        means, directions = buffers["means"], buffers["pulls"]
        # The offsets' correction for small classes is kept only as a difference between classes,
        # because all of it would make the down-weighted distances negative.
        buffers["offsets"] += ((directions * means).sum(1) - buffers["offsets"]).mean()
        if len(means) > features.shape[1]:
            return buffers | {"span": features.new_empty(0, features.shape[1])}
        eigenvalues, eigenvectors = torch.linalg.eigh((directions @ means.T).cpu().double())
        is_nonzero = eigenvalues > 1e-5 * eigenvalues[-1].clamp(min=0)
        basis = eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero].sqrt()
        return buffers | {"span": basis.T.to(features) @ directions}

    def forward(self, features: Tensor) -> Tensor:
        centered = self._normalize_features(features) - self.center
        squared_norm = _compute_squared_norm(centered, self.precision)
        if len(self.span):
            squared_norm = (centered @ self.span.T).square().sum(1).lerp(squared_norm, _ORTHOGONAL_WEIGHT)
        distances = (squared_norm[:, None] - 2 * centered @ self.pulls.T + self.offsets).clamp(min=0)
        return distances.amin(1) / distances.mean(1).clamp(min=1e-12)


def _compute_squared_norm(centered: Tensor, precision: Tensor) -> Tensor:
    return (centered @ precision * centered).sum(1)
