"""The command `compress`: the fastest version of a model that keeps its accuracy."""

import logging
import os
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seewhy.data.datasets import Data, read_splits
from seewhy.data.duplicates import RADIUS, DuplicateIndex, find_nearest, project_features
from seewhy.decomposition import count_operations, is_quantized, search_space
from seewhy.deploy.compression.samples import select_samples
from seewhy.deploy.compression.search import MIN_SPEEDUP, Candidate, Search, measure_latencies
from seewhy.deploy.compression.validation import Validator
from seewhy.errors import ModelError, OptionError, OutputError
from seewhy.models.classifier import Classifier
from seewhy.models.destination import ModelDestination
from seewhy.models.digests import compute_weights_digest
from seewhy.models.factory import Model, copy_if_module, load
from seewhy.models.features import Features
from seewhy.models.heads import LinearHead
from seewhy.models.names import get_local_path
from seewhy.models.output import ModelOutput
from seewhy.models.training_record import TrainingRecord
from seewhy.options import RuntimeOptions
from seewhy.schemas import Compression, ModelCost
from seewhy.training.fine_tuning.checkpoint import Checkpoint
from seewhy.training.fitting import CalibrationConfig, add_detector
from seewhy.utils.distributed import run_on_main
from seewhy.utils.progress import track_progress

# At this multiple of its radius, an embedding is three quarters of the way to its nearest neighbor.
_MAX_RADIUS_FACTOR = 2.5
METHODS = ("size", *search_space.METHODS)

logger = logging.getLogger(__name__)


