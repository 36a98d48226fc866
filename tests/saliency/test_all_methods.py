"""The contract that all attribution methods have in common."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seewhy import saliency
from seewhy.errors import NonFiniteError
from seewhy.localization.resizing import normalize_map


class PostprocessedModel(nn.Module):
    def __init__(self, model, postprocess):
        super().__init__()
        self.model, self.postprocess = model, postprocess

    def forward(self, batch):
        return self.postprocess(self.model(batch))


def assert_same_maps(actual, expected, tolerance=1e-3):
    """Compare relative to each map's own range, so that a large constant cannot hide a difference."""
    value_range = expected.amax((-2, -1), keepdim=True) - expected.amin((-2, -1), keepdim=True)
    assert value_range.max() > 0
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= tolerance * value_range + 1e-6).all()


def get_state(model):
    return (
        [(module.training, len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()],
        [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()],
        {name: value.tolist() for name, value in model.state_dict().items()},
    )


def test_default_target_is_top_class(method, cnn, images):
    maps = method(cnn, images)
    assert (maps.shape, maps.dtype, maps.requires_grad) == ((3, 20, 28), torch.float32, False)
    assert_close(maps, method(cnn, images, cnn(images).argmax(1)))


def test_multiple_targets_match_single_targets(method, cnn, images):
    targets = torch.tensor([[0, 4], [2, 4], [1, 4]])
    maps = method(cnn, images, targets)
    assert_same_maps(maps[:, 0], method(cnn, images, [0, 2, 1]))
    assert_same_maps(maps[:, 1], method(cnn, images, 4))
    assert method(cnn, images, targets[:, :1]).shape == (3, 1, 20, 28)


def test_batch_size_does_not_change_maps(method, cnn, images):
    maps = method(cnn, images)
    assert_same_maps(method(cnn, images, batch_size=2), maps)
    assert_same_maps(method(cnn, images[2:]), maps[2:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_under_no_grad_and_inference_mode(method, mode, cnn, images):
    expected = method(cnn, images)
    with mode():
        frozen = copy.deepcopy(cnn).requires_grad_(False)
        assert_close(method(frozen, images.clone(), cnn(images).argmax(1)), expected)
        assert_close(method(cnn, images), expected)
        assert not torch.is_grad_enabled()
        trainable = copy.deepcopy(cnn)
    assert_close(method(trainable, images), expected)
    assert all(parameter.requires_grad for parameter in trainable.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_images_are_cast_to_model_dtype(method, dtype, cnn, images):
    targets = cnn(images[2:]).argmax(1)
    expected = method(cnn, images[2:], targets)
    maps = method(cnn.to(dtype), images[2:], targets)
    assert maps.dtype == torch.float32
    assert_same_maps(maps, expected, tolerance=0.25 if dtype == torch.bfloat16 else 0.05)


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: {"logits": logits, "other": None},
        lambda logits: logits[:, :, None, None],
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
    ],
    ids=["attribute", "mapping", "unflattened", "softmax", "log-softmax"],
)
def test_all_output_formats_give_same_maps(method, postprocess, cnn, images):
    assert_same_maps(method(PostprocessedModel(cnn, postprocess), images), method(cnn, images))


@pytest.mark.parametrize("column", [0, slice(0, 1)], ids=["(N,)", "(N, 1)"])
def test_single_logit_equals_two_classes_with_zero_logit(method, column, cnn, images):
    cnn[-1].bias.data[0] = -2 - (cnn(images)[0, 0] - cnn[-1].bias[0]).item()
    single = PostprocessedModel(cnn, lambda logits: logits[:, column])
    pair = PostprocessedModel(cnn, lambda logits: torch.stack([logits[:, 0], 0 * logits[:, 0]], dim=1))
    assert_same_maps(method(single, images), method(pair, images, 0))
    with pytest.raises(ValueError, match="one output"):
        method(single, images, 1)


def test_constant_model_gives_constant_maps(method, cnn, images):
    nn.init.zeros_(cnn[-1].weight)
    cnn[-1].bias.data = torch.arange(5.0)
    assert_close(saliency.normalize(method(cnn, images)), torch.zeros(3, 20, 28), rtol=0, atol=0)


def test_model_images_and_rng_are_unchanged(method, cnn, images):
    expected, original = method(cnn, images), images.clone()
    cnn.train()
    cnn[3].eval().requires_grad_(False)
    state, random_state = get_state(cnn), torch.get_rng_state()
    assert_close(method(cnn, images), expected)
    assert get_state(cnn) == state
    assert torch.equal(images, original)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("successful_calls", [0, 1, 2])
def test_model_is_unchanged_after_exception(method, successful_calls, cnn, images):
    remaining_calls = iter(range(successful_calls))

    def raise_after_limit(logits):
        if next(remaining_calls, None) is None:
            raise RuntimeError("out of memory")
        return logits

    model = PostprocessedModel(cnn, raise_after_limit).train()
    state = get_state(model)
    with pytest.raises(RuntimeError, match="out of memory"):
        method(model, images)
    assert get_state(model) == state
    assert torch.is_grad_enabled()


def test_model_may_modify_its_input(method, cnn, images):
    original = images.clone()
    maps = method(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), cnn), images)
    assert_close(maps, method(nn.Sequential(nn.LeakyReLU(0.5), cnn), original))
    assert torch.equal(images, original)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"images": torch.zeros(3, 20, 28)}, ValueError, r"\(3, 20, 28\)"),
        ({"images": torch.zeros(0, 3, 20, 28)}, ValueError, r"\(0, 3, 20, 28\)"),
        ({"images": torch.zeros(3, 3, 20, 28, dtype=torch.uint8)}, TypeError, "uint8"),
        ({"images": torch.full((3, 3, 20, 28), torch.nan)}, NonFiniteError, None),
        ({"images": "cat.jpg"}, TypeError, "is a str"),
        ({"targets": 5}, ValueError, "from 0 to 4"),
        ({"targets": -1}, ValueError, "from 0 to 4"),
        ({"targets": [0, 1]}, ValueError, r"\(3, T\)"),
        ({"targets": 1.5}, TypeError, "integer"),
        ({"targets": "cat"}, TypeError, "class indices"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
    ],
)
def test_invalid_argument_raises(method, overrides, error, message, cnn, images):
    with pytest.raises(error, match=message):
        method(cnn, **{"images": images, **overrides})


