import copy
import gc
import weakref

import pytest
import timm
import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam, LayerGradientXActivation
from timm.models import ConvNeXt, SwinTransformer, VisionTransformer
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models as tv

from seewhy.errors import NoFeatureGridError, NonFiniteError
from seewhy.saliency import cam, grad_cam


def upsample_maps(maps, images):
    return F.interpolate(maps.detach(), images.shape[2:], mode="bilinear")[:, 0]


def make_vit(size=(32, 48), depth=2, **options):
    return VisionTransformer(size, 8, num_classes=5, embed_dim=24, depth=depth, num_heads=2, **options)


def make_convnext():
    # The first stage has as many channels as rows and columns on a 64 x 64 image.
    return ConvNeXt(num_classes=5, depths=(1, 1, 1, 1), dims=(16, 8, 8, 2), ls_init_value=1)


def make_torchvision_vit():
    model = tv.VisionTransformer(32, 8, 2, 2, 24, 48, num_classes=5)
    nn.init.normal_(model.heads.head.weight)  # it is initialized to zero
    return model


def make_torchvision_convnext():
    stages = [tv.convnext.CNBlockConfig(8, 12, 1), tv.convnext.CNBlockConfig(12, None, 1)]
    return tv.ConvNeXt(stages, layer_scale=1.0, num_classes=5)


def make_vgg():
    features = tv.vgg.make_layers([4, "M", 6, "M"])
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 5))


def read_channels_first(features):
    return features


def read_channels_last(features):
    return features.permute(0, 3, 1, 2)


def make_token_reader(prefix, height, width):
    return lambda features: features[:, prefix:].transpose(1, 2).unflatten(2, (height, width))


# Model factory, image size, expected target layer, and a function that reads its output as (N, C, h, w).
MODELS = {
    "timm resnet": (lambda: timm.create_model("test_resnet"), (64, 96), "layer4", read_channels_first),
    "timm efficientnet": (lambda: timm.create_model("test_efficientnet"), (64, 96), "bn2", read_channels_first),
    "timm convnext": (make_convnext, (64, 64), "stages", read_channels_first),
    "timm swin": (
        lambda: SwinTransformer((32, 64), num_classes=5, embed_dim=4, depths=(1, 1), num_heads=(1, 1), window_size=4),
        (32, 64),
        "norm",
        read_channels_last,
    ),
    "timm vit": (make_vit, (32, 48), "blocks.1.norm1", make_token_reader(1, 4, 6)),
    "timm vit, registers": (
        lambda: make_vit(reg_tokens=4, init_values=1.0),
        (32, 48),
        "blocks.1.norm1",
        make_token_reader(5, 4, 6),
    ),
    # 16 patches and 9 other tokens could be mistaken for a grid of 5 x 5.
    "timm vit, 25 tokens": (lambda: make_vit(32, reg_tokens=8), (32, 32), "blocks.1.norm1", make_token_reader(9, 4, 4)),
    "timm vit, normed keys": (
        lambda: make_vit((24, 32), qk_norm=True),
        (24, 32),
        "blocks.1.norm1",
        make_token_reader(1, 3, 4),
    ),
    "timm vit, any size": (
        lambda: make_vit(32, dynamic_img_size=True),
        (48, 24),
        "blocks.1.norm1",
        make_token_reader(1, 6, 3),
    ),
    "timm vit, pooled": (lambda: make_vit(global_pool="avg"), (32, 48), "norm", make_token_reader(1, 4, 6)),
    "timm vit, attention pool": (
        lambda: make_vit(global_pool="map", class_token=False),
        (32, 48),
        "norm",
        make_token_reader(0, 4, 6),
    ),
    "torchvision mobilenet": (
        lambda: tv.mobilenet_v3_small(width_mult=0.25),
        (64, 96),
        "features",
        read_channels_first,
    ),
    "torchvision densenet": (
        lambda: tv.DenseNet(4, (1, 1), 8, num_classes=5),
        (32, 48),
        "features",
        read_channels_first,
    ),
    "torchvision vgg": (make_vgg, (32, 48), "0", read_channels_first),
    "torchvision convnext": (make_torchvision_convnext, (32, 48), "features", read_channels_first),
    "torchvision swin": (
        lambda: tv.SwinTransformer([4, 4], 4, [1, 1], [1, 1], [4, 4]),
        (64, 64),
        "norm",
        read_channels_last,
    ),
    "torchvision vit": (
        make_torchvision_vit,
        (32, 32),
        "encoder.layers.encoder_layer_1.ln_1",
        make_token_reader(1, 4, 4),
    ),
}


