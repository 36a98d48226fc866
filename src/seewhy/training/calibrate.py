"""The command `calibrate`: giving any model an unknown threshold."""

import logging
import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seewhy import defaults
from seewhy.data.datasets import Data, Dataset, Split, read_splits, select_split
from seewhy.data.images import Source
from seewhy.data.sources import Sources, expand_sources
from seewhy.errors import DatasetError
from seewhy.evaluation.ground_truth import GroundTruth, tune_box_threshold
from seewhy.inference.backend import match_classes
from seewhy.inference.predictor import Predictor
from seewhy.models.classifier import Classifier
from seewhy.models.destination import ModelDestination
from seewhy.models.factory import Model, copy_if_module, load
from seewhy.models.features import FeatureSet
from seewhy.models.labels import get_numbered_labels
from seewhy.models.training_record import TrainingRecord
from seewhy.options import RuntimeOptions
from seewhy.training.extraction import extract_features, fit_preprocessing
from seewhy.training.fine_tuning.checkpoint import Checkpoint
from seewhy.training.fitting import CalibrationConfig, add_detector, compute_accuracy
from seewhy.utils.distributed import run_on_main
from seewhy.utils.statistics import wilson_interval
from seewhy.utils.text import format_names

_MIN_CHANCE_TEST_SIZE = 20

logger = logging.getLogger(__name__)


