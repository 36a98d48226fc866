"""OpenMax (Bendale & Boult 2016): a softmax with one extra class for unknown images."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from seewhy.errors import DatasetError, OptionError
from seewhy.openset.scorer import Scorer, Values, compute_class_means, rank_within_classes

Distance = Literal["eucos", "euclidean", "cosine"]

# The authors' divisor of the Euclidean term, which suits AlexNet's 1,000 logits.
_PUBLISHED_LENGTH = 200.0
# Approximately the number of values that fit into a CPU cache.
_CHUNK_ELEMENTS = 2**18
_MAX_NEWTON_ITERATIONS = 60


class OpenMax(Scorer):
    """Each class has a mean logit vector, and a Weibull model of the largest distances from it.

    An image that is far from one of its `alpha` top classes moves a fraction of that class to the unknown class.

    The published form takes that fraction from the logit, which rejects everything when `alpha` is near the number
    of classes. The default takes it from the probability; docs/unknowns.md lists all differences and their reasons.

    Args:
        tail_size: The number of a class's largest distances that are fitted; all of them if it has fewer.
        alpha: The number of top classes that are recalibrated; all of them if there are fewer.
        distance: "eucos", "euclidean" or "cosine".
        published: Follow the authors' code.
        translation: The value to which each tail's minimum is shifted before the fit. The authors' copy of
            libMR uses 10,000, and the libmr package 1.
    """

    means: Tensor  # (K, K)
    length: Tensor  # the divisor of the Euclidean term
    tails: Tensor  # (3, K) the fields of `Weibull`

    def __init__(
        self,
        *,
        tail_size: int = 20,
        alpha: int = 10,
        distance: Distance = "eucos",
        published: bool = False,
        translation: float = 10_000.0,
    ) -> None:
        if tail_size < 2 or alpha < 1:
            raise ValueError(f"tail_size is {tail_size} and alpha is {alpha}; pass at least 2 and 1")
        if translation <= 0:
            raise ValueError(f"translation is {translation}; pass a positive number, such as 1 or 10000")
        if distance not in get_args(Distance):
            raise ValueError(f"distance is {distance!r}; choose from {', '.join(get_args(Distance))}")
        super().__init__(
            tail_size=tail_size, alpha=alpha, distance=distance, published=published, translation=translation
        )

    def probabilities(self, logits: Values) -> Tensor:
        """Return (N, K + 1) probabilities, with the unknown class last."""
        known, unknown = self._recalibrate_logits(self._validate_input(logits))
        return torch.cat([known, unknown[:, None]], dim=1).softmax(1)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the log-odds of the unknown class, which rank like its probability but do not round to 1."""
        known, unknown = self._recalibrate_logits(logits)
        return unknown - known.logsumexp(1)

    def _fit_buffers(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        num_classes, published = logits.shape[1], self.options["published"]
        mask = _select_fitting_rows(logits, labels)
        # The logits may be hundreds of megabytes, so they are not copied: the other rows go to an extra class.
        means, counts = compute_class_means(logits, torch.where(mask, labels, num_classes), num_classes + 1)
        means, counts = self._center_logits(means[:-1]), counts[:-1]
        mean_sq = means.square().sum(1)
        length = logits.new_tensor(_PUBLISHED_LENGTH) if published else mean_sq.mean().sqrt().clamp(min=1e-6)

        norms, dot = logits.new_empty(2, len(logits))
        chunk_size = _CHUNK_ELEMENTS // num_classes + 1
        for rows in (slice(start, start + chunk_size) for start in range(0, len(logits), chunk_size)):
            centered = self._center_logits(logits[rows])
            norms[rows] = torch.linalg.vector_norm(centered, dim=1)
            dot[rows] = means.index_select(0, labels[rows]).mul_(centered).sum(1)
        logit_sq, dot, mean_sq, labels = norms[mask].square(), dot[mask], mean_sq[labels[mask]], labels[mask]
        if not published:  # the same two terms for the mean of the other n - 1 rows
            n = counts[labels]
            other_count = (n - 1).clamp(min=1)
            mean_sq = torch.where(n > 1, (n * n * mean_sq - 2 * n * dot + logit_sq) / other_count**2, mean_sq)
            dot = torch.where(n > 1, (n * dot - logit_sq) / other_count, dot)
        distances = self._compute_distance(logit_sq, dot, mean_sq, length)
        tails = _gather_class_tails(distances, labels, num_classes, self.options["tail_size"])
        parameters = _fit_tails(tails, counts, self.options["translation"]).to(logits)
        return {"means": means, "length": length, "tails": parameters}

    def _center_logits(self, logits: Tensor) -> Tensor:
        return logits if self.options["published"] else logits - logits.mean(1, keepdim=True)

    def _compute_distance(self, logit_sq: Tensor, dot: Tensor, mean_sq: Tensor, length: Tensor) -> Tensor:
        """Return the distance between logits and a class mean, given their squared norms and their dot product."""
        if not self.options["published"]:  # exceeding the mean along its own direction is not anomalous
            excess = (dot / mean_sq.clamp(min=1e-24)).clamp(min=1)
            logit_sq, dot = logit_sq / excess**2, dot / excess
        euclidean = (logit_sq - 2 * dot + mean_sq).clamp(min=0).sqrt()
        cosine = 1 - dot / (logit_sq * mean_sq).clamp(min=1e-24).sqrt()
        if self.options["distance"] == "eucos":
            return euclidean / length + cosine
        return euclidean if self.options["distance"] == "euclidean" else cosine

    def _recalibrate_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, K) recalibrated logits and the (N,) logit of the unknown class."""
        logits = self._center_logits(logits)
        alpha = min(self.options["alpha"], logits.shape[1])
        top_logits, classes = logits.topk(alpha)
        logit_sq = torch.linalg.vector_norm(logits, dim=1, keepdim=True).square()
        chunk_size = 2 * _CHUNK_ELEMENTS // (alpha * logits.shape[1]) + 1
        chunks = zip(logits.split(chunk_size), classes.split(chunk_size), strict=True)
        dot = torch.cat([(rows[:, None] @ F.embedding(top, self.means).mT)[:, 0] for rows, top in chunks])
        mean_sq = torch.linalg.vector_norm(self.means, dim=1).square()[classes]
        distances = self._compute_distance(logit_sq, dot, mean_sq, self.length)
        hazard = Weibull(*self.tails[:, classes]).cumulative_hazard(distances)
        if not self.options["published"]:
            hazard = hazard / self.options["tail_size"]
        rank_weights = torch.arange(alpha, 0, -1, device=logits.device, dtype=logits.dtype) / alpha
        fraction = rank_weights * -torch.expm1(-hazard)
        if self.options["published"]:
            return logits.scatter(1, classes, top_logits * (1 - fraction)), (top_logits * fraction).sum(1)
        # log(1 - fraction), in a form that stays finite for the top class, whose weight is 1.
        log_remainder = torch.logaddexp((1 - rank_weights).log(), rank_weights.log() - hazard)
        unknown = (top_logits + fraction.clamp(min=1e-30).log()).logsumexp(1)
        return logits.scatter(1, classes, top_logits + log_remainder), unknown


def _select_fitting_rows(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the correctly classified rows, and of all rows of a class that has none."""
    num_classes = logits.shape[1]
    if num_classes < 2:
        raise OptionError("OpenMax needs a logit for each of at least 2 classes; for one, pass [-z/2, z/2]")
    counts = torch.bincount(labels, minlength=num_classes)
    if len(counts) > num_classes:
        raise DatasetError(f"a label is {len(counts) - 1}, but there are only {num_classes} logits")
    if not counts.all():
        raise DatasetError(f"class {int(counts.argmin())} has no examples; OpenMax needs some of every class")
    is_correct = logits.gather(1, labels[:, None])[:, 0] == logits.amax(1)
    return is_correct | (torch.bincount(labels[is_correct], minlength=num_classes) == 0)[labels]


