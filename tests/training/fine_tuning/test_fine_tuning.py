import copy
import csv
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import seewhy
from seewhy.defaults import SAMPLERS
from seewhy.errors import DatasetError, OptionError, ResumeError
from seewhy.training.fine_tuning.optimizer import Optimizer


def find_changed_tensors(before, after):
    old, new = before.state_dict(), after.state_dict()
    return {name for name in old if not torch.equal(old[name], new[name])}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, wedges, tiny_cnn):
    directory = tmp_path_factory.mktemp("tuned") / "model"
    seewhy.train(wedges, directory, model=tiny_cnn, epochs=12, lr=0.01, seed=1)
    return directory


def test_fine_tuning_solves_task_that_frozen_backbone_cannot(tuned, wedges, tiny_cnn):
    evaluation = seewhy.evaluate(tuned, wedges)
    assert evaluation.accuracy >= 0.85
    assert seewhy.evaluate(seewhy.train(wedges, model=tiny_cnn), wedges).accuracy < 0.8
    assert evaluation.open_set["known_rejected"] <= 0.15


def test_history_is_saved_with_model(tuned):
    tuning = seewhy.load(tuned).summary.tuning
    with (tuned / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["epoch"]) for row in rows] == list(range(13))
    assert [row["epoch"] for row in rows if row["kept"] == "1"] == [str(tuning.kept)]
    min_loss = min(metrics.val_loss for metrics in tuning.history)
    assert float(rows[tuning.kept]["val_loss"]) == pytest.approx(min_loss, abs=1e-6)
    assert {row["pictures"] for row in rows[1:]} == {str(80 - tuning.held_out)}
    with Image.open(tuned / "history.png") as plot:
        assert plot.size == (1000, 360)
    assert not (tuned / "seewhy-checkpoint").exists()


def test_timm_loads_fine_tuned_model(tuned):
    module = timm.create_model(f"local-dir:{tuned}", pretrained=True)
    assert not find_changed_tensors(module, seewhy.load(tuned).module)


def test_weights_are_not_trained_on_images_that_set_threshold(wedges, tiny_cnn, monkeypatch):
    trained_rows, run_step = set(), Optimizer._run_step

    def record_rows(self, batch, rng):
        trained_rows.update(self._training_set.train_rows[batch].tolist())
        assert not trained_rows & set(self._training_set.validation_rows.tolist())
        return run_step(self, batch, rng)

    monkeypatch.setattr(Optimizer, "_run_step", record_rows)
    classifier = seewhy.train(wedges, model=tiny_cnn, epochs=1, keep="last")
    assert len(classifier.detector.reference) == classifier.summary.held_out == 80 - len(trained_rows) == 20


def test_calibrate_on_training_directory_uses_only_validation_images(tuned, wedges):
    before, after = seewhy.load(tuned), seewhy.calibrate(tuned, wedges)
    assert 18 <= len(after.detector.reference) <= len(before.detector.reference) == 20
    assert seewhy.evaluate(after, wedges).open_set["known_rejected"] <= 0.15


def test_fine_tuned_backbone_is_not_validated_on_its_training_images(tuned, wedges, colors):
    retrained = seewhy.train(wedges, model=tuned)
    assert 18 <= len(retrained.detector.reference) <= retrained.summary.held_out <= 20
    other = seewhy.train(colors, model=tuned)
    assert other.summary.held_out is None
    assert seewhy.train(wedges, model=other).summary.held_out == retrained.summary.held_out
    with pytest.raises(OptionError, match="lcn"):
        seewhy.train(wedges, model=other, insert="lcn", epochs=1)


def test_small_val_split_is_extended_and_unvalidated_classes_are_reported(write_classes, tiny_cnn, tmp_path, caplog):
    write_classes(tmp_path / "train", {"red": 30, "green": 30, "blue": 2})
    write_classes(tmp_path / "val", {"red": 2, "green": 1}, seed=1)
    assert seewhy.train(tmp_path, model=tiny_cnn, epochs=1, keep="last").summary.held_out >= 20
    assert "no image of 'blue' can be held out" in caplog.text


