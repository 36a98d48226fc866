"""Scorers with a conformal threshold, which bounds the false rejection rate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from seewhy.errors import DatasetError, OptionError
from seewhy.openset.examples import Activations, Examples, make_linear
from seewhy.openset.folds import assign_folds, count_groups, group_near_duplicates
from seewhy.openset.registry import SCORERS, parse_method
from seewhy.openset.scorer import Scorer, Values, as_labels, as_matrix, combine_scores, fit_score_scale
from seewhy.openset.selection import select_scorers
from seewhy.openset.threshold import Threshold, count_required_samples, get_margin, get_threshold_rank


@dataclass(frozen=True)
class Verdict:
    """A detector's output for N images."""

    score: Tensor  # (N,) unbounded; higher is more out-of-distribution
    unknown_score: Tensor  # (N,) the fraction of the reference scores that are lower
    unknown: Tensor  # (N,) bool


class Detector(nn.Module):
    """Flags an image as unknown if its score exceeds nearly all in-distribution scores. See `fit_detector`.

    The threshold is the ceil((n + 1)(1 - reject_rate))-th smallest of n held-out scores. A new in-distribution
    score is equally likely to take any rank among them, so it is rejected with at most that probability.
    """

    scale: Tensor  # (2, S), from `fit_score_scale`
    reference: Tensor  # (n,) the held-out scores, sorted

    def __init__(self, scorers: Mapping[str, Scorer], scale: Tensor, reference: Tensor, reject_rate: float) -> None:
        check_reject_rate(reject_rate)
        super().__init__()
        self.scorers = nn.ModuleDict(scorers)
        self.reject_rate = reject_rate
        self.register_buffer("scale", scale)
        self.register_buffer("reference", reference.sort().values)

    @property
    def method(self) -> str:
        return "+".join(self.scorers)

    @property
    def required_sample_count(self) -> int:
        """The minimum number of reference scores that guarantees `reject_rate`."""
        return count_required_samples(self.reject_rate)

    @property
    def expected_reject_rate(self) -> float:
        """The rate that the threshold gives: at most `reject_rate`, unless there were too few images."""
        return self.threshold.expected_reject_rate

    @property
    def threshold(self) -> Threshold:
        return Threshold(self.method, self.reject_rate, self.reference.float().cpu().numpy())

    def forward(self, logits: Values, features: Values | None = None) -> Verdict:
        activations = _as_activations(logits, features)
        with torch.autocast(self.reference.device.type, enabled=False):  # precision matrices overflow float16
            scores = activations.compute_scores(cast(Mapping[str, Scorer], self.scorers).values())
        score = combine_scores(scores.to(self.scale), self.scale).nan_to_num(torch.inf)
        count = len(self.reference)
        rank = torch.searchsorted(self.reference, score - get_margin(count, self.reject_rate))
        return Verdict(score, rank / count, rank >= get_threshold_rank(count, self.reject_rate))

    def get_config(self) -> dict[str, Any]:
        """Return what `from_config` needs besides the `state_dict`, as JSON values."""
        options = {name: scorer.options for name, scorer in self.scorers.items()}
        return {"reject_rate": self.reject_rate, "scorers": options}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], state_dict: Mapping[str, Tensor]) -> Self:
        scorers = {}
        for name, options in config["scorers"].items():
            prefix = f"scorers.{name}."
            buffers = {key.removeprefix(prefix): state_dict[key] for key in state_dict if key.startswith(prefix)}
            scorers[name] = SCORERS[name](**options).load_buffers(buffers)
        return cls(scorers, state_dict["scale"], state_dict["reference"], config["reject_rate"])


def check_reject_rate(reject_rate: float) -> None:
    if not 0 < reject_rate < 1:
        raise OptionError(f"the reject rate is {reject_rate}; give a fraction between 0 and 1, such as 0.05")


