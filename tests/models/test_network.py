import copy

import pytest
import timm
import torch
import torchvision
from torch.testing import assert_close

import seewhy
from seewhy.models.attention_map import _compute_contributions

MODELS = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=4),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=4),
    "channels last": lambda: timm.create_model("test_mambaout", num_classes=4),
    "class token": lambda: timm.create_model("test_vit", num_classes=4, img_size=(64, 96)),
    "pooled tokens": lambda: timm.create_model("test_vit", num_classes=4, img_size=(64, 96), global_pool="avg"),
    "torchvision": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=4),
}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_map_is_of_requested_class_and_has_no_side_effects(name):
    classifier = seewhy.Classifier(MODELS[name]().eval(), img_size=(64, 96))
    images = torch.randn(3, 3, 64, 96)
    with torch.no_grad():
        plain, mapped = classifier(images), classifier(images, with_map=True)
        predictions = plain.logits.argmax(1)
        classes = torch.tensor([-1, predictions[1], (predictions[2] + 1) % 4])
        requested = classifier(images, with_map=True, classes=classes)
        assert not torch.is_grad_enabled()
    with torch.inference_mode():
        single = classifier(images[1:2].clone(), with_map=True)
    assert_close(mapped.logits, plain.logits)
    assert_close(requested.score_map[:2], mapped.score_map[:2])
    assert (requested.score_map[2] - mapped.score_map[2]).abs().max() > 0.05
    assert_close(single.score_map, mapped.score_map[1:2], atol=0.01, rtol=0)
    assert mapped.score_map.shape[1] < 64  # not the plain CAM of a model without recognizable stages
    assert not mapped.logits.requires_grad
    assert all(weight.grad is None for weight in classifier.parameters())
    assert not any(submodule._forward_hooks for submodule in classifier.modules())


def test_model_built_in_inference_mode_has_same_map():
    module, images = MODELS["resnet"]().eval(), torch.randn(1, 3, 64, 64)
    expected = seewhy.Classifier(module, img_size=64)(images, with_map=True).score_map
    with torch.inference_mode():
        assert_close(seewhy.Classifier(copy.deepcopy(module), img_size=64)(images, with_map=True).score_map, expected)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_token_contributions_sum_to_attention_output_of_class_token(is_wrapped):
    block = MODELS["class token"]().blocks[0].eval()
    tokens, directions = torch.randn(2, 9, 64), torch.randn(2, 2, 64)
    with torch.no_grad():
        block.ls1 = timm.layers.LayerScale(64, inplace=True)
        block.ls1.gamma.normal_()
        block.attn.proj.bias.normal_()
        attention_output = block.ls1(block.attn(tokens)[:, 0] - block.attn.proj.bias)
        if is_wrapped:  # as a compressed layer, which has no weights to read
            block.attn.proj = torch.nn.Sequential(block.attn.proj)
        contributions = _compute_contributions(block, block.attn.qkv(tokens), directions).sum(1)
    assert_close(contributions[:, :2], (directions @ attention_output[..., None])[..., 0], atol=1e-4, rtol=1e-4)