@pytest.mark.parametrize("model", ["levit_128s", "test_efficientnet"])
def test_model_loads_after_one_short_epoch_from_scratch(colors, tmp_path, model):
    classifier = seewhy.train(colors, tmp_path, model=model, scratch=True, img_size=64, epochs=1, keep="last")
    assert seewhy.evaluate(tmp_path, colors) == seewhy.evaluate(classifier, colors)


def test_frozen_model_is_returned_if_no_epoch_is_better(colors, tiny_cnn):
    classifier = seewhy.train(colors, model=tiny_cnn, epochs=1, lr=1.0)
    frozen = seewhy.train(colors, model=tiny_cnn)
    assert classifier.summary.tuning.kept == 0
    assert not find_changed_tensors(frozen.module, classifier.module)
    assert classifier.summary.accuracy == frozen.summary.accuracy


def test_val_split_validates_epochs_without_duplicates_of_training_images(colors, tiny_cnn, tmp_path, caplog):
    shutil.copytree(colors / "train", tmp_path / "train")
    shutil.copytree(colors / "test", tmp_path / "val")
    shutil.copy(colors / "train/red/0.png", tmp_path / "val/red/copy.png")
    classifier = seewhy.train(tmp_path, model=tiny_cnn, epochs=1, keep="last", reject_rate=0.1)
    assert classifier.summary.tuning.history[1].pictures == 42
    assert f"{16 - classifier.summary.held_out} val images look like duplicates" in caplog.text
    assert 13 <= classifier.summary.held_out <= 15
    assert "yellow" in caplog.text
    assert 12 <= len(seewhy.calibrate(classifier, tmp_path).detector.reference) <= 15


@pytest.mark.parametrize(("unfreeze", "layers"), [(0, {"fc"}), (2, {"layer3", "layer4", "fc"})])
def test_unfreeze_trains_only_last_blocks(colors, tiny_cnn, unfreeze, layers):
    classifier = seewhy.train(colors, model=tiny_cnn, epochs=1, unfreeze=unfreeze, keep="last")
    changed = find_changed_tensors(seewhy.load(tiny_cnn).module, classifier.module)
    assert {name.split(".")[0] for name in changed} == layers


def test_last_transformer_block_includes_final_norm(colors, tiny_vit):
    classifier = seewhy.train(colors, model=tiny_vit, epochs=1, unfreeze=1, keep="last", amp=True)
    changed = find_changed_tensors(timm.create_model(f"local-dir:{tiny_vit}", pretrained=True), classifier.module)
    assert {name[:8] if "blocks" in name else name.split(".")[0] for name in changed} == {"blocks.5", "norm"}


def test_fine_tuning_preserves_custom_module_and_rng_state(colors):
    torch.manual_seed(0)
    stages = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.BatchNorm2d(8)]
    module = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 5))
    original, state = copy.deepcopy(module), torch.get_rng_state()
    # An odd image count in batches of 2 would leave a batch of 1, which BatchNorm1d cannot train on.
    options = {"img_size": 24, "epochs": 1, "unfreeze": 1, "keep": "last", "batch_size": 2}
    with torch.no_grad():
        classifier = seewhy.train(colors, model=module, **options)
    assert classifier.summary.tuning.history[1].pictures % 2 == 1
    assert not find_changed_tensors(original, module)
    assert torch.equal(state, torch.get_rng_state())
    assert {name[0] for name in find_changed_tensors(original, classifier.module)} == set("3478")
    assert all(weight.requires_grad and weight.grad is None for weight in classifier.module[:8].parameters())
    assert not any(layer.training for layer in classifier.module.modules())


