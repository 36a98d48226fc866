import json

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

import seewhy
from seewhy.errors import ModelError, ModelFormatError, StaleCalibrationError
from seewhy.nn.copying import copy_model


@pytest.mark.parametrize("backbone", ["tiny_cnn", "tiny_vit"])
def test_saved_model_predicts_the_same_here_and_in_timm(request, backbone, colors, predict_colors, tmp_path):
    classifier = seewhy.train(colors, tmp_path, model=request.getfixturevalue(backbone))
    loaded = seewhy.load(tmp_path)
    predictions = predict_colors(loaded)
    assert predictions == predict_colors(classifier)
    assert loaded.summary == classifier.summary

    module = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    for prediction in predictions:
        confidence, index = module(transform(Image.open(prediction.path))[None]).softmax(1).max(1)
        assert module.pretrained_cfg["label_names"][index] == prediction.best_guess
        assert confidence.item() == pytest.approx(prediction.confidence, abs=1e-3)


@pytest.mark.parametrize("layer", ["cbam", "lcn"])
def test_load_replays_inserted_layers(tiny_cnn, colors, predict_colors, tmp_path, layer):
    module = seewhy.nn.insert(seewhy.load(tiny_cnn).module, layer)
    classifier = seewhy.train(colors, tmp_path, model=module)
    loaded = seewhy.load(tmp_path)
    assert seewhy.nn.recipe(loaded.module) == seewhy.nn.recipe(module) != []
    assert predict_colors(loaded) == predict_colors(classifier)


def test_load_replays_inserted_layers_on_custom_module(colors, tmp_path):
    def create_module():
        return torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 3)

    classifier = seewhy.train(colors, tmp_path, model=create_module(), insert=["se", "adl"], img_size=32)
    for module in (create_module(), copy_model(classifier.module)):
        loaded = seewhy.load(tmp_path, module=module)
        assert seewhy.nn.recipe(loaded.module) == seewhy.nn.recipe(classifier.module)
        assert not loaded.has_stale_threshold()


def test_timm_model_with_replaced_output_layer_loads_without_module(predict_colors, tmp_path):
    module = timm.create_model("test_resnet").eval()
    module.fc = torch.nn.Linear(module.fc.in_features, 2)
    classifier = seewhy.Classifier(module, ["a", "b"], img_size=48)
    classifier.save(tmp_path)
    assert predict_colors(tmp_path) == predict_colors(classifier)


def test_modified_timm_model_is_not_loaded_as_the_original(tmp_path):
    module = timm.create_model("test_resnet").eval()
    module.act1 = torch.nn.Tanh()
    seewhy.Classifier(module, img_size=48).save(tmp_path)
    with pytest.raises(ModelError, match="module=YourModule"):
        seewhy.load(tmp_path)


def test_grayscale_model_with_non_square_input_loads(predict_colors, tmp_path):
    module = timm.create_model("test_resnet", in_chans=1, num_classes=2).eval()
    classifier = seewhy.Classifier(module, img_size=(32, 48), mean=0.4, std=0.3)
    classifier.save(tmp_path)
    assert predict_colors(tmp_path) == predict_colors(classifier)


def test_newer_format_is_neither_read_nor_overwritten(model_copy, trained, edit_config):
    edit_config(model_copy, format_version=99)
    for action in (seewhy.load, seewhy.load(trained).save):
        with pytest.raises(ModelFormatError, match="format_version 99"):
            action(model_copy)


def test_linear_head_is_saved_in_format_1(trained):
    config = json.loads((trained / "config.json").read_text())
    assert config["format_version"] == 1
    assert "head" not in config


@pytest.mark.parametrize("name", ["model.safetensors", "calibration.safetensors", "config.json"])
def test_truncated_file_raises_model_error(model_copy, name):
    (model_copy / name).write_bytes((model_copy / name).read_bytes()[:100])
    with pytest.raises(ModelError, match="cannot"):
        seewhy.load(model_copy)


def test_config_cannot_name_other_files_to_read(model_copy, predict_colors, trained, edit_config):
    edit_config(model_copy, model_args={"checkpoint_path": "missing.pth", "pretrained": True})
    assert predict_colors(model_copy) == predict_colors(trained)


def test_changed_weights_file_requires_calibration(model_copy, colors, predict_colors):
    weights = load_file(model_copy / "model.safetensors")
    save_file(weights | {"fc.bias": weights["fc.bias"] + 1}, model_copy / "model.safetensors")
    with pytest.raises(StaleCalibrationError):
        seewhy.predict(model_copy, colors / "test")
    seewhy.calibrate(model_copy, colors / "test", model_copy, reject_rate=0.1)
    predictions = [prediction for prediction in predict_colors(model_copy) if "yellow" not in prediction.path]
    assert np.mean([prediction.label is None for prediction in predictions]) < 0.2


@pytest.mark.parametrize("through_data", [False, True])
def test_weights_changed_in_memory_require_calibration(trained, predict_colors, tmp_path, through_data):
    classifier = seewhy.load(trained)
    predict_colors(classifier)
    weight = classifier.module.fc.weight
    (weight.data if through_data else weight.detach()[0, 1:2]).add_(0.1)
    for action in (lambda: predict_colors(classifier), lambda: classifier.save(tmp_path)):
        with pytest.raises(StaleCalibrationError):
            action()


def test_half_precision_model_keeps_its_threshold(tiny_cnn, colors, tmp_path):
    seewhy.train(colors, tmp_path, model=seewhy.load(tiny_cnn).module.bfloat16())
    assert seewhy.evaluate(tmp_path, colors).accuracy == 1


def test_load_and_save_preserve_random_state(trained, tmp_path):
    state = torch.get_rng_state()
    seewhy.load(trained).save(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