def compute_reference(model, images, name, to_grid):
    """Return a layer's output and its gradient for each top class, by a full backward pass."""
    outputs = []

    def record_output(module, inputs, output):
        outputs.append(output)
        return output.clone()

    with model.get_submodule(name).register_forward_hook(record_output):
        (gradient,) = torch.autograd.grad(model(images).amax(1).sum(), outputs)
    return to_grid(outputs[0]), to_grid(gradient)


def assert_close_relative(actual, expected):
    scale = expected.abs().max()
    assert scale > 0
    assert_close(actual / scale, expected / scale, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_search_finds_target_layer_and_layout(family):
    make_model, size, name, to_grid = MODELS[family]
    model, images = make_model().eval(), torch.randn(3, 3, *size)
    features, gradient = compute_reference(model, images, name, to_grid)
    expected_cam = (features * gradient).sum(1, keepdim=True) * features.shape[2:].numel()
    expected_grad_cam = (features * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    assert_close_relative(cam(model, images, hold_norms=False), upsample_maps(expected_cam, images))
    assert_close_relative(grad_cam(model, images, hold_norms=False), upsample_maps(expected_grad_cam, images))


@pytest.mark.parametrize(
    ("name", "to_grid"), [("stages.0", read_channels_first), ("stages.0.blocks.0.mlp", read_channels_last)]
)
def test_layout_is_inferred_when_channels_equal_height_and_width(name, to_grid):
    model, images = make_convnext().eval(), torch.randn(2, 3, 64, 64)
    features, gradient = compute_reference(model, images, name, to_grid)
    assert features.shape[1:] == (16, 16, 16)
    expected = upsample_maps((features * gradient).sum(1, keepdim=True) * 256, images)
    assert_close_relative(cam(model, images, layer=name, hold_norms=False), expected)


def test_cam_equals_head_weights_times_last_features(cnn, images):
    targets = torch.tensor([4, 0, 2])
    expected = torch.einsum("nc,nchw->nhw", cnn[-1].weight[targets], cnn[:5](images))
    assert_close(cam(cnn, images, targets), upsample_maps(expected[:, None], images))


@pytest.mark.parametrize("layer", [None, "layer2", "layer3.0.conv1"])
def test_grad_cam_matches_captum(layer):
    model = timm.create_model("test_resnet", zero_init_last=False).eval()
    images, targets = torch.randn(3, 3, 64, 96), torch.tensor([1, 20, 300])
    captum_cam = LayerGradCam(model, model.get_submodule(layer or "layer4"))
    expected = upsample_maps(captum_cam.attribute(images, targets, relu_attributions=True), images)
    assert_close_relative(grad_cam(model, images, targets, layer=layer), expected)


def test_cam_on_vit_matches_captum():
    model, images = make_vit(reg_tokens=4).eval(), torch.randn(2, 3, 32, 48)
    products = LayerGradientXActivation(model, model.blocks[-1].norm1).attribute(images, target=3)
    expected = upsample_maps(make_token_reader(5, 4, 6)(products).sum(1, keepdim=True) * 24, images)
    assert_close_relative(cam(model, images, 3, hold_norms=False), expected)


@pytest.mark.parametrize(
    ("make_model", "norm", "head"),
    [
        (make_convnext, "head.norm", "head.fc"),
        (make_torchvision_convnext, "classifier.0", "classifier.2"),
        (lambda: make_vit(64, global_pool="avg"), "fc_norm", "head"),
        (lambda: make_vit(64, global_pool="avg", norm_layer="rmsnorm"), "fc_norm", "head"),
    ],
)
def test_cam_with_hold_norms_averages_to_logit(make_model, norm, head):
    model, images = make_model().eval(), torch.randn(2, 3, 64, 64)
    norm, head = model.get_submodule(norm), model.get_submodule(head)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    bias_logits = head(norm.bias) if getattr(norm, "bias", None) is not None else head.bias
    assert_close(cam(model, images, 2).mean((1, 2)), model(images)[:, 2] - bias_logits[2])


def test_grad_cam_defaults_to_hold_norms_only_for_automatic_token_layer():
    model, images = make_vit().eval(), torch.randn(2, 3, 32, 48)
    with_hold, without_hold = (grad_cam(model, images, hold_norms=hold) for hold in (True, False))
    assert (with_hold - without_hold).abs().max() > 0.01 * without_hold.max()
    assert_close_relative(grad_cam(model, images), with_hold)
    assert_close_relative(grad_cam(model, images, layer="blocks.1.norm1"), without_hold)

    model = make_torchvision_convnext().eval()
    captum_cam = LayerGradCam(model, model.features).attribute(images, 1, relu_attributions=True)
    assert_close_relative(grad_cam(model, images, 1), upsample_maps(captum_cam, images))


def test_inplace_relu_does_not_overwrite_named_layer(cnn, images):
    reference_model = copy.deepcopy(cnn)
    reference_model[4].inplace = False
    expected = upsample_maps(
        LayerGradCam(reference_model, reference_model[3]).attribute(images, 1, relu_attributions=True), images
    )
    assert_close_relative(grad_cam(cnn, images, 1, layer=cnn[3]), expected)


class FrozenBackbone(nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head, self.unused = backbone, head, nn.Conv2d(3, 2, 1)

    def forward(self, batch):
        with torch.no_grad():
            features = self.backbone(batch)
        self.unused(batch)
        return self.head(features)


def test_backbone_under_no_grad_with_unused_branch_gives_same_maps(cnn, images):
    assert_close(cam(FrozenBackbone(cnn[:5], cnn[5:]), images), cam(cnn, images))


def test_model_without_differentiable_grid_raises_no_feature_grid_error(cnn, images):
    with pytest.raises(NoFeatureGridError):
        cam(FrozenBackbone(cnn[:7], cnn[7:]), images)
    with pytest.raises(NoFeatureGridError):
        grad_cam(nn.Sequential(nn.Flatten(), nn.Linear(3 * 20 * 28, 5)), images)


def test_unsuitable_layer_is_not_reported_as_missing_grid(cnn, images):
    for model, batch, layer, message in [
        (FrozenBackbone(cnn[:5], cnn[5:]), images, "unused", "'unused'"),
        (make_vit(), torch.randn(1, 3, 32, 48), "blocks.1", r"'blocks\.1'.*blocks\.1\.norm1"),
        (cnn, images, "8", "'8'"),
    ]:
        with pytest.raises(ValueError, match=message) as error:
            cam(model, batch, layer=layer)
        assert not isinstance(error.value, NoFeatureGridError)


def test_nan_image_does_not_corrupt_layer_cache():
    model, images = make_vit().eval(), torch.randn(1, 3, 32, 48)
    with pytest.raises(NonFiniteError):
        cam(model, images * torch.nan)
    assert torch.equal(cam(model, images), cam(copy.deepcopy(model), images))


def test_non_finite_gradient_raises(cnn, images):
    with cnn[-1].register_forward_hook(lambda module, inputs, logits: (0 * logits).sqrt()):
        assert cnn(images).isfinite().all()
        with pytest.raises(NonFiniteError):
            cam(cnn, images)


def test_invalid_layer_or_model_raises(cnn, images):
    with pytest.raises(ValueError, match=r"no layer 'block'.*blocks"):
        cam(make_vit(), images, layer="block")
    with pytest.raises(ValueError, match="ReLU"):
        cam(cnn, images, layer=nn.ReLU())
    with pytest.raises(TypeError, match="function"):
        cam(lambda batch: cnn(batch), images)


def test_layer_search_is_repeated_after_model_changes(cnn, images):
    cam(cnn, images)
    cnn.insert(5, nn.Conv2d(10, 10, 3))
    assert_close(cam(cnn, images), cam(copy.deepcopy(cnn), images))

    model, images = make_vit().eval(), torch.randn(2, 3, 32, 48)
    cam(model, images)
    model.global_pool = "avg"
    assert_close(cam(model, images), cam(copy.deepcopy(model), images))


def test_layer_cache_does_not_keep_model_alive():
    model = make_vit()
    cam(model, torch.randn(1, 3, 32, 48))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("make_model", [lambda: make_vit(depth=12), MODELS["timm resnet"][0]], ids=["vit", "resnet"])
def test_flops_equal_one_forward_pass(make_model):
    model, images = make_model().eval(), torch.randn(2, 3, 32, 48)
    grad_cam(model, images)
    with FlopCounterMode(display=False) as grad_cam_counter:
        grad_cam(model, images)
    with FlopCounterMode(display=False) as forward_counter:
        model(images)
    assert grad_cam_counter.get_total_flops() <= 1.02 * forward_counter.get_total_flops()


def test_no_graph_is_built_before_target_layer(cnn, images):
    grad_cam(cnn, images)
    outputs = []
    with cnn[3].register_forward_hook(lambda module, inputs, output: outputs.append(output.requires_grad)):
        grad_cam(cnn, images)
    assert outputs == [False]


def test_model_with_gradient_checkpointing_gives_same_maps():
    model, images = timm.create_model("test_resnet", zero_init_last=False).eval(), torch.randn(2, 3, 64, 96)
    expected = cam(copy.deepcopy(model), images)
    model.set_grad_checkpointing()
    assert_close_relative(cam(model, images), expected)


class CachedScale(nn.Module):
    """Caches a function of its weight in the first forward pass."""

    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.zeros(())), None

    def forward(self, images):
        if self.scale is None:
            self.scale = self.weight.exp()
        return images * self.scale


def test_tensor_cached_by_model_has_no_graph(cnn, images):
    model = nn.Sequential(CachedScale(), cnn)
    cam(model, images)
    assert not model[0].scale.requires_grad
