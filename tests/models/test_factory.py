import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants

import seewhy
from seewhy.data.names import ClassIndex
from seewhy.errors import DownloadError, ModelError, OptionError

CLIP_TOWER = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
IMAGENET_MODEL = "test_resnet.r160_in1k"
IMAGE = np.zeros((32, 32, 3), np.uint8)
NUMBERED_LABELS = [str(index) for index in range(1000)]


def save_with_timm(module, directory):
    timm.models.save_for_hf(module, directory, safe_serialization=True)
    return f"local-dir:{directory}"


@pytest.fixture(scope="module")
def imagenet_classifier():
    try:
        return seewhy.load(IMAGENET_MODEL, img_size=32)
    except DownloadError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", "did you mean resnet18"),
        ("some/where", "no model directory"),
        ("sknet26", "no pretrained weights"),
    ],
)
def test_missing_model_error_gives_remedy(name, message):
    with pytest.raises(ModelError, match=message):
        seewhy.load(name)


def test_saved_model_refuses_other_image_size(trained):
    assert seewhy.load(trained, img_size=48).preprocessing.size == (48, 48)
    with pytest.raises(OptionError, match="48 x 48"):
        seewhy.load(trained, img_size=32)


def test_backbone_without_classes_cannot_predict(tiny_vit):
    with pytest.raises(ModelError, match="seewhy train"):
        seewhy.load(tiny_vit)


@pytest.mark.parametrize("is_saved", [False, True])
def test_clip_tower_cannot_predict_but_can_be_trained(colors, tmp_path, is_saved):
    torch.manual_seed(0)
    module = timm.create_model(CLIP_TOWER, depth=1, img_size=32).eval()
    model = save_with_timm(module, tmp_path / "clip") if is_saved else module
    with pytest.raises(ModelError, match="embedding"):
        seewhy.predict(model, IMAGE)
    seewhy.train(colors, tmp_path / "model", model=model)
    assert seewhy.evaluate(tmp_path / "model", colors).accuracy == 1


def test_classifier_of_a_projection_size_can_predict():
    custom = timm.create_model("test_resnet", num_classes=512)
    tower = timm.create_model(CLIP_TOWER, depth=1, img_size=32)
    for model in (custom, seewhy.Classifier(tower, [f"class {index}" for index in range(512)])):
        assert len(seewhy.load(model, img_size=32).labels) == 512


@pytest.mark.parametrize("is_saved", [False, True])
def test_custom_model_of_1000_classes_is_numbered(tmp_path, is_saved):
    module = timm.create_model("test_resnet")
    assert seewhy.load(save_with_timm(module, tmp_path) if is_saved else module).labels == NUMBERED_LABELS


def test_architecture_without_hub_repository_is_numbered():
    module = timm.create_model("gcvit_xxtiny")
    assert seewhy.Classifier(module).labels == NUMBERED_LABELS


def test_imagenet_labels_are_readable_distinct_and_have_aliases(imagenet_classifier):
    labels = imagenet_classifier.labels
    assert labels[:3] == ["tench", "goldfish", "great white shark"]
    assert (labels[134], labels[517]) == ("crane (n02012849)", "crane (n03126707)")
    index = ClassIndex(labels, imagenet_classifier.aliases)
    assert index.find_all(["n01443537", "Tinca tinca", "great_white_shark"]).tolist() == [1, 0, 2]


@pytest.mark.parametrize("is_cache_empty", [False, True])
def test_imagenet_labels_depend_on_weights(imagenet_classifier, tmp_path, monkeypatch, is_cache_empty):
    if is_cache_empty:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    loaded = seewhy.load(save_with_timm(imagenet_classifier.module, tmp_path / "model"))
    assert loaded.labels == imagenet_classifier.labels
    with torch.no_grad():  # as if it had been trained on 1,000 other classes
        weight = loaded.module.fc.weight
        weight.copy_(weight[torch.randperm(1000, generator=torch.Generator().manual_seed(0))])
    assert seewhy.load(loaded.module).labels == NUMBERED_LABELS
