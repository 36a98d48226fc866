"""RISE: the probability of a class under random masks that leave a pixel visible (Petsiuk et al. 2018).

Both estimators store only running sums, so memory does not grow with the mask count. `update` takes masks and the
(n, T) probabilities under them. `estimate_maps` returns the (T, H, W) maps minus their mean probability, and the (T,)
fraction of each map's variance that is noise.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from seewhy.saliency.arguments import Targets, check_images, check_integer
from seewhy.saliency.masks import MaskDistribution, Masks
from seewhy.saliency.models import BlackBox, Model, Output, open_black_box

# Odds below this fraction of the mean odds barely change the probability, so they are floored.
_ODDS_FLOOR = 0.05
# The ridge penalties to average over, for features of unit norm.
_PENALTIES = torch.logspace(-4, 2, 25, dtype=torch.float64)
_TINY = torch.finfo(torch.float64).tiny
# With fewer masks, the noise estimate is itself too noisy for early stopping.
_MIN_MASKS_TO_STOP = 256


@dataclass(frozen=True)
class RiseResult:
    """RISE maps and their estimated error. For `targets` of shape (N, T), the leading dimensions are (N, T)."""

    maps: Tensor  # (N, H, W), as from `rise`; the other fields are on the CPU
    noise: Tensor  # (N,) expected 1 - r^2 between each map and the converged map, in [0, 1]
    mean_probabilities: Tensor  # (N,) under the masks; add it to a map to get the paper's scale
    targets: Tensor  # (N,) class of each map
    num_masks: Tensor  # number of masks used, always one per image


def rise(
    model: Model,
    images: Tensor,
    targets: Targets = None,
    *,
    num_masks: int = 1000,
    estimator: Literal["regression", "plain"] = "regression",
    grid_size: int = 7,
    keep_probability: float = 0.5,
    tolerance: float | None = None,
    seed: int | torch.Generator = 0,
    output: Output = "auto",
    batch_size: int | None = None,
) -> Tensor:
    """Return, for each pixel, the gain in class probability under the masks that leave it visible.

    This is the paper's map minus a constant, the mean probability under all masks. Values are in [-1, 1],
    and 0 where a pixel has no effect. The arguments are those of `rise_with_noise`.
    """
    return rise_with_noise(**locals()).maps


def rise_with_noise(
    model: Model,
    images: Tensor,
    targets: Targets = None,
    *,
    num_masks: int = 1000,
    estimator: Literal["regression", "plain"] = "regression",
    grid_size: int = 7,
    keep_probability: float = 0.5,
    tolerance: float | None = None,
    seed: int | torch.Generator = 0,
    output: Output = "auto",
    batch_size: int | None = None,
) -> RiseResult:
    """Return the maps of `rise` with an estimate of their noise. `seewhy.saliency` has the common arguments.

    Args:
        num_masks: Forward passes per image, shared by its targets. Regression rounds it down to even.
        estimator: "plain" is the paper's average, which needs about ten times as many masks.
        grid_size: The number of cells along each axis of a mask.
        keep_probability: The probability that a cell is visible.
        tolerance: Stop before `num_masks` once the `noise` of every map of the image is at most this value.
            0.05 is a correlation of 0.975 with the converged map.
        seed: Determines the masks, which are the same for every image. A generator supplies one seed.
        batch_size: Values above 128 act as 128.
    """
    images = check_images(images)
    distribution = MaskDistribution(images.shape[2], images.shape[3], grid_size, keep_probability)
    check_integer("num_masks", num_masks, minimum=2)
    if estimator not in ("regression", "plain"):
        raise ValueError(f"estimator is {estimator!r}; choose from regression, plain")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance is {tolerance}; pass a noise fraction between 0 and 1, such as 0.05")
    if isinstance(seed, torch.Generator):
        seed = int(torch.randint(2**62, (), generator=seed, device=seed.device))
    check_integer("seed", seed, minimum=0)
    if balanced := estimator == "regression":
        num_masks -= num_masks % 2

    with open_black_box(model, images, targets, output, batch_size) as black_box:
        targets = black_box.targets
        maps = images.new_empty(*targets.shape, *images.shape[2:], dtype=torch.float32)
        noise, means = torch.empty(targets.shape), torch.zeros(targets.shape, dtype=torch.float64)
        counts = torch.zeros(len(images), dtype=torch.long)
        for index, (image, classes) in enumerate(zip(images, targets, strict=True)):
            image = image.to(black_box.device)
            accumulator = (RegressionEstimator if balanced else PlainEstimator)(distribution, classes.numel())
            for masks in distribution.sample_masks(num_masks, balanced=balanced, seed=seed):
                probabilities = predict_masked(black_box, image, classes, distribution, masks)
                accumulator.update(masks, probabilities)
                counts[index] += len(masks)
                means[index] += probabilities.sum(0).view_as(classes)
                can_stop = counts[index] >= _MIN_MASKS_TO_STOP
                if tolerance is not None and can_stop and accumulator.estimate_maps()[1].max() <= tolerance:
                    break
            image_maps, image_noise = accumulator.estimate_maps()
            maps[index], noise[index] = image_maps.view_as(maps[index]), image_noise.view_as(classes)
            means[index] /= counts[index]
    return RiseResult(maps, noise, means, targets, counts)


def predict_masked(
    black_box: BlackBox, image: Tensor, targets: Tensor, distribution: MaskDistribution, masks: Masks
) -> Tensor:
    """Return the (n, T) probabilities of `targets` for a (C, H, W) `image` under each of `masks`."""
    return black_box.predict(
        lambda rows: image * distribution.render_masks(masks[rows], image.device)[:, None], len(masks), targets
    )


class PlainEstimator:
    """The paper's estimator: the average of the masks, weighted by their probabilities."""

    def __init__(self, distribution: MaskDistribution, num_classes: int) -> None:
        self.distribution, self.mask_count = distribution, 0
        self.mask_sums = torch.zeros(num_classes, distribution.height, distribution.width, dtype=torch.float64)
        self.probability_sums, self.variance_sums = torch.zeros(2, num_classes, dtype=torch.float64)

    def update(self, masks: Masks, probabilities: Tensor) -> None:
        left, right = masks.compute_factors(self.distribution.rows, self.distribution.columns)
        for mask_sum, weights in zip(self.mask_sums, probabilities.T, strict=True):
            mask_sum += torch.einsum("nhg,ngw->hw", left * weights[:, None, None], right)
        mean_square = (left.mT @ left * (right @ right.mT)).sum((1, 2)) / self.mask_sums[0].numel()
        mean = (left.mean(1) * right.mean(2)).sum(1)
        self.variance_sums += (mean_square - mean**2) @ probabilities**2
        self.probability_sums += probabilities.sum(0)
        self.mask_count += len(masks)

    def estimate_maps(self) -> tuple[Tensor, Tensor]:
        # Noise averages out over the masks, so the variance of the terms gives the noise variance of the sum.
        variance = self.mask_sums.var((1, 2), correction=0)
        noise = ((self.variance_sums - variance / self.mask_count) / variance).nan_to_num(0).clamp(0, 1)
        maps = self.mask_sums / self.distribution.keep_probability - self.probability_sums[:, None, None]
        return maps / self.mask_count, noise


