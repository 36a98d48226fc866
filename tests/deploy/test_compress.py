"""Times here are derived from operation counts, so that the search is the same on any machine."""

import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import seewhy
from seewhy import decomposition, errors
from seewhy.data.datasets import read_splits
from seewhy.data.duplicates import DuplicateIndex
from seewhy.data.images import read_model_input
from seewhy.decomposition.timing import LayerTimer, measure_min_times
from seewhy.deploy import compress as command
from seewhy.deploy.compression.samples import select_samples
from seewhy.deploy.compression.search import measure_latencies
from seewhy.deploy.compression.validation import Validator
from seewhy.models.destination import ModelDestination
from seewhy.models.digests import compute_weights_digest
from seewhy.models.heads import LinearHead
from seewhy.models.training_record import TrainingRecord
from seewhy.options import RuntimeOptions


def estimate_latencies(classifiers):
    def estimate_seconds(classifier):
        images = classifier.normalize(torch.zeros(1, *classifier.preprocessing.size, 3))
        factor = 0.5 ** (decomposition.is_rewritten(classifier) + decomposition.is_quantized(classifier))
        return 1e-9 * decomposition.count_operations(classifier.network, images) * factor

    return [{1: seconds, 8: 8 * seconds} for seconds in map(estimate_seconds, classifiers)]


@pytest.fixture(scope="module", autouse=True)
def fake_timers():
    def estimate_layer_seconds(_timer, target, geometry, scheme):
        return scheme.count_operations(geometry, target.input_size) / (1 + scheme.int8)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "measure_latencies", estimate_latencies)
        patch.setattr(LayerTimer, "measure_seconds", estimate_layer_seconds)
        yield


@pytest.fixture(scope="module")
def compressed(trained, colors, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compressed") / "model"
    return seewhy.compress(trained, colors, directory), directory


def compute_output(classifier, directory):
    paths = sorted(directory.glob("*/*"))
    pixels = np.stack([read_model_input(path, classifier.preprocessing).pixels for path in paths])
    with classifier.inference_mode():
        return classifier(classifier.normalize(pixels))


def test_result_is_cheaper_and_loads_with_same_outputs(compressed, colors):
    classifier, directory = compressed
    record, loaded = classifier.compression, seewhy.load(directory)
    assert record.faster
    assert record.after.operations < record.before.operations / 2
    assert record.after.size < record.before.size
    assert record.drop <= record.max_drop == 0.01
    assert decomposition.is_quantized(loaded)
    assert loaded.compression == record
    assert loaded.preprocessing.size == record.after.input_size
    assert_close(*(vars(compute_output(model, colors / "test")) for model in (loaded, classifier)))
    assert seewhy.evaluate(loaded, colors).accuracy == 1


def test_threshold_and_training_record_are_updated(compressed, trained, colors):
    new, old = seewhy.load(compressed[1]), seewhy.load(trained)
    assert (new.detector.method, new.detector.reject_rate) == (old.detector.method, old.detector.reject_rate)
    assert not torch.equal(new.detector.reference, old.detector.reference)
    assert not new.has_stale_threshold()
    assert new.summary is None
    new_folds, old_folds = (
        model.training_record.find_folds(compute_output(model, colors / "train").embedding) for model in (new, old)
    )
    assert new_folds.tolist() == old_folds.tolist()
    assert new_folds.min() == 0
    assert compute_output(new, colors / "test").is_unknown[15:].all()  # yellow


def test_result_explains_calibrates_and_serves_as_backbone(compressed, colors, tmp_path):
    directory, path = compressed[1], colors / "test/red/0.png"
    (prediction,) = seewhy.predict(directory, path, boxes=True)
    assert prediction.best_guess == "red"
    assert prediction.box is not None
    classifier = seewhy.load(directory)
    image = classifier.normalize(read_model_input(path, classifier.preprocessing).pixels[None].copy())
    assert seewhy.saliency.grad_cam(classifier.network, image, layer="backbone.module.layer1").max() > 0
    assert seewhy.calibrate(directory, colors, reject_rate=0.2).detector.reject_rate == 0.2
    seewhy.train(colors / "test", tmp_path / "retrained", model=directory)
    assert seewhy.load(tmp_path / "retrained").labels == ["blue", "green", "red", "yellow"]
    with pytest.raises(errors.ModelError, match="compressed already"):
        seewhy.compress(directory, colors)


def test_transformer_gets_smaller_input_and_keeps_boxes(colors, tmp_path):
    torch.manual_seed(0)
    backbone = timm.create_model("test_vit", img_size=48, patch_size=8, depth=2)
    seewhy.compress(seewhy.train(colors, model=backbone, img_size=48), colors, tmp_path / "model")
    loaded = seewhy.load(tmp_path / "model")
    assert loaded.preprocessing.size == loaded.module.patch_embed.img_size == (32, 32)
    assert decomposition.is_quantized(loaded)
    predictions = seewhy.predict(loaded, colors / "test/blue", boxes=True)
    assert [prediction.best_guess for prediction in predictions] == 5 * ["blue"]


def test_zero_drop_preserves_outputs_and_inserted_layers(trained, colors, tmp_path):
    module = seewhy.nn.insert(seewhy.load(trained).module, "se")
    original = seewhy.train(colors, model=module)
    weights = copy.deepcopy(original.state_dict())
    seewhy.compress(original, colors, tmp_path / "model", max_drop=0)
    loaded = seewhy.load(tmp_path / "model")
    assert seewhy.nn.recipe(loaded.module) == seewhy.nn.recipe(module)
    assert decomposition.is_rewritten(loaded)
    assert loaded.summary == original.summary
    actual, expected = (compute_output(model, colors / "test").logits for model in (loaded, original))
    assert_close(actual, expected, atol=1e-2, rtol=1e-3)
    assert_close(original.state_dict(), weights, atol=0, rtol=0)


def test_custom_module_is_distilled_and_loads_into_new_instance(colors, tmp_path):
    def create_module():
        convolutions = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()
        return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))

    torch.manual_seed(0)
    original = seewhy.train(colors, model=create_module(), img_size=24)
    result = seewhy.compress(original, colors, tmp_path / "model", methods="spatial+prune", epochs=1)
    assert result.compression.changes
    assert not decomposition.is_quantized(result)
    loaded = seewhy.load(tmp_path / "model", module=create_module())
    assert_close(*(compute_output(model, colors / "test").logits for model in (loaded, result)))


