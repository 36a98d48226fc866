import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import seewhy
from seewhy.errors import ModelError, OptionError
from seewhy.models.runtime import LinearAsConvolution


def create_module(*activation, num_outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, num_outputs), *activation
    )


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_logits_are_read_before_final_softmax(activation):
    images = torch.randn(2, 3, 8, 8)
    output = seewhy.Classifier(create_module(activation), img_size=8)(images)
    assert_close(output.logits, create_module()(images))
    assert_close(output.embedding, create_module()[:-1](images))


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_single_logit_gives_two_classes(activation):
    images = torch.randn(2, 3, 8, 8)
    output = seewhy.Classifier(create_module(activation, num_outputs=1), ["no", "yes"], img_size=8)(images)
    assert_close(output.logits.softmax(1)[:, 1], create_module(num_outputs=1)(images).sigmoid()[:, 0])


def test_model_without_final_linear_layer_keeps_its_own_logits():
    class ScaledLogits(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = create_module()

        def forward(self, images):
            return SimpleNamespace(logits=self.body(images) * 4)

    images = torch.randn(2, 3, 8, 8)
    output = seewhy.Classifier(ScaledLogits(), img_size=8)(images)
    assert_close(output.logits, create_module()(images) * 4)
    assert output.embedding is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_convnext", {}),
        ("mobilenetv3_small_050", {}),
        ("test_vit2", {"img_size": 64}),
        ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 1}),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": (1, 1), "num_heads": (3, 6)}),
    ],
)
def test_one_pass_gives_logits_and_map_of_timm_model(name, options):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=4, **options).eval()
    classifier, images = seewhy.Classifier(module, img_size=64), torch.randn(2, 3, 64, 64)
    passes = []
    first_convolution = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    with first_convolution.register_forward_hook(lambda *_: passes.append(1)), torch.inference_mode():
        output = classifier(images, with_map=True)
    assert len(passes) == 1
    assert_close(output.logits, module(images))
    assert_close(classifier.head.to_linear()(output.embedding), output.logits)
    assert output.score_map.shape[1] == output.score_map.shape[2] > 1
    assert output.score_map.amax((1, 2)).tolist() == [1, 1]


def test_predict_preserves_mode_and_weights_of_module(create_color_image):
    module = torchvision.models.resnet18(num_classes=2).train()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    (prediction,) = seewhy.predict(module, create_color_image("red", np.random.default_rng(0)), img_size=64, boxes=True)
    assert prediction.box is not None
    assert all(layer.training for layer in module.modules())
    assert_close(module.state_dict(), before)


def test_wrong_labels_and_sizes_are_refused():
    with pytest.raises(OptionError, match="3 classes but 2"):
        seewhy.Classifier(create_module(), ["a", "b", "b"], img_size=8)
    with pytest.raises(OptionError, match="3 classes but 2"):
        seewhy.Classifier(create_module(), img_size=8).replace(labels=["a", "b"])
    with pytest.raises(ModelError, match="224"):
        seewhy.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_plain_pass_of_timm_model_registers_no_hook(name, monkeypatch):
    module = timm.create_model(name, num_classes=3).eval()
    classifier, images = seewhy.Classifier(module), torch.randn(1, 3, 160, 160)
    for method in ("register_forward_hook", "register_forward_pre_hook"):
        monkeypatch.setattr(nn.Module, method, lambda *_, **__: pytest.fail("a hook was registered"))
    assert_close(classifier(images).logits, module(images))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("is_on_output_layer", [False, True])
@pytest.mark.parametrize("is_registered_first", [False, True])
def test_user_hooks_are_honored(name, is_on_output_layer, is_registered_first):
    torch.manual_seed(0)
    module, images, calls = timm.create_model(name, num_classes=3).eval(), torch.randn(2, 3, 160, 160), []
    target = module.get_classifier() if is_on_output_layer else module
    classifier = None if is_registered_first else seewhy.Classifier(module)
    target.register_forward_hook(lambda *_: calls.append(1))
    classifier = classifier or seewhy.Classifier(module)
    calls.clear()
    classifier(images)
    assert calls == [1]

    target.register_forward_pre_hook(lambda _, inputs: -3 * inputs[0])
    classifier = seewhy.Classifier(module) if is_registered_first else classifier
    for with_map in (False, True):
        assert_close(classifier(images, with_map=with_map).logits, module(images))