def test_scratch_needs_no_pretrained_weights(wedges):
    classifier = seewhy.train(wedges, model="test_resnet", scratch=True, img_size=48, epochs=12, lr=0.01)
    assert seewhy.evaluate(classifier, wedges).accuracy >= 0.9


def test_inserted_layers_train_in_frozen_blocks_and_are_saved(colors, tiny_cnn, tmp_path):
    options = {"model": tiny_cnn, "insert": ["se", "adl"]}
    classifier = seewhy.train(colors, tmp_path, epochs=1, unfreeze=0, keep="last", **options)
    changed = find_changed_tensors(seewhy.train(colors, **options).module, classifier.module)
    assert {name.split(".")[0] for name in changed} > {"fc"}
    assert all(name.startswith("fc.") or ".se." in name for name in changed)
    loaded = seewhy.load(tmp_path)
    assert not find_changed_tensors(classifier.module, loaded.module)
    assert loaded.module.forward_features(torch.zeros(1, 3, 64, 64)).shape[-1] == 4


@pytest.mark.parametrize("sampler", SAMPLERS[1:])
def test_paced_sampler_selects_growing_fraction(wedges, tiny_cnn, sampler):
    history = seewhy.train(wedges, model=tiny_cnn, epochs=2, sampler=sampler).summary.tuning.history
    pace = seewhy.pacing.Pace()
    expected = [2 * np.ceil(30 * fraction) for fraction in (pace.start, pace.end)]
    assert [metrics.pictures for metrics in history[1:]] == expected


def test_small_differences_between_16_bit_images_are_preserved(tiny_cnn):
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(30_000 + 60 * label, 8, (20, 20)).astype(np.uint16), label) for label in [0, 1] * 12]
    assert seewhy.train(pairs, model=tiny_cnn, epochs=6, lr=0.01, keep="last").summary.accuracy == 1


@pytest.mark.parametrize(
    ("options", "error_type", "value"),
    [
        ({"sampler": "spl"}, OptionError, "--sampler"),
        ({"epochs": 1, "sampler": "easy"}, OptionError, "easy"),
        ({"epochs": 1, "lr": float("nan")}, OptionError, "nan"),
        ({"epochs": -1}, OptionError, "-1"),
        ({"epochs": 1, "insert": "magic"}, OptionError, "magic"),
        ({"epochs": 1, "scratch": True, "unfreeze": 1}, OptionError, "--unfreeze"),
        ({"reject_rate": 7}, OptionError, "7"),
        ({"head": "magic"}, OptionError, "magic"),
        ({"resume": True}, ResumeError, "output"),
    ],
)
def test_invalid_option_is_refused_before_model_loads(colors, options, error_type, value):
    with pytest.raises(error_type, match=value):
        seewhy.train(colors, model="missing-model", **options)


def test_transformer_refuses_convolutional_layer(colors, tiny_vit):
    with pytest.raises(OptionError, match=r"cbam.*convolutional --model"):
        seewhy.train(colors, model=tiny_vit, epochs=1, insert="cbam")


def test_transformer_refuses_output_stride(colors, tiny_vit):
    with pytest.raises(OptionError, match="output stride of 16"):
        seewhy.train(colors, model=tiny_vit, output_stride=16)


def test_dataset_without_spare_validation_images_is_refused(write_classes, tiny_cnn, tmp_path):
    with pytest.raises(DatasetError, match="val directory"):
        seewhy.train(write_classes(tmp_path, {"red": 2, "blue": 2}), model=tiny_cnn, epochs=1)


def test_cli_reports_each_epoch_and_kept_epoch(wedges, tiny_cnn, tmp_path, run_cli, capsys):
    assert run_cli("train", wedges, "-o", tmp_path, "--model", tiny_cnn, "--epochs", 2, "--keep", "last") == 0
    captured = capsys.readouterr()
    assert "Epoch 2 of 2: training loss" in captured.err
    assert "Kept epoch" in captured.out
    assert "on 20 held-out images" in captured.out
