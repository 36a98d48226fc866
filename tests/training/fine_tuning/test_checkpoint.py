"""Stopping and resuming a run."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import seewhy
from seewhy.errors import OverwriteError, ResumeError, StoppedError
from seewhy.training.fine_tuning import trainer
from seewhy.training.fine_tuning.optimizer import Optimizer

# Dropout, a sampler with state, and enough updates for checkpoints within an epoch.
OPTIONS = {"epochs": 2, "insert": "spatial_dropout", "sampler": "spl-advise", "batch_size": 4, "keep": "last"}
STATE_FILE = "seewhy-checkpoint/run.json"


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "_SYNC_INTERVAL", 3)


def read_tensor_files(directory):
    return [(directory / name).read_bytes() for name in ("model.safetensors", "calibration.safetensors")]


def inject_fault(monkeypatch, step_number, fault):
    """Before the update `step_number`, raise `fault` or call it with the optimizer."""
    counter, run_step = itertools.count(1), Optimizer._run_step

    def run_faulty_step(self, *arguments):
        if next(counter) == step_number:
            if isinstance(fault, BaseException):
                raise fault
            fault(self)
        return run_step(self, *arguments)

    monkeypatch.setattr(Optimizer, "_run_step", run_faulty_step)


def set_weight_to_nan(optimizer):
    optimizer._parameters[0].data.fill_(torch.nan)


def test_resume_from_any_point_of_any_save_gives_uninterrupted_weights(colors, tiny_cnn, tmp_path, monkeypatch):
    """A killed process leaves the directory as it is at that moment, so snapshots simulate kills."""
    output, snapshots = tmp_path / "model", []

    def add_snapshot(function):
        def call_after_snapshot(*arguments, **options):
            if output.exists():
                snapshots.append(shutil.copytree(output, tmp_path / f"snapshot-{len(snapshots)}"))
            return function(*arguments, **options)

        return call_after_snapshot

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, add_snapshot(getattr(Path, name)))
        seewhy.train(colors, output, model=tiny_cnn, **OPTIONS)
    assert len(snapshots) > 30
    for snapshot in snapshots[::5]:
        seewhy.train(colors, snapshot, model=tiny_cnn, resume=True, **OPTIONS)
        assert read_tensor_files(snapshot) == read_tensor_files(output), snapshot.name
        assert (snapshot / "history.csv").exists()
        assert not (snapshot / "seewhy-checkpoint").exists()


def test_interrupted_run_resumes_with_saved_options(colors, tiny_cnn, tmp_path, monkeypatch, caplog):
    seewhy.train(colors, tmp_path / "expected", model=tiny_cnn, **OPTIONS)
    output = tmp_path / "model"
    with monkeypatch.context() as patch:
        inject_fault(patch, 11, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            seewhy.train(colors, output, model=tiny_cnn, **OPTIONS)
    assert "--resume" in caplog.text

    with pytest.raises(ResumeError, match="--resume"):
        seewhy.train(colors, output, model=tiny_cnn, **OPTIONS)
    with pytest.raises(ResumeError, match="--epochs 2, not 3"):
        seewhy.train(colors, output, resume=True, epochs=3)
    with pytest.raises(ResumeError, match="other images"):
        seewhy.train(colors / "test", output, resume=True)
    other_backbone = seewhy.load(tiny_cnn).module
    other_backbone.bn1.bias.data += 1
    with pytest.raises(ResumeError, match="--model"):
        seewhy.train(colors, output, resume=True, model=other_backbone)

    seewhy.train(colors, output, resume=True)
    assert read_tensor_files(output) == read_tensor_files(tmp_path / "expected")
    inject_fault(monkeypatch, 1, AssertionError("a finished run is trained again"))
    assert seewhy.train(colors, output, model=tiny_cnn, resume=True, **OPTIONS).summary.tuning.kept == 2
    assert seewhy.train(colors, output, resume=True).summary.tuning.kept == 2
    with pytest.raises(ResumeError, match="--epochs"):
        seewhy.train(colors, tmp_path / "new", resume=True)
    assert not (tmp_path / "new").exists()


def test_damaged_checkpoint_is_refused(colors, tiny_cnn, tmp_path, interrupt_training):
    interrupt_training(colors, tmp_path / "model", model=tiny_cnn, epochs=2, keep="last")
    for index, damage in enumerate(
        (
            lambda directory: os.truncate(directory / "optimizer.safetensors", 100),
            lambda directory: (directory / "best.safetensors").unlink(),
            lambda directory: os.truncate(directory / "run.json", 100),
            lambda directory: (directory / "run.json").write_text('{"request": 1}'),
        )
    ):
        output = shutil.copytree(tmp_path / "model", tmp_path / str(index))
        damage(output / "seewhy-checkpoint")
        with pytest.raises(ResumeError, match="seewhy-checkpoint"):
            seewhy.train(colors, output, resume=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (set_weight_to_nan, "NaN in epoch 2.*--lr"),
        (lambda _: torch.empty(2**60, dtype=torch.uint8), "out of memory in epoch 2.*--batch-size below 16"),
        (torch.OutOfMemoryError("CUDA"), "out of memory"),
    ],
)
def test_stopped_run_saves_best_epoch_and_resumes(colors, tiny_cnn, tmp_path, monkeypatch, fault, cause):
    inject_fault(monkeypatch, 3, fault)
    with pytest.raises(StoppedError, match=cause + ".*epoch 1, is saved"):
        seewhy.train(colors, tmp_path, model=tiny_cnn, epochs=3, keep="last")
    classifier = seewhy.load(tmp_path)
    assert classifier.summary.tuning.kept == 1
    assert all(weight.isfinite().all() for weight in classifier.module.state_dict().values())
    with pytest.raises(OverwriteError):
        seewhy.train(colors, tmp_path, model=tiny_cnn)
    assert seewhy.train(colors, tmp_path, resume=True, lr=1e-4, batch_size=4).summary.tuning.kept == 3


def test_stopped_run_does_not_replace_previous_model(colors, trained, tiny_cnn, tmp_path):
    output = shutil.copytree(trained, tmp_path / "model")
    with pytest.raises(StoppedError, match=r"NaN.*unchanged") as error_info:
        seewhy.train(colors, output, model=tiny_cnn, epochs=2, lr=1e30)
    assert read_tensor_files(output) == read_tensor_files(trained)
    assert seewhy.evaluate(error_info.value.classifier, colors).accuracy == 1


@pytest.mark.parametrize("interface", ["python", "cli"])
def test_resume_applies_options_that_equal_defaults(
    colors, tiny_cnn, tmp_path, monkeypatch, interrupt_training, run_cli, interface
):
    # At this rate no epoch is better than the frozen backbone.
    options = {"epochs": 2, "lr": 0.3, "reject_rate": 0.2, "method": "softmax", "keep": "last", "amp": True}
    interrupt_training(colors, tmp_path / "changed", model=tiny_cnn, **options)
    shutil.copytree(tmp_path / "changed", tmp_path / "unchanged")
    amp_values, create_accelerator = [], trainer.create_accelerator

    def record_amp(*arguments, amp, **options):
        amp_values.append(amp)
        return create_accelerator(*arguments, amp=amp, **options)

    monkeypatch.setattr(trainer, "create_accelerator", record_amp)
    if interface == "cli":
        flags = ["--reject-rate", "0.05", "--method", "auto", "--keep", "best", "--no-amp"]
        assert run_cli("train", colors, "-o", tmp_path / "changed", "--resume", *flags) == 0
        assert run_cli("train", colors, "-o", tmp_path / "unchanged", "--resume") == 0
    else:
        defaults = {"reject_rate": 0.05, "method": "auto", "keep": "best", "amp": False}
        seewhy.train(colors, tmp_path / "changed", resume=True, **defaults)
        seewhy.train(colors, tmp_path / "unchanged", resume=True)
    changed, unchanged = seewhy.load(tmp_path / "changed"), seewhy.load(tmp_path / "unchanged")
    assert amp_values == [False, True]
    assert (changed.detector.reject_rate, unchanged.detector.reject_rate) == (0.05, 0.2)
    assert changed.detector.method != unchanged.detector.method == "softmax"
    assert (changed.summary.tuning.kept, unchanged.summary.tuning.kept) == (0, 2)


def test_resume_with_keep_last_after_last_epoch_keeps_it(colors, tiny_cnn, tmp_path):
    def interrupt_calibration(event):
        if "threshold" in event.description:
            raise KeyboardInterrupt

    options = {"model": tiny_cnn, "epochs": 1, "lr": 0.3}
    with pytest.raises(KeyboardInterrupt):
        seewhy.train(colors, tmp_path / "model", progress=interrupt_calibration, **options)
    assert json.loads((tmp_path / "model" / STATE_FILE).read_text())["progress"]["kept"] == 0
    seewhy.train(colors, tmp_path / "model", resume=True, keep="last")
    seewhy.train(colors, tmp_path / "expected", keep="last", **options)
    assert read_tensor_files(tmp_path / "model") == read_tensor_files(tmp_path / "expected")


def test_resume_refuses_conflicting_fixed_options_that_equal_defaults(
    colors, tiny_cnn, tmp_path, interrupt_training, run_cli, capsys
):
    saved = {"sampler": "spl", "augment": "none", "hflip": 0.5, "seed": 3, "scratch": True, "insert": "se"}
    interrupt_training(colors, tmp_path, model=tiny_cnn, epochs=2, **saved)
    defaults = {"sampler": "uniform", "augment": "light", "hflip": 0, "seed": 0, "epochs": 0}
    for name, value in (defaults | {"scratch": False, "insert": []}).items():
        with pytest.raises(ResumeError, match=f"--{name} "):
            seewhy.train(colors, tmp_path, resume=True, **{name: value})
    for name, value in defaults.items():
        assert run_cli("train", colors, "-o", tmp_path, "--resume", f"--{name}", value) == 1
        assert f"--{name} " in capsys.readouterr().err


def test_number_type_of_options_does_not_affect_resume(colors, tiny_cnn, tmp_path, monkeypatch, interrupt_training):
    options = {"model": tiny_cnn, "epochs": 2, "lr": np.float64(1e-3), "hflip": 1, "seed": np.int64(1)}
    interrupt_training(colors, tmp_path, **options)
    seewhy.train(colors, tmp_path, resume=True)
    inject_fault(monkeypatch, 1, AssertionError("a finished run is trained again"))
    assert len(seewhy.train(colors, tmp_path, resume=True, **options).summary.tuning.history) == 3


class TestLocalPaths:
    """Every input lies in a directory whose name must not appear in the model directory."""

    @pytest.fixture
    def options(self, colors, tiny_cnn, tmp_path, monkeypatch):
        home = tmp_path / "private-home"
        shutil.copytree(colors, home / "private-data")
        shutil.copytree(tiny_cnn, home / "private-models/backbone")
        monkeypatch.setenv("SEEWHY_CACHE", str(home / "private-cache"))
        monkeypatch.chdir(home)
        paths = {"model": "private-models/backbone", "unknowns": "private-data/test/yellow"}
        return paths | {"data": home / "private-data", "epochs": 2, "keep": "last"}

    @pytest.fixture
    def assert_no_paths(self, read_files, tmp_path):
        def scan_directory(directory):
            files = read_files(directory)
            assert files
            for name, content in files.items():
                assert not any(text in (content or b"") for text in (b"private-", bytes(tmp_path))), name

        return scan_directory

    @pytest.mark.parametrize("prefix", ["", "local-dir:"])
    def test_resume_finds_paths_from_other_working_directory(
        self, options, tmp_path, monkeypatch, interrupt_training, assert_no_paths, prefix
    ):
        options["model"] = prefix + options["model"]
        seewhy.train(output=tmp_path / "expected", **options)
        interrupt_training(output=tmp_path / "model", **options)
        assert_no_paths(tmp_path / "model")
        shutil.copytree(tmp_path / "model", tmp_path / "copy")
        monkeypatch.chdir(tmp_path)
        for output in (tmp_path / "model", tmp_path / "copy"):
            assert seewhy.train(options["data"], output.name, resume=True).unreadable == {}
            assert read_tensor_files(output) == read_tensor_files(tmp_path / "expected")
            assert_no_paths(output)

    def test_resume_on_other_machine_asks_for_missing_options(self, options, tmp_path, monkeypatch, interrupt_training):
        output = tmp_path / "model"
        interrupt_training(output=output, **options)
        monkeypatch.setenv("SEEWHY_CACHE", str(tmp_path / "other-cache"))
        with pytest.raises(ResumeError, match="pass --model and --unknowns again"):
            seewhy.train(options["data"], output, resume=True)
        with pytest.raises(ResumeError, match="pass --unknowns again"):
            seewhy.train(options["data"], output, resume=True, model=options["model"])
        assert seewhy.train(output=output, resume=True, **options).summary.tuning.kept == 2

    def test_path_of_backbone_that_is_deleted_during_run_is_not_stored(
        self, options, tmp_path, monkeypatch, interrupt_training, assert_no_paths
    ):
        inject_fault(monkeypatch, 1, lambda _: shutil.rmtree(options["model"]))
        interrupt_training(output=tmp_path / "model", **options)
        assert_no_paths(tmp_path / "model")

    def test_output_named_like_timm_model_is_not_taken_for_backbone(self, options, interrupt_training):
        interrupt_training(options["data"], "test_resnet", model="test_resnet", scratch=True, img_size=32, epochs=2)
        assert len(seewhy.train(options["data"], "test_resnet", resume=True).summary.tuning.history) == 3

    @pytest.mark.parametrize("command", ["resume", "diverge", "train", "calibrate"])
    def test_paths_are_removed_from_checkpoint_of_release_0_1(
        self, options, trained, tmp_path, monkeypatch, interrupt_training, assert_no_paths, command
    ):
        data, output = options["data"], tmp_path / "model"
        seewhy.train(output=tmp_path / "expected", **options)
        interrupt_training(output=output, **options)
        state = json.loads((output / STATE_FILE).read_text())
        state = {key: state[key] for key in ("request", "inputs", "held_out", "progress")}
        unknowns = sorted(map(str, Path(options["unknowns"]).iterdir()))
        state["request"] |= {"model": options["model"], "unknowns": unknowns}
        (output / STATE_FILE).write_text(json.dumps(state))
        if command == "diverge":
            inject_fault(monkeypatch, 1, set_weight_to_nan)
            with pytest.raises(StoppedError):
                seewhy.train(data, output, resume=True)
        elif command != "resume":
            getattr(seewhy, command)(data=data, output=output, model=trained)
        if command != "resume":
            assert_no_paths(output)
        seewhy.train(data, output, resume=True)
        assert read_tensor_files(output) == read_tensor_files(tmp_path / "expected")
        assert_no_paths(output)
