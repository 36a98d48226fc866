import csv
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import seewhy
from seewhy.cli.commands.inference import MapMethod
from seewhy.cli.commands.training import Scorer
from seewhy.data.synthetic import draw_synthetic_image
from seewhy.defaults import BACKBONE
from seewhy.localization import box_iou
from seewhy.openset import SCORERS
from seewhy.options import RuntimeOptions
from seewhy.saliency import METHODS


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment, check=False
    )


def test_help_and_data_modules_import_no_pytorch():
    code = """
import atexit, sys, seewhy.cli, seewhy.data.datasets, seewhy.schemas, seewhy.localization
atexit.register(lambda: print("torch" in sys.modules))
seewhy.cli.main(["train", "--help"])"""
    assert run_python(code).stdout.endswith("False\n")


def test_executable_prints_nothing_but_results(colors, tiny_cnn, tmp_path):
    executable = shutil.which("seewhy", path=sysconfig.get_path("scripts"))
    program = [executable] if executable else [sys.executable, "-m", "seewhy"]  # the latter from PYTHONPATH
    arguments = ["train", colors / "train", "-o", tmp_path / "model", "--model", tiny_cnn]
    result = subprocess.run([*program, *arguments], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Trained on 42 images")


def test_command_line_leaves_garbage_collector_alone():
    code = """
import atexit, gc, seewhy.cli
before = gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)
atexit.register(lambda: print(before == (gc.get_threshold(), gc.get_freeze_count(), gc.callbacks)))
seewhy.cli.main(["--version"])"""
    assert run_python(code).stdout == f"seewhy {seewhy.__version__}\nTrue\n"


@pytest.mark.parametrize(("preset", "expected"), [("del os.environ[NAME]", "1"), ("os.environ[NAME] = '0'", "0")])
def test_onnx_runtime_telemetry_is_off_at_its_import_unless_user_set_it(preset, expected):
    code = f"""
import os, sys
NAME = "ORT_DISABLE_TELEMETRY"
{preset}
def stop_at_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        print(os.environ.get(NAME), flush=True)
        os._exit(0)
sys.addaudithook(stop_at_import)
import seewhy
seewhy.Predictor({str(Path(__file__).parents[1] / "model/saved/export-1.onnx")!r})"""
    assert run_python(code).stdout == f"{expected}\n"


def test_globs_are_not_expanded_before_parsing_on_windows(monkeypatch):
    received = {}
    monkeypatch.setattr(seewhy.cli, "app", lambda arguments, **options: received.update(options))
    seewhy.cli.main(["predict", "model", "*.jpg"])
    assert received["windows_expand_args"] is False


def test_every_runtime_option_but_progress_has_a_flag(run_command):
    help_text = run_command("predict", "--help")[1]
    names = {field.name for field in fields(RuntimeOptions)} - {"progress"}
    assert {name for name in names if f"--{name.replace('_', '-')}" in help_text} == names


def test_help_lists_every_method():
    for option, names in ((Scorer, SCORERS), (MapMethod, METHODS)):
        assert all(name in option.__metadata__[0].help for name in names)


def test_train_predict_explain_calibrate_and_evaluate(run_command, colors, tiny_vit, tmp_path):
    model = tmp_path / "my model"
    status, stdout, _ = run_command("train", colors, "-o", model, "--model", tiny_vit)
    assert status == 0
    assert "Accuracy            100.0%" in stdout
    assert f"seewhy predict '{model}'" in stdout

    status, stdout, stderr = run_command(
        "predict", model, colors / "test/red/0.png", colors / "test/yellow", "--boxes", "--format", "jsonl"
    )
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert (status, stderr) == (0, "")
    assert list(rows[0]) == ["path", "label", "best_guess", "confidence", "unknown_score", "box", "error", "boxes"]
    assert [row["label"] for row in rows] == ["red", *[None] * 5]

    assert (
        run_command("explain", model, colors / "test/red/0.png", "-o", tmp_path / "maps", "--method", "grad-cam")[0]
        == 0
    )
    assert (tmp_path / "maps/0.grad-cam.png").exists()

    assert run_command("calibrate", model, colors, "-o", model, "--reject-rate", 0.2, "--method", "knn")[0] == 0
    status, stdout, _ = run_command("evaluate", model, colors, "--format", "json", "--faithfulness", "--sample", 2)
    metrics = json.loads(stdout)
    assert (status, metrics["accuracy"], metrics["balanced_accuracy"]) == (0, 1, 1)
    assert set(metrics["open_set"]) == {"auroc", "fpr95", "oscr", "macro_f1", "known_rejected", "unknown_rejected"}
    assert metrics["faithfulness"]["pictures"] == 2
    assert "AUROC" in run_command("evaluate", model, colors)[1]


def test_predict_without_threshold_suggests_calibrate(run_command, tiny_cnn, colors):
    status, stdout, stderr = run_command(
        "predict", tiny_cnn, colors / "test/red/0.png", "--format", "jsonl", "--topk", 3
    )
    row = json.loads(stdout)
    assert (status, row["unknown_score"], len(row["top"])) == (0, None, 3)
    assert row["label"] == row["best_guess"] in seewhy.load(tiny_cnn).labels
    assert "seewhy calibrate" in stderr


@pytest.mark.parametrize("command", ["train", "predict", "explain", "evaluate", "calibrate"])
def test_unreadable_file_is_named_and_sets_exit_status(run_command, command, trained, tiny_cnn, colors, tmp_path):
    data = shutil.copytree(colors / "test", tmp_path / "data")
    (data / "red/truncated.png").write_bytes((data / "red/0.png").read_bytes()[:500])
    arguments = [data, "--model", tiny_cnn] if command == "train" else [trained, data]
    status, stdout, stderr = run_command(
        command, *arguments, *([] if command in ("predict", "evaluate") else ["-o", tmp_path / "out"])
    )
    assert status == 1
    assert "truncated.png: it is truncated" in stderr
    assert stdout


def test_class_and_file_names_are_escaped_in_every_format(run_command, tiny_cnn, write_classes, tmp_path):
    names = ["=1+1", "[red]고양이\x1b[2J"]
    data = write_classes(tmp_path / "data", {(names[0], "red"): 10, (names[1], "blue"): 10})
    shutil.copy(data / "=1+1/0.png", os.fsdecode(os.fsencode(data) + b"/=1+1/caf\xe9\n.png"))
    run_command("train", data, "-o", tmp_path / "m", "--model", tiny_cnn)
    outputs = {
        kind: run_command("predict", tmp_path / "m", data, "--format", kind)[1] for kind in ("table", "csv", "jsonl")
    }
    assert not any("\x1b" in text for text in [*outputs.values(), run_command("evaluate", tmp_path / "m", data)[1]])
    assert "[red]고양이\\x1b[2J" in outputs["table"]
    assert next(csv.DictReader(io.StringIO(outputs["csv"])))["best_guess"] == "'=1+1"
    rows = [json.loads(line) for line in outputs["jsonl"].splitlines()]
    assert {row["best_guess"] for row in rows} == set(names)
    assert all(os.path.exists(row["path"]) for row in rows)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["train", "missing", "-o", "m"], 1),
        (["predict", "missing", "a.jpg"], 1),
        (["predict", "m", "."], 1),
        (["predict", "m", "a.jpg", "--device", "toaster"], 1),
        (["train", "data"], 2),
        (["predict", "m", "a.jpg", "--format", "xml"], 2),
        (["calibrate", "m", "d", "-o", "n", "--reject-rate", "5"], 2),
        (["explain", "m", "a.jpg", "-o", "d", "--method", "magic"], 2),
    ],
)
def test_invalid_arguments_print_one_error_and_set_exit_status(run_command, tmp_path, monkeypatch, arguments, status):
    monkeypatch.chdir(tmp_path)
    code, stdout, stderr = run_command(*arguments)
    assert (code, stdout, stderr.lower().count("error: ")) == (status, "", 1)
    assert not list(tmp_path.iterdir())