def _fit_tails(tails: Tensor, counts: Tensor, translation: float) -> Tensor:
    """Return the (3, K) Weibull parameters. A class with a constant or too small a tail gets the median ones."""
    weibull = fit_weibull(tails, translation=translation)
    parameters = torch.stack([weibull.characteristic_value, weibull.scale, weibull.shape])
    is_degenerate = (_is_constant(tails) | (counts < 3)).cpu()
    if is_degenerate.any() and not is_degenerate.all():
        medians = parameters[:, ~is_degenerate].median(1).values
        parameters[0, is_degenerate] = parameters[0, is_degenerate].clamp(min=medians[0])
        parameters[1:, is_degenerate] = medians[1:, None]
    return parameters


@dataclass(frozen=True)
class Weibull:
    """P(value <= d) = 1 - exp(-(1 + (d - characteristic_value) / scale) ** shape), for each of K classes.

    This is libMR's three-parameter form, measured from the characteristic value, where the probability is 63%.
    libMR's own scale may be near 10,000, and would lose the relevant differences in float32.
    """

    characteristic_value: Tensor
    scale: Tensor
    shape: Tensor

    def cumulative_hazard(self, distances: Tensor) -> Tensor:
        """Return the negative log-probability of a larger value. The parameters broadcast."""
        relative = ((distances - self.characteristic_value) / self.scale).clamp(min=-1)
        return (self.shape * relative.log1p()).clamp(max=60).exp()

    def cdf(self, distances: Tensor) -> Tensor:
        """Return libMR's `w_score`."""
        return -torch.expm1(-self.cumulative_hazard(distances))


