import copy

import pytest
import torch
from timm.layers import StdConv2d
from torch.nn import BatchNorm2d, Conv2d, Sequential
from torch.nn.utils import prune
from torch.testing import assert_close

from seewhy import nn
from seewhy.nn import torch_internals


def count_modules(model, module_type=BatchNorm2d):
    return sum(isinstance(module, module_type) for module in model.modules())


@pytest.mark.parametrize(
    "architecture",
    ["timm_bottleneck", "torchvision_resnet", "torchvision_vgg", "test_efficientnet", "test_vit", "test_nfnet"],
)
def test_for_inference_folds_batch_norms_and_preserves_outputs(architecture, build_model):
    model, x = build_model(architecture).train(), torch.randn(2, 3, 160, 160)
    original_state = copy.deepcopy(model.state_dict())
    optimized = nn.for_inference(model)
    assert model.training
    assert_close(model.state_dict(), original_state, atol=0, rtol=0)
    assert count_modules(optimized) == 0
    assert not any(module.training for module in optimized.modules())
    assert not any(parameter.requires_grad for parameter in optimized.parameters())
    assert_close(optimized(x), model.eval()(x))
    if hasattr(model, "forward_features"):
        assert_close(optimized.forward_features(x), model.forward_features(x))
        assert_close(optimized.forward_head(optimized.forward_features(x)), model(x))


@pytest.mark.parametrize("name", nn.LAYERS)
def test_for_inference_preserves_outputs_of_inserted_layers(name, build_model, randomize_weights):
    model = randomize_weights(nn.insert(build_model("test_efficientnet"), name))
    optimized, x = nn.for_inference(model), torch.randn(2, 3, 64, 96)
    assert_close(optimized(x), model(x), atol=1e-4, rtol=1e-4)
    assert count_modules(optimized, nn.ADL | nn.MaxDrop | nn.HideAndSeek | torch.nn.Dropout2d) == 0
    assert (count_modules(optimized) == 0) == (name not in ("sk", "residual_attention"))


def test_layer_attached_to_folded_norm_still_runs(randomize_weights):
    model = nn.insert(Sequential(Conv2d(3, 4, 3), BatchNorm2d(4, affine=False)), "se", at="1")
    optimized, x = nn.for_inference(randomize_weights(model).eval()), torch.randn(2, 3, 6, 7)
    assert count_modules(optimized) == 0
    assert_close(optimized(x), model(x))


def test_folding_preserves_half_precision_dtype(randomize_weights):
    model = randomize_weights(Sequential(Conv2d(3, 4, 3, bias=False), BatchNorm2d(4))).eval()
    x = torch.randn(2, 3, 6, 7)
    expected, optimized = model(x), nn.for_inference(model.bfloat16())
    assert [parameter.dtype for parameter in optimized.parameters()] == [torch.bfloat16] * 2
    assert_close(optimized(x.bfloat16()).float(), expected, atol=0.05, rtol=0.05)


def build_custom_model(forward, **methods):
    model = type("CustomModel", (torch.nn.Module,), {"forward": forward, **methods})()
    model.conv, model.bn, model.tied = Conv2d(3, 3, 3, padding=1), BatchNorm2d(3), Conv2d(3, 3, 3, padding=1)
    model.tied.weight = model.conv.weight
    model.pair = Sequential(Conv2d(3, 3, 1), BatchNorm2d(3))
    model.plain_list = [model.conv, model.bn]
    return model


@pytest.mark.parametrize(
    ("forward", "folded_count"),
    [
        (lambda m, x: m.bn(m.conv(m.bn(m.conv(x)))), 1),
        (lambda m, x: m.bn(m.conv(x)) + m.tied(x), 1),
        (lambda m, x: m.plain_list[1](m.plain_list[0](x)), 1),
        (lambda m, x: m.pair(m.bn(m.conv(x))).view(2, -1), 2),
        (lambda m, x: m.bn(y := m.conv(x)) + y, 0),
        (lambda m, x: m.bn(m.conv(x).relu()), 0),
        (lambda m, x: m.conv(m.bn(x)), 0),
        (lambda m, x: m.bn(m.conv(x)) + m.conv(x), 0),
        (lambda m, x: m.bn(m.conv(x)) + m.bn(m.tied(x)), 0),
        (lambda m, x: m.bn(m.conv(x)) * m.conv.weight.sum(), 0),
        (lambda m, x: m.bn(m.conv(x)) + m.bn.running_mean[0], 0),
        (lambda m, x: m.bn(m.conv(x)) * sum(p.sum() for p in m.conv.parameters()), 0),
        (lambda m, x: m.bn(m.conv(x)) + m.conv.forward(x), 0),
        (lambda m, x: m.pair(x) + m.pair[0](x), 0),
        (lambda m, x: m.pair(x) + m.pair[:1](x), 0),
        (lambda m, x: m.bn(m.conv(x)) if x.shape[0] > 5 else m.conv(x), 0),
        (lambda m, x: m.conv(x) if isinstance(x, torch.Tensor) else m.bn(m.conv(x)), 0),
        (lambda m, x, raw=False: m.conv(x) if raw else m.bn(m.conv(x)), 0),
        (lambda m, x, mask=None: m.conv(x) if mask is None else m.bn(m.conv(x)), 0),
    ],
)
def test_norm_is_folded_only_if_outputs_are_preserved(forward, folded_count, randomize_weights):
    model, x = randomize_weights(build_custom_model(forward)).eval(), torch.randn(2, 3, 5, 6)
    optimized = nn.for_inference(model)
    assert_close(optimized(x), model(x))
    assert count_modules(model) - count_modules(optimized) == folded_count