def calibrate(
    model: Model,
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    method: str = "auto",
    reject_rate: float | None = None,
    unknowns: Sources | None = None,
    boxes: str | os.PathLike[str] | None = None,
    seed: int = 0,
    cache: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> Classifier:
    """Return a copy of `model` with a new unknown threshold, and save it to `output` if that is given.

    Args:
        model: A model directory, a timm name, a classifier or any module.
        data: Labeled images that the weights were not trained on. For a model from `seewhy.train`, its training
            images will do. Images of a class that the model lacks count as `unknowns`.
        method: "auto", a name in `seewhy.openset.SCORERS`, or several joined by "+".
        reject_rate: The fraction of in-distribution images that may be called unknown; by default the model's
            own, or 0.05.
        unknowns: Example images of no class. They guide "auto", and never move the threshold.
        boxes: A CSV of path, x0, y0, x1, y1 for some of the images, on which the box threshold is tuned.
        seed: Fixes the folds and the held-out classes.
        cache: Reuse the features of images from previous runs.
        overwrite: Allow replacing an unrelated fine-tuned or compressed model in `output`.
        options: See `RuntimeOptions`.

    Raises:
        OverwriteError: If `output` holds an unrelated fine-tuned or compressed model, unless `overwrite` is true.
        OutputInUseError: If another run is writing to `output`.
    """
    runtime = RuntimeOptions(**options)
    config = CalibrationConfig(method, defaults.REJECT_RATE if reject_rate is None else reject_rate, seed)
    destination = None if output is None else ModelDestination(output, overwrite=overwrite)
    splits = read_splits(data)
    unknown_sources = [] if unknowns is None else list(expand_sources(unknowns))
    # No image was used to fit boxes, so every split but the test split will do.
    box_splits = [dataset for name, dataset in splits.items() if name != "test"] or splits.values()
    box_dataset = sum(box_splits, Dataset([], []))
    ground_truth = None if boxes is None else GroundTruth(box_dataset, splits.values(), boxes)
    with nullcontext() if destination is None else destination.reserve():
        classifier = load(copy_if_module(model), img_size=runtime.img_size, device=runtime.device)
        if destination is not None:
            destination.add_source(classifier.components)
            run_on_main(destination.check_overwrite)
        if reject_rate is None and classifier.detector is not None:
            config = replace(config, reject_rate=classifier.detector.reject_rate)
        if classifier.has_stale_threshold():  # what training recorded is about other weights
            classifier = classifier.replace(training_record=None, summary=None)
        classifier = classifier.replace(detector=None, unreadable={})
        dataset = _select_dataset(splits, classifier.training_record)
        classifier = _fit_threshold(classifier, dataset, unknown_sources, config, runtime, cache)
        if ground_truth is not None:
            box_threshold = tune_box_threshold(Predictor(classifier, **options), box_dataset, ground_truth)
            classifier = classifier.replace(box_threshold=box_threshold)
        if destination is not None:
            Checkpoint(destination.path).remove_local_paths()
            run_on_main(lambda: destination.save(classifier.components))
    return classifier


def _select_dataset(splits: dict[Split, Dataset], record: TrainingRecord | None) -> Dataset:
    if record is None:
        dataset = select_split(splits, "val", "train")
        level = logging.WARNING if dataset is splits.get("train") else logging.INFO
        logger.log(level, "The reject rate holds only if the model was not trained on these images.")
        return dataset
    if record.fold_heads is None and {"train", "val"} <= splits.keys():
        return splits["train"] + splits["val"]  # the first fits the scorers, and the second the threshold
    return select_split(splits, "train", "val")


def _fit_threshold(
    classifier: Classifier,
    dataset: Dataset,
    unknowns: list[Source],
    config: CalibrationConfig,
    options: RuntimeOptions,
    cache: bool,
) -> Classifier:
    record, names = classifier.training_record, sorted(set(dataset.labels))
    numbers = get_numbered_labels(len(classifier.labels))
    is_unnamed = record is None and classifier.labels == numbers and len(names) == len(numbers)
    if is_unnamed and set(names) != set(numbers):
        classifier = classifier.replace(labels=names)
    targets = match_classes(dataset.labels, classifier, "serve as example unknowns")
    if record is None and classifier.preprocessing.intensity_range is None:
        classifier = fit_preprocessing(classifier, dataset.sources, options)
    sources, labels = [*dataset.sources, *unknowns], [*targets, *[-1] * len(unknowns)]
    all_rows = extract_features(classifier, sources, labels, options, cache=cache)
    feature_set = all_rows[all_rows.labels >= 0]
    if record is not None and record.fold_heads is not None:  # skip images that fine-tuned the backbone
        feature_set = feature_set[~record.is_unusable(feature_set.features.pooled)]
    if len(feature_set) < 2:
        raise DatasetError("fewer than 2 images of the model's classes are readable and new to it; add more")

    predictions = classifier.apply_head(feature_set.features).logits.argmax(1)
    if is_unnamed:
        classifier, feature_set = _assign_names(classifier, feature_set, predictions)
    _warn_of_chance_accuracy(predictions, feature_set.labels, len(classifier.labels))
    if classifier.backbone.output_layers:  # a few logits are too little to detect duplicates by
        feature_set = feature_set.with_groups()
    is_trained = None
    if record is not None and record.fold_heads is None:
        is_trained = record.is_unusable(feature_set.features.pooled)
    elif record is not None:
        feature_set = assign_recorded_folds(feature_set, record, config.seed)
    examples, progress = all_rows.features[all_rows.labels < 0], options.progress
    return add_detector(classifier, feature_set, config, progress, unknowns=examples, is_training_sample=is_trained)


def assign_recorded_folds(feature_set: FeatureSet, record: TrainingRecord, seed: int) -> FeatureSet:
    """Return the set with each training image in its recorded fold; without folds if it has no training image."""
    folds = record.find_folds(feature_set.features.pooled)
    if record.fold_heads is None or (folds < 0).all():
        return feature_set
    # Any fold's head suits a new image.
    new_folds = feature_set.with_folds(seed).get_folds() % len(record.fold_heads)
    return replace(feature_set, folds=torch.where(folds >= 0, folds, new_folds))


def _warn_of_chance_accuracy(predictions: Tensor, targets: Tensor, num_classes: int) -> None:
    accuracy, is_testable = compute_accuracy(predictions, targets), len(targets) >= _MIN_CHANCE_TEST_SIZE
    if is_testable and num_classes > 1 and wilson_interval(accuracy, len(targets))[0] <= 1 / num_classes:
        logger.warning(
            "the model classifies %.0f%% of these images correctly, as chance might; check its weights, the order "
            "of its class names, and its mean and std",
            100 * accuracy,
        )


def _assign_names(
    classifier: Classifier, feature_set: FeatureSet, predictions: Tensor
) -> tuple[Classifier, FeatureSet]:
    """Keep the class names in sorted order, unless the `predictions` clearly fit another order."""
    from scipy.optimize import linear_sum_assignment

    count = len(classifier.labels)
    confusion = (feature_set.labels * count + predictions).bincount(minlength=count**2).view(count, count)
    outputs = torch.from_numpy(linear_sum_assignment(confusion, maximize=True)[1])  # the output of each name
    correct_count = confusion[torch.arange(count), outputs].sum()
    if correct_count - confusion.trace() > correct_count.sqrt():
        classifier = classifier.replace(labels=[classifier.labels[index] for index in outputs.argsort()])
        feature_set = replace(feature_set, labels=outputs[feature_set.labels])
    if classifier.labels != get_numbered_labels(count):
        logger.warning("the model has no class names; its outputs are taken to be %s", format_names(classifier.labels))
    return classifier, feature_set
