"""Static analysis that finds the rewrites that preserve a model's outputs.

FX traces each module separately, with its children as leaves, so an untraceable module blocks only the rewrites
of the modules that its code can access.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from timm.layers import Conv2dSame
from torch import fx, nn

from .attach import AFTER, BEFORE, has_external_hooks, is_plain_sequential
from .boundary_conv import BoundaryConv2d
from .code_names import ENTRY_POINTS, collect_forward_names, iterates_over_children
from .copying import copy_model
from .norms import BATCH_NORMS

# Compare by exact type, because a subclass may transform its weights, as in weight standardization.
_CONVOLUTIONS = {nn.Conv2d, Conv2dSame, BoundaryConv2d}
_LAYOUT_SENSITIVE = {"view", "view_as", "as_strided", "view_as_complex", "data_ptr"}
_MODULE_ACCESSORS = {"getattr", "get_submodule", "children", "named_children", "modules", "named_modules"}
_WEIGHT_ACCESSORS = {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
# Code with these names traces without an error, but the graph may differ from eager execution.
_UNSOUND_IN_TRACING = {"isinstance", "is_tensor", "is_grad_enabled"} | _WEIGHT_ACCESSORS


def _is_inlined(module: nn.Module) -> bool:
    """Whether `module` is traced as part of its caller's graph."""
    return is_plain_sequential(module) and not has_external_hooks(module)


class _ShallowTracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, method_name: str) -> None:
        super().__init__()
        self.traced_func_name = method_name

    def is_leaf_module(self, module: nn.Module, _path: str) -> bool:
        return not _is_inlined(module)


def _iter_argument_variants(method: Any) -> Iterator[dict[str, Any]]:
    """Yield the default arguments, then variants with one flag inverted or one other argument left symbolic."""
    parameters = inspect.signature(method).parameters.values()
    yield (defaults := {p.name: p.default for p in parameters if p.default is not p.empty})
    for name, value in defaults.items():
        others = {other: default for other, default in defaults.items() if other != name}
        yield others | {name: not value} if isinstance(value, bool) else others


def _trace_module(module: nn.Module) -> list[fx.Node] | None:
    """Return the nodes of all entry points and argument variants, or None if `module` is untraceable."""
    if "forward" in vars(module) or collect_forward_names(module) & _UNSOUND_IN_TRACING:
        return None
    try:
        return [
            node
            for method_name in ENTRY_POINTS
            if hasattr(type(module), method_name)
            for arguments in _iter_argument_variants(getattr(module, method_name))
            for node in _ShallowTracer(method_name).trace(module, arguments).nodes
        ]
    except Exception:  # the caller's code can raise any exception on a symbolic value
        return None


def _is_known_leaf(module: nn.Module) -> bool:
    is_builtin = type(module).__module__.startswith("torch.nn.modules.") and not is_plain_sequential(module)
    return is_builtin or type(module) in BATCH_NORMS | _CONVOLUTIONS


class Dataflow:
    """The data dependencies between the modules of a model in evaluation mode.

    `depends_on_layout` tells whether some code might fail on channels-last tensors, as `view` does.
    """

    def __init__(self, model: nn.Module) -> None:
        # Tracing runs the model's code, which may assign to `self`, so a copy that shares the weights is traced.
        replica = copy_model(model, {id(t): t for t in chain(model.parameters(), model.buffers())})
        self._originals = dict(zip(replica.modules(), model.modules(), strict=True))
        self._calls: dict[nn.Module, list[fx.Node]] = defaultdict(list)
        self._callees: dict[fx.Node, nn.Module] = {}
        self._escaped: set[nn.Module] = set()  # modules with uses that the graphs do not show
        self.depends_on_layout = any(map(has_external_hooks, model.modules()))
        for module in self._originals:
            if _is_known_leaf(module) or (_is_inlined(module) and module is not replica):
                continue
            if (nodes := _trace_module(module)) is None:
                self._record_untraceable(module)
            for node in nodes or []:
                self._record_node(module, node)

    def iter_foldable_pairs(self) -> Iterator[tuple[nn.Module, nn.Module]]:
        """Yield each convolution and batch norm that are only ever called as `norm(conv(x))`."""
        for norm, norm_calls in self._calls.items():
            if type(norm) not in BATCH_NORMS or norm.running_mean is None or hasattr(norm, BEFORE):
                continue
            sources = {next(iter(call.all_input_nodes), call) for call in norm_calls}
            conv = self._callees.get(next(iter(sources)))
            if conv is None or type(conv) not in _CONVOLUTIONS or hasattr(conv, AFTER):
                continue
            is_exclusive = sources == set(self._calls[conv]) and all(len(call.users) == 1 for call in sources)
            if is_exclusive and not any(m in self._escaped or has_external_hooks(m) for m in (conv, norm)):
                yield self._originals[conv], self._originals[norm]

    def _record_node(self, owner: nn.Module, node: fx.Node) -> None:
        if node.op == "call_module":
            self._callees[node] = owner.get_submodule(str(node.target))
            self._calls[self._callees[node]].append(node)
        elif node.op == "get_attr":
            self._escaped.add(owner.get_submodule(str(node.target).rpartition(".")[0]))
        elif getattr(node.target, "__name__", node.target) in _LAYOUT_SENSITIVE:
            self.depends_on_layout = True

    def _record_untraceable(self, module: nn.Module) -> None:
        """Mark as escaped the descendants that the code of `module` names, and the contents of containers."""
        names, package = collect_forward_names(module), type(module).__module__
        # Untraceable code may pass its tensors to any function, but the layers of timm and seewhy are known.
        is_safe_timm_layer = package.startswith("timm.layers.") and not names & _LAYOUT_SENSITIVE
        self.depends_on_layout |= not (is_safe_timm_layer or package.startswith(f"{__package__}."))
        accesses_any = "forward" in vars(module) or names & (_MODULE_ACCESSORS | _WEIGHT_ACCESSORS)
        pending = [module]
        while pending:
            parent = pending.pop()
            accesses_all = accesses_any or iterates_over_children(parent)
            children = [child for name, child in parent.named_children() if accesses_all or name in names]
            self._escaped.update(children)
            pending += children
