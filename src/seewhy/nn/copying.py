"""Deep copies of a caller's model."""

import copy
from typing import Any

from torch import Tensor, nn


def copy_model[Model: nn.Module](model: Model, memo: dict[int, Any] | None = None) -> Model:
    """`copy.deepcopy` that also accepts non-leaf tensor attributes, such as the weights of pruned modules."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    memo = {} if memo is None else memo
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)