def test_forward_features_may_end_between_conv_and_norm(randomize_weights):
    model = build_custom_model(lambda m, x: m.bn(m.conv(x)), forward_features=lambda m, x: m.conv(x))
    x = torch.randn(2, 3, 5, 6)
    assert_close(nn.for_inference(randomize_weights(model)).forward_features(x), model.forward_features(x))


def test_untraceable_wrapper_does_not_block_folding_in_backbone(build_model):
    model = build_custom_model(lambda m, x: m.backbone(x if x.ndim == 4 else x[None]))
    model.backbone, x = build_model("timm_resnet"), torch.randn(3, 32, 32)
    optimized = nn.for_inference(model)
    assert count_modules(optimized.backbone) == 0
    assert_close(optimized(x), model(x))


def test_nonstandard_convs_and_norms_are_not_folded(randomize_weights):
    hooked_conv = Conv2d(3, 3, 1)
    hooked_conv.register_forward_hook(lambda _module, _args, output: output.relu())
    model = Sequential(
        *(StdConv2d(3, 3, 3), BatchNorm2d(3)),
        *(torch.nn.utils.parametrizations.weight_norm(Conv2d(3, 3, 1)), BatchNorm2d(3)),
        *(Conv2d(3, 3, 1), BatchNorm2d(3, track_running_stats=False)),
        *(hooked_conv, BatchNorm2d(3)),
    )
    optimized, x = nn.for_inference(randomize_weights(model).eval()), torch.randn(2, 3, 5, 6)
    assert count_modules(optimized) == 4
    assert_close(optimized(x), model(x))


def test_for_inference_preserves_outputs_of_pruned_and_fx_models(randomize_weights):
    model, x = randomize_weights(Sequential(Conv2d(3, 4, 3), BatchNorm2d(4))).eval(), torch.randn(2, 3, 5, 6)
    pruned = copy.deepcopy(model)
    prune.l1_unstructured(pruned[0], "weight", 0.5)
    for variant in (pruned, torch.fx.symbolic_trace(model)):
        assert_close(nn.for_inference(variant)(x), variant(x))


@pytest.fixture
def packable_model(randomize_weights):
    return randomize_weights(Sequential(Conv2d(64, 128, 3, 2, 2, 2, groups=2), BatchNorm2d(128))).eval()


def test_packed_conv_caches_weight_until_it_changes(packable_model):
    with torch.inference_mode():
        optimized = nn.for_inference(packable_model)
    x = torch.randn(2, 64, 9, 12)
    for batch in (x[:0], x[:1, :, :5], x):
        assert_close(optimized(batch), packable_model(batch))
    assert (optimized[0] in torch_internals._packed_weights) == torch.backends.mkldnn.is_available()
    optimized[0].weight.zero_()
    assert_close(optimized(x), optimized[0].bias[:, None, None].expand(2, -1, 5, 6))


def test_packed_conv_falls_back_for_float64_export_and_gradients(packable_model):
    optimized, x = nn.for_inference(packable_model), torch.randn(2, 64, 9, 12)
    expected = packable_model(x)
    assert_close(optimized(x), expected)
    assert_close(copy.deepcopy(optimized).double()(x.double()).float(), expected)
    assert_close(torch.export.export(optimized, (x,)).module()(x), expected)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in (optimized, packable_model)))


def test_packed_conv_gives_serial_results_on_threads(packable_model, map_concurrently):
    optimized = nn.for_inference(packable_model)
    inputs = [torch.randn(batch_size, 64, 5 * batch_size, 12) for batch_size in (1, 2, 3)]
    expected = [[optimized(x)] * 10 for x in inputs]
    actual = map_concurrently(lambda x: [optimized(x) for _ in range(10)], inputs, optimized)
    assert_close(actual, expected, atol=0, rtol=0)


def test_channels_last_can_be_disabled():
    model, x = Sequential(Conv2d(3, 4, 3), BatchNorm2d(4)), torch.randn(2, 3, 5, 6)
    assert not nn.for_inference(model)(x).is_contiguous()
    assert nn.for_inference(model, channels_last=False)(x).is_contiguous()
