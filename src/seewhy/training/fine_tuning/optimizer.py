"""The trained parameters of fine-tuning, their learning rates, the loss and the gradient updates."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.models.backbone import Backbone, is_timm
from seewhy.models.classifier import Classifier
from seewhy.models.network import Network
from seewhy.models.runtime import use_fast_kernels
from seewhy.schemas import TrainConfig
from seewhy.training.fine_tuning.augmentation import augment_images, sample_augmentation
from seewhy.training.fine_tuning.batch_norms import SynchronizedBatchNorm, list_batch_norms, set_training_mode
from seewhy.training.fine_tuning.dataset import TrainingSet
from seewhy.utils.distributed import all_gather, get_rank, get_world_size

_LABEL_SMOOTHING = 0.1
_MAX_GRADIENT_NORM = 1.0


class LearningRates(NamedTuple):
    """The peak learning rates of the first block and of the last."""

    first: float
    last: float


# By whether the model has batch norm, whose scale invariance allows far larger steps.
_PRETRAINED_RATES = {True: LearningRates(1e-3, 1e-3), False: LearningRates(1e-5, 1e-4)}
_SCRATCH_RATES = {True: LearningRates(2e-3, 2e-3), False: LearningRates(5e-4, 5e-4)}
# The rate that suits supervised transformers degrades DINO's self-supervised features.
_DINO_RATES = LearningRates(2e-6, 2e-5)
# The rates are for this batch size, and grow with its square root.
_REFERENCE_BATCH_SIZE = 16
_MIN_INSERTED_RATE = 1e-3  # inserted layers have no pretrained weights to preserve
_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.15


def choose_learning_rates(module: nn.Module, config: TrainConfig, batch_size: int) -> LearningRates:
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules()) or "lcn" in config.insert
    default = (_SCRATCH_RATES if config.scratch else _PRETRAINED_RATES)[has_batch_norm]
    if not config.scratch and "dino" in getattr(module, "pretrained_cfg", {}).get("architecture", ""):
        default = _DINO_RATES
    last = config.lr or default.last * math.sqrt(batch_size / _REFERENCE_BATCH_SIZE)
    return LearningRates(last * default.first / default.last, last)


@contextmanager
def unfreeze_parameters(
    backbone: Backbone, config: TrainConfig, inserted_names: Collection[str], peak: LearningRates
) -> Iterator[list[dict[str, Any]]]:
    """Yield the optimizer's parameter groups, each with its `peak_lr`, while only their parameters require grad."""
    parameters = dict(backbone.module.named_parameters())
    head_names = {name for name in parameters if name.rpartition(".")[0] in backbone.output_layers.names}
    blocks = _assign_blocks(backbone.module, head_names | set(inserted_names))
    block_count = max(blocks.values(), default=0) + 1
    rates = dict.fromkeys(head_names, peak.last)
    rates |= dict.fromkeys(inserted_names, config.lr or max(peak.last, _MIN_INSERTED_RATE))
    for name, block in blocks.items():
        if config.unfreeze is None or block >= block_count - config.unfreeze:
            rates[name] = peak.first * (peak.last / peak.first) ** ((block + 1) / block_count)
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        if name in rates and parameter.is_floating_point():
            has_decay = parameter.ndim > 1 and "." in name  # not norms, biases, tokens or position embeddings
            groups.setdefault((rates[name], _WEIGHT_DECAY * has_decay), []).append(parameter)
    original_flags = {name: parameter.requires_grad for name, parameter in parameters.items()}
    original_momenta = {norm: norm.momentum for norm in list_batch_norms(backbone)}
    try:
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in rates and parameter.is_floating_point())
        yield [{"params": group, "peak_lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    finally:
        for name, parameter in parameters.items():
            parameter.requires_grad_(original_flags[name]).grad = None
        for norm, momentum in original_momenta.items():
            norm.momentum = momentum


def _assign_blocks(module: Any, excluded: Collection[str]) -> dict[str, int]:
    """Return each parameter's block, counted from the input. A norm on its own joins the block before it.

    timm's `param_groups_layer_decay` would count such norms as blocks, and put all of a custom module into one.
    """
    if is_timm(module) and hasattr(module, "group_matcher"):
        by_layer = timm.models.group_parameters(module, module.group_matcher(coarse=False))
        groups = [by_layer[key] for key in sorted(by_layer)]
    else:
        groups = [[name for name, _ in module.named_parameters(recurse=False)], *_iter_child_parameters(module, "")]
    ndims = {name: parameter.ndim for name, parameter in module.named_parameters()}
    blocks: dict[str, int] = {}
    index = -1
    for group in groups:
        names = [name for name in group if name in ndims and name not in excluded]
        index += any(ndims[name] > 1 for name in names)
        blocks |= dict.fromkeys(names, max(index, 0))
    return blocks


def _iter_child_parameters(module: nn.Module, prefix: str) -> Iterator[list[str]]:
    """Yield the parameter names of each child, descending into containers and into children that hold them."""
    containers = (nn.Sequential, nn.ModuleList)
    for name, child in module.named_children():
        holds_container = any(isinstance(descendant, containers) for descendant in child.modules())
        descends = isinstance(child, containers) or (holds_container and not isinstance(module, containers))
        yield [parameter_name for parameter_name, _ in child.named_parameters(prefix + name, recurse=not descends)]
        if descends:
            yield from _iter_child_parameters(child, f"{prefix}{name}.")


class _LogitAdjustedLoss(nn.Module):
    """Adds the log class priors to the logits, so that the model itself treats all classes as equally likely."""

    priors: Tensor

    def __init__(self, network: Network, priors: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("priors", priors)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's training loss, its plain cross-entropy and its pooled features."""
        features = self.network.backbone(images)
        logits = self.network.head(features).logits
        # Smoothing toward a uniform distribution would favor the small classes once the priors are removed.
        one_hot = F.one_hot(labels, len(self.priors))
        targets = (1 - _LABEL_SMOOTHING) * one_hot + _LABEL_SMOOTHING * self.priors
        losses = F.cross_entropy(logits + self.priors.log(), targets, reduction="none")
        for layer in self.network.modules():
            if callable(extra_loss := getattr(layer, "extra_loss", None)):
                losses = losses + extra_loss(labels, self.network.backbone.output_layers.layers[0])
        return losses, F.cross_entropy(logits.detach(), labels, reduction="none"), features.pooled.detach()


class Optimizer:
    """AdamW over a `TrainingSet`. Each process takes a shard of every batch, so their number does not matter."""

    def __init__(
        self,
        classifier: Classifier,
        training_set: TrainingSet,
        config: TrainConfig,
        parameter_groups: list[dict[str, Any]],
        accelerator: Any,
    ) -> None:
        self._classifier, self._training_set, self._config = classifier, training_set, config
        self._accelerator = accelerator
        self._parameters = [parameter for group in parameter_groups for parameter in group["params"]]
        self._adamw = torch.optim.AdamW(parameter_groups, fused=classifier.device.type in ("cpu", "cuda"))
        labels = training_set.feature_set.labels[training_set.train_rows]
        counts = labels.bincount(minlength=len(classifier.labels))
        loss = _LogitAdjustedLoss(classifier.network, (counts / counts.sum()).to(classifier.device))
        self._loss, self._optimizer = accelerator.prepare(loss, self._adamw)

    def run_steps(
        self, batches: Sequence[Tensor], epoch: int, sample_count: int, epoch_size: int, *, with_features: bool
    ) -> list[Tensor]:
        """Make one update for each batch of indices into `train_rows`, starting `sample_count` into an epoch.

        Returns:
            The sorted indices of all processes, their losses and, `with_features`, their features.
        """
        config, results = self._config, []
        set_training_mode(self._classifier.network)
        for batch in batches:
            if config.scratch and epoch == 0:  # average out the meaningless initial statistics
                set_training_mode(self._classifier.network, len(batch) / (sample_count + len(batch)))
            run_fraction = (epoch + (sample_count + len(batch) / 2) / epoch_size) / config.epochs
            # A linear warmup times a cosine decay.
            factor = min(run_fraction / _WARMUP_FRACTION, 1) * (1 + math.cos(math.pi * run_fraction)) / 2
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
            # Seeding each update leaves no random state for the checkpoint to store.
            rng = np.random.default_rng([config.seed, epoch, sample_count, 1])
            results.append(self._run_step(batch, rng)[: 3 if with_features else 2])
            sample_count += len(batch)
        shards = all_gather([torch.cat(column).cpu().numpy() for column in zip(*results, strict=True)])
        columns = [torch.from_numpy(np.concatenate(column)) for column in zip(*shards, strict=True)]
        return [column[columns[0].argsort()] for column in columns]

    def get_state(self) -> dict[str, Tensor]:
        state = self._adamw.state_dict()["state"]
        return {f"{index}.{key}": value for index, values in state.items() for key, value in values.items()}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        state_dict = self._adamw.state_dict()
        for name, value in tensors.items():
            index, _, key = name.partition(".")
            # The fused kernel pairs a parameter with its moments in memory order, so their layouts must match.
            restored = value if key == "step" else torch.empty_like(self._parameters[int(index)]).copy_(value)
            state_dict["state"].setdefault(int(index), {})[key] = restored
        self._adamw.load_state_dict(state_dict)

    def clear_state(self) -> None:
        self._adamw.state.clear()

    def _run_step(self, batch: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        rank, world_size, config = get_rank(), get_world_size(), self._config
        indices = batch[rank::world_size]
        augmentation = sample_augmentation(len(batch), rng)[rank::world_size]
        torch.manual_seed(int(rng.integers(2**62)) + rank)
        rows, device = self._training_set.train_rows[indices], self._classifier.device
        images = self._training_set.load_images(self._classifier, rows)
        images = augment_images(images, augmentation, config.augment, config.hflip)
        labels = self._training_set.feature_set.labels[rows].to(device)
        with use_fast_kernels(device, amp=False), SynchronizedBatchNorm() if world_size > 1 else nullcontext():
            losses, plain_losses, features = self._loss(images, labels)
        # The processes' gradients are averaged, hence the factor `world_size`.
        self._accelerator.backward(losses.sum() * (world_size / len(batch)))
        self._accelerator.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return indices, plain_losses, features
