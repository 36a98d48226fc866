"""A file of each format version must open, and give its recorded outputs, in every later release.

Running this file writes those of the latest version, from a transformer with random weights.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import seewhy
from seewhy import ExportedModel, errors
from seewhy.schemas import ONNX_FORMAT_VERSION, ONNX_OUTPUTS

SAVED = Path(__file__).parents[1] / "model/saved"
LATEST = SAVED / f"export-{ONNX_FORMAT_VERSION}.onnx"


def create_waves(count):
    """Return images that depend on no library's random numbers."""
    y, x, channel = np.mgrid[:16, :16, :3]
    return np.uint8([np.sin(x * n / 5 + y * n) * 40 + 80 + 90 * (channel == n % 3) for n in range(count)])


def compute_outputs(path):
    model = ExportedModel(path)
    output = model.run(create_waves(33)[30:], with_map=True)
    assert model.labels == ["b", "g", "r"]
    return {name: getattr(output, field).ravel().tolist() for name, field in ONNX_OUTPUTS.items()}


def edit_metadata(directory, **metadata):
    model = onnx.load(LATEST)
    entries = {entry.key: entry.value for entry in model.metadata_props} | metadata
    onnx.helper.set_model_props(model, {key: value for key, value in entries.items() if value is not None})
    onnx.save(model, directory / "edited.onnx")
    return directory / "edited.onnx"


@pytest.mark.parametrize("version", range(1, ONNX_FORMAT_VERSION + 1))
def test_saved_file_gives_recorded_outputs(version):
    actual = compute_outputs(SAVED / f"export-{version}.onnx")
    for name, expected in json.loads((SAVED / f"export-{version}.json").read_text()).items():
        assert actual[name] == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_file_runs_without_pytorch(tmp_path, write_classes):
    data = write_classes(tmp_path / "data", {("r", "red"): 2, ("g", "green"): 2, "yellow": 1})
    shutil.copy(LATEST, tmp_path / "Model.ONNX")
    code = """
import contextlib, sys
sys.modules["torch"] = sys.modules["timm"] = sys.modules["onnx"] = None
import seewhy, seewhy.cli
for command in ("predict Model.ONNX data --boxes --format jsonl", "evaluate Model.ONNX data --format json"):
    with contextlib.suppress(SystemExit):
        seewhy.cli.main(command.split())
model = seewhy.ExportedModel("Model.ONNX")
print(len([prediction.box for prediction in seewhy.predict(model, "data", boxes=True)]))
seewhy.annotate(model, "data", "boxes")
print(seewhy.evaluate(model, "data").pictures)
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    *records, metrics, box_count, image_count = map(json.loads, process.stdout.splitlines())
    expected = [(prediction.label, prediction.box) for prediction in seewhy.predict(LATEST, data, boxes=True)]
    assert [(record["label"], tuple(record["box"])) for record in records] == expected
    assert metrics["open_set"] == seewhy.evaluate(LATEST, data).open_set
    assert (box_count, image_count) == (5, 4)


@pytest.mark.parametrize(
    ("metadata", "error_type", "message"),
    [
        ({"format_version": "99"}, errors.ModelFormatError, "format_version 99"),
        ({"seewhy_version": None}, errors.ModelError, "not made by seewhy"),
        ({"labels": '["only"]'}, errors.ModelFormatError, "1 labels for 3 classes"),
        ({"preprocessing": "{"}, errors.ModelFormatError, "JSONDecodeError"),
    ],
)
def test_invalid_metadata_is_refused(tmp_path, metadata, error_type, message):
    with pytest.raises(error_type, match=message):
        ExportedModel(edit_metadata(tmp_path, **metadata))


def test_missing_or_truncated_file_is_named(tmp_path, capfd):
    with pytest.raises(errors.ModelError, match=r"no file .*absent\.onnx"):
        seewhy.predict(tmp_path / "absent.onnx", np.zeros((8, 8)))
    (tmp_path / "truncated.onnx").write_bytes(LATEST.read_bytes()[:5000])
    with pytest.raises(errors.ModelFormatError, match=r"truncated\.onnx"):
        ExportedModel(tmp_path / "truncated.onnx")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "message"), [({"img_size": 32}, "16 x 16"), ({"amp": True}, "omit amp"), ({"device": "mps"}, "'mps'")]
)
def test_unsupported_option_is_refused(options, message):
    with pytest.raises(errors.OptionError, match=message):
        seewhy.predict(LATEST, np.zeros((8, 8)), **options)


@pytest.mark.parametrize(
    "run_command",
    [
        lambda data, _: seewhy.explain(LATEST, data),
        lambda data, _: seewhy.calibrate(ExportedModel(LATEST), data),
        lambda data, _: seewhy.compress(LATEST, data),
        lambda data, _: seewhy.train(data, model=LATEST),
        lambda data, _: seewhy.evaluate(LATEST, data, faithfulness=True),
        lambda _, directory: seewhy.export(LATEST, directory / "again.onnx"),
    ],
    ids=["explain", "calibrate", "compress", "train", "faithfulness", "export"],
)
def test_command_that_needs_pytorch_asks_for_model_directory(run_command, colors, tmp_path):
    with pytest.raises(seewhy.SeewhyError, match=r"directory that .* was exported from"):
        run_command(colors, tmp_path)


def test_missing_extra_raises_dependency_error(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for function in (lambda: ExportedModel(LATEST), lambda: seewhy.export("resnet18", tmp_path / "a.onnx")):
        with pytest.raises(errors.DependencyError, match=r"seewhy\[onnx\]"):
            function()


if __name__ == "__main__":
    import timm
    import torch

    torch.manual_seed(0)
    module = timm.create_model("test_vit", img_size=16, patch_size=4, embed_dim=16, depth=1)
    pairs = list(zip(create_waves(30), "rgb" * 10, strict=True))
    seewhy.export(seewhy.train(pairs, model=module, img_size=16), LATEST)
    LATEST.with_suffix(".json").write_text(json.dumps(compute_outputs(LATEST)))
