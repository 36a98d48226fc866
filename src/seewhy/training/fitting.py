"""The steps that complete a classifier from a `FeatureSet`: the head and the unknown detector."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from seewhy.models.classifier import Classifier, get_detector_logits
from seewhy.models.features import Features, FeatureSet
from seewhy.models.heads import LinearHead
from seewhy.models.heads.base import CrossValidation
from seewhy.models.output import ModelOutput
from seewhy.openset import fit_detector
from seewhy.openset.detector import check_reject_rate
from seewhy.openset.registry import parse_method
from seewhy.utils.progress import Progress, track_progress
from seewhy.utils.text import format_names

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationConfig:
    """The options of the unknown threshold. Constructing it checks them, before any long work."""

    method: str
    reject_rate: float
    seed: int

    def __post_init__(self) -> None:
        parse_method(self.method)
        check_reject_rate(self.reject_rate)


def fit_head(classifier: Classifier, feature_set: FeatureSet, progress: Progress) -> CrossValidation:
    """Fit the head of `classifier` in place, on a `feature_set` that has folds."""
    with track_progress("Fitting the head", int(feature_set.get_folds().max()) + 1, progress) as advance:
        result = classifier.head.cpu().fit(feature_set, advance)
    classifier.head.to(classifier.device)
    return result


def compute_accuracy(predictions: Tensor, targets: Tensor) -> float:
    return float((predictions == targets).double().mean())


def find_rare_classes(targets: Tensor, labels: list[str], min_count: int) -> list[str]:
    """Return the `labels` whose index occurs fewer than `min_count` times in `targets`."""
    return [labels[index] for index in (targets.bincount(minlength=len(labels)) < min_count).nonzero()[:, 0]]


def add_detector(
    classifier: Classifier,
    feature_set: FeatureSet,
    config: CalibrationConfig,
    progress: Progress,
    *,
    output: ModelOutput | None = None,
    unknowns: Features | None = None,
    is_training_sample: Tensor | None = None,
) -> Classifier:
    """Return `classifier` with an unknown detector that is fitted on the in-distribution `feature_set`.

    If the set has folds and the classifier has fold heads, each row is scored by the head that left it out.

    Args:
        output: The head's held-out output for the rows. By default the head is applied to them.
        unknowns: Out-of-distribution examples, which guide the choice of scorers.
        is_training_sample: (N,) marks the rows that trained the weights. They do not affect the threshold.
    """
    head, record, features = classifier.head, classifier.training_record, feature_set.features
    fold_heads = None if record is None else record.fold_heads
    fold_layers = None
    if fold_heads is not None and feature_set.folds is not None:
        output = ModelOutput(logits=fold_heads.compute_logits(features.pooled, feature_set.folds))
        fold_layers = fold_heads.to_linear_layers()
    output = output or classifier.apply_head(features)
    has_own_score, has_embedding = output.raw_score is not None, bool(classifier.backbone.output_layers)
    unknowns = unknowns or None
    with track_progress("Setting the unknown threshold", None, progress), torch.no_grad():
        detector = fit_detector(
            get_detector_logits(output),
            torch.zeros_like(feature_set.labels) if has_own_score else feature_set.labels,
            features.pooled if has_embedding else None,
            method="max-logit" if has_own_score else config.method,
            reject_rate=config.reject_rate,
            head=head.to_linear() if isinstance(head, LinearHead) else None,
            unknown_logits=None if unknowns is None else get_detector_logits(classifier.apply_head(unknowns)),
            unknown_features=unknowns.pooled if unknowns is not None and has_embedding else None,
            folds=feature_set.folds,
            fold_heads=fold_layers,
            refit=None if fold_heads is None else fold_heads.config.fit_layer,
            seen=is_training_sample,
            groups=feature_set.groups,
            seed=config.seed,
        )
    if config.method == "auto" and (rare := find_rare_classes(feature_set.labels, classifier.labels, 2)):
        logger.warning("with fewer than 2 images of %s, the best scorers are ruled out", format_names(rare, 3))
    if len(detector.reference) < detector.required_sample_count:
        logger.warning(
            "%d distinct images are too few to keep a reject rate of %g%%, which takes %d; "
            "expect up to %.2g%% of the images of known classes to be called unknown",
            len(detector.reference),
            100 * config.reject_rate,
            detector.required_sample_count,
            100 * detector.expected_reject_rate,
        )
    return classifier.replace(detector=detector)
