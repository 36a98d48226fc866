import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import SelectiveKernel as TimmSelectiveKernel
from torch.testing import assert_close

from seewhy import nn


@pytest.mark.parametrize(("branches", "stride"), [(1, 1), (2, 2), (4, 1)])
def test_outputs_and_gradients_match_timm(branches, stride, randomize_weights):
    layer = randomize_weights(nn.SelectiveKernel(8, 16, branches=branches, stride=stride, groups=4))
    torch.nn.init.normal_(layer.attn.fc_select.weight)
    kernel_sizes = [3 + 2 * branch for branch in range(branches)]
    reference = TimmSelectiveKernel(8, 16, kernel_sizes, stride, groups=4, rd_channels=32, split_input=False)
    reference.load_state_dict(layer.state_dict())
    x = torch.randn(4, 8, 9, 12, dtype=torch.float64, requires_grad=True)
    outputs = layer.double()(x), reference.double()(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), x) for output in outputs))
    with torch.no_grad():
        assert_close(layer.eval()(x), reference.eval()(x))


@pytest.fixture
def layer(randomize_weights):
    """A layer in training mode whose attention depends strongly on the input."""
    layer = randomize_weights(nn.SelectiveKernel(8, branches=3))
    for weight in (layer.attn.fc_reduce.weight, layer.attn.fc_select.weight):
        torch.nn.init.normal_(weight)
    return layer


def test_branch_attention_returns_mixing_weights(layer):
    x = torch.randn(2, 8, 6, 7)
    (weights,) = nn.branch_attention(layer, x).values()
    assert layer.training
    assert not layer.attn._forward_hooks
    assert_close(weights.sum(1), torch.ones(2, 8))
    branches = torch.stack([path(x) for path in layer.eval().paths], 1)
    assert_close(layer(x), torch.einsum("nmc,nmchw->nchw", weights, branches))


def test_branch_attention_gives_serial_results_on_threads(layer, map_concurrently):
    inputs = list(torch.randn(3, 2, 8, 6, 7))
    expected = [nn.branch_attention(layer, x) for x in inputs]
    assert_close(map_concurrently(lambda x: nn.branch_attention(layer, x), inputs, layer), expected)
    assert layer.training


def test_branch_attention_is_keyed_by_layer_path(build_model):
    model = nn.insert(build_model("timm_resnet"), "sk", at="layer4.*.conv1")
    assert list(nn.branch_attention(model, torch.randn(1, 3, 32, 32))) == ["layer4.0.conv1", "layer4.1.conv1"]


def test_branch_attention_rejects_model_without_selective_kernel(build_model):
    with pytest.raises(ValueError, match=r"ResNet.* Selective Kernel"):
        nn.branch_attention(build_model("timm_resnet"), torch.randn(1, 3, 32, 32))


def test_selective_conv_mixes_branches_of_increasing_dilation(randomize_weights):
    layer = randomize_weights(nn.SelectiveConv2d(4, 6, stride=2, dilation=2, groups=2, branches=3)).eval()
    x = torch.randn(2, 4, 11, 14)
    filters = [(layer.weight, layer.bias), *((weight, None) for weight in layer.wider_weights)]
    outputs = [F.conv2d(x, *parameters, 2, d, d, 2) for parameters, d in zip(filters, (2, 4, 6), strict=True)]
    branches = torch.stack(outputs, 1)
    hidden = layer.attn.bn(layer.attn.fc_reduce(branches.sum(1).mean((2, 3), keepdim=True))).relu()
    weights = layer.attn.fc_select(hidden).view(2, 3, 6, 1, 1).softmax(1)
    assert_close(layer(x), 3 * (weights * branches).sum(1))


@pytest.mark.parametrize(
    ("name", "expected"), [("sknet26", 16_746_408), ("sknet50", 27_479_784), ("sknet101", 48_736_040)]
)
def test_sknet_parameter_count_matches_paper(name, expected):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in timm.create_model(name).parameters()) == expected


def test_sknet50_loads_skresnext_weights_and_matches_its_outputs(build_model):
    reference, x = build_model("skresnext50_32x4d"), torch.randn(2, 3, 48, 64)
    overlay = {"state_dict": reference.state_dict()}
    model = timm.create_model("sknet50", pretrained=True, pretrained_cfg_overlay=overlay).eval()
    for key in ("hf_hub_id", "mean", "std", "crop_pct", "interpolation", "input_size"):
        assert model.pretrained_cfg[key] == reference.pretrained_cfg[key]
    with torch.no_grad():
        assert_close(model(x), reference(x))
        assert_close(nn.for_inference(model)(x), reference(x))


def test_sknet_trains_as_timm_feature_extractor_at_batch_size_one():
    model = timm.create_model("sknet26", layers=(1, 1, 1, 1), features_only=True, output_stride=16, branches=3)
    feature_maps = model(torch.randn(1, 3, 64, 96))
    feature_maps[-1].mean().backward()
    assert model.conv1.weight.grad.any()
    assert [tuple(features.shape[1:]) for features in feature_maps[-2:]] == [(1024, 4, 6), (2048, 4, 6)]
    assert model.layer4[0].conv2.attn.fc_select.weight.std().item() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(("name", "options"), [("sknet26", {}), ("sknet101", {}), ("sknet50", {"branches": 3})])
def test_pretrained_raises_if_no_weights_exist(name, options):
    with torch.device("meta"), pytest.raises((RuntimeError, ValueError), match="pretrained weights"):
        timm.create_model(name, pretrained=True, **options)
