"""Measuring how much accuracy a compressed model has lost.

Counting errors cannot detect one point on a few hundred images. So each changed prediction is also weighted by how
much more probable the calibrated original rated its own class. That expected drop is several times as precise.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seewhy.decomposition.statistics import Probe
from seewhy.deploy.compression.samples import Samples
from seewhy.models.classifier import Classifier
from seewhy.models.features import Features
from seewhy.models.heads.discriminant import fit_inverse_temperature
from seewhy.options import RuntimeOptions
from seewhy.schemas import Interval
from seewhy.utils.progress import track_progress

_ONE_SIDED_Z, _TWO_SIDED_Z = 1.645, 1.96  # for 95%
# Validation stops after this many images if a limit is exceeded by these factors. The drift is less noisy.
_EARLY_STOP_COUNT, _EARLY_STOP_DROP, _EARLY_STOP_DRIFT = 96, 3.0, 1.25
# Relative to the features' mean squared norm. The last leaves only a shift.
_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1e6)


class FeatureAdapter:
    """A ridge regression from (N, D) `new` features to `old` ones, regularized toward the identity.

    It uses no labels. The ridge minimizes the leave-one-out error of the logits under the (K, D) `head_weight`.
    `held_out` has each row's features, as mapped by the regression on all the other rows.
    """

    def __init__(self, new: Tensor, old: Tensor, head_weight: Tensor) -> None:
        self._new, self._offsets = new.double(), (old - new).double()
        centered = self._new - self._new.mean(0)
        eigenvalues, basis = torch.linalg.eigh(centered @ centered.T)

        def compute_residuals(ridge: float, targets: Tensor) -> Tensor:
            hat_matrix = basis * (eigenvalues / (eigenvalues + ridge)) @ basis.T + 1 / len(new)
            return (targets - hat_matrix @ targets) / (1 - hat_matrix.diagonal())[:, None]

        logit_offsets = self._offsets @ (head_weight - head_weight.mean(0)).double().T
        ridges = [(float(eigenvalues.mean()) + 1e-30) * ridge for ridge in _RIDGES]
        self._ridge = min(ridges, key=lambda ridge: float(compute_residuals(ridge, logit_offsets).norm()))
        self.held_out = old - compute_residuals(self._ridge, self._offsets).float()

    def adapt_head(self, weight: Tensor, bias: Tensor, rows: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return a head's (K, D) `weight` and (K,) `bias`, with the regression on `rows` folded in."""
        new, offsets = self._new[rows], self._offsets[rows] @ weight.double().T
        centered = new - new.mean(0)
        kernel = centered @ centered.T + self._ridge * torch.eye(len(new))
        update = torch.linalg.solve(kernel, offsets - offsets.mean(0)).T @ centered
        return (weight + update).float(), (bias + offsets.mean(0) - update @ new.mean(0)).float()


@dataclass(frozen=True)
class Comparison:
    """A model's results against the original's, on the validation rows; on the first ones after an early stop."""

    features: Tensor
    adapter: FeatureAdapter | None
    logits: Tensor  # each from a head and an adapter that were fitted without its row
    accuracy: float
    drop: float
    drop_interval: Interval
    expected_drop: float
    expected_drop_interval: Interval
    drift: float
    budget_used: float  # the larger of the expected drop's upper bound and the drift, each relative to its limit
    is_acceptable: bool


