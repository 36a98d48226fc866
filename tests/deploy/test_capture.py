import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from seewhy.deploy.onnx import torch_internals
from seewhy.deploy.onnx.capture import capture_graph, is_data_dependent
from seewhy.errors import ExportError


def make_batch(batch_size):
    return torch.randn(batch_size, 2, 4, 6, generator=torch.Generator().manual_seed(batch_size))


def get_operator_names(graph):
    return {str(node.target) for node in graph.graph.nodes if node.op == "call_function"}


def reshape_by_len(x):
    concatenated = torch.cat([x, -x, x[:1]])
    return concatenated.view(2 * len(x) + 1, -1)[: len(x)] + torch.ones(len(x), 1)


def compute_gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.gelu(F.layer_norm(x, [6])).square().sum(), x)[0]


def mutate_constant(x):
    total = torch.zeros(6)
    initial = total + 1
    total[:3].add_(x[0, 0, 0, :3])
    return x * total + initial


def process_in_chunks(x):
    slices = [x[start : start + 8] for start in range(0, len(x), 8)]
    return torch.cat([chunk.relu() for chunk in x.split(8)] + slices)


def swap_batch_axis(x):
    return x.flatten(2).reshape(2, len(x), 24).transpose(0, 1)  # at batch size 2, the reshape is an identity


@pytest.mark.parametrize(
    "function", [reshape_by_len, compute_gradient, mutate_constant, process_in_chunks, swap_batch_axis]
)
def test_graph_is_valid_for_any_batch_size(function):
    graph = capture_graph(function, [make_batch(3)])
    for x in map(make_batch, (1, 2, 19)):
        assert_close(graph(x), function(x))


def test_constants_are_folded():
    def add_resized_constant(x):
        return x + F.interpolate(torch.eye(9)[None, None], (4, 6), mode="bicubic", antialias=True)

    graph = capture_graph(add_resized_constant, [make_batch(3)])
    assert get_operator_names(graph) == {"aten.add.Tensor"}
    assert_close(graph(make_batch(5)), add_resized_constant(make_batch(5)))


def test_int8_weights_are_not_folded_to_float():
    weight = torch.arange(24, dtype=torch.int8).view(6, 4)

    def multiply_by_weight(x):
        return x * weight.T.float()

    graph = capture_graph(multiply_by_weight, [make_batch(3)])
    assert {buffer.dtype for buffer in graph.buffers()} == {torch.int8}
    assert_close(graph(make_batch(5)), multiply_by_weight(make_batch(5)))


def test_gradient_through_mutated_view_avoids_as_strided():
    def compute_view_gradient(x):
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().requires_grad_()
            maps = (2 * x).contiguous(memory_format=torch.channels_last)
            maps.permute(0, 2, 3, 1).relu_()
            return torch.autograd.grad(F.adaptive_avg_pool2d(maps, 1).sum(), x)[0]

    graph = capture_graph(compute_view_gradient, [make_batch(3)])
    assert not [name for name in get_operator_names(graph) if "as_strided" in name]
    assert_close(graph(make_batch(5)), compute_view_gradient(make_batch(5)))


def test_fused_attention_is_decomposed_and_backend_flags_are_restored():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval()
    with torch.no_grad():
        graph = capture_graph(lambda x: layer(x.flatten(1, 2)), [make_batch(3)])
        assert_close(graph(make_batch(5)), layer(make_batch(5).flatten(1, 2)))
    assert "aten._softmax.default" in get_operator_names(graph)
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    "function", [lambda x: torch.stack([row.sum() for row in x]), lambda x: x * torch.tensor([1.0] * len(x)).sum()]
)
def test_operations_that_depend_on_batch_size_are_rejected(function):
    with pytest.raises(ExportError, match="batch size"):
        capture_graph(function, [make_batch(3)])


def test_only_branches_on_inputs_are_data_dependent():
    constant = torch.tensor(2.0)
    assert is_data_dependent(lambda x: x / 255 if x.max() > 1 else x, [make_batch(1)])
    assert not is_data_dependent(lambda x: x / 255 if constant > 1 else x, [make_batch(1)])


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("torch.utils._python_dispatch._disable_current_modes", None),
        ("torch.autograd._force_original_view_tracking", None),
        ("torch.fx.experimental.proxy_tensor.make_fx", lambda function: function),
        ("torch.onnx._internal.exporter._flags.set_onnx_exporting_flag", lambda function: function),
    ],
    ids=["removed import", "removed attribute", "changed signature", "changed behavior"],
)
def test_changed_private_api_raises_export_error_with_torch_version(name, replacement, monkeypatch):
    if replacement is None:
        monkeypatch.delattr(name)
    else:
        monkeypatch.setattr(name, replacement)
    with pytest.raises(ExportError, match=re.escape(torch.__version__)):
        runpy.run_path(torch_internals.__file__)
