"""Every private PyTorch name that export uses. Importing this module runs a self-test, or raises `ExportError`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from seewhy.errors import ExportError, summarize_exception


def trace_function(function: Callable, decompositions: dict[Any, Callable], *inputs: Tensor) -> fx.GraphModule:
    """Return the ATen operations that `function` runs on `inputs`, with `torch.onnx.is_in_onnx_export` true."""
    trace = make_fx(function, decompositions, _error_on_data_dependent_ops=False)
    return set_onnx_exporting_flag(trace)(*inputs)


def is_mutating(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _run_self_test() -> None:
    def negate_in_export(x: Tensor) -> Tensor:
        with track_views(True), pause_tracing():
            is_exporting = torch.onnx.is_in_onnx_export() and bool(x.sum() > 0)
        return x.neg_() if is_exporting else x

    graph = trace_function(negate_in_export, {}, torch.ones(1, device="cpu")).graph
    if [is_mutating(node) for node in graph.nodes if node.op == "call_function"] != [True]:
        raise RuntimeError("tracing recorded unexpected operations")


try:
    from torch._decomp import decomposition_table as decomposition_table
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
    from torch.utils._python_dispatch import _disable_current_modes as pause_tracing
    from torch.utils._pytree import tree_map as tree_map

    track_views = torch.autograd._force_original_view_tracking
    UNSAFE_VIEW, TO_COPY = torch.ops.aten._unsafe_view.default, torch.ops.aten._to_copy.default
    SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default
    ADAPTIVE_AVG_POOL_BACKWARD = torch.ops.aten._adaptive_avg_pool2d_backward.default
    UPSAMPLE_NEAREST_EXACT = torch.ops.aten._upsample_nearest_exact2d.default
    UPSAMPLE_NEAREST_EXACT_BACKWARD = torch.ops.aten._upsample_nearest_exact2d_backward.default
    _run_self_test()
except (ImportError, AttributeError, TypeError, RuntimeError) as error:
    raise ExportError(
        f"export does not work with PyTorch {torch.__version__} ({summarize_exception(error)}); "
        "upgrade seewhy, or install a PyTorch release from 2.11 to 2.16"
    ) from error
