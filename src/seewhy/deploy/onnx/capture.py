"""Tracing a function into a graph that is valid for any batch size.

`torch.export` alone supports neither autograd, which class maps need, nor `len(x)`, which many models call. So the
function is traced with real tensors at two batch sizes. The two graphs differ only in integers that are linear in
the batch size, and those are replaced by expressions of it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import add, getitem, mul
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from seewhy.deploy.onnx.decompositions import DECOMPOSITIONS, AvoidAsStrided, aten
from seewhy.deploy.onnx.torch_internals import TO_COPY, UNSAFE_VIEW, is_mutating, trace_function, tree_map
from seewhy.errors import ExportError, SeewhyError, summarize_exception

# A batch of one would broadcast, and so take code paths that no other size can.
TRACE_BATCH_SIZES = (2, 3)

_VIEW_OPERATORS = (aten.view.default, UNSAFE_VIEW)


class CaptureError(ExportError):
    """The function cannot be expressed as a static ONNX graph."""

    def __str__(self) -> str:
        return f"cannot export the model: {super().__str__()}"


@contextmanager
def convert_exporter_errors() -> Iterator[None]:
    """Turn the root cause of an error in the model's own code, or in PyTorch's exporter, into a `CaptureError`."""
    try:
        yield
    except (SeewhyError, MemoryError):
        raise
    except Exception as error:  # either may raise any type
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CaptureError(
            f"{summarize_exception(cause, 300)}; replace the operation that ONNX lacks, "
            "or export without boxes if only the map needs it"
        ) from error


def capture_graph(function: Callable, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Return `function` as a graph of ATen operations. Each of `inputs` has a batch size of at least 3.

    A tensor value that `function` converts to a Python value becomes a constant; see `is_data_dependent`.
    """
    small, large = (_trace_unfused(function, [x[:size].clone() for x in inputs]) for size in TRACE_BATCH_SIZES)
    for module in (small, large):
        module.graph.eliminate_dead_code(_has_side_effect)
    if _get_structure(small) != _get_structure(large):
        raise CaptureError("its operations depend on the batch size, as in a Python loop over the images")
    pairs = list(zip(small.graph.nodes, large.graph.nodes, strict=True))
    identity_nodes = [pair[0] for pair in pairs if all(map(_is_identity, pair))]
    _make_batch_dynamic(small.graph, pairs)
    for node in identity_nodes:  # the exporter's time is proportional to the node count
        node.replace_all_uses_with(node.all_input_nodes[0])
    _fold_constants(small)
    small.recompile()
    return small


def is_data_dependent(function: Callable, inputs: Sequence[Tensor]) -> bool:
    """Return whether `function` converts a tensor that depends on `inputs` to a Python value."""
    nodes = _find_variable_nodes(_trace_unfused(function, inputs).graph)
    return any(torch.Tag.data_dependent_output in getattr(node.target, "tags", ()) for node in nodes)


def _trace_unfused(function: Callable, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Trace without fused kernels, for which ONNX has no operator or no gradient."""
    fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    mkldnn_enabled = torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH), AvoidAsStrided(), convert_exporter_errors():
            return trace_function(function, DECOMPOSITIONS, *inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath_enabled)
        torch.backends.mkldnn.enabled = mkldnn_enabled


def _has_side_effect(node: fx.Node) -> bool:
    """A layer that is constructed during the pass initializes its weights on the meta device, to no effect."""
    return node.is_impure() and not getattr(node.meta.get("val"), "is_meta", False)


def _get_structure(module: fx.GraphModule) -> list[Any]:
    """Return what must not depend on the batch size: each node's operator, and each constant's shape."""
    nodes = module.graph.nodes
    return [getattr(module, node.target).shape if node.op == "get_attr" else node.target for node in nodes]


def _is_identity(node: fx.Node) -> bool:
    if node.target not in (aten.detach.default, aten.alias.default, aten.expand.default, *_VIEW_OPERATORS):
        return False
    source = node.all_input_nodes[0].meta.get("val")
    return source is not None and bool(source.shape == node.meta["val"].shape)


def _make_batch_dynamic(graph: fx.Graph, pairs: list[tuple[fx.Node, fx.Node]]) -> None:
    """Replace each integer argument that differs within a pair of nodes by a linear function of the batch size."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        batch_size = graph.call_function(aten.sym_size.int, (inputs[0], 0))

    @cache
    def build_linear_node(small: int, large: int) -> fx.Node:
        slope = large - small
        scaled = batch_size if slope == 1 else graph.call_function(mul, (batch_size, slope))
        offset = small - slope * TRACE_BATCH_SIZES[0]
        return graph.call_function(add, (scaled, offset)) if offset else scaled

    def merge_arguments(small: Any, large: Any) -> Any:
        return build_linear_node(small, large) if type(small) is int and small != large else small

    for node, other in pairs:
        with graph.inserting_before(node):
            arguments = tree_map(merge_arguments, (node.args, node.kwargs), (other.args, other.kwargs))
        node.args, node.kwargs = arguments
        if node.target in _VIEW_OPERATORS:
            node.target = aten.reshape.default  # the exporter may give the tensor other strides


def _find_variable_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that depend on the inputs of `graph`, or on a tensor that is modified in place."""
    variable_nodes = set()
    for base in filter(is_mutating, graph.nodes):
        while base.target is getitem or getattr(base.target, "is_view", False) or is_mutating(base):
            base = base.args[0]
        variable_nodes.add(base)
    for node in graph.nodes:
        if node.op == "placeholder" or not variable_nodes.isdisjoint(node.all_input_nodes):
            variable_nodes.add(node)
    return variable_nodes


def _fold_constants(module: fx.GraphModule) -> None:
    """Replace each subgraph that no input affects, such as a resized position embedding, by its value.

    ONNX then need not support its operators, and the file loads faster.
    """
    graph, variable_nodes = module.graph, _find_variable_nodes(module.graph)
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    values = interpreter.env
    for node in graph.nodes:
        if node not in variable_nodes and _is_foldable(node) and values.keys() >= set(node.all_input_nodes):
            values[node] = interpreter.run_node(node)
    constants = {node: value for node, value in values.items() if not _is_final_int8_cast(node, values)}
    for node, value in constants.items():
        if node.op == "call_function" and any(user not in constants for user in node.users):
            module.register_buffer(name := f"constant_{node.name}", value.detach().contiguous())
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name))
    graph.eliminate_dead_code()


def _is_foldable(node: fx.Node) -> bool:
    """`expand` would store every repetition, and PyTorch cannot evaluate a symbolic ONNX operator."""
    is_aten = getattr(node.target, "namespace", "") == "aten" and node.target is not aten.expand.default
    return is_aten or node.op == "get_attr" or node.target is getitem


def _is_final_int8_cast(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    """Folding a cast of int8 weights would store them in four times the space."""
    is_final_cast = node.target is TO_COPY and values.keys().isdisjoint(node.users)
    return is_final_cast and values[node.all_input_nodes[0]].dtype == torch.int8
