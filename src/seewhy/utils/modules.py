"""Running a caller's module without changing it, also while other threads run it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_lock = threading.RLock()
# For each module within an `eval_mode` block: the number of such blocks, and its mode before the first.
_block_counts: Counter[nn.Module] = Counter()
_original_modes: dict[nn.Module, bool] = {}


@contextmanager
def eval_mode(model: object) -> Iterator[None]:
    """Put `model` into evaluation mode. The last overlapping block to exit restores each submodule's mode.

    A `model` that is not a module, such as a function, is left as it is.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    with _lock:
        _block_counts.update(modules)
        for module in modules:
            _original_modes.setdefault(module, module.training)
    try:
        with _lock, suppress(NotImplementedError):  # torch.export fixes the mode and refuses to change it
            if any(module.training for module in modules):
                modules[0].eval()
        yield
    finally:
        with _lock:
            _release_modules(modules)


def _release_modules(modules: list[nn.Module]) -> None:
    _block_counts.subtract(modules)
    modes = {module: _original_modes.pop(module) for module in modules if not _block_counts[module]}
    for module in modes:
        del _block_counts[module]
    for module, mode in modes.items():  # parents come first, so each child's own mode is set last
        # `train` is recursive, and must not reach a submodule that another block is still running.
        if module.training != mode and not any(child in _block_counts for child in module.modules()):
            module.train(mode)
        elif module.training != mode:
            module.training = mode


@dataclass
class _ThreadLocalHook:
    hook: Callable[..., Any] | None
    thread_id: int

    def __call__(self, *arguments: Any) -> Any:
        if self.hook is None or threading.get_ident() != self.thread_id:
            return None
        return self.hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that another thread makes meanwhile gets a hook that does nothing."""
        return _ThreadLocalHook, (None, 0)


@contextmanager
def thread_local_hook(module: nn.Module, hook: Callable[..., Any], *, pre: bool = False) -> Iterator[None]:
    """Register a forward hook, or with `pre` a pre-hook, for the block. Calls from other threads do not reach it."""
    register = module.register_forward_pre_hook if pre else module.register_forward_hook
    with _lock:  # PyTorch numbers hooks with an unguarded counter
        handle = register(_ThreadLocalHook(hook, threading.get_ident()))
    with handle:
        yield


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` itself has a hook other than those of `thread_local_hook`."""
    # PyTorch has no public accessor for hooks, but whatever it names their tables, they map IDs to callables.
    return any(
        isinstance(key, int) and callable(hook) and not isinstance(hook, _ThreadLocalHook)
        for table in list(vars(module).values())
        if isinstance(table, dict)
        for key, hook in list(table.items())  # copies, because other threads add and remove hooks
    )


def move_to_model(images: Tensor, model: object) -> Tensor:
    """Return `images` on the device and in the dtype of the first floating-point parameter of `model`."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    weight = next((parameter for parameter in parameters if parameter.is_floating_point()), None)
    return images if weight is None else images.to(weight.device, weight.dtype)