def test_hook_that_changes_timm_output_is_honored():
    module, images = timm.create_model("test_resnet", num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    module.register_forward_hook(lambda _module, _inputs, logits: logits * 4 + 1)
    assert_close(seewhy.Classifier(module, img_size=32)(images).logits, module(images))


@pytest.mark.parametrize(
    "name", ["labels", "preprocessing", "detector", "summary", "head", "module", "network", "components"]
)
def test_attributes_are_read_only(color_counter, name):
    for value in (None, nn.Identity()):
        with pytest.raises(AttributeError, match=name):
            setattr(color_counter, name, value)


def test_replace_shares_weights_and_leaves_original_unchanged(color_counter):
    renamed = color_counter.replace(labels=["r", "g", "b"])
    assert (renamed.labels, color_counter.labels) == (["r", "g", "b"], ["red", "green", "blue"])
    assert renamed.module is color_counter.module


@pytest.mark.parametrize("copy_classifier", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_predicts_the_same_and_is_independent(trained, predict_colors, copy_classifier, tmp_path):
    original = seewhy.load(trained)
    expected = predict_colors(original)
    copied = copy_classifier(original)
    with torch.no_grad():
        for tensor in original.state_dict().values():
            tensor.zero_()
    assert predict_colors(copied) == expected
    copied.save(tmp_path)
    assert predict_colors(tmp_path) == expected


THREADED_MODULES = {
    "cnn": lambda: timm.create_model("test_resnet", num_classes=4, drop_rate=0.5),
    "vit": lambda: timm.create_model("test_vit", num_classes=4, img_size=64, proj_drop_rate=0.5),
    "custom": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=4),
    "one stage": lambda: nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), *create_module()),
}


@pytest.mark.parametrize("name", THREADED_MODULES)
@pytest.mark.parametrize("is_training", [False, True])
def test_threads_give_serial_results(name, is_training, create_color_image):
    torch.manual_seed(0)
    module = THREADED_MODULES[name]().train(is_training)
    classifier, state = seewhy.Classifier(module, img_size=64), copy.deepcopy(module.state_dict())
    jobs = [(color, boxes) for color in ("red", "blue") for boxes in (False, True)]
    barrier = threading.Barrier(len(jobs), timeout=60)

    def predict_repeatedly(job):
        images = [create_color_image(job[0], np.random.default_rng(seed)) for seed in range(3)]
        predictions = seewhy.predict(classifier, images, boxes=job[1], topk=4, batch_size=1, workers=0)
        return [(prediction.top, prediction.boxes) for prediction in predictions]

    def predict_after_barrier(job):
        barrier.wait()
        return predict_repeatedly(job)

    with ThreadPoolExecutor(len(jobs)) as pool:
        actual = list(pool.map(predict_after_barrier, jobs))  # first, so that lazy attributes race too
    assert actual == list(map(predict_repeatedly, jobs))
    assert {layer.training for layer in module.modules()} == {is_training}
    assert_close(module.state_dict(), state)


@pytest.mark.parametrize("name", THREADED_MODULES)
@pytest.mark.parametrize(("outer_map", "inner_map"), [(True, True), (True, False), (False, True)])
def test_pass_is_unaffected_by_another_thread_within_it(name, outer_map, inner_map):
    torch.manual_seed(0)
    module = THREADED_MODULES[name]().train()
    classifier, images = seewhy.Classifier(module, img_size=64), torch.randn(2, 1, 3, 64, 64)

    def run_pass(index, with_map):
        with classifier.inference_mode():
            output = classifier(images[index], with_map=with_map)
        return output.logits, output.score_map

    expected, inner_results = [run_pass(0, outer_map), run_pass(1, inner_map)], []

    def run_inner_pass(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                inner_results.append(pool.submit(run_pass, 1, inner_map).result())

    leaves = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    with leaves[0].register_forward_hook(run_inner_pass), leaves[-2].register_forward_hook(run_inner_pass):
        assert_close(run_pass(0, outer_map), expected[0])
    assert inner_results
    assert_close(inner_results, [expected[1]] * len(inner_results))


@pytest.mark.parametrize("shape", [(200, 12), (2, 9, 9, 12), (3, 12), (12,)])
def test_convolution_kernel_equals_linear_layer(shape):
    layer, values = nn.Linear(12, 7), torch.randn(shape)
    with LinearAsConvolution():
        result = layer(values)
    assert_close(result, layer(values))
