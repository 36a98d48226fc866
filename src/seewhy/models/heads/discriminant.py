"""Linear discriminant analysis with covariance shrinkage, tuned and calibrated by cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seewhy.openset.examples import make_linear
from seewhy.openset.gaussians import SharedGaussians

SHRINKAGES = (0.01, 0.05, 0.2, 0.5, 0.85)
# The temperature is one number; more logits than this do not improve its estimate.
_MAX_LOGIT_COUNT = 2_000_000
# A row's logits are scaled down to at most this multiple of the median row's standard deviation.
_MAX_RELATIVE_STD = 5


@dataclass(frozen=True)
class DiscriminantConfig:
    """The hyperparameters that cross-validation chooses."""

    shrinkage: float
    inverse_temperature: float

    def fit_layer(self, features: Tensor, labels: Tensor) -> nn.Linear:
        """Return a layer whose softmax is a calibrated confidence under equal class priors."""
        center = features.mean(0)
        weight, bias = _solve_discriminant(SharedGaussians(features - center, labels), self.shrinkage)
        return make_linear(*self.fold_parameters(weight, bias, center))

    def fold_parameters(self, weight: Tensor, bias: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
        """Fold the temperature and the features' `center` into a discriminant of centered features."""
        return weight * self.inverse_temperature, (bias - weight @ center) * self.inverse_temperature


@dataclass(frozen=True)
class FoldHeads:
    """The heads of a cross-validation. Head f was fitted without fold f."""

    weights: Tensor  # (F, K, D)
    biases: Tensor  # (F, K)
    config: DiscriminantConfig

    def __len__(self) -> int:
        return len(self.weights)

    def compute_logits(self, features: Tensor, folds: Tensor) -> Tensor:
        """Return the (N, K) logits of (N, D) `features`, each row's from the head of its fold."""
        return _compute_fold_logits(features, folds, self.weights, self.biases)

    def to_linear_layers(self) -> list[nn.Linear]:
        return [make_linear(weight, bias) for weight, bias in zip(self.weights, self.biases, strict=True)]


def cross_validate(
    features: Tensor,
    labels: Tensor,
    folds: Tensor,
    *,
    shrinkages: Sequence[float] = SHRINKAGES,
    on_fold: Callable[[], None] = lambda: None,
) -> tuple[FoldHeads, Tensor]:
    """Return the fold heads of the best shrinkage, and (N,) predictions that neither fit nor choice has seen.

    Every class of the (N, D) `features` must lie in two folds or more.
    """
    center = features.mean(0)
    centered = features - center
    fold_count, num_classes = int(folds.max()) + 1, int(labels.max()) + 1
    weights = features.new_empty(len(shrinkages), fold_count, num_classes, features.shape[1])
    biases = features.new_empty(weights.shape[:-1])
    for fold in range(fold_count):
        gaussians = SharedGaussians(centered[folds != fold], labels[folds != fold])
        for index, shrinkage in enumerate(shrinkages):
            weights[index, fold], biases[index, fold] = _solve_discriminant(gaussians, shrinkage)
        on_fold()

    results = [
        _evaluate_logits(_compute_fold_logits(centered, folds, weight, bias), labels)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    inverse_temperatures, losses, predictions = (torch.stack(column) for column in zip(*results, strict=True))
    losses = losses / labels.bincount()[labels]  # every class has the same weight
    fold_losses = losses.new_zeros(len(shrinkages), fold_count).index_add_(1, folds, losses)
    best = int(fold_losses.sum(1).argmin())
    # The accuracy of the best shrinkage would be biased, so each fold uses the best of the other folds.
    best_by_fold = (fold_losses.sum(1, keepdim=True) - fold_losses).argmin(0)
    config = DiscriminantConfig(shrinkages[best], float(inverse_temperatures[best]))
    fold_heads = FoldHeads(*config.fold_parameters(weights[best], biases[best], center), config)
    return fold_heads, predictions.gather(0, best_by_fold[folds][None])[0]


def fit_inverse_temperature(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the 1/T that minimizes the cross-entropy of (N, K) `logits` against (N,) `labels`.

    Targets are smoothed by 1 / (N + 2), as in Platt scaling, so that T stays positive at 100% accuracy.
    """
    # A mislabeled image is scored by the one head whose covariance it did not inflate, so its logits are huge.
    stds = logits.std(1, keepdim=True).clamp(min=1e-12)
    logits = logits * (_MAX_RELATIVE_STD * stds.median() / stds).clamp(max=1)
    scale = logits.std(1).mean().clamp(min=1e-12)
    logits = logits / scale
    smoothing, runner_up = 1 / (len(labels) + 2), logits.topk(2).values[:, 1].mean()
    target = (1 - smoothing) * logits.gather(1, labels[:, None]).mean() + smoothing * runner_up
    low, high = -8.0, 8.0  # the loss is convex in 1/T, so bisect log2(1/T) on the sign of its derivative
    for _ in range(14):
        middle = (low + high) / 2
        expected = ((logits * 2**middle).softmax(1) * logits).sum(1).mean()
        low, high = (low, middle) if expected > target else (middle, high)
    return 2 ** ((low + high) / 2) / scale


def _solve_discriminant(gaussians: SharedGaussians, shrinkage: float) -> tuple[Tensor, Tensor]:
    weight, offsets = gaussians.fit_discriminant(shrinkage)
    return weight, -offsets / 2


def _compute_fold_logits(features: Tensor, folds: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    logits = features.new_empty(len(features), weights.shape[1])
    for fold, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        logits[folds == fold] = torch.addmm(bias, features[folds == fold], weight.T)
    return logits


def _evaluate_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best inverse temperature, and each row's Brier loss and prediction. Overwrites `logits`."""
    step = logits.numel() // _MAX_LOGIT_COUNT + 1
    inverse_temperature = fit_inverse_temperature(logits[::step], labels[::step])
    predictions = logits.argmax(1)
    errors = logits.mul_(inverse_temperature).softmax(1)
    errors[torch.arange(len(labels)), labels] -= 1
    return inverse_temperature, errors.square_().sum(1), predictions