def _gather_class_tails(values: Tensor, labels: Tensor, num_classes: int, tail_size: int) -> Tensor:
    """Return each class's `tail_size` largest `values` as a (K, T) tensor, padded with NaN."""
    rows, ranks = rank_within_classes(values.argsort(descending=True), labels)
    rows, ranks = rows[ranks < tail_size], ranks[ranks < tail_size]
    tails = values.new_full((num_classes, min(tail_size, len(values))), torch.nan)
    return tails.index_put_((labels[rows], ranks), values[rows])


def fit_weibull(tails: Tensor, *, translation: float = 10_000.0) -> Weibull:
    """Fit each row of the (K, T) `tails`, as libMR's `fit_high` does. NaN marks a missing value.

    Each row is shifted so that its minimum is `translation`. A constant row has no finite optimum, and gets
    the limiting distribution: a step just above its value.
    """
    tails = tails.cpu().double()
    is_present, constant_mask = ~tails.isnan(), _is_constant(tails)
    counts = is_present.sum(1)
    high, low = tails.nan_to_num(-torch.inf).amax(1), tails.nan_to_num(torch.inf).amin(1)
    shifted_max = high - low + translation
    logs = torch.log1p((tails - high[:, None]) / shifted_max[:, None]).nan_to_num(0)  # log(x / max x)
    log_unit = torch.where(constant_mask, 1, -logs.sum(1) / counts)
    logs = logs / log_unit[:, None]  # each row's mean is now -1, so one initial value suits all

    shape = torch.ones_like(log_unit)
    for _ in range(_MAX_NEWTON_ITERATIONS):  # Newton's method on the log of the shape; the equation is monotone
        weights = (shape[:, None] * logs).exp() * is_present
        weights = weights / weights.sum(1, keepdim=True)
        mean = (weights * logs).sum(1)
        variance = (weights * (logs - mean[:, None]).square()).sum(1)
        step = torch.where(constant_mask, 0, (mean + 1 - 1 / shape) / (shape * variance + 1 / shape))
        shape = shape * (-step.clamp(-1, 1)).exp()
        if step.abs().max() < 1e-12:
            break

    log_scale = (((shape[:, None] * logs).exp() * is_present).sum(1) / counts).log() * log_unit / shape
    margin = 1e-4 * high.abs() + 1e-6  # exceeds the rounding error, so that the value itself is below the step
    characteristic_value = torch.where(constant_mask, high + margin, high + shifted_max * log_scale.expm1())
    shape = torch.where(constant_mask, 50 * shifted_max / margin, shape / log_unit)
    return Weibull(characteristic_value, shifted_max * log_scale.exp(), shape)


def _is_constant(tails: Tensor) -> Tensor:
    """Return for each row whether its values differ by no more than float32 rounding."""
    high, low = tails.nan_to_num(-torch.inf).amax(1), tails.nan_to_num(torch.inf).amin(1)
    return high - low <= 1e-6 * high.abs() + 1e-7
