"""Class-conditional Gaussians with one shared, shrunk covariance."""

import torch
from torch import Tensor

from seewhy.errors import NonFiniteError
from seewhy.openset.scorer import compute_class_means

# This many residuals are enough to estimate their mean squared distance.
_MAX_SAMPLE_SIZE = 128


class SharedGaussians:
    """One Gaussian for each class that occurs in the (N,) `labels` of (N, D) `features`.

    The covariance is shrunk toward a multiple of the identity with the same mean variance, so it is invertible
    even if N < D. The cost is cubic in min(N, D).
    """

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        classes, labels = labels.unique(return_inverse=True)
        self.means, self._class_counts = compute_class_means(features, labels, len(classes))
        self._row_count, feature_dim = features.shape
        self._degrees_of_freedom = max(self._row_count - len(classes), 1)
        residuals = (features - self.means[labels]).div_(self._degrees_of_freedom**0.5)
        self._sample = residuals[:: len(residuals) // _MAX_SAMPLE_SIZE + 1].clone()
        self._residuals = residuals if self._row_count < feature_dim else None
        self._gram = residuals.T @ residuals if self._residuals is None else residuals @ residuals.T
        # Classes of identical images have no variance, so a fraction of the total variance is the lower bound.
        min_variance = 1e-4 * float(features.var(0, correction=0).mean()) + 1e-12
        self._variance = max(float(self._gram.trace()) / feature_dim, min_variance)

    def fit_discriminant(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """Return (K, D) directions and (K,) offsets. The squared distances are x'Px - 2 directions @ x + offsets.

        The mean of n rows has an error of 1/n of a row's squared distance, which in hundreds of dimensions would
        assign a small class's images to the large classes. The offsets subtract that bias.
        """
        solved = self.solve(torch.cat([self.means, self._sample]), shrinkage)
        directions, solved_sample = solved[: len(self.means)], solved[len(self.means) :]
        in_sample = (solved_sample * self._sample).sum(1).mean() * self._row_count
        # A new row is farther from its mean than those that the covariance was estimated on (Sherman-Morrison).
        out_of_sample = in_sample / (1 - (1 - shrinkage) * in_sample / self._degrees_of_freedom).clamp(min=0.01)
        return directions, (directions * self.means).sum(1) - out_of_sample / self._class_counts

    def solve(self, vectors: Tensor, shrinkage: float) -> Tensor:
        """Return the (M, D) `vectors` times the precision matrix P, for `shrinkage` in (0, 1]."""
        while True:
            ridge = shrinkage * self._variance
            matrix = (1 - shrinkage) * self._gram
            matrix.diagonal().add_(ridge)
            factor, error_code = torch.linalg.cholesky_ex(matrix)
            if not error_code and factor.diagonal().isfinite().all():
                break
            if not 0 < shrinkage < 1:
                raise NonFiniteError("the covariance cannot be inverted; check the features for NaN or infinity")
            shrinkage = min(shrinkage * 4, 1.0)  # float32 rounding exceeded a very small ridge
        if self._residuals is None:
            return torch.cholesky_solve(vectors.T, factor).T
        correction = torch.cholesky_solve(self._residuals @ vectors.T, factor).T @ self._residuals
        return (vectors - (1 - shrinkage) * correction) / ridge  # the Woodbury identity