@pytest.mark.parametrize("latency", [{1: 2.0, 8: 16.0}, {1: 0.1, 8: 8.1}, {1: 0.99, 8: 7.9}])
def test_candidate_that_is_not_clearly_faster_is_rejected(latency, trained, colors, monkeypatch, caplog):
    monkeypatch.setattr(command, "measure_latencies", lambda models: [{1: 1.0, 8: 8.0}] + [latency] * (len(models) - 1))
    result = seewhy.compress(trained, colors, methods="size")
    assert not result.compression.faster
    assert "nothing made the model faster" in caplog.text
    assert_close(result.state_dict(), seewhy.load(trained).state_dict(), atol=0, rtol=0)


def test_plan_that_exceeds_max_drop_is_rejected(trained, colors, monkeypatch):
    def extract_shuffled_features(validator, _classifier, rows):
        return validator.samples.feature_set.features.pooled[rows.roll(1)]

    monkeypatch.setattr(Validator, "extract_features", extract_shuffled_features)
    record = seewhy.compress(trained, colors, methods="size+int8").compression
    assert (record.changes, record.drop, record.after.input_size) == ({}, 0, record.before.input_size)


def test_validation_prefers_val_split_and_excludes_duplicates(write_classes, tmp_path):
    classifier = seewhy.Classifier(timm.create_model("test_resnet", num_classes=2), ["red", "blue"], img_size=32)
    write_classes(tmp_path / "train", {"red": 9, "blue": 9})
    write_classes(tmp_path / "val", {"red": 6, "blue": 6}, seed=1)
    write_classes(tmp_path / "test", {"red": 2, "blue": 2}, seed=2)
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "val/red/copy.png")
    samples = select_samples(classifier, read_splits(tmp_path), RuntimeOptions(), seed=0, cache=False)
    fitting, validation = (
        [Path(samples.sources[row]) for row in rows] for rows in (samples.fitting_rows, samples.validation_rows)
    )
    assert {path.parts[-3] for path in fitting} == {"train"}
    assert sorted(validation) == sorted(tmp_path.glob("val/*/[0-9].png"))
    assert len(samples.sources) == 31


@pytest.mark.parametrize("has_new_head", [False, True])
def test_backbone_training_images_never_validate_and_stay_recorded(has_new_head, trained, colors):
    original = seewhy.load(trained)
    features = compute_output(original, colors / "train").embedding
    is_training_sample = torch.arange(len(features)) % 3 > 0
    rows = torch.arange(int(is_training_sample.sum()))
    index = DuplicateIndex.from_features(features[is_training_sample], rows)
    record = (
        replace(original.training_record, inherited=index) if has_new_head else TrainingRecord(index, 0 * rows, None)
    )
    result = seewhy.compress(original.replace(training_record=record), colors, methods="int8")
    assert result.compression.changes
    assert result.compression.pictures <= (~is_training_sample).sum()
    assert len(result.detector.reference) <= (~is_training_sample).sum()
    is_unusable = result.training_record.is_unusable(compute_output(result, colors / "train").embedding)
    assert torch.equal(is_unusable, record.is_unusable(features))


