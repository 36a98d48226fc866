"""One run of `train`, from checked options to a saved classifier."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from seewhy.data.datasets import Dataset, Split, select_split
from seewhy.data.duplicates import DuplicateIndex
from seewhy.data.images import Source, get_source_path
from seewhy.data.names import fold_name
from seewhy.errors import DatasetError, OptionError, StoppedError
from seewhy.evaluation.metrics import compute_balanced_accuracy, compute_class_metrics, warn_of_training_samples
from seewhy.inference.backend import match_classes
from seewhy.models.classifier import Classifier
from seewhy.models.factory import Model
from seewhy.models.features import FeatureSet
from seewhy.models.heads import Head, LinearHead
from seewhy.models.heads.discriminant import fit_inverse_temperature
from seewhy.models.training_record import TrainingRecord
from seewhy.openset.folds import count_groups
from seewhy.options import RuntimeOptions
from seewhy.schemas import CheckpointState, FineTuningSummary, TrainConfig, TrainingSummary
from seewhy.training.config import get_calibration_config
from seewhy.training.extraction import extract_features, fit_preprocessing
from seewhy.training.fine_tuning.checkpoint import compute_input_digests, compute_run_digest
from seewhy.training.fine_tuning.dataset import PixelStore, TrainingSet, choose_validation_rows
from seewhy.training.fine_tuning.trainer import Trainer
from seewhy.training.fitting import add_detector, compute_accuracy, find_rare_classes, fit_head
from seewhy.training.initialization import create_classifier, open_source_model
from seewhy.training.output import RunOutput
from seewhy.utils.statistics import wilson_interval
from seewhy.utils.text import format_names

_MIN_CLASS_SIZE = 2

logger = logging.getLogger(__name__)


class TrainingRun:
    """Constructing it prepares a classifier whose head is not fitted yet. Then call `train_model` once."""

    def __init__(
        self,
        model: Model,
        head_class: type[Head],
        splits: dict[Split, Dataset],
        unknowns: Sequence[Source],
        config: TrainConfig,
        options: RuntimeOptions,
        output: RunOutput,
        cache: bool,
    ) -> None:
        self.unknowns, self.config, self.options, self.output, self.cache = unknowns, config, options, output, cache
        self._train, self._val = select_split(splits, "train"), splits.get("val", Dataset([], []))
        labels = _get_class_names(self._train.labels, head_class.min_classes)
        source = open_source_model(model, config, options)
        output.check_model(source, config)
        record = source.training_record
        # The images that a previous fine-tuning trained the backbone on.
        self.inherited = DuplicateIndex.create_empty() if record is None else record.unusable
        self.backbone_name = type(model).__name__ if isinstance(model, nn.Module) else Path(model).name
        classifier, self.inserted_names = create_classifier(source, labels, head_class, config)
        self.classifier = fit_preprocessing(classifier, self._train.sources, options)
        self.store = PixelStore()  # empty without epochs

    def train_model(self) -> Classifier:
        """Train the classifier, continuing from the state of `output` if it has one, and save it there."""
        classifier = self.classifier
        with closing(self.store):
            self.train_set = self._extract_train_set(self._train)
            labels = match_classes(self._val.labels, classifier, None, require_match=False)
            if unmatched := sorted({self._val.labels[index] for index in np.flatnonzero(labels < 0).tolist()}):
                logger.warning("%s in val is not a class in train; those images are skipped", format_names(unmatched))
            self.val_set = self._extract_split(self._val, labels)
            if self.config.epochs:
                return self._fine_tune_backbone()
            classifier = self._fit_frozen()
        self.output.save_model(classifier, self.config)
        return classifier

    @cached_property
    def feature_set(self) -> FeatureSet:
        return self.train_set + self.val_set

    def _fit_frozen(self) -> Classifier:
        """Fit only the head. Images that trained the backbone cannot cross-validate it, so others are held out."""
        if not self._is_inherited(self.train_set).any():
            return self._fit_cross_validated()
        if not isinstance(self.classifier.head, LinearHead):
            raise OptionError("the backbone was fine-tuned on these images; use the linear head, or other images")
        training_set = self._split_rows(self._choose_validation_rows())
        fit_head(self.classifier, training_set.get_train_set(self.config.seed), self.options.progress)
        return self._calibrate_held_out(training_set, is_tuned=False)

    def _fine_tune_backbone(self) -> Classifier:
        """Run the remaining epochs, and save the model."""
        classifier, config, output, state = self.classifier, self.config, self.output, self.output.state
        inputs = compute_input_digests(classifier, self.feature_set)
        run_digest = compute_run_digest(config, inputs)
        if output.is_finished(config, run_digest):
            module = None if config.model else classifier.module
            return output.load_finished_model(module=module, device=classifier.device)
        if state is None or state.progress is None:
            state = CheckpointState(config, inputs, self._choose_validation_rows().tolist())
        output.checkpoint.check_inputs(state, inputs)
        state = msgspec.structs.replace(state, config=config, overwrite=output.overwrite)
        training_set = self._split_rows(torch.tensor(state.validation_rows))
        trainer = Trainer(classifier, training_set, self.options, output.checkpoint, state)
        stop_reason, progress = trainer.fine_tune(self.inserted_names), trainer.progress
        if progress.best_epoch or self._is_inherited(self.feature_set).any():
            classifier = self._calibrate_held_out(training_set, is_tuned=progress.best_epoch > 0)
        else:
            classifier = self._fit_cross_validated()
        validation_count, digest = len(state.validation_rows), None if stop_reason else run_digest
        tuning = FineTuningSummary(config.sampler, validation_count, progress.best_epoch, progress.history, digest)
        assert classifier.summary is not None
        classifier = classifier.replace(summary=msgspec.structs.replace(classifier.summary, tuning=tuning))
        if stop_reason:
            outcome = output.save_stopped_model(classifier, progress.best_epoch)
            raise StoppedError(f"{stop_reason}. {outcome}", classifier)
        output.save_model(classifier, config)
        return classifier

    def _extract_split(self, dataset: Dataset, labels: np.ndarray) -> FeatureSet:
        rows, on_pixels = np.flatnonzero(labels >= 0), self.store.append_pixels if self.config.epochs else None
        sources, labels = [dataset.sources[row] for row in rows.tolist()], labels[rows]
        return extract_features(self.classifier, sources, labels, self.options, cache=self.cache, on_pixels=on_pixels)

    def _extract_train_set(self, train: Dataset) -> FeatureSet:
        names = self.classifier.labels
        indices = {name: index for index, name in enumerate(names)}
        train_set = self._extract_split(train, np.array([indices[label] for label in train.labels]))
        _check_class_sizes(find_rare_classes(train_set.labels, names, _MIN_CLASS_SIZE), "readable images")
        _warn_of_label_conflicts(train, train_set)
        train_set = train_set.with_groups()
        group_counts = count_groups(train_set.labels, train_set.groups)
        if small := [name for name, count in zip(names, group_counts, strict=True) if count < 2]:
            logger.warning("all images of %s are duplicates of one, so their metrics mean nothing", format_names(small))
        return train_set

    def _is_inherited(self, feature_set: FeatureSet) -> Tensor:
        return torch.from_numpy(self.inherited.find_duplicates(feature_set.features.pooled) >= 0)

    def _choose_validation_rows(self) -> Tensor:
        is_inherited, labels = self._is_inherited(self.feature_set), self.classifier.labels
        return choose_validation_rows(self.train_set, self.feature_set, is_inherited, labels, self.config)

    def _split_rows(self, validation_rows: Tensor) -> TrainingSet:
        rows = torch.arange(len(self.train_set))
        return TrainingSet(self.store, self.feature_set, rows[~torch.isin(rows, validation_rows)], validation_rows)

    def _fit_cross_validated(self) -> Classifier:
        """Fit the head on all training images, and measure it by cross-validation."""
        classifier, val_set = self.classifier, self.val_set
        train_set = self.train_set.with_folds(self.config.seed)
        result = fit_head(classifier, train_set, self.options.progress)
        record = replace(TrainingRecord.from_feature_set(train_set, result.fold_heads), inherited=self.inherited)
        summary = self._create_summary(result.description, train_set, result.predictions)
        if len(val_set):
            warn_of_training_samples(int(record.is_training_sample(val_set.features.pooled).sum()), "val")
            accuracy = compute_accuracy(classifier.apply_head(val_set.features).logits.argmax(1), val_set.labels)
            summary = msgspec.structs.replace(summary, validation_accuracy=accuracy)
        classifier = classifier.replace(training_record=record, summary=summary)
        return self._add_detector(classifier, train_set, output=result.output)

    def _calibrate_held_out(self, training_set: TrainingSet, *, is_tuned: bool) -> Classifier:
        """Set the temperature and the threshold, and measure the model, on the validation rows."""
        classifier, rows = self.classifier, torch.cat([training_set.train_rows, training_set.validation_rows])
        used_set = self.feature_set[rows]
        if is_tuned:
            used_set = replace(used_set, features=training_set.extract_features(classifier, rows, self.options))
        is_training_sample = torch.arange(len(rows)) < len(training_set.train_rows)
        validation_set = used_set[~is_training_sample]
        logits = classifier.apply_head(validation_set.features).logits
        inverse_temperature = float(fit_inverse_temperature(logits, validation_set.labels))
        cast(LinearHead, classifier.head).scale_logits(inverse_temperature)
        record = TrainingRecord.from_feature_set(used_set[is_training_sample], None)
        if not is_tuned:  # otherwise the features have changed, and the inherited embeddings match nothing
            record = replace(record, inherited=self.inherited)
        description = "fine-tuned" if is_tuned else "linear discriminant"
        summary = self._create_summary(description, validation_set, logits.argmax(1))
        summary = msgspec.structs.replace(summary, held_out=len(validation_set))
        classifier = classifier.replace(training_record=record, summary=summary)
        return self._add_detector(classifier, used_set, is_training_sample=is_training_sample)

    def _create_summary(self, head: str, evaluated_set: FeatureSet, predictions: Tensor) -> TrainingSummary:
        """`predictions` are for `evaluated_set`, from weights that were not fitted on it."""
        per_class = compute_class_metrics(evaluated_set.labels.numpy(), predictions.numpy(), self.classifier.labels)
        accuracy = compute_accuracy(predictions, evaluated_set.labels)
        return TrainingSummary(
            backbone=self.backbone_name,
            head=head,
            pictures=len(self.train_set),
            distinct=self.train_set.group_count,
            reused=int(self.train_set.is_cached.sum()),
            accuracy=accuracy,
            accuracy_interval=wilson_interval(accuracy, evaluated_set.group_count),
            balanced_accuracy=compute_balanced_accuracy(per_class),
            per_class=per_class,
            validation_accuracy=None,
        )

    def _add_detector(self, classifier: Classifier, feature_set: FeatureSet, **arguments: Any) -> Classifier:
        labels, options, config = [-1] * len(self.unknowns), self.options, get_calibration_config(self.config)
        unknowns = extract_features(classifier, self.unknowns, labels, options, cache=self.cache).features
        return add_detector(classifier, feature_set, config, options.progress, unknowns=unknowns, **arguments)


def _get_class_names(labels: Sequence[str], min_classes: int) -> list[str]:
    """Return the sorted distinct `labels`, after checking that there are enough classes and images."""
    counts = Counter(labels)
    names = sorted(counts)
    if len(names) < min_classes:
        raise DatasetError(f"there is only one class, {names[0]!r}; add images of at least one other class")
    spelling_counts = Counter(map(fold_name, names))
    if similar := [name for name in names if spelling_counts[fold_name(name)] > 1]:
        logger.warning("%s count as different classes; if they are one, spell them alike", format_names(similar))
    _check_class_sizes([name for name in names if counts[name] < _MIN_CLASS_SIZE], "images")
    return names


def _check_class_sizes(small: list[str], noun: str) -> None:
    if small:
        raise DatasetError(
            f"too few {noun} of {format_names(small)}: a class needs at least {_MIN_CLASS_SIZE}, "
            "and does well from 5; add images or remove the class"
        )


def _warn_of_label_conflicts(dataset: Dataset, feature_set: FeatureSet) -> None:
    paths: defaultdict[bytes, dict[str, str]] = defaultdict(dict)  # by digest and label
    for index, digest in zip(feature_set.indices.tolist(), feature_set.digests.numpy(), strict=True):
        paths[digest.tobytes()][dataset.labels[index]] = get_source_path(dataset.sources[index]) or f"image {index}"
    if conflicts := [" = ".join(by_label.values()) for by_label in paths.values() if len(by_label) > 1]:
        logger.warning("the same image is in two classes; keep it in one: %s", format_names(conflicts, 3))
