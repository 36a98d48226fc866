"""Batch norms during fine-tuning: their mode, their initial statistics, and statistics across processes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seewhy.models.classifier import Classifier
from seewhy.utils.distributed import all_reduce_sum

# Some models' own momentum is so small that their statistics would lag for the whole of a short run.
_MOMENTUM = 0.1


def list_batch_norms(module: nn.Module) -> list[Any]:
    """Subclasses such as timm's BatchNormAct2d count too."""
    norm_types = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return [layer for layer in module.modules() if isinstance(layer, norm_types)]


def set_training_mode(module: nn.Module, min_momentum: float = 0) -> None:
    module.train()
    for norm in list_batch_norms(module):
        norm.training, norm.momentum = not _is_frozen(norm), max(_MOMENTUM, min_momentum)


def recenter_batch_norms(classifier: Classifier, batches: Iterable[Tensor]) -> None:
    """Give each trainable norm the statistics of `batches`, and the scale and shift that undo the change.

    In training mode a norm uses its batch's statistics. If those differ from the pretraining data's, that alone
    shifts every feature, and the fitted head no longer fits.
    """
    norms = [
        norm for norm in list_batch_norms(classifier.module) if norm.running_mean is not None and not _is_frozen(norm)
    ]
    if not norms:
        return
    moments: defaultdict[Any, Any] = defaultdict(int)

    def add_moments(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        offsets = inputs[0].float().movedim(1, -1).flatten(0, -2) - norm.running_mean
        count = torch.full_like(norm.running_mean, len(offsets))
        moments[norm] += torch.stack([count, offsets.sum(0), offsets.square_().sum(0)])

    with ExitStack() as hooks, classifier.inference_mode():
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(add_moments))
        for images in batches:
            classifier.network(images)
        for norm, (count, sums, squares) in moments.items():
            shift = sums / count
            variance = (squares / count - shift.square()).clamp(min=0)
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias += gain * shift
            norm.weight.copy_(gain * (variance + norm.eps).sqrt())
            norm.running_mean += shift
            norm.running_var.copy_(variance)


class SynchronizedBatchNorm(TorchFunctionMode):
    """Computes batch statistics over all processes, so that several train as one would.

    PyTorch's SyncBatchNorm needs a GPU, and converting to it would change the model that is saved.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    values = input.float().movedim(1, -1)
    axes = list(range(values.ndim - 1))
    sums = all_reduce_sum(F.pad(values.sum(axes), (0, 1), value=values.shape[:-1].numel()))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centered = values - mean
    variance = all_reduce_sum(centered.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    output = centered * ((variance + eps).rsqrt() * (1 if weight is None else weight))
    return (output if bias is None else output + bias).movedim(-1, 1).to(input.dtype)


def _is_frozen(norm: Any) -> bool:
    """A norm whose scale is not trained, or that has none, also keeps its statistics."""
    return norm.running_mean is not None and not (norm.affine and norm.weight.requires_grad)
