import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import seewhy
from seewhy.errors import ModelFormatError
from seewhy.models.heads.discriminant import cross_validate
from seewhy.models.integrity import _is_near_fold_heads
from seewhy.openset.folds import assign_folds

CALIBRATION = "calibration.safetensors"
KINDS = ("frozen", "tuned", "compressed")
EDITS = {"size": [32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.9, 0.9, 0.9], "interpolation": "bilinear"}


def create_module(num_classes=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
    return nn.Sequential(*layers).eval()


def create_samples(num_classes, class_size, seed):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(color + rng.normal(0, 10, 3), 12, (8, 8, 3)).clip(0, 255).astype(np.uint8), str(index))
        for index, color in enumerate(rng.uniform(30, 220, (num_classes, 3)))
        for _ in range(class_size)
    ]


def remove_digests(directory):
    """Turn a directory into what release 0.1 saved: without the digest and the header of its calibration file."""
    config = json.loads((directory / "config.json").read_text())
    del config["calibration_digest"]
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / CALIBRATION).items()}
    save_file(tensors, directory / CALIBRATION)


@pytest.mark.parametrize("command", ["train", "calibrate"])
def test_calibration_file_of_similar_model_is_refused(tmp_path, command):
    samples = create_samples(3, 12, seed=0)
    for name, subset in (("first", samples), ("second", samples[1:])):
        if command == "train":
            seewhy.train(subset, tmp_path / name, model=create_module(), img_size=8)
        else:  # the weights are the same
            seewhy.calibrate(create_module(), subset, tmp_path / name, img_size=8)
    shutil.copy(tmp_path / "second" / CALIBRATION, tmp_path / "first")
    with pytest.raises(ModelFormatError, match=CALIBRATION):
        seewhy.load(tmp_path / "first", module=create_module())


def test_calibration_files_are_not_interchangeable_between_releases(model_copy, released_models, tmp_path):
    released = shutil.copytree(released_models / "frozen", tmp_path / "released")
    shutil.copy(model_copy / CALIBRATION, released)
    shutil.copy(released_models / "frozen" / CALIBRATION, model_copy)
    for directory in (released, model_copy):
        with pytest.raises(ModelFormatError, match=CALIBRATION):
            seewhy.load(directory)


# The compressed directory has no summary, and the tuned file has no heads, so that pair offers nothing to compare.
@pytest.mark.parametrize(
    ("kind", "other_kind"), [pair for pair in itertools.permutations(KINDS, 2) if pair != ("compressed", "tuned")]
)
def test_released_directory_refuses_other_calibration_file(released_models, tmp_path, kind, other_kind):
    directory = shutil.copytree(released_models / kind, tmp_path / kind)
    shutil.copy(released_models / other_kind / CALIBRATION, directory)
    with pytest.raises(ModelFormatError, match=CALIBRATION):
        seewhy.load(directory)


@pytest.mark.parametrize(
    ("num_classes", "class_size", "method", "epochs"),
    [(3, 2, "auto", 0), (3, 12, "energy", 0), (30, 2, "energy", 0), (3, 12, "scale", 1)],
)
def test_content_check_accepts_only_own_calibration_file(tmp_path, num_classes, class_size, method, epochs):
    options = {"model": create_module(), "img_size": 8, "method": method}
    options |= {"epochs": epochs, "keep": "last"} if epochs else {}
    for seed in range(2):
        seewhy.train(create_samples(num_classes, class_size, seed), tmp_path / str(seed), **options)
        remove_digests(tmp_path / str(seed))
        seewhy.load(tmp_path / str(seed), module=create_module(num_classes))
    shutil.copy(tmp_path / "1" / CALIBRATION, tmp_path / "0")
    with pytest.raises(ModelFormatError, match=CALIBRATION):
        seewhy.load(tmp_path / "0", module=create_module(num_classes))


@pytest.mark.parametrize(("num_classes", "class_size"), [(2, 2), (2, 3), (3, 2), (20, 2), (2, 10)])
def test_final_head_is_near_its_own_fold_heads(num_classes, class_size):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(num_classes).repeat_interleave(class_size)
    for separation, decay in itertools.product((0, 1, 30), (0, 1, 3)):
        means, noise = (torch.randn(count, 16, generator=generator) for count in (num_classes, len(labels)))
        features = (means[labels] * separation + noise) * torch.arange(1.0, 17) ** -decay
        fold_heads, _ = cross_validate(features, labels, assign_folds(labels))
        assert _is_near_fold_heads(fold_heads.config.fit_layer(features, labels).weight, fold_heads.weights)


def test_released_directory_with_retrained_head_opens_for_calibration(released_models, tmp_path):
    directory = shutil.copytree(released_models / "frozen", tmp_path / "frozen")
    weights = load_file(released_models / "frozen/model.safetensors")
    save_file(weights | {"head.weight": -weights["head.weight"]}, directory / "model.safetensors")
    assert seewhy.load(directory).has_stale_threshold()


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize(("key", "value"), [*EDITS.items(), ("levels", {"black": 0, "white": 4095})])
def test_edited_preprocessing_is_refused(model_copy, edit_config, is_custom, key, value):
    if is_custom:
        seewhy.Classifier(create_module(), img_size=8).save(model_copy)
    elif key == "interpolation":
        value = "bicubic"  # this timm model's own is bilinear
    edit_config(model_copy, "preprocessing", **{key: value})
    with pytest.raises(ModelFormatError, match=f"preprocessing.{key}"):
        seewhy.load(model_copy, module=create_module() if is_custom else None)


@pytest.mark.parametrize("is_preprocessing_edited", [False, True])
def test_edited_timm_input_size_is_refused(model_copy, edit_config, is_preprocessing_edited):
    edit_config(model_copy, "pretrained_cfg", input_size=[3, 32, 32])
    if is_preprocessing_edited:
        edit_config(model_copy, "preprocessing", size=[32, 32])
    with pytest.raises(ModelFormatError, match=r"\[32, 32\]"):
        seewhy.load(model_copy)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("key", EDITS)
def test_released_directory_refuses_edited_preprocessing(released_models, edit_config, tmp_path, kind, key):
    directory = shutil.copytree(released_models / kind, tmp_path / kind)
    edit_config(directory, "preprocessing", **{key: EDITS[key]})
    with pytest.raises(ModelFormatError, match=f"preprocessing.{key}"):
        seewhy.load(directory)


@pytest.mark.parametrize("labels", [["a", "b"], ["a", "b", "b"]])
def test_wrong_label_count_is_refused(model_copy, edit_config, labels):
    edit_config(model_copy, label_names=labels)
    with pytest.raises(ModelFormatError, match="label_names"):
        seewhy.load(model_copy)
