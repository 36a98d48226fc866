import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import seewhy
from seewhy import nn
from seewhy.nn.insertion import NoInsertionPointError


def test_second_head_trains_on_pixels_below_threshold():
    layer, head = nn.ACoL(2, width=4), torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.eye_(head.weight)
    x = torch.tensor([[[[10.0, 7, 6, 0]], [[1, 1, 1, 1]]]], requires_grad=True)
    assert_close(layer(x), x)
    loss = layer.extra_loss(torch.tensor([0]), head)
    assert_close(loss, F.cross_entropy(torch.tensor([[6 / 4, 2 / 4]]), torch.tensor([0]))[None])
    loss.backward()
    assert (x.grad[0, 0, 0] != 0).tolist() == [False, False, True, True]
    assert layer.second[-1].weight.grad.any()
    assert layer.first[-1].weight.grad is None
    assert_close(layer.fused_maps(x, head.weight[:1]), torch.tensor([[[1, 0.7, 1, 0]]]))
    with pytest.raises(RuntimeError, match="extra_loss"):
        layer.extra_loss(torch.tensor([0]), head)


def test_copies_do_not_inherit_pending_forward_pass():
    layer, head, labels = nn.ACoL(2, width=4), torch.nn.Linear(2, 2), torch.tensor([0])
    layer(torch.randn(1, 2, 3, 3, requires_grad=True).relu())
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(RuntimeError, match="extra_loss"):
            duplicate.extra_loss(labels, head)
    assert layer.extra_loss(labels, head).requires_grad


@pytest.mark.parametrize("is_compiled", [False, True])
def test_extra_loss_is_thread_local(is_compiled, randomize_weights, map_concurrently):
    if is_compiled and torch.__version__.startswith("2.11."):
        pytest.skip("PyTorch 2.11 reports compilation as an export, in which ACoL records nothing")
    layer, head = randomize_weights(nn.ACoL(4, width=4)), torch.nn.Linear(4, 2)
    inputs = list(torch.randn(3, 2, 4, 5, 6))

    def compute_loss(module, x):
        module(x)
        return layer.extra_loss(torch.arange(2), head)

    expected = [compute_loss(layer, x) for x in inputs]
    model = torch.nn.Sequential(torch.compile(layer, fullgraph=True, backend="eager") if is_compiled else layer)
    assert_close(compute_loss(model, inputs[0]), expected[0])
    assert_close(map_concurrently(lambda x: compute_loss(model, x), inputs, model), expected)


@pytest.mark.parametrize("name", ["timm_resnet", "test_efficientnet", "densenet", "torchvision_vgg"])
def test_inserted_acol_starts_as_identity_and_replays(name, build_model, randomize_weights):
    model, x = build_model(name), torch.randn(2, 3, 64, 64)
    inserted = nn.insert(model, "acol", width=8)
    assert_close(inserted(x), model(x))
    replayed = nn.replay(model, nn.recipe(inserted))
    replayed.load_state_dict(randomize_weights(inserted).state_dict())
    assert_close(replayed(x), inserted(x))


def test_insert_rejects_classifier_with_hidden_layers(build_model):
    with pytest.raises(NoInsertionPointError, match="acol"):
        nn.insert(build_model("timm_vgg"), "acol")


def test_train_updates_both_heads_and_explain_uses_fused_map(colors, tiny_cnn, tmp_path):
    options = {"epochs": 1, "keep": "last", "method": "softmax"}
    seewhy.train(colors, tmp_path / "model", model=tiny_cnn, insert="acol", **options)
    classifier, image_path = seewhy.load(tmp_path / "model"), colors / "test/red/0.png"
    (layer,) = [module for module in classifier.modules() if isinstance(module, nn.ACoL)]
    assert layer.first[-1].weight.any()
    assert layer.second[-1].weight.any()
    original_map = seewhy.explain(classifier, image_path)[0].map
    classifier = classifier.replace(detector=None)
    torch.nn.init.normal_(layer.second[-1].weight, std=10)
    assert abs(seewhy.explain(classifier, image_path)[0].map - original_map).max() > 0.05
