"""In-place edits of a model that preserve its module paths and state dict keys.

A layer that follows a host module is stored inside the host, under `inserted`. A `Sequential` host runs the new
child itself; any other host gets a forward hook. The storage paths are part of the saved format.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from .code_names import iterates_over_children
from .torch_internals import get_hook_tables

AFTER, BEFORE = "inserted", "inserted_before"


def is_plain_sequential(module: nn.Module) -> bool:
    """Whether `module` does nothing but apply its children in order."""
    is_sequential = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return is_sequential and "forward" not in vars(module)


def _run_after(path: str, host: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return host.get_submodule(path)(output)


def _run_before(path: str, host: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (host.get_submodule(path)(args[0]), *args[1:])


def _is_attachment_hook(hook: object) -> bool:
    return getattr(hook, "func", None) in (_run_after, _run_before)


def _find_storage_path(host: nn.Module, position: str) -> str:
    """Return the path, relative to `host`, of the `Sequential` that stores its attached layers.

    A host that iterates over its children, such as a DenseNet block, would run a new child. A descendant stores it.
    """
    names = []
    while iterates_over_children(host) and (children := list(host.named_children())):
        # An empty container is the last choice, because it would run the new child too.
        name, host = min(children, key=lambda item: iterates_over_children(item[1]) and not list(item[1].children()))
        names.append(name)
    return ".".join([*names, f"{position}_{len(names)}_up" if names else position])


def attach_layer(host: nn.Module, name: str, layer: nn.Module, position: str = AFTER) -> None:
    """Apply `layer` to the output of `host`, or with `position=BEFORE` to its input."""
    while position == BEFORE and is_plain_sequential(host) and list(host.children()):
        host = next(host.children())
    needs_hook = not is_plain_sequential(host)
    path = _find_storage_path(host, position) if needs_hook else position
    parent_path, _, storage_name = path.rpartition(".")
    parent = host.get_submodule(parent_path)
    if not hasattr(parent, storage_name):
        parent.add_module(storage_name, nn.Sequential().train(host.training))
        if needs_hook and position == BEFORE:
            host.register_forward_pre_hook(partial(_run_before, path))
        elif needs_hook:
            host.register_forward_hook(partial(_run_after, path), prepend=True)
    storage = getattr(parent, storage_name)
    storage.add_module(f"{name}_{len(storage)}" if hasattr(storage, name) else name, layer)


def remove_attached_layers(model: nn.Module, layer_types: tuple[type, ...]) -> None:
    """Remove the attached layers of `layer_types`, and the hooks that have no layer left to run."""
    for path, storage in list(model.named_modules()):
        if isinstance(storage, nn.Sequential) and path.rpartition(".")[2].startswith(AFTER):
            for name in [name for name, layer in storage.named_children() if isinstance(layer, layer_types)]:
                delattr(storage, name)
    for host in list(model.modules()):
        for table in get_hook_tables(host).values():
            for hook_id, hook in list(table.items()):
                if _is_attachment_hook(hook) and not host.get_submodule(hook.args[0]):
                    parent_path, _, storage_name = hook.args[0].rpartition(".")
                    delattr(host.get_submodule(parent_path), storage_name)
                    del table[hook_id]


def has_external_hooks(module: nn.Module) -> bool:
    """Whether `module` has a patched `forward`, or a forward hook that `attach_layer` did not register."""
    hooks = [hook for table in get_hook_tables(module).values() for hook in table.values() if callable(hook)]
    return "forward" in vars(module) or not all(map(_is_attachment_hook, hooks))


def replace_module(old: nn.Module, new: nn.Module) -> None:
    """Turn `old` into `new` in place, keeping its forward hooks and attached layers.

    Unlike an assignment to the parent, this updates every reference to `old`, including those in plain lists.
    """
    attached = {name: child for name, child in old.named_children() if name.startswith(AFTER)}
    old.__dict__, old.__class__ = vars(new) | get_hook_tables(old), type(new)
    for name, child in attached.items():
        old.add_module(name, child)
