"""What release 0.1 accepted, stored and printed must still hold. Never regenerate the files in golden/."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from safetensors.torch import load_file

import seewhy
from seewhy import schemas
from seewhy.cli.app import app
from seewhy.training.fine_tuning.checkpoint import compute_run_digest

GOLDEN = Path(__file__).parent / "golden"
SAVED = Path(__file__).parent / "model/saved"
COMMANDS = {
    "predict.jsonl": "predict {model} data --boxes --topk 2 --format jsonl",
    "predict.csv": "predict {model} data --boxes --topk 2 --format csv",
    "evaluate.json": "evaluate {model} data --boxes boxes.csv --masks masks --faithfulness --sample 2 --format json",
}


def write_inputs(directory):
    """Write images, boxes and masks that depend on no library's random numbers."""
    y, x, channel = np.mgrid[:16, :16, :3]
    rows = ["path,x0,y0,x1,y1"]
    for index in range(100, 108):
        label = "rgb"[index % 3] if index < 106 else "other"
        color = 90 * (channel == index % 3) * (label != "other")
        pixels = np.sin(x * index / 7 + y * (index % 5) + channel * index) * 40 + 80 + color
        for root, array in (("data", pixels), ("masks", 255 * (x < 10))):
            (directory / root / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(directory / root / label / f"{index}.png")
        rows.append(f"data/{label}/{index}.png,0,0,14,16")
    (directory / "boxes.csv").write_text("\n".join(rows))


def describe_flags(app):
    """Return each command's arguments and options with their defaults."""
    return {
        name: {" ".join([*option.opts, *option.secondary_opts]): repr(option.default) for option in command.params}
        for name, command in typer.main.get_command(app).commands.items()
    }


def flatten_json(value, path=()):
    """Return the (path, leaf) pairs of nested JSON, in order."""
    if not isinstance(value, dict | list):
        return [(path, value.replace(os.sep, "/") if isinstance(value, str) else value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [(path, "container"), *(pair for key, child in items for pair in flatten_json(child, (*path, key)))]


def parse_output(name, text):
    if name.endswith(".csv"):
        return [
            [float(cell) if cell[:1].isdigit() and " " not in cell else cell for cell in row]
            for row in csv.reader(io.StringIO(text))
        ]
    return [json.loads(line) for line in text.splitlines()]


def test_released_flags_keep_their_defaults():
    actual = describe_flags(app)
    for command, flags in json.loads((GOLDEN / "flags.json").read_text()).items():
        assert flags.items() <= actual[command].items(), command


@pytest.mark.parametrize("name", COMMANDS)
def test_printed_results_match_release(name, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    arguments = [word.format(model=SAVED / "format-1/frozen") for word in COMMANDS[name].split()]
    status, output, _ = run_command(*arguments, "--device", "cpu")
    actual, expected = (dict(flatten_json(parse_output(name, text))) for text in (output, (GOLDEN / name).read_text()))
    assert status == 0
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("kind", ["frozen", "tuned", "compressed"])
def test_saving_a_released_model_again_keeps_every_key(kind, tmp_path):
    seewhy.load(SAVED / "format-1" / kind, device="cpu").save(tmp_path)
    directories = tmp_path, SAVED / "format-1" / kind
    actual, expected = (json.loads((directory / "config.json").read_text()) for directory in directories)
    keys = expected.keys() - {"seewhy_version", "pretrained_cfg", "model_args"}  # the last two are timm's
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}
    for name in ("model.safetensors", "calibration.safetensors"):
        actual, expected = (load_file(directory / name) for directory in directories)
        assert actual.keys() == expected.keys()
        assert all(tensor.equal(expected[key]) for key, tensor in actual.items())


def test_onnx_metadata_keeps_every_key():
    import onnx

    stored = {entry.key: json.loads(entry.value) for entry in onnx.load(SAVED / "export-1.onnx").metadata_props}
    assert json.loads(json.dumps(schemas.to_dict(schemas.from_dict(stored, schemas.OnnxMetadata)))) == stored


def test_checkpoint_state_keeps_every_key_and_its_digest():
    golden = json.loads((GOLDEN / "checkpoint.json").read_text())
    state = schemas.from_dict(golden["run.json"], schemas.CheckpointState)
    assert golden["run.json"].items() <= json.loads(json.dumps(schemas.to_dict(state))).items()
    assert compute_run_digest(state.config, state.inputs) == golden["digest"]