class Validator:
    """Compares models with `original` on the validation rows of `samples`."""

    def __init__(
        self, original: Classifier, samples: Samples, options: RuntimeOptions, *, max_drop: float, topk: int
    ) -> None:
        self.original, self.samples, self.options = original, samples, options
        # With easy classes, accuracy survives a loss of features that boxes and the unknown score still need.
        self.max_drop, self._max_drift, self.topk = max_drop, 0.1 + 5 * max_drop, topk
        rows = samples.feature_set[samples.validation_rows]
        self._features, self._labels, record = rows.features.pooled, rows.labels, original.training_record
        self._fold_heads = None if record is None else record.fold_heads
        self._folds = torch.full_like(rows.labels, -1) if record is None else record.find_folds(self._features)
        self._logits = self._compute_logits(self._features)
        self._probabilities = (self._logits * fit_inverse_temperature(self._logits, rows.labels)).softmax(1)
        self._variance = float(self._features.var(0).sum()) + 1e-30
        self.baseline = self._compare_features(self._features, adapt=False)

    def compare_model(self, classifier: Classifier, *, budget: float = 1.0) -> Comparison:
        """Run the validation images, and stop early if `budget_used` would be far above `budget`."""
        rows, layers, chunks = self.samples.validation_rows, self.original.backbone.output_layers.layers, []
        for chunk in rows.tensor_split([_EARLY_STOP_COUNT] if len(rows) > 1.5 * _EARLY_STOP_COUNT else []):
            chunks.append(self.extract_features(classifier, chunk))
            result = self._compare_features(torch.cat(chunks), adapt=len(layers) == 1 and layers[0].bias is not None)
            drop, drift = result.expected_drop / self.max_drop, result.drift / self._max_drift
            if max(drop / _EARLY_STOP_DROP, drift / _EARLY_STOP_DRIFT) > budget:
                break
        return result

    def extract_features(self, classifier: Classifier, rows: Tensor) -> Tensor:
        """Return the (N, D) pooled features that `classifier` computes for `rows`."""
        batches = []
        with track_progress("Running a candidate", len(rows), self.options.progress) as advance:
            for pixels in self.samples.load_pixels(classifier, rows, self.options):
                batches.append(classifier.extract_features(pixels).pooled)
                advance(len(pixels))
        return torch.cat(batches)

    def create_probe(self, classifier: Classifier, seed: int) -> Probe:
        """Return a random projection of the outputs, whose change has a variance near 1 at the limits."""
        generator, max_noise = torch.Generator().manual_seed(seed), self._find_max_logit_noise()

        def project_randomly(values: Tensor) -> Tensor:
            return (values * (2 * torch.randint(2, values.shape, generator=generator) - 1).to(values)).sum()

        def project_outputs(_module: nn.Module, images: Tensor) -> Tensor:
            logits, pooled, *feature_maps = compute_outputs(classifier.network, images)
            top = logits.topk(min(self.topk + 3, logits.shape[1])).values
            total = project_randomly((top - top.mean(1, keepdim=True)) / math.sqrt(top.shape[1] - 1)) / max_noise
            total = total + project_randomly(pooled) / math.sqrt(self._max_drift * self._variance)
            for feature_map in feature_maps:  # a class-token transformer needs its last patches only for boxes
                power = feature_map.detach().square().sum() / len(images) + 1e-30
                total = total + project_randomly(feature_map) / (2 * self._max_drift * power).sqrt()
            return total

        return project_outputs

    def _compute_logits(self, features: Tensor) -> Tensor:
        """Return the logits of the first validation rows, each from a head that was fitted without it."""
        logits, folds = self.original.apply_head(Features(features)).logits, self._folds[: len(features)]
        if self._fold_heads is None:
            return logits
        return torch.where(folds[:, None] >= 0, self._fold_heads.compute_logits(features, folds), logits)

    def _compute_regrets(self, errors: Tensor) -> Tensor:
        """Return each row's expected loss under logit `errors`. Averaging over both signs halves the variance."""
        logits, probabilities = self._logits[: len(errors)], self._probabilities[: len(errors)]
        best, *perturbed = (
            probabilities.gather(1, (logits + sign * errors).topk(self.topk).indices).sum(1) for sign in (0, 1, -1)
        )
        return best - torch.stack(perturbed).mean(0)

    def _find_max_logit_noise(self) -> float:
        """Return the standard deviation of logit noise that would cause most of the allowed drop."""
        noise = torch.randn(self._logits.shape, generator=torch.Generator().manual_seed(0))
        scale, low, high = float(self._logits.std()) + 1e-12, -12.0, 2.0
        for _ in range(12):
            middle = (low + high) / 2
            is_too_large = self._compute_regrets(noise * scale * 2**middle).mean() > 0.7 * self.max_drop
            low, high = (low, middle) if is_too_large else (middle, high)
        return float(scale * 2**low)

    def _compare_features(self, features: Tensor, *, adapt: bool) -> Comparison:
        count, adapter = len(features), None
        old_features, old_logits = self._features[:count], self._logits[:count]
        if adapt:
            weight = self.original.backbone.output_layers.get_parameters()[0].detach().cpu()
            adapter = FeatureAdapter(features, old_features, weight)
        adapted = features if adapter is None else adapter.held_out
        logits = self._compute_logits(adapted)
        was_correct, is_correct = (
            (values.topk(self.topk).indices == self._labels[:count, None]).any(1) for values in (old_logits, logits)
        )
        lost, gained = int((was_correct & ~is_correct).sum()), int((is_correct & ~was_correct).sum())
        regrets, drop = self._compute_regrets(logits - old_logits), (lost - gained) / count
        expected, error = float(regrets.mean()), float(regrets.std()) / math.sqrt(count)
        drift = float((adapted - old_features).square().sum(1).mean()) / self._variance
        budget_used = max((expected + _ONE_SIDED_Z * error) / (self.max_drop or 1e-12), drift / self._max_drift)
        return Comparison(
            features,
            adapter,
            logits,
            accuracy=float(is_correct.double().mean()),
            drop=drop,
            drop_interval=(0.0, 0.0) if features.equal(old_features) else _compute_interval(lost, gained, count),
            expected_drop=expected,
            expected_drop_interval=(max(expected - _TWO_SIDED_Z * error, 0.0), expected + _TWO_SIDED_Z * error),
            drift=drift,
            budget_used=budget_used,
            is_acceptable=budget_used <= 1 and drop <= self.max_drop and count == len(self._features),
        )


def compute_outputs(network: nn.Module, images: Tensor) -> list[Tensor]:
    """Return what compression must preserve: the logits, the pooled features and any last feature map."""
    features = network.get_submodule("backbone")(images)
    outputs = network.get_submodule("head")(features).logits, features.pooled, features.feature_map
    return [output for output in outputs if output is not None]


def _compute_interval(lost: int, gained: int, count: int) -> Interval:
    """Return the 95% interval of a difference of paired proportions, with Agresti and Min's adjustment."""
    center, changed = (lost - gained) / (count + 2), (lost + gained + 1) / (count + 2)
    radius = _TWO_SIDED_Z * math.sqrt((changed - center**2) / (count + 2))
    return center - radius, center + radius
