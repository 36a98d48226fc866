"""Selecting scorers without out-of-distribution data, by holding out some of the known classes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seewhy.openset.examples import Activations, Examples, make_linear
from seewhy.openset.metrics import auroc
from seewhy.openset.registry import SCORERS
from seewhy.openset.scorer import combine_scores, fit_score_scale

type _Combination = tuple[str, ...]

# The GAN takes longer to train than all the other scorers together, and has never been measured to win.
_CANDIDATES = tuple(name for name in SCORERS if name != "adversarial")
# With fewer classes, holding one out leaves too little of the problem to learn from.
_MIN_CLASSES = 4
# Used unless another combination measures better; the second when no class can be held out.
_DEFAULT = ("relative-mahalanobis", "distance-ratio")
_DEFAULT_WITHOUT_TRIALS = ("softmax", "mahalanobis", "distance-ratio")
# A few held-out classes predict little about new ones, so the default gets an AUROC bonus for each missing class.
_RELIABLE_CLASS_COUNT, _BONUS_PER_MISSING_CLASS = 11, 0.015
_DISTANCES = {"knn", "mahalanobis", "relative-mahalanobis", "distance-ratio"}
# A head that was trained on a class gives it low logits for all other classes. Unless the head is refitted
# without that class, these scorers measure far better than they are.
_BIASED_WITHOUT_REFIT = {"max-logit", "energy", "scale"}
# This many out-of-distribution examples decide alone. Fewer get a proportional weight.
_DECISIVE_UNKNOWN_COUNT = 20
_MAX_ROWS = 2000


class _Trial(NamedTuple):
    """Scorers are fitted on the rows of `examples` in `fit_mask`, and must separate `known` from `unknown`."""

    examples: Examples
    fit_mask: Tensor
    known: Activations
    unknown: Activations


def select_scorers(examples: Examples, unknowns: Activations | None, *, seed: int) -> list[str]:
    """Return the scorers of the two best combinations, among all single scorers and pairs.

    The trials are noisy, and two combinations together do better on new classes than the best one alone.
    """
    names = [name for name in _CANDIDATES if examples.get_unsupported_reason(name) is None]
    num_classes, has_distances = len(examples.labels.unique()), _DISTANCES.issubset(names)
    unknown_weight = 0 if unknowns is None else min(len(unknowns) / _DECISIVE_UNKNOWN_COUNT, 1)
    class_weight = 1 - unknown_weight
    if class_weight and examples.refit is None and has_distances:
        names = [name for name in names if name not in _BIASED_WITHOUT_REFIT]

    # Weights that were trained on a class separate it, so it cannot simulate an unknown one.
    can_hold_out = num_classes >= _MIN_CLASSES and examples.training_mask is None
    default: _Combination = ("max-logit",)
    if has_distances:
        default = _DEFAULT if can_hold_out or not class_weight else _DEFAULT_WITHOUT_TRIALS

    rng = torch.Generator().manual_seed(seed)
    weighted_trials = [(class_weight, _iter_class_trials(examples, rng))] if class_weight and can_hold_out else []
    if unknowns is not None and unknown_weight:
        weighted_trials.append((unknown_weight, _iter_unknown_trials(examples, unknowns, rng)))
    aurocs: dict[_Combination, float] = defaultdict(float)
    for weight, trials in weighted_trials:
        results = [_run_trial(trial, names, default) for trial in trials if len(trial.known) > 1]
        for combination in results[0] if results else ():
            aurocs[combination] += weight * float(np.mean([result[combination] for result in results]))
    if not aurocs:
        return list(_DEFAULT_WITHOUT_TRIALS) if has_distances else ["max-logit"]

    bonus = class_weight * _BONUS_PER_MISSING_CLASS * max(_RELIABLE_CLASS_COUNT - num_classes, 0)
    ranked = sorted(aurocs, key=aurocs.__getitem__, reverse=True)
    better = [combination for combination in ranked if aurocs[combination] > aurocs[default] + bonus]
    selected = {name for combination in [*better, default][:2] for name in combination}
    if has_distances and class_weight and not selected & _DISTANCES:
        selected.add("distance-ratio")  # logits can be high for an image that is far from all of the data
    return [name for name in names if name in selected]


def _run_trial(trial: _Trial, names: list[str], default: _Combination) -> dict[_Combination, float]:
    """Return the AUROC of each scorer in `names`, of each pair, and of `default`."""
    scorers = [trial.examples.fit_scorer(name, trial.fit_mask) for name in names]
    known, unknown = trial.known.compute_scores(scorers), trial.unknown.compute_scores(scorers)
    scale, aurocs = fit_score_scale(known), {}
    for combination in (*combinations(names, 1), *combinations(names, 2), default):
        columns = [names.index(name) for name in combination]
        combined = [combine_scores(scores[:, columns], scale[:, columns]) for scores in (known, unknown)]
        aurocs[combination] = auroc(*combined)
    return aurocs


def _iter_class_trials(examples: Examples, rng: torch.Generator) -> Iterator[_Trial]:
    """Hold out each quarter of the classes in turn, and repeat that once for a small dataset."""
    classes = examples.labels.unique()
    repeat_count = 2 if len(examples.labels) < _MAX_ROWS and len(classes) < 50 else 1
    shuffles = [classes[torch.randperm(len(classes), generator=rng)] for _ in range(repeat_count)]
    for index, removed in enumerate(quarter for shuffle in shuffles for quarter in shuffle.tensor_split(4)):
        unknown_mask = torch.isin(examples.labels, removed)
        fit_mask, test_mask = _split_rows(examples, ~unknown_mask, index)
        reduced = _remove_classes(examples, removed, fit_mask)
        known, unknown = (reduced.activations[_sample_rows(mask, rng)] for mask in (test_mask, unknown_mask))
        yield _Trial(reduced, fit_mask, known, unknown)


def _iter_unknown_trials(examples: Examples, unknowns: Activations, rng: torch.Generator) -> Iterator[_Trial]:
    unknowns = unknowns[torch.randperm(len(unknowns), generator=rng)[:_MAX_ROWS]]
    for index in range(4 if examples.training_mask is None else 1):
        fit_mask, test_mask = _split_rows(examples, torch.ones_like(examples.labels, dtype=torch.bool), index)
        yield _Trial(examples, fit_mask, examples.activations[_sample_rows(test_mask, rng)], unknowns)


def _split_rows(examples: Examples, mask: Tensor, trial_index: int) -> tuple[Tensor, Tensor]:
    """Split `mask` into the rows to fit on and the rows to test on. Every class keeps a row to fit on."""
    training_mask = examples.training_mask
    test_mask = mask & (examples.folds % 4 == trial_index % 4 if training_mask is None else ~training_mask)
    test_mask &= torch.isin(examples.labels, examples.labels[mask & ~test_mask].unique())
    return mask & ~test_mask, test_mask


def _sample_rows(mask: Tensor, rng: torch.Generator) -> Tensor:
    rows = mask.nonzero()[:, 0]
    return rows[torch.randperm(len(rows), generator=rng)[:_MAX_ROWS]]


def _remove_classes(examples: Examples, classes: Tensor, fit_mask: Tensor) -> Examples:
    """Return `examples` for a model without `classes`. The labels of those classes' rows become invalid."""
    logits, features, head = examples.activations.logits, examples.activations.features, examples.head
    remaining = ~torch.isin(torch.arange(logits.shape[1]), classes)
    labels = (remaining.cumsum(0) - 1)[examples.labels]
    if examples.refit is not None and features is not None:
        layer = examples.refit(features[fit_mask], labels[fit_mask])
        head = make_linear(layer.weight, layer.bias)  # frozen, whatever the caller returns
        return Examples(Activations(head(features), features), labels, examples.folds, head)
    if head is not None:
        head = make_linear(head.weight[remaining], head.bias[remaining])
    return Examples(Activations(logits[:, remaining], features), labels, examples.folds, head)