class MaskBasis:
    """The leading principal components of a mask distribution: outer products of one eigenvector per axis."""

    def __init__(self, distribution: MaskDistribution) -> None:
        row_variances, self.row_basis = _compute_axis_basis(distribution.rows)
        column_variances, self.column_basis = _compute_axis_basis(distribution.columns)
        self.rows = self.row_basis.T @ distribution.rows
        self.columns = self.column_basis.T @ distribution.columns
        probability = distribution.keep_probability
        variances = probability * (1 - probability) * torch.outer(row_variances, column_variances).flatten()
        self.indices = variances.argsort(descending=True, stable=True)[: 2 * distribution.grid_size**2]
        variances = variances[self.indices]
        # Scaling up the low frequencies makes the ridge penalty prefer smooth maps.
        self.scales = variances**0.25 / (variances**1.5).sum().sqrt()
        self.slope_to_map = variances * self.scales / probability
        sums = torch.outer(self.row_basis.sum(0), self.column_basis.sum(0)).flatten()[self.indices]
        self.constant_map = sums / (distribution.height * distribution.width) ** 0.5  # of unit norm

    def project_masks(self, masks: Masks) -> Tensor:
        """Return the (n, D) regression features of `masks`."""
        left, right = masks.compute_factors(self.rows, self.columns)
        return (left @ right).flatten(1)[:, self.indices] * self.scales

    def render_maps(self, slopes: Tensor) -> Tensor:
        """Return float32 (T, H, W) maps for (T, D) `slopes`."""
        coefficients = slopes.new_zeros(len(slopes), self.rows.shape[1], self.columns.shape[1])
        coefficients.flatten(1)[:, self.indices] = slopes * self.slope_to_map
        maps = torch.empty(len(slopes), len(self.row_basis), len(self.column_basis), dtype=torch.float32)
        for index, matrix in enumerate(coefficients):  # 1,000 float64 maps at once would take 400 MB
            maps[index] = self.row_basis @ matrix @ self.column_basis.T
        return maps

    def compute_energy(self, slopes: Tensor) -> Tensor:
        """Return each map's sum of squares about its mean, without rendering it."""
        coefficients = slopes * self.slope_to_map
        return (coefficients.square().sum(1) - (coefficients @ self.constant_map).square()).clamp(min=0)