def fit_detector(
    logits: Values,
    labels: Values,
    features: Values | None = None,
    *,
    method: str = "auto",
    reject_rate: float = 0.05,
    head: nn.Linear | None = None,
    unknown_logits: Values | None = None,
    unknown_features: Values | None = None,
    folds: Tensor | None = None,
    fold_heads: Sequence[nn.Linear] | None = None,
    refit: Callable[[Tensor, Tensor], nn.Linear] | None = None,
    seen: Tensor | None = None,
    groups: Tensor | None = None,
    seed: int = 0,
) -> Detector:
    """Select and fit scorers, and set the threshold on the scores of rows that they were not fitted on.

    Args:
        logits: (N, K), of in-distribution images that the model was not trained on.
        labels: (N,) their class indices.
        features: (N, D), the input of the last layer. The best scorers need them.
        method: "auto", a name in `SCORERS`, or several joined by "+".
        reject_rate: The fraction of in-distribution images that may be flagged as unknown.
        head: The last layer, for SCALE.
        unknown_logits: Of out-of-distribution examples, with `unknown_features`. They only guide "auto".
        folds: (N,) fold indices from 0, if the logits come from cross-validation.
        fold_heads: The head that gave each fold's logits, in that case.
        refit: Fits a head like `head` to features and labels, so that "auto" can hold out classes.
        seen: (N,) mask of rows that the model was trained on. They fit the scorers; the others set the threshold.
        groups: (N,) the first row of each row's group of near-duplicates; by default computed from the features.
        seed: Determines the folds and the held-out classes.

    Raises:
        DatasetError: if the rows are too few, inconsistent or not finite.
        OptionError: if `method` or `reject_rate` is invalid, or a requested scorer cannot be used on these rows.
    """
    check_reject_rate(reject_rate)
    names = parse_method(method)
    activations = _as_activations(logits, features, for_fitting=True)
    labels, num_classes = as_labels(labels, len(activations)).cpu(), activations.logits.shape[1]
    if labels.max() >= num_classes:
        raise DatasetError(f"a label is {int(labels.max())}, but there are {num_classes} logits")
    if groups is None:  # a few logits are not enough to identify near-duplicates
        features = activations.features
        groups = torch.arange(len(labels)) if features is None else group_near_duplicates(features, labels)
    if seen is not None:
        seen = torch.isin(groups, groups[seen.cpu()])
        if len(groups[~seen].unique()) < 2:
            raise DatasetError("the model was trained on these images; add some that it has never seen")
        if labels[seen].bincount(minlength=num_classes).min() < 2:  # too few to fit the scorers on
            mask, seen, folds = ~seen, None, None
            activations, labels, groups = activations[mask], labels[mask], (mask.cumsum(0) - 1)[groups[mask]]
    if folds is None:
        folds = assign_folds(labels, groups, seed=seed)
    if head is not None:
        head = make_linear(head.weight, head.bias).to("cpu", torch.float32)
    examples = Examples(activations, labels, folds, head, refit, fold_heads, seen)

    if not names:
        unknowns = None
        if unknown_logits is not None:
            unknowns = _as_activations(unknown_logits, unknown_features, for_fitting=True)
        names = select_scorers(examples, unknowns, seed=seed)
    for name in names:
        if reason := examples.get_unsupported_reason(name):
            raise OptionError(f"cannot use {name}: {reason}; choose another method, or auto")
    scores = torch.stack([examples.compute_out_of_fold_scores(name) for name in names], dim=1)
    scorers = {name: examples.fit_scorer(name, seen) for name in names}
    # A class with one group of near-duplicates cannot be held out, so the final scorers score it.
    is_single_group = (count_groups(labels, groups) < 2)[labels]
    scores[is_single_group] = activations[is_single_group].compute_scores(scorers.values())
    scores = scores[(groups if seen is None else groups[~seen]).unique()]  # each group counts once
    scale = fit_score_scale(scores)
    return Detector(scorers, scale, combine_scores(scores, scale), reject_rate)


def _as_activations(logits: Values, features: Values | None, *, for_fitting: bool = False) -> Activations:
    """Convert to float32 matrices. With `for_fitting`, they must be finite and are moved to the CPU."""
    inputs = {"logits": logits} if features is None else {"logits": logits, "features": features}
    matrices = [as_matrix(values, name).detach().float() for name, values in inputs.items()]
    if len(matrices[0]) != len(matrices[-1]):
        raise DatasetError(f"got {len(matrices[0])} rows of logits but {len(matrices[-1])} of features")
    if for_fitting and not all(matrix.isfinite().all() for matrix in matrices):
        raise DatasetError("the logits or features contain NaN or infinity; remove those rows")
    return Activations(*(matrix.cpu() if for_fitting else matrix for matrix in matrices))