def compress(
    model: Model,
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    max_drop: float = 0.01,
    topk: int = 1,
    methods: str | Collection[str] = "auto",
    epochs: int = 0,
    seed: int = 0,
    cache: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> Classifier:
    """Return a faster copy of `model`, with its metrics in `.compression`, and save it to `output` if given.

    If nothing is faster on this machine within `max_drop`, the copy is unchanged.

    Args:
        model: A model directory, a timm name, a classifier or any module. Its head must be linear.
        data: Labeled images, preferably several hundred. For a model from `seewhy.train`, its training images
            will do. A test split is not read.
        max_drop: The top-`topk` accuracy that may be lost; 0.01 is one point. At 0, only rounding changes.
        methods: "auto" for all of `METHODS`, or some of them, in a list or joined by "+".
        epochs: Distill each candidate from the original for this many epochs over a few hundred images.
        seed: Fixes the selection of images. The result also depends on measured times.
        cache: Reuse the original's features of images from previous runs.
        overwrite: Allow replacing a fine-tuned model in `output`, or one compressed from another original.
        options: See `RuntimeOptions`.
    """
    runtime, method_names = RuntimeOptions(**options), parse_methods(methods)
    if not 0 <= max_drop < 1:
        raise OptionError(f"max_drop is {max_drop}; pass a fraction from 0 to below 1, such as 0.01 for one point")
    if epochs < 0:
        raise OptionError(f"epochs is {epochs}; pass 0 or more")
    if runtime.amp:
        raise OptionError("compress validates models in full precision; omit amp")
    destination = None if output is None else ModelDestination(output, overwrite=overwrite)
    source = get_local_path(model)
    if destination and source and destination.path.exists() and source.samefile(destination.path):
        raise OutputError(f"compression is irreversible, and {output} is the original; choose another path")
    splits = read_splits(data)
    with nullcontext() if destination is None else destination.reserve():
        original = load(copy_if_module(model), img_size=runtime.img_size, device=runtime.device).eval()
        _check_model(original, topk)
        digest = compute_weights_digest(original.components.get_weights())
        if destination is not None:
            run_on_main(lambda: destination.check_overwrite(original_digest=digest))
        samples = select_samples(original, splits, runtime, seed=seed, cache=cache)
        validator = Validator(original, samples, runtime, max_drop=max_drop, topk=topk)
        classifier = _find_fastest_model(validator, method_names, epochs, seed).replace(
            box_threshold=original.box_threshold, original_digest=digest, unreadable=samples.unreadable
        )
        if destination is not None:
            run_on_main(lambda: destination.save(classifier.components))
            Checkpoint(destination.path).remove_local_paths()
    return classifier


def parse_methods(methods: str | Collection[str]) -> set[str]:
    """Return the names in `methods`. Raises `OptionError` for one that is not in `METHODS`."""
    if methods == "auto":
        return set(METHODS)
    names = methods.replace(",", "+").split("+") if isinstance(methods, str) else methods
    if unknown := [name for name in names if name not in METHODS]:
        raise OptionError(f"there is no method {unknown[0]!r}; choose auto, or from {', '.join(METHODS)}")
    return set(names)


def _check_model(classifier: Classifier, topk: int) -> None:
    if (head_type := type(classifier.head)) is not LinearHead:
        raise ModelError(
            f"compress can adapt only the linear head, and this model has a {head_type.__name__}; "
            "export it as it is, or train it with the linear head"
        )
    classifier.check_calibration()
    if classifier.compression is not None and classifier.compression.faster:
        raise ModelError(
            "the model is compressed already, and the drops would add up; "
            "compress the original, with a larger --max-drop if necessary"
        )
    if is_quantized(classifier.module):
        raise ModelError("the model has int8 layers, which cannot be rewritten; compress the original")
    if not 1 <= topk < (num_classes := len(classifier.labels)):
        raise OptionError(f"topk is {topk}; with {num_classes} classes, pass 1 to {num_classes - 1}")


def _find_fastest_model(validator: Validator, methods: set[str], epochs: int, seed: int) -> Classifier:
    original, search = validator.original, Search(validator, methods=methods, epochs=epochs, seed=seed)
    candidates = [Candidate(original, validator.baseline), *search.find_candidates()]
    with track_progress("Timing the models", None, validator.options.progress):
        latencies = measure_latencies([candidate.classifier for candidate in candidates])
    best = 0
    for index, latency in enumerate(latencies):  # a later candidate must gain clearly, and never be slower
        speedup = geometric_mean(latencies[best][size] / seconds for size, seconds in latency.items())
        if speedup >= MIN_SPEEDUP and all(seconds <= latencies[0][size] for size, seconds in latency.items()):
            best = index
    classifier, comparison = candidates[best].classifier, candidates[best].comparison
    if best == 0:
        logger.warning("nothing made the model faster on this machine within the allowed drop; it is unchanged")
    elif best == 1:  # lossless, so all that was fitted to the original's features still holds
        classifier = classifier.replace(
            training_record=original.training_record, summary=original.summary, detector=original.detector
        )
    else:
        classifier = _transfer_components(candidates[best], validator, seed)
    compression = Compression(
        before=_measure_cost(candidates[0], latencies[0]),
        after=_measure_cost(candidates[best], latencies[best]),
        lossless_latency=latencies[1],
        faster=best > 0,
        pictures=len(validator.samples.validation_rows),
        topk=validator.topk,
        max_drop=validator.max_drop,
        drop_interval=comparison.drop_interval,
        expected_drop=comparison.expected_drop,
        expected_drop_interval=comparison.expected_drop_interval,
        drift=comparison.drift,
        changes=candidates[best].changes,
        left_alone=search.skip_reasons,
    )
    return classifier.replace(compression=compression)


def _measure_cost(candidate: Candidate, latency: dict[int, float]) -> ModelCost:
    classifier, size = candidate.classifier, candidate.classifier.preprocessing.size
    operations = count_operations(classifier.network, classifier.normalize(torch.zeros(1, *size, 3)))
    byte_count = sum(tensor.nbytes for tensor in classifier.module.state_dict().values())
    return ModelCost(latency, operations, byte_count, size, candidate.comparison.accuracy)


def _transfer_components(candidate: Candidate, validator: Validator, seed: int) -> Classifier:
    """Return the candidate with an adapted head, an updated training record and a new unknown threshold."""
    classifier, comparison, samples = candidate.classifier, candidate.comparison, validator.samples
    record, detector = validator.original.training_record, validator.original.detector
    output_layers = classifier.backbone.output_layers
    if comparison.adapter is not None:
        (layer,) = output_layers.layers
        weight, bias = (values.detach().float().cpu() for values in (layer.weight.flatten(1), layer.bias))
        output_layers.set_parameters(*comparison.adapter.adapt_head(weight, bias))
    if record is None and detector is None:
        return classifier
    all_rows, features = torch.arange(len(samples.feature_set)), samples.feature_set.features.pooled.clone()
    other_rows = all_rows[~torch.isin(all_rows, samples.validation_rows)]
    features[samples.validation_rows] = comparison.features
    features[other_rows] = validator.extract_features(classifier, other_rows)
    if record is not None:
        classifier = classifier.replace(training_record=_update_record(record, candidate, validator, features, seed))
    if detector is None:
        return classifier
    feature_set = replace(samples.feature_set, features=Features(features), groups=all_rows)
    logits = classifier.apply_head(feature_set.features).logits
    logits[samples.validation_rows] = comparison.logits
    is_training_sample = samples.is_backbone_sample.clone()
    # Refitting alone is a regression on thousands of positions, which memorizes no image.
    is_training_sample[samples.fitting_rows] |= candidate.is_distilled
    return add_detector(
        classifier,
        feature_set.with_groups() if output_layers else feature_set,  # logits are too few to detect duplicates
        CalibrationConfig(detector.method, detector.reject_rate, seed),
        validator.options.progress,
        output=ModelOutput(logits=logits),
        is_training_sample=is_training_sample if is_training_sample.any() else None,
    )


def _update_record(
    record: TrainingRecord, candidate: Candidate, validator: Validator, features: Tensor, seed: int
) -> TrainingRecord:
    """Return `record` in terms of the candidate's (N, D) `features`."""
    samples, feature_set = validator.samples, validator.samples.feature_set
    old, new = project_features(feature_set.features.pooled), project_features(features)
    inherited, heads = _move_index(record.inherited, old, new), record.fold_heads
    if candidate.is_distilled:
        inherited += DuplicateIndex.from_features(features, feature_set.groups)[samples.fitting_rows]
    if heads is not None and (adapter := candidate.comparison.adapter) is not None:
        feature_set = feature_set.with_folds(seed) if feature_set.folds is None else feature_set
        folds = feature_set.get_folds()[samples.validation_rows] % len(heads)
        parameters = [
            adapter.adapt_head(weight, bias, folds != fold if (folds != fold).any() else slice(None))
            for fold, (weight, bias) in enumerate(zip(heads.weights, heads.biases, strict=True))
        ]
        weights, biases = map(torch.stack, zip(*parameters, strict=True))
        heads = replace(heads, weights=weights, biases=biases)
    return TrainingRecord(_move_index(record.index, old, new), record.folds, heads, inherited)


def _move_index(index: DuplicateIndex, old: np.ndarray, new: np.ndarray) -> DuplicateIndex:
    """Move each embedding as its image's moved from `old` to `new`. An absent image gets a larger radius."""
    shifts, neighbor_distances = new - old, index.neighbor_distances
    distances, rows = find_nearest(index.embeddings, old)
    is_present = distances <= RADIUS * neighbor_distances
    spread = float(np.quantile(np.linalg.norm(shifts - shifts.mean(0), axis=1), 0.95))
    widened = np.minimum(neighbor_distances + spread / RADIUS, _MAX_RADIUS_FACTOR * neighbor_distances)
    embeddings = index.embeddings + np.where(is_present[:, None], shifts[rows], shifts.mean(0))
    return DuplicateIndex(embeddings, np.where(is_present, neighbor_distances, widened))
