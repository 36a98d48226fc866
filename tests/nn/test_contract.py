"""The properties that all layers have in common."""

import copy

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from seewhy import nn

LAYERS = {
    "se": lambda: nn.SqueezeExcite(8, reduction=2),
    "cbam": lambda: nn.CBAM(8, reduction=2),
    "bam": lambda: nn.BAM(8, reduction=2),
    "residual_attention": lambda: nn.ResidualAttention(8, depth=1),
    "sk": lambda: nn.SelectiveKernel(8, branches=3, groups=2),
    "selective_conv": lambda: nn.SelectiveConv2d(8, 8),
    "acol": lambda: nn.ACoL(8, width=4),
    "adl": nn.ADL,
    "maxdrop_feature": lambda: nn.MaxDrop(p=0.5, patch=3),
    "maxdrop_channel": lambda: nn.MaxDrop(p=0.5, mode="channel"),
    "hide_and_seek": lambda: nn.HideAndSeek(cell=(None, 3, 4)),
    "lcn": lambda: nn.LocalContextNorm(8, window=5),
    "lcn_global": lambda: nn.LocalContextNorm(8),
    "boundary": lambda: nn.BoundaryConv2d(8, 8),
    "boundary_strided": lambda: nn.BoundaryConv2d(8, 4, 5, stride=2, groups=2),
}
each_layer = pytest.mark.parametrize("layer", LAYERS, indirect=True)


@pytest.fixture
def layer(request, randomize_weights):
    return randomize_weights(LAYERS[request.param]())


@pytest.fixture
def x(layer):
    return torch.randn(3, 8, 9, 14)


def call_seeded(layer, x):
    torch.manual_seed(1)
    return layer(x)


@each_layer
def test_layer_accepts_batch_size_one(layer, x):
    assert_close(layer.eval()(x[:1]), layer(x)[:1])
    for batch in (x[:1], x[:1, :, :1, :1]):
        batch = batch.clone().requires_grad_()
        layer.train()(batch).sum().backward()
        assert batch.grad.isfinite().all()


@each_layer
def test_layer_does_not_modify_input(layer, x):
    original = x.clone()
    layer.train()(x), layer.eval()(x)
    assert torch.equal(x, original)


@each_layer
def test_layer_preserves_channels_last(layer, x):
    converted = copy.deepcopy(layer).to(memory_format=torch.channels_last)
    for training in (False, True):
        output = call_seeded(converted.train(training), x.to(memory_format=torch.channels_last))
        assert_close(output, call_seeded(layer.train(training), x), atol=1e-4, rtol=1e-4)
        assert output.is_contiguous(memory_format=torch.channels_last)


@each_layer
def test_layer_supports_autocast(layer, x):
    expected = layer.eval()(x)
    for batch in (x.clone(), x.bfloat16()):
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(layer.eval()(batch).float(), expected, atol=0.1, rtol=0.05)
            output = copy.deepcopy(layer).train()(batch.requires_grad_())
        output.sum().backward()
        assert batch.grad.isfinite().all()
    assert output.dtype == torch.bfloat16


@each_layer
def test_layer_compiles_without_graph_breaks(layer, x):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    # The second size makes the compiler treat the shape as dynamic.
    for training, batch in ((False, x), (True, x[:2, :, 1:, 2:].contiguous())):
        layer.train(training)
        assert_close(call_seeded(compiled, batch), call_seeded(layer, batch), atol=1e-4, rtol=1e-4)


@each_layer
def test_layer_exports_to_onnx_with_dynamic_batch(layer, x):
    program = torch.onnx.export(layer.eval(), (x[:2],), dynamic_shapes=({0: "batch"},), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (x, x[:1]):
        (output,) = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        assert_close(torch.from_numpy(output), layer(batch), atol=1e-4, rtol=1e-4)


@each_layer
def test_layer_rejects_unbatched_input(layer, x):
    with pytest.raises(ValueError, match=r"\(N, [8C], H, W\).*\(8, 9, 14\)"):
        layer(x[0])


@pytest.mark.parametrize(
    ("build_layer", "message"),
    [
        (lambda: nn.SqueezeExcite(8, reduction=0), "reduction.* 0"),
        (lambda: nn.CBAM(8, kernel_size=4), "kernel_size.* 4.* 3 or 5"),
        (lambda: nn.ResidualAttention(8, depth=0), "depth.* 0"),
        (lambda: nn.SelectiveKernel(8, branches=0), "branches.* 0"),
        (lambda: nn.SelectiveConv2d(8, 8, 1), r"kernel_size.* \(1, 1\)"),
        (lambda: nn.ADL(p=1.5), "p .* 1.5"),
        (lambda: nn.MaxDrop(mode="pixel"), "mode.* 'pixel'"),
        (lambda: nn.MaxDrop(mode="channel", patch=3), "patch=3"),
        (lambda: nn.HideAndSeek(cell=[None]), r"cell.* \[None\]"),
        (lambda: nn.LocalContextNorm(9), "channels_per_group.* 9"),
        (lambda: nn.LocalContextNorm(8, window=(3, 3, 3)), r"window.* \(3, 3, 3\)"),
        (lambda: nn.LocalContextNorm(8, eps=0), "eps.* 0"),
        (lambda: nn.BoundaryConv2d(8, 6, groups=4), "groups=4.* 8 and 6"),
    ],
)
def test_constructor_error_names_invalid_argument(build_layer, message):
    with pytest.raises(ValueError, match=message):
        build_layer()