_get_basis = lru_cache(maxsize=4)(MaskBasis)


def _compute_axis_basis(weights: Tensor) -> tuple[Tensor, Tensor]:
    num_offsets, _, grid_size = weights.shape
    variances, vectors = torch.linalg.eigh(torch.einsum("oig,ojg->ij", weights, weights) / num_offsets)
    return variances[-2 * grid_size :].clamp(min=0), vectors[:, -2 * grid_size :]


class RegressionEstimator:
    """An estimator that needs far fewer masks than the paper's. They must come in complementary pairs.

    The centered map is the covariance of probability and mask, divided by `keep_probability`. That equals the
    covariance of the masks, which is known exactly, times the slope of a linear fit of probability on mask.
    So only the slope is estimated, with three kinds of variance reduction:

    - Differences within pairs cancel the mean and every interaction of an even number of cells.
    - Log-odds are much closer to linear in the mask than probabilities are. The probability is split into a
      multiple of its log-odds and a residual, which are fitted separately.
    - Each fit is a Bayesian ridge regression on the principal components of the masks. The residual is
      mainly noise at first and is shrunk heavily; with more masks it counts in full.
    """

    def __init__(self, distribution: MaskDistribution, num_classes: int) -> None:
        self.basis, self.pair_count = _get_basis(distribution), 0
        num_features = len(self.basis.indices)
        # Sums of products among the features and each class's two responses, log-odds and probability.
        self.gram = torch.zeros(num_features, num_features, dtype=torch.float64)
        self.moments = torch.zeros(num_classes, 2, num_features, dtype=torch.float64)
        self.response_gram = torch.zeros(num_classes, 2, 2, dtype=torch.float64)

    def update(self, masks: Masks, probabilities: Tensor) -> None:
        if self.pair_count == 0:
            self.initial_mean = probabilities.mean(0)
        log_odds = (probabilities + _ODDS_FLOOR * self.initial_mean + _TINY).log()
        log_odds -= (1 - probabilities + _ODDS_FLOOR * (1 - self.initial_mean) + _TINY).log()
        responses = _subtract_pairs(torch.stack([log_odds, probabilities], dim=2)).permute(1, 2, 0)
        features = _subtract_pairs(self.basis.project_masks(masks))
        self.gram += features.T @ features
        self.moments += responses @ features
        self.response_gram += responses @ responses.mT
        self.pair_count += len(features)

    def estimate_maps(self) -> tuple[Tensor, Tensor]:
        eigenvalues, eigenvectors = torch.linalg.eigh(self.gram)
        eigenvalues = eigenvalues.clamp(min=0)
        odds, probability = (self.moments @ eigenvectors).unbind(1)
        odds_square, product, _, probability_square = self.response_gram.flatten(1).unbind(1)

        odds_slopes, odds_variance = self._fit_ridge(eigenvalues, odds, odds_square)
        # The multiple that leaves a residual uncorrelated with the fitted log-odds.
        gain = (odds_slopes * probability).sum(1) / (odds_slopes * odds).sum(1).clamp(min=_TINY)
        residual_square = probability_square - 2 * gain * product + gain**2 * odds_square
        gain = gain[:, None]
        slopes, variance = self._fit_ridge(eigenvalues, probability - gain * odds, residual_square)

        slopes = (gain * odds_slopes + slopes) @ eigenvectors.T
        error = (gain**2 * odds_variance + variance) @ self.basis.compute_energy(eigenvectors.T)
        noise = error / (error + self.basis.compute_energy(slopes))
        return self.basis.render_maps(slopes), torch.where(probability_square > 0, noise, 0)

    def _fit_ridge(self, eigenvalues: Tensor, moments: Tensor, square_sum: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of (T, D) slopes, in the eigenbasis of the Gram matrix.

        The penalties are averaged by their marginal likelihood rather than selected, so that the result is
        continuous in the scores and a rounding error cannot flip it.
        """
        inverse = 1 / (eigenvalues + _PENALTIES[:, None])
        residual = (square_sum[:, None] - moments.square() @ inverse.T).clamp(min=_TINY)
        complexity = (eigenvalues / _PENALTIES[:, None]).log1p().sum(1)
        posterior = (-(self.pair_count * residual.log() + complexity) / 2).softmax(1)
        return moments * (posterior @ inverse), (posterior * residual / self.pair_count) @ inverse


def _subtract_pairs(values: Tensor) -> Tensor:
    return (values[::2] - values[1::2]) / 2
