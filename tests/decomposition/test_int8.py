import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import nn
from torch.testing import assert_close

from seewhy.decomposition import Factored, Int8, onednn, quantize
from seewhy.decomposition.geometry import Geometry
from seewhy.decomposition.quantization import round_with_gptq

sizes = st.tuples(st.integers(1, 3), st.integers(1, 3))
paddings = st.tuples(st.integers(0, 2), st.integers(0, 2))
geometries = st.builds(Geometry, st.integers(1, 40), st.integers(1, 20), sizes, sizes, paddings, sizes)


def build_random_layer(geometry, signed):
    torch.manual_seed(0)
    layer = Int8(geometry, signed=signed)
    layer.weight.random_(-64, 65)
    layer.gain.uniform_(20, 150)
    layer.zero.random_(0, 256 if signed else 1)
    layer.scale.random_(8, 16).div_(2**14)
    layer.bias.normal_()
    return layer.eval()


def compute_reference(layer, x):
    geometry = layer.geometry
    scaled = F.pad(x, geometry.pad_widths) * layer.gain[:, None, None] + layer.zero[:, None, None]
    quantized = scaled.round().clamp(0, 255).double()
    sums = F.conv2d(quantized, layer.weight.double(), None, geometry.stride, 0, geometry.dilation)
    return (sums * layer.scale[:, None, None] + layer.bias[:, None, None]).float()


@given(geometries, st.booleans())
def test_onednn_and_float_backends_equal_reference(geometry, signed):
    layer, x = build_random_layer(geometry, signed), torch.randn(2, geometry.in_channels, 8, 9)
    expected = compute_reference(layer, x)
    assert torch.equal(layer(x), expected)
    assert torch.equal(layer(x.contiguous(memory_format=torch.channels_last)), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "is_available", lambda: False)
        assert torch.equal(layer(x), expected)


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs an x86 build")
def test_self_test_passes_on_x86():
    assert onednn.is_available()


@pytest.mark.parametrize("operator", [None, lambda *_: torch.zeros(1, 16, 4, 4)], ids=["raises", "wrong output"])
def test_layer_falls_back_to_float_if_self_test_fails(operator, monkeypatch):
    monkeypatch.setattr(torch.ops.onednn, "qconv_pointwise", operator, raising=False)
    monkeypatch.setattr(onednn, "is_available", onednn.is_available.__wrapped__)
    layer, x = build_random_layer(Geometry(4, 5, (3, 3)), signed=True), torch.randn(2, 4, 6, 7)
    assert torch.equal(layer(x), compute_reference(layer, x))


def test_threads_with_different_input_shapes_get_serial_results():
    packed_conv = Geometry(64, 64, (3, 3), padding=(1, 1)).build_layer(torch.randn(64, 64, 3, 3) / 24)
    assert type(packed_conv) is not nn.Conv2d
    model = nn.Sequential(
        build_random_layer(Geometry(8, 64, (3, 3), padding=(1, 1)), signed=True),
        Factored([[packed_conv]]),
        build_random_layer(Geometry(64, 8, (3, 3)), signed=False),
    ).requires_grad_(False)
    inputs = [torch.randn(shape) for shape in [(1, 8, 5, 5), (2, 8, 9, 7), (3, 8, 9, 7), (7, 8, 4, 12)]]
    expected, barrier = [model(x) for x in inputs], threading.Barrier(len(inputs), timeout=60)

    def count_mismatches(x, serial_output):
        barrier.wait()
        return sum(not torch.equal(model(x), serial_output) for _ in range(40))

    with ThreadPoolExecutor(len(inputs)) as executor:
        assert list(executor.map(count_mismatches, inputs, expected)) == [0] * len(inputs)


def test_weights_are_repacked_after_load_state_dict():
    layer, x = build_random_layer(Geometry(8, 8, is_linear=True), signed=True), torch.randn(3, 5, 8)
    original_output = layer(x)
    layer.load_state_dict(layer.state_dict() | {"weight": -layer.weight})
    assert_close(layer(x) - layer.bias, layer.bias - original_output)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert layer(x[:0]).shape == (0, 5, 8)


@pytest.mark.parametrize("layer", [nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.Linear(10, 8)])
def test_quantized_outputs_and_gradients_approximate_original(layer, images, relative_error):
    torch.manual_seed(0)
    layer.reset_parameters()
    quantized = quantize(layer, images[:32])
    assert relative_error(quantized, layer, images[32:]) < 1e-3
    x = images[32:].clone().requires_grad_()
    assert torch.equal(quantized(x), quantized(x.detach()))
    weights = torch.randn_like(layer(x))
    actual, expected = (torch.autograd.grad(f(x).mul_(weights).sum(), x)[0] for f in (quantized, layer))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_outlier_channel_does_not_reduce_precision_of_others(relative_error):
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 16), torch.randn(40, 30, 32)
    x[..., 0] *= 300
    layer.weight.data[:, 0] /= 300
    assert relative_error(quantize(layer, x[:32]), layer, x[32:]) < 2e-3


def test_all_zero_input_returns_bias():
    conv = nn.Conv2d(3, 4, 3)
    quantized = quantize(conv, torch.zeros(2, 3, 5, 5))
    assert_close(quantized(torch.zeros(1, 3, 3, 3)).flatten(), conv.bias.detach())


def test_blocked_gptq_equals_sequential_reference():
    torch.manual_seed(0)
    factors = [torch.rand(200, count).T @ torch.rand(200, count) for count in (40, 4)]
    channels, taps = (a @ a.T / a.square().sum() + 0.01 * torch.eye(len(a)) for a in factors)
    order = channels.diagonal().argsort(descending=True)
    channels, weight = channels[order][:, order], 10 * torch.randn(6, 40, 2, 2)
    hessian, expected = torch.kron(channels, taps).double(), weight.flatten(1).double()
    for index in range(160):  # the later weights take the values that minimize the error
        inverse = torch.linalg.inv(hessian[index:, index:])
        error = expected[:, index] - expected[:, index].round()
        expected[:, index:] -= error[:, None] * inverse[0] / inverse[0, 0]
    rounded = round_with_gptq(weight, channels, taps, 64).flatten(1)
    assert (rounded == expected.round()).double().mean() > 0.99
    assert (rounded != weight.flatten(1).round()).double().mean() > 0.02


def test_onnx_runtime_output_is_identical():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = nn.Sequential(
        build_random_layer(Geometry(3, 16, (3, 3), padding=(1, 1)), signed=True),
        build_random_layer(Geometry(16, 16, (3, 2), (2, 1), (1, 2), (1, 2)), signed=True),
        build_random_layer(Geometry(16, 16, (3, 3), padding=(1, 1)), signed=False),
        build_random_layer(Geometry(10, 4, is_linear=True), signed=True),
    ).eval()
    x = torch.randn(3, 3, 9, 8)
    program = torch.onnx.export(model, (x[:2],), dynamo=True, dynamic_shapes=[{0: "batch"}], verbose=False)
    onnx_model = program.model_proto
    assert [node.op_type for node in onnx_model.graph.node].count("MatMulInteger") == 3
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString())
    assert torch.equal(torch.from_numpy(session.run(None, {"input": x.numpy()})[0]), model(x))
