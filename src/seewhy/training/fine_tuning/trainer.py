"""The fine-tuning loop: its initialization, epochs, validation, choice of the best epoch and checkpoints."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from seewhy import pacing
from seewhy.errors import DatasetError, OutOfMemoryError
from seewhy.models.backbone import is_timm
from seewhy.models.classifier import Classifier
from seewhy.models.features import FeatureSet
from seewhy.models.heads import LinearHead
from seewhy.models.heads.discriminant import cross_validate, fit_inverse_temperature
from seewhy.models.runtime import is_out_of_memory
from seewhy.options import RuntimeOptions
from seewhy.schemas import CheckpointState, EpochMetrics, TrainConfig, TrainingProgress
from seewhy.training.fine_tuning.batch_norms import recenter_batch_norms
from seewhy.training.fine_tuning.checkpoint import Checkpoint
from seewhy.training.fine_tuning.dataset import TrainingSet
from seewhy.training.fine_tuning.optimizer import Optimizer, choose_learning_rates, unfreeze_parameters
from seewhy.training.fitting import compute_accuracy, fit_head
from seewhy.utils.distributed import all_gather, create_accelerator, get_world_size
from seewhy.utils.modules import eval_mode
from seewhy.utils.progress import track_progress

# The fitted head is confident on its own training images, which would leave no gradient unless it is scaled down.
_INITIAL_LOGIT_SCALE = 0.3
# With less shrinkage, the head relies on low-variance directions that the first update destroys.
_INITIAL_SHRINKAGE = 0.5
_RECENTERING_SAMPLE_SIZE = 96
_BATCH_SIZE = 16
# An accelerator needs larger batches, which only a large dataset can afford.
_ACCELERATOR_BATCH_SIZE, _LARGE_DATASET_SIZE = 64, 4000
# Losses are fetched and checked once in this many updates, since each fetch stalls an accelerator.
_SYNC_INTERVAL = 10
_CHECKPOINT_INTERVAL_SECONDS = 300.0

logger = logging.getLogger(__name__)


class _DivergedError(ArithmeticError):
    """The weights or the outputs hold NaN or infinity."""


class Trainer:
    """Fine-tunes `classifier` in place. Constructing it fits the head. A `state` with progress is resumed."""

    def __init__(
        self,
        classifier: Classifier,
        training_set: TrainingSet,
        options: RuntimeOptions,
        checkpoint: Checkpoint,
        state: CheckpointState,
    ) -> None:
        self._classifier, self._training_set, self._options = classifier, training_set, options
        self._checkpoint, self._config, self._is_resumed = checkpoint, state.config, state.progress is not None
        self._train_set = train_set = training_set.get_train_set(state.config.seed)
        if (world_size := get_world_size()) > 1 and len(train_set) < 4 * world_size:
            raise DatasetError(f"{len(train_set)} images are too few for {world_size} processes; start fewer")
        held_out_logits = fit_head(classifier, train_set, options.progress).output.logits
        checkpoint.save(state)  # so that the options are remembered from the start
        self.progress = state.progress or self._evaluate_frozen()
        self._state = msgspec.structs.replace(state, progress=self.progress)
        losses = F.cross_entropy(held_out_logits, train_set.labels, reduction="none")
        self._sampler, self._order = create_sampler(state.config, train_set, losses), torch.empty(0, dtype=torch.long)

    def fine_tune(self, inserted_names: Collection[str]) -> str | None:
        """Leave the classifier with the best epoch's weights. If the run stops early, return the reason and remedy."""
        classifier, config, amp, history = self._classifier, self._config, self._options.amp, self.progress.history
        batch_size = self._options.batch_size or _choose_batch_size(classifier, len(self._train_set))
        rates = choose_learning_rates(classifier.module, config, batch_size)
        stop_reason = None
        with (
            _prepare_module(classifier),
            unfreeze_parameters(classifier.backbone, config, inserted_names, rates) as groups,
            create_accelerator(classifier.device, amp=amp, static_graph=is_timm(classifier.module)) as accelerator,
        ):
            self._optimizer = Optimizer(classifier, self._training_set, config, groups, accelerator)
            self._best_weights = self._copy_weights()  # of epoch 0, the frozen backbone
            self._saved_at = self._timed_at = time.monotonic()
            try:
                if self._is_resumed:
                    self._load_checkpoint()
                else:
                    self._initialize_weights()
                self._run_epochs(batch_size)
            except _DivergedError:
                remedy = f"a smaller --lr, such as {min(rates.last / 10, 1e-3):.0e}{', or --no-amp' * amp}"
                stop_reason = f"the loss became NaN in epoch {len(history)}; try {remedy}"
            except (RuntimeError, MemoryError, OutOfMemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                remedy = f"a --batch-size below {batch_size}, or a smaller model or --img-size"
                stop_reason = f"out of memory in epoch {len(history)}; try {remedy}"
                if get_world_size() > 1:  # the other processes are waiting for this one's gradients
                    raise OutOfMemoryError(f"{stop_reason}, and continue with --resume") from error
            self._optimizer.clear_state()
            classifier.module.load_state_dict(self._best_weights, strict=False)
        del self._optimizer, self._best_weights  # calibration needs the memory
        return stop_reason

    def _evaluate_frozen(self) -> TrainingProgress:
        """Return the progress of a new run, whose epoch 0 is the frozen backbone under its fitted head."""
        validation_set = self._training_set.feature_set[self._training_set.validation_rows]
        logits = self._classifier.apply_head(validation_set.features).logits
        accuracy, loss = compute_validation_metrics(logits, validation_set.labels)
        return TrainingProgress([EpochMetrics(0, 0, 0, 0.0, None, loss, accuracy)])

    def _initialize_weights(self) -> None:
        """Start from a model that predicts as the frozen one does, and that tolerates updates."""
        classifier, training_set, train_set = self._classifier, self._training_set, self._train_set
        if self._config.scratch:
            cast(LinearHead, classifier.head).scale_logits(0)
            return
        features, labels = train_set.features.pooled, train_set.labels
        fold_heads, _ = cross_validate(features, labels, train_set.get_folds(), shrinkages=[_INITIAL_SHRINKAGE])
        layer = fold_heads.config.fit_layer(features, labels)
        weight, bias = layer.weight * _INITIAL_LOGIT_SCALE, layer.bias * _INITIAL_LOGIT_SCALE
        classifier.backbone.output_layers.set_parameters(weight, bias)
        order = torch.randperm(len(train_set), generator=torch.Generator().manual_seed(self._config.seed))
        batch_size = self._options.get_batch_size(classifier.device.type, classifier.preprocessing)
        batches = training_set.train_rows[order[:_RECENTERING_SAMPLE_SIZE]].split(batch_size)
        recenter_batch_norms(classifier, (training_set.load_images(classifier, rows) for rows in batches))

    def _load_checkpoint(self) -> None:
        read_tensors = self._checkpoint.read_tensors
        weights, moments, sampler_state = map(read_tensors, ("weights", "optimizer", "sampler"))
        try:
            self._classifier.module.load_state_dict(weights, strict=False)
            self._optimizer.load_state(moments)
            self._sampler.load_state_dict(sampler_state)
            self._order = sampler_state["order"]
        except (RuntimeError, LookupError, ValueError) as error:  # the tensors are of another run
            raise self._checkpoint.create_damage_error(error) from error
        progress, config, history = self.progress, self._config, self.progress.history
        # `keep` may have changed. Only epoch 0, the kept epoch and the current weights are available.
        if config.keep != "last" and not is_better(history[progress.best_epoch], history[0], history[0]):
            progress.best_epoch = 0
        if config.keep == "last" and not progress.sample_count and progress.best_epoch < len(history) - 1:
            self._keep_last_epoch()
        elif progress.best_epoch:
            self._best_weights = read_tensors("best")
        logger.info("Resuming with epoch %d.", min(len(history), config.epochs))

    def _run_epochs(self, batch_size: int) -> None:
        progress, epoch_count = self.progress, self._config.epochs
        while (epoch := len(progress.history)) <= epoch_count:
            self._sampler.set_epoch(epoch - 1)
            if not progress.sample_count:
                self._order = all_gather(self._sampler.draw())[0]
            description, epoch_size = f"Epoch {epoch} of {epoch_count}", len(self._order)
            with track_progress(description, epoch_size, self._options.progress) as advance:
                advance(progress.sample_count)
                while progress.sample_count < epoch_size:
                    batches = split_batches(self._order[progress.sample_count :], batch_size)
                    advance(self._run_batches(batches, epoch))
                    is_due = all_gather(time.monotonic() - self._saved_at > _CHECKPOINT_INTERVAL_SECONDS)[0]
                    if is_due and progress.sample_count < epoch_size:
                        self._check_weights()
                        self._save_checkpoint()
            self._check_weights()
            self._finish_epoch(epoch)

    def _run_batches(self, batches: tuple[Tensor, ...], epoch: int) -> int:
        progress, with_features = self.progress, isinstance(self._sampler, pacing.Advise)
        indices, losses, *features = self._optimizer.run_steps(
            batches, epoch - 1, progress.sample_count, len(self._order), with_features=with_features
        )
        if not losses.isfinite().all():
            raise _DivergedError
        self._sampler.update(indices, losses, *features)
        progress.update_count += len(batches)
        progress.sample_count += len(indices)
        progress.loss_sum += float(losses.sum())
        return len(indices)

    def _finish_epoch(self, epoch: int) -> None:
        progress, training_set, config = self.progress, self._training_set, self._config
        if epoch < config.epochs and len(indices := self._sampler.overdue()):
            features, logits, labels = self._evaluate_rows(training_set.train_rows[indices])
            self._sampler.update(indices, F.cross_entropy(logits, labels, reduction="none"), features)
        _, logits, labels = self._evaluate_rows(training_set.validation_rows)
        if not logits.isfinite().all():
            raise _DivergedError
        accuracy, loss = all_gather(compute_validation_metrics(logits, labels))[0]
        self._update_seconds()
        train_loss = progress.loss_sum / progress.sample_count
        counts, history = (epoch, progress.update_count, progress.sample_count), progress.history
        history.append(EpochMetrics(*counts, progress.seconds, train_loss, loss, accuracy))
        progress.sample_count, progress.loss_sum = 0, 0.0
        if config.keep == "last" or is_better(history[-1], history[progress.best_epoch], history[0]):
            self._keep_last_epoch()
        else:
            self._save_checkpoint()
        logger.info(
            "Epoch %d of %d: training loss %.3f; validation loss %.3f, accuracy %.1f%%%s",
            *(epoch, config.epochs, train_loss, loss, 100 * accuracy),
            " (kept)" if progress.best_epoch == epoch else "",
        )

    def _keep_last_epoch(self) -> None:
        self._best_weights, self.progress.best_epoch = self._copy_weights(), len(self.progress.history) - 1
        self._save_checkpoint(best=self._best_weights)

    def _evaluate_rows(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the current pooled features, the logits and the labels of `rows`."""
        features = self._training_set.extract_features(self._classifier, rows, self._options)
        logits = self._classifier.apply_head(features).logits
        return features.pooled, logits, self._training_set.feature_set.labels[rows]

    def _get_trained_tensors(self) -> dict[str, Tensor]:
        """Return the buffers and the trainable parameters by name. They are not copies."""
        module = self._classifier.module
        frozen_ids = {id(parameter) for parameter in module.parameters() if not parameter.requires_grad}
        tensors = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        return {name: tensor.detach() for name, tensor in tensors.items() if id(tensor) not in frozen_ids}

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._get_trained_tensors().items()}

    def _update_seconds(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._timed_at
        self._timed_at = now

    def _check_weights(self) -> None:
        sums = [tensor.sum() for tensor in self._get_trained_tensors().values() if tensor.is_floating_point()]
        if not torch.stack(sums).isfinite().all():
            raise _DivergedError

    def _save_checkpoint(self, **other_files: Mapping[str, Tensor]) -> None:
        self._update_seconds()
        weights, moments = self._get_trained_tensors(), self._optimizer.get_state()
        sampler = self._sampler.state_dict() | {"order": self._order}
        self._checkpoint.save(self._state, weights=weights, optimizer=moments, sampler=sampler, **other_files)
        self._saved_at = time.monotonic()


def compute_validation_metrics(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the accuracy, and the class-balanced cross-entropy at the best temperature."""
    losses = F.cross_entropy(logits * fit_inverse_temperature(logits, labels), labels, reduction="none")
    balanced_loss = (losses / labels.bincount()[labels]).sum() / len(labels.unique())
    return compute_accuracy(logits.argmax(1), labels), float(balanced_loss)


def is_better(metrics: EpochMetrics, best: EpochMetrics, initial: EpochMetrics) -> bool:
    """The loss decides, since accuracy on few images is noisy. But accuracy must not fall below epoch 0's."""
    return metrics.val_loss < best.val_loss and metrics.val_accuracy >= initial.val_accuracy


def split_batches(order: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Return the next batches of `order`. An epoch's last ones are equal, so that none is too small for batch norm."""
    min_size = 2 * get_world_size()
    size = max(batch_size, min_size)
    if len(order) >= 2 * _SYNC_INTERVAL * size:
        return order[: _SYNC_INTERVAL * size].split(size)
    return order.tensor_split(max(min(-(-len(order) // size), len(order) // min_size), 1))


def create_sampler(config: TrainConfig, train_set: FeatureSet, losses: Tensor) -> pacing.Uniform:
    """The initial `losses` are cross-validated, so a wrong label shows before the model memorizes it."""
    labels, features, epochs, seed = train_set.labels, train_set.features.pooled, config.epochs, config.seed
    initial_losses = None if config.scratch else losses  # random features do not show what is easy
    match config.sampler:
        case "curriculum":
            return pacing.Curriculum(labels, losses, epochs, seed=seed)
        case "spl":
            return pacing.SelfPaced(labels, epochs, losses=initial_losses, seed=seed)
        case "spld":
            clusters = pacing.ClusterIndex(features, labels, seed=seed).clusters
            return pacing.DiverseSelfPaced(labels, clusters, epochs, losses=initial_losses, seed=seed)
        case "spl-advise":
            sampler = pacing.Advise(labels, epochs, losses=initial_losses, seed=seed)
            sampler.update(range(len(labels)), losses, features)
            return sampler
    return pacing.Uniform(labels, seed=seed)


def _choose_batch_size(classifier: Classifier, image_count: int) -> int:
    if classifier.device.type != "cpu" and image_count >= _LARGE_DATASET_SIZE:
        return _ACCELERATOR_BATCH_SIZE * get_world_size()
    return max(_BATCH_SIZE, 4 * get_world_size())


@contextmanager
def _prepare_module(classifier: Classifier) -> Iterator[None]:
    """Use channels-last weights, which are faster. Afterwards restore the layout, the modes and the random state."""
    device, module = classifier.device, classifier.module
    kernels = [parameter for parameter in module.parameters() if parameter.ndim == 4 and is_timm(module)]

    def set_memory_format(memory_format: torch.memory_format) -> None:
        for kernel in kernels:
            kernel.data = kernel.data.clone(memory_format=memory_format)

    forked_rng = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with forked_rng, eval_mode(classifier.network), torch.enable_grad():
        set_memory_format(torch.channels_last)
        try:
            yield
        finally:
            set_memory_format(torch.contiguous_format)
