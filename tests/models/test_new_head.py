"""Adding a head takes one class and one line in `HEADS`. These two heads exist nowhere else."""

import json

import numpy as np
import pytest
import timm
import torch
from torch.testing import assert_close

import seewhy
from seewhy.errors import ModelFormatError
from seewhy.models.heads import HEADS, Head
from seewhy.models.heads.base import CrossValidation
from seewhy.models.output import ModelOutput


class PrototypeHead(Head):
    """Scores each patch by its squared distance to each class's mean patch."""

    layers = (-1,)

    def __init__(self, backbone, num_classes, *, temperature=1.0):
        super().__init__(backbone, num_classes)
        self.temperature = temperature
        self.register_buffer("prototypes", torch.zeros(num_classes, backbone.module.num_features))

    def fit(self, feature_set, on_fold):
        features, labels, folds = feature_set.features, feature_set.labels, feature_set.get_folds()
        self.temperature = float(features.patch_grids[0].var(0).sum(0).mean()) / 10
        logits = torch.zeros(len(labels), self.num_classes)
        for fold in folds.unique():
            self.fit_prototypes(features[folds != fold], labels[folds != fold])
            logits[folds == fold] = self(features[folds == fold]).logits
            on_fold()
        self.fit_prototypes(features, labels)
        return CrossValidation("prototypes", ModelOutput(logits=logits), logits.argmax(1))

    def fit_prototypes(self, features, labels):
        for index in range(self.num_classes):
            self.prototypes[index] = features.patch_grids[0][labels == index].mean((0, 2, 3))

    def forward(self, features):
        differences = features.patch_grids[0][:, None] - self.prototypes[:, :, None, None]
        score_map = -differences.square().sum(2) / self.temperature
        return ModelOutput(logits=score_map.mean((2, 3)), score_map=score_map)

    def get_options(self):
        return {"temperature": self.temperature}


class CentroidHead(Head):
    """Scores an image by the distance of its pooled features to those of the one class."""

    min_classes = 1

    def __init__(self, backbone, num_classes):
        super().__init__(backbone, num_classes)
        self.register_buffer("centroid", torch.zeros(backbone.feature_size))

    def fit(self, feature_set, on_fold):
        features, folds = feature_set.features, feature_set.get_folds()
        scores = torch.zeros(len(folds))
        for fold in folds.unique():
            self.centroid = features.pooled[folds != fold].mean(0)
            scores[folds == fold] = self(features[folds == fold]).raw_score
            on_fold()
        self.centroid = features.pooled.mean(0)
        return CrossValidation("centroid", ModelOutput(raw_score=scores), feature_set.labels)

    def forward(self, features):
        return ModelOutput(raw_score=(features.pooled - self.centroid).norm(dim=1))


@pytest.fixture(scope="module", autouse=True)
def register_heads():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(HEADS, "prototype", PrototypeHead)
        monkeypatch.setitem(HEADS, "centroid", CentroidHead)
        yield


@pytest.fixture(scope="module")
def prototype_model(tmp_path_factory, colors, tiny_vit):
    """The classifier that `train` returned, and its directory."""
    directory = tmp_path_factory.mktemp("prototype")
    return seewhy.train(colors, directory, model=tiny_vit, head="prototype"), directory


@pytest.fixture(scope="module")
def centroid_model(tmp_path_factory, create_color_image, tiny_cnn):
    directory, rng = tmp_path_factory.mktemp("centroid"), np.random.default_rng(0)
    seewhy.train(
        [(create_color_image("red", rng), "red") for _ in range(40)], directory, model=tiny_cnn, head="centroid"
    )
    return directory


@pytest.fixture
def two_color_image(create_color_image):
    """Red in the left two thirds, and blue in the rest."""
    rng = np.random.default_rng(0)
    return np.hstack([create_color_image("red", rng, (32, 48)), create_color_image("blue", rng, (16, 48))])