@pytest.mark.parametrize(
    ("name", "value"), [("max_drop", 1), ("max_drop", float("nan")), ("topk", 3), ("methods", "magic"), ("epochs", -1)]
)
def test_invalid_option_is_refused(trained, colors, name, value):
    with pytest.raises(errors.OptionError, match=f"{name} is {value}|'{value}'"):
        seewhy.compress(trained, colors, **{name: value})


def test_other_head_is_refused(color_counter, colors):
    class OtherHead(LinearHead):
        pass

    with pytest.raises(errors.ModelError, match="OtherHead"):
        seewhy.compress(color_counter.replace(head=OtherHead(color_counter.backbone, 3)), colors)


def test_too_few_images_are_refused(trained, write_classes, tmp_path):
    with pytest.raises(errors.DatasetError, match="8 readable"):
        seewhy.compress(trained, write_classes(tmp_path, {"red": 4, "blue": 4}))


def test_missing_class_is_refused_before_search(trained, write_classes, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "Search", None)
    with pytest.raises(errors.DatasetError, match="'blue'"):
        seewhy.compress(trained, write_classes(tmp_path, {"red": 25, "green": 25}, seed=5))


def test_damaged_recipe_is_refused(compressed, tmp_path):
    compressed[0].save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["decomposition"]["layers"]["missing"] = {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(errors.ModelFormatError, match="recipe"):
        seewhy.load(tmp_path)


def test_real_timer_measures_every_call_and_batch_size(color_counter):
    calls = []
    times = measure_min_times([lambda: calls.append("a"), lambda: calls.append("b")], torch.device("cpu"), 0)
    assert len(times) == 2
    assert calls == 4 * ["a", "b"]
    assert [list(latency) for latency in measure_latencies([color_counter], 0)] == [[1, 8]]


def test_command_prints_costs_before_and_after(trained, write_classes, tmp_path, run_command):
    data = write_classes(tmp_path / "data", {"red": 9, "green": 9, "blue": 9}, seed=3)
    (data / "red/broken.png").write_bytes(b"not an image")
    status, stdout, stderr = run_command(
        "compress", trained, data, "-o", tmp_path / "small", "--methods", "int8", "--layers"
    )
    assert status == 1
    for pattern in ("batch 8 .* 4.00x faster", "Multiply-adds", "Size", "Accuracy .*95%", "layer1.0.conv1 +int8"):
        assert re.search(pattern, stdout)
    assert re.search(r"only 1\d images", stderr)
    assert "broken.png" in stderr


def test_documented_examples_run(trained, colors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/compression.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace('"my-model"', repr(str(trained))).replace('"images"', repr(str(colors))), names := {})
    assert (tmp_path / "fast-model/config.json").is_file()
    assert decomposition.is_quantized(names["smaller"])


@pytest.mark.parametrize("overwrite", [False, True])
def test_original_directory_is_refused(overwrite, trained, colors):
    with pytest.raises(errors.OutputError, match="is the original"):
        seewhy.compress(f"local-dir:{trained}", colors, trained / "new/..", overwrite=overwrite)


def test_same_original_replaces_previous_result_without_overwrite(compressed, trained, colors, tmp_path):
    expected = compute_weights_digest(seewhy.load(trained).components.get_weights())
    assert seewhy.load(compressed[1]).components.original_digest == expected
    directory = shutil.copytree(compressed[1], tmp_path / "model")
    seewhy.compress(trained, colors, directory, max_drop=0)
    assert seewhy.load(directory).compression.max_drop == 0


@pytest.mark.parametrize("kind", ["compressed", "fine-tuned"])
def test_unrelated_model_is_replaced_only_with_overwrite(kind, compressed, trained, colors, tmp_path, monkeypatch):
    existing = seewhy.load(trained)
    record = replace(existing.training_record, inherited=existing.training_record.index)
    (compressed[0] if kind == "compressed" else existing.replace(training_record=record)).save(tmp_path)
    other = seewhy.train(colors / "train", model=timm.create_model("test_resnet"), img_size=32)
    with monkeypatch.context() as patch:
        patch.setattr(command, "select_samples", None)  # the refusal must precede the long work
        with pytest.raises(errors.OverwriteError, match=kind):
            seewhy.compress(other, colors, tmp_path)
    seewhy.compress(other, colors, tmp_path, max_drop=0, overwrite=True)
    assert seewhy.load(tmp_path).compression.max_drop == 0


def test_reserved_directory_is_refused(trained, colors, tmp_path):
    with ModelDestination(tmp_path).reserve(), pytest.raises(errors.OutputInUseError):
        seewhy.compress(trained, colors, tmp_path)