def test_saved_model_works_offline_and_download_error_names_remedy(trained, colors, tmp_path):
    code = f"""
import seewhy, seewhy.cli
print(next(seewhy.predict({str(trained)!r}, {str(colors / "test/red")!r})).best_guess)
seewhy.cli.main(["train", {str(colors)!r}, "-o", {str(tmp_path / "m")!r}])"""
    result = run_python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert (result.returncode, result.stdout) == (1, "red\n")
    assert "check the name and the network" in result.stderr
    assert "Traceback" not in result.stderr


def test_demo_finds_labels_boxes_and_unknowns_with_default_backbone(run_command, tmp_path):
    status, stdout, stderr = run_command("demo", "-o", tmp_path)
    if f"cannot download {BACKBONE}" in stderr:
        pytest.skip("the default backbone is not on this machine and cannot be downloaded")
    assert status == 0
    assert any(line.startswith("(unknown)") and "ring" in line for line in stdout.splitlines())
    assert (tmp_path / "results.png").exists()

    rng, kinds = np.random.default_rng(99), ["cross", "star", "triangle"] * 4
    images, boxes = zip(*(draw_synthetic_image(kind, rng) for kind in kinds), strict=True)
    predictions = list(seewhy.predict(tmp_path / "model", images, boxes=True))
    assert np.mean([prediction.best_guess == kind for prediction, kind in zip(predictions, kinds, strict=True)]) > 0.9
    assert np.mean(box_iou([prediction.box for prediction in predictions], boxes) > 0.5) > 0.8
