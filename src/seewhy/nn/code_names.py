"""The names that appear in a module's forward code: an over-approximation of what it may access."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

ENTRY_POINTS = ("forward", "forward_features", "forward_head")
_CHILD_ITERATORS = {"children", "named_children", "modules", "named_modules", "_modules"}


def _iter_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_names(constant)
        elif isinstance(constant, str):
            yield constant


def collect_forward_names(module: nn.Module) -> set[str]:
    """Return the names and string constants in the forward methods, and in the methods that those refer to."""
    classes = [cls for cls in type(module).__mro__ if cls not in (nn.Module, object)]
    names: set[str] = set()
    pending = list(ENTRY_POINTS)
    while pending:
        method_name = pending.pop()
        for cls in classes:
            method: Any = vars(cls).get(method_name)
            if code := getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None):
                new_names = set(_iter_code_names(code)) - names
                names |= new_names
                pending += new_names
    return names


def iterates_over_children(module: nn.Module) -> bool:
    """Whether `module` may call children that its code does not name."""
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    return is_container or bool(collect_forward_names(module) & _CHILD_ITERATORS)