def test_output_that_is_not_class_scores_raises(method, cnn, images):
    with pytest.raises(TypeError, match="returned a tuple"):
        method(PostprocessedModel(cnn, lambda logits: (logits, logits)), images)
    with pytest.raises(ValueError, match=r"returned shape \(\d, 10, 5, 7\)"):
        method(cnn[:5], images)


def test_normalize_rescales_each_map_independently():
    maps = torch.tensor([[[-1.0, 0], [1, 3]], [[1e-20, 2e-20], [3e-20, 5e-20]], [[7, 7], [7, 7]]])
    expected = [[0, 0.25], [0.5, 1]]
    assert_close(saliency.normalize(maps), torch.tensor([expected, expected, [[0, 0], [0, 0]]]))


def test_array_and_tensor_normalization_agree():
    maps = torch.randn(3, 5, 7)
    maps[2] = 7
    maps[2, 0, 0] = torch.nextafter(maps[2, 0, 0], torch.tensor(8.0))  # constant up to rounding
    normalized = saliency.normalize(maps)
    assert not normalized[2].any()
    for values, expected in zip(maps, normalized, strict=True):
        assert torch.equal(torch.from_numpy(normalize_map(values.numpy())), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logit_raises(method, value, cnn, images):
    cnn[-1].bias.data[2] = value
    with pytest.raises(NonFiniteError):
        method(cnn, images, 0)


def test_masked_class_may_have_logit_of_negative_infinity(method, cnn, images):
    masked = PostprocessedModel(cnn, lambda logits: logits + torch.tensor([0, 0, 0, 0, -torch.inf]))
    assert_same_maps(
        method(masked, images, 0), method(PostprocessedModel(cnn, lambda logits: logits[:, :4]), images, 0)
    )


class FlattenWithView(nn.Module):
    def forward(self, features):
        return features.view(len(features), -1)


def test_model_may_call_view_on_feature_maps(method, cnn, images):
    head = nn.Linear(10 * 5 * 7, 5)
    maps = method(nn.Sequential(cnn[:5], FlattenWithView(), head), images)
    assert_same_maps(maps, method(nn.Sequential(cnn[:5], nn.Flatten(), head), images))
