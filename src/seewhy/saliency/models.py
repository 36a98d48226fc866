"""Calling a user's model, and reading class scores, probabilities and gradients from its output."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from seewhy.errors import NonFiniteError
from seewhy.saliency.arguments import Targets, check_targets, resolve_batch_size, resolve_targets
from seewhy.utils.modules import eval_mode, move_to_model

type Model = Callable[[Tensor], Any]
type Output = Literal["auto", "logits", "probabilities"]

_SATURATING_NODES = {"SoftmaxBackward0", "LogSoftmaxBackward0", "SigmoidBackward0"}
_needs_contiguous: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Warnings skip frames in these files, so that they name the caller's line.
_INTERNAL_PREFIXES = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.splitext(contextlib.__file__)[0]


def compute_scores(model: Model, images: Tensor) -> Tensor:
    """Return the (N, K) class scores of `model` for a copy of `images`, which the model may overwrite."""
    scores = read_scores(_call_model(model, images), len(images))
    if not scores.detach().amax(1).isfinite().all():  # a masked class may have a logit of -inf
        raise NonFiniteError("the model returned NaN or infinity; check the images, or run it in float32")
    return scores


def _call_model(model: Model, images: Tensor) -> Any:
    # Channels-last speeds up CPU convolutions by a third, but fails if the model calls `view` on feature maps.
    if isinstance(model, nn.Module) and images.is_cpu and model not in _needs_contiguous:
        try:
            return model(images.clone(memory_format=torch.channels_last))
        except RuntimeError as error:
            if "contiguous" not in str(error):
                raise
            _needs_contiguous.add(model)
    return model(images.clone(memory_format=torch.contiguous_format))


def read_scores(output: Any, num_images: int) -> Tensor:
    """Return the (N, K) class scores in a model's `output`."""
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, list | tuple) and len(output) == 1:  # as from an ONNX Runtime session
        output = output[0]
    if isinstance(output, np.ndarray):
        output = torch.tensor(output)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the model returned a {type(output).__name__}; it must return one tensor or array of "
            "class scores, or an object with .logits"
        )
    if output.shape[:1] != (num_images,) or any(length != 1 for length in output.shape[2:]):
        raise ValueError(
            f"the model returned shape {tuple(output.shape)} for {num_images} image(s); "
            f"it must return class scores of shape ({num_images}, K)"
        )
    return output if output.ndim == 2 else output.reshape(num_images, -1)


def compute_gradients(scores: Tensor, weights: Tensor, inputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Return the gradient of `(weights * logits).sum()` for each input, or None where it is not connected.

    The logits are the (N, K) `scores` before a final softmax or sigmoid, whose gradient saturates.
    """
    logits: Any = scores
    if scores.grad_fn is not None and scores.grad_fn.name() in _SATURATING_NODES:
        node, input_index = scores.grad_fn.next_functions[0]
        logits = scores if node is None else GradientEdge(node, input_index)
    return torch.autograd.grad([logits], inputs, [weights.to(scores)], retain_graph=True, allow_unused=True)


def _is_in_unit_range(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-6)).all())


def _is_distribution(scores: Tensor) -> bool:
    # The tolerance allows for a softmax in bfloat16.
    return scores.shape[1] > 1 and _is_in_unit_range(scores) and bool((scores.sum(1) - 1).abs().max() < 0.01)


class BlackBox:
    """A model that is only called. Probabilities are float64 on the CPU, so that those near 1 stay distinct."""

    def __init__(self, model: Model, images: Tensor, targets: Targets, output: Output, batch_size: int | None) -> None:
        if output not in get_args(Output.__value__):
            raise ValueError(f"output is {output!r}; choose from {', '.join(get_args(Output.__value__))}")
        targets = check_targets(targets, len(images))
        first_image = move_to_model(images[:1], model)
        self.model, self.device, self.dtype = model, first_image.device, first_image.dtype
        self.batch_size = resolve_batch_size(batch_size, first_image)
        self.all_in_unit_range = True
        scores = torch.cat([self._compute_scores(batch) for batch in images.split(self.batch_size)])
        self.returns_probabilities = output == "probabilities"
        if output == "auto" and _is_distribution(scores):
            # Logits may sum to 1 by chance, but hardly on a perturbed image too.
            self.returns_probabilities = _is_distribution(self._compute_scores(first_image * 0.6 + 0.1))
        self.unperturbed_probabilities = self._to_probabilities(scores)
        self.targets = resolve_targets(targets, self.unperturbed_probabilities)

    def predict(self, make_batch: Callable[[slice], Tensor], count: int, targets: Tensor) -> Tensor:
        """Return the (count, T) probabilities of `targets` in the images that `make_batch` builds on demand."""
        probabilities = torch.empty(count, targets.numel(), dtype=torch.float64)
        for start in range(0, count, self.batch_size):
            rows = slice(start, min(start + self.batch_size, count))
            scores = self._compute_scores(make_batch(rows))
            probabilities[rows] = self._to_probabilities(scores)[:, targets.flatten()]
        return probabilities

    def _compute_scores(self, images: Tensor) -> Tensor:
        scores = compute_scores(self.model, images.to(self.device, self.dtype)).detach().cpu().double()
        self.all_in_unit_range = self.all_in_unit_range and _is_in_unit_range(scores)
        return scores

    def _to_probabilities(self, scores: Tensor) -> Tensor:
        if not self.returns_probabilities:
            return scores.softmax(1) if scores.shape[1] > 1 else scores.sigmoid()
        if not _is_in_unit_range(scores):
            raise ValueError(
                f"the model's scores were read as probabilities but range from {scores.min():.3g} to "
                f"{scores.max():.3g}; pass output='logits'"
            )
        return scores.clamp(max=1)


@contextlib.contextmanager
def open_black_box(
    model: Model, images: Tensor, targets: Targets, output: Output, batch_size: int | None
) -> Iterator[BlackBox]:
    """Yield a `BlackBox` of `model`, in evaluation mode and without gradients."""
    with eval_mode(model), torch.no_grad():
        yield (black_box := BlackBox(model, images, targets, output, batch_size))
    if output == "auto" and black_box.all_in_unit_range and not black_box.returns_probabilities:
        warnings.warn(
            "every score of the model was between 0 and 1, as after a sigmoid, and was read as a logit; "
            "pass output='probabilities' or output='logits'",
            skip_file_prefixes=_INTERNAL_PREFIXES,
        )
