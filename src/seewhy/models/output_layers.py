"""Finding, reading and writing the linear layer that produces a module's class scores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.utils.modules import thread_local_hook


class LayerCall(NamedTuple):
    layer: nn.Module
    input: Tensor
    output: Tensor


@contextmanager
def record_calls(layers: Sequence[nn.Module]) -> Iterator[list[LayerCall]]:
    """Yield a list that collects this thread's calls of `layers`, in order."""
    calls: list[LayerCall] = []

    def record_call(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        if inputs:
            calls.append(LayerCall(layer, inputs[0], output))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(thread_local_hook(layer, record_call))
        yield calls


@dataclass(frozen=True)
class OutputLayers:
    """The last linear layer of `module`, the two of a distilled model, or none.

    They are seen as one (K, D) matrix with K >= 2: a single logit z becomes [-z/2, z/2].
    """

    module: nn.Module
    names: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def layers(self) -> list[Any]:
        return [self.module.get_submodule(name) for name in self.names]

    def get_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the float32 (K, D) weight and (K,) bias. Gradients flow to the layers."""
        layers = self.layers
        weights = [layer.weight.flatten(1).float() for layer in layers]
        weight = weights[0] if len(layers) == 1 else torch.cat(weights, dim=1) / len(layers)
        biases = [layer.bias.float() for layer in layers if layer.bias is not None]
        bias = sum(biases, weight.new_zeros(len(weight))) / len(layers)
        return expand_binary_logits(weight.T).T, expand_binary_logits(bias[None])[0]

    @torch.no_grad()
    def set_parameters(self, weight: Tensor, bias: Tensor) -> None:
        layers = self.layers
        for layer, columns in zip(layers, weight.split([layer.weight.shape[1] for layer in layers], 1), strict=True):
            layer.weight.copy_(columns.reshape(layer.weight.shape) * len(layers))
            layer.bias.copy_(bias)

    def read_inputs(self, calls: Sequence[LayerCall]) -> Tensor:
        """Return the (N, D) input of the layers in their last `calls`."""
        inputs = {call.layer: call.input for call in calls}
        return torch.cat([_pool_positions(layer, inputs[layer]) for layer in self.layers], dim=1)


def is_linear(module: nn.Module) -> bool:
    is_pointwise = isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1) and module.groups == 1
    return is_pointwise or isinstance(module, nn.Linear)


def find_output_layers(module: nn.Module, calls: Sequence[LayerCall], scores: Tensor) -> OutputLayers:
    """Return the layers whose `calls` on one image reproduce its (1, K) `scores`, up to a softmax or sigmoid."""
    names = {submodule: name for name, submodule in module.named_modules()}
    for count in (2, 1):  # two equal heads would also pass for one
        last_calls = calls[-count:]
        if len(last_calls) < count or any(len(call.output) != 1 for call in last_calls):
            continue
        outputs = [_apply_pooled(call.layer, call.input) for call in last_calls]
        if any(output.shape != scores.shape for output in outputs):
            continue
        logits = torch.stack(outputs).mean(0)
        # A GPU may convolve float32 at the precision of TF32.
        tolerance = 1e-4 if last_calls[0].output.dtype == torch.float32 and scores.is_cpu else 3e-2
        candidates = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
        if any((candidate - scores).abs().max() <= tolerance * scores.abs().max() for candidate in candidates):
            return OutputLayers(module, tuple(names[call.layer] for call in last_calls))
    return OutputLayers(module, ())


def expand_binary_logits(logits: Tensor) -> Tensor:
    return torch.cat([-logits, logits], dim=1) / 2 if logits.shape[1] == 1 else logits


def _pool_positions(layer: nn.Module, values: Tensor) -> Tensor:
    """Average a linear layer's input over any spatial positions, which commutes with the layer."""
    values = values.float() if isinstance(layer, nn.Conv2d) else values.float().movedim(-1, 1)
    return values.flatten(2).mean(2) if values.ndim > 2 else values


def _apply_pooled(layer: Any, values: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(_pool_positions(layer, values), layer.weight.flatten(1).float(), bias)
