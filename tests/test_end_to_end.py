"""Commands in sequence, each reading what the previous row wrote."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from seewhy.data.synthetic import KINDS, write_synthetic_dataset
from seewhy.localization import box_iou


@pytest.fixture
def check_command(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check_command(*arguments):
        status, stdout, stderr = run_command(*arguments)
        assert status == 0, stderr
        return stdout

    return check_command


def test_tutorial_commands_succeed(check_command, tiny_vit):
    rng = np.random.default_rng(0)
    write_synthetic_dataset(Path("seewhy-demo/train"), ("cross", "star", "triangle"), 12, rng)
    write_synthetic_dataset(Path("seewhy-demo/test"), KINDS, 1, rng)
    page = (Path(__file__).parent.parent / "docs/tutorial.md").read_text(encoding="utf-8")
    for line in re.findall(r"^seewhy (.*)", page, re.MULTILINE):
        stdout = check_command(*shlex.split(line), *["--model", tiny_vit] * line.startswith("train"))
    assert "Accuracy" in stdout


def test_insert_tune_calibrate_compress_explain_export_predict(check_command, colors, tiny_cnn, write_classes):
    data = write_classes(Path("data"), dict.fromkeys(["red", "green", "blue"], 40))
    tuning = ["--insert", "cbam", "--insert", "adl", "--epochs", 2, "--keep", "last"]
    check_command("train", data, "-o", "tuned", "--model", tiny_cnn, *tuning)
    check_command("calibrate", "tuned", data, "-o", "calibrated", "--reject-rate", 0.1)
    check_command("compress", "calibrated", data, "-o", "fast", "--methods", "spatial+channel+prune")
    check_command("explain", "fast", colors / "test/red/0.png", "-o", "maps")
    check_command("export", "fast", "-o", "model.onnx")
    expected, actual = (
        [
            json.loads(line)
            for line in check_command("predict", model, colors / "test", "--boxes", "--format", "jsonl").splitlines()
        ]
        for model in ("fast", "model.onnx")
    )
    assert Path("maps/0.png").exists()
    assert [row["label"] for row in actual] == [row["label"] for row in expected]
    assert np.median(box_iou([row["box"] for row in actual], [row["box"] for row in expected])) > 0.9
    for row in actual:
        color = Path(row["path"]).parent.name
        assert row["label"] is None if color == "yellow" else row["best_guess"] == color
