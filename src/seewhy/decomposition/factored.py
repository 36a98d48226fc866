"""The layer that replaces a convolution or linear layer."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from seewhy.decomposition.geometry import Geometry
from seewhy.nn.attach import replace_module
from seewhy.nn.copying import copy_model

# The weight and bias of each stage of each branch.
type BranchParameters = list[list[tuple[Tensor, Tensor | None]]]


class Factored(nn.Module):
    """A sum of branches, each a sequence of stages with no nonlinearity between them.

    Args:
        branches: Each stage is a `Conv2d`, `Linear`, `Int8` or nested `Factored`.
        channels_last: Allow a channels-last output for an input in another memory format.
    """

    def __init__(self, branches: Iterable[Iterable[nn.Module]], *, channels_last: bool = False) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(nn.Sequential(*stages) for stages in branches)
        self.channels_last = channels_last

    @classmethod
    def from_parameters(cls, geometries: list[list[Geometry]], parameters: BranchParameters) -> Self:
        return cls(
            [geometry.build_layer(*stage) for geometry, stage in zip(*branch, strict=True)]
            for branch in zip(geometries, parameters, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.branches
        output: Tensor = sum((branch(x) for branch in others), first(x))
        # The stages prefer channels-last, but the surrounding code may call `view` on the output.
        return output if self.channels_last or x.stride(-1) != 1 else output.contiguous()


def copy_with_shared_weights[Model: nn.Module](model: Model) -> Model:
    """Return a copy whose layers can be replaced, but whose parameters are those of `model`."""
    return copy_model(model, {id(parameter): parameter for parameter in model.parameters()})


def replace_layer(layer: Any, replacement: Factored) -> None:
    """Turn `layer` into `replacement` in place, keeping its device, dtype, mode, hooks and inserted layers."""
    replace_module(layer, replacement.to(layer.weight.device, layer.weight.dtype).train(layer.training))


def wrap_layer(layer: Any) -> None:
    """Turn `layer` into a `Factored` whose only stage has the same parameters, not copies."""
    geometry = Geometry.from_layer(layer)
    stage = geometry.build_layer(torch.empty(geometry.weight_shape, device="meta"))
    stage.weight, stage.bias = layer.weight, layer.bias
    replace_layer(layer, Factored([[stage]]))