def assert_same_decisions(exported, model, sources, *, boxes):
    actual, expected = (list(seewhy.predict(source, sources, boxes=boxes)) for source in (exported, model))
    assert [(row.label, row.best_guess) for row in actual] == [(row.label, row.best_guess) for row in expected]
    for row, expected_row in zip(actual, expected, strict=True):
        assert row.confidence == pytest.approx(expected_row.confidence, abs=1e-3)
        assert row.box == pytest.approx(expected_row.box, abs=1)


def test_head_is_saved_with_its_buffers_and_options(prototype_model, predict_colors):
    classifier, directory = prototype_model
    loaded = seewhy.load(directory)
    assert (loaded.summary.head, loaded.summary.accuracy) == ("prototypes", 1)
    assert loaded.head.temperature == classifier.head.temperature != 1
    assert_close(loaded.head.prototypes, classifier.head.prototypes)
    assert predict_colors(loaded) == predict_colors(classifier)


def test_boxes_come_from_score_map_of_head(prototype_model, two_color_image):
    (prediction,) = seewhy.predict(prototype_model[1], two_color_image, boxes=True)
    assert prediction.best_guess == "red"
    assert prediction.box == pytest.approx((0, 0, 32, 48), abs=8)


def test_explain_attributes_class_to_its_color(prototype_model, two_color_image):
    (explanation,) = seewhy.explain(prototype_model[1], two_color_image, label="blue")
    assert explanation.map[:, 32:].mean() > explanation.map[:, :32].mean()


def test_evaluate_measures_accuracy_and_unknowns(prototype_model, colors):
    evaluation = seewhy.evaluate(prototype_model[1], colors)
    assert (evaluation.accuracy, evaluation.open_set["unknown_rejected"]) == (1, 1)
    assert evaluation.open_set["known_rejected"] <= 0.2


def test_calibrate_sets_threshold_on_new_images(prototype_model, write_classes, colors, tmp_path):
    data = write_classes(tmp_path / "data", {"red": 10, "green": 10, "blue": 10}, seed=7)
    seewhy.calibrate(prototype_model[1], data, tmp_path / "model", reject_rate=0.1)
    loaded = seewhy.load(tmp_path / "model")
    assert (loaded.detector.reject_rate, type(loaded.head)) == (0.1, PrototypeHead)
    assert seewhy.evaluate(loaded, colors).open_set["unknown_rejected"] == 1


def test_export_gives_same_decisions(prototype_model, colors, two_color_image, tmp_path):
    seewhy.export(prototype_model[1], tmp_path / "model.onnx")
    assert_same_decisions(tmp_path / "model.onnx", prototype_model[1], colors / "test", boxes=False)
    assert_same_decisions(tmp_path / "model.onnx", prototype_model[1], two_color_image, boxes=True)


def test_timm_refuses_directory_of_other_head(prototype_model):
    with pytest.raises(KeyError, match="architecture"):
        timm.create_model(f"local-dir:{prototype_model[1]}", pretrained=True)
    assert json.loads((prototype_model[1] / "config.json").read_text())["format_version"] == 2


def test_unregistered_head_is_refused(prototype_model, monkeypatch):
    monkeypatch.delitem(HEADS, "prototype")
    with pytest.raises(ModelFormatError, match="'prototype'"):
        seewhy.load(prototype_model[1])


def test_one_class_head_calls_other_colors_unknown(centroid_model, colors):
    for color, expected in (("red", "red"), ("blue", None), ("yellow", None)):
        labels = [prediction.label for prediction in seewhy.predict(centroid_model, colors / "test" / color)]
        assert labels.count(expected) >= (5 if expected is None else 4)


def test_one_class_head_is_calibrated_and_evaluated(centroid_model, write_classes, colors, tmp_path):
    data = write_classes(tmp_path / "data", {"red": 30, "blue": 3}, seed=7)
    evaluation = seewhy.evaluate(seewhy.calibrate(centroid_model, data), colors)
    assert (evaluation.pictures, evaluation.open_set["unknown_rejected"]) == (5, 1)


def test_one_class_head_exports_same_decisions(centroid_model, colors, tmp_path):
    seewhy.export(centroid_model, tmp_path / "model.onnx", boxes=False)
    assert_same_decisions(tmp_path / "model.onnx", centroid_model, colors / "test", boxes=False)
