"""Two processes under torchrun against one. They start once, since that takes longer than all their work."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

SCRIPT = """
import sys
from seewhy.cli import main

data, backbone, output = sys.argv[1:]
fine_tuning = ["--epochs", "2", "--keep", "last", "--batch-size", "7"]
for command in (
    ["train", data, "-o", f"{output}/frozen", "--model", backbone, "--no-cache"],
    ["train", data, "-o", f"{output}/tuned", "--model", backbone, "--no-cache", *fine_tuning],
    ["predict", f"{output}/frozen", f"{data}/train", "--format", "jsonl"],
    ["evaluate", f"{output}/frozen", data, "--format", "json", "--report", f"{output}/report.html"],
):
    try:
        main([*command, "--device", "cpu"])
    except SystemExit as error:
        if error.code:
            print("status", command[0], error.code)
"""
LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, wedges, tiny_cnn):
    """The output directory and the printed lines, of one process and of two."""
    root = tmp_path_factory.mktemp("distributed")
    data = shutil.copytree(wedges, root / "data")
    (data / "train/left/broken.png").write_text("not an image")
    (data / "test/left/0.png").unlink()  # an odd count gives shards of different sizes
    (root / "script.py").write_text(SCRIPT)
    arguments = [str(root / "script.py"), str(data), tiny_cnn]
    with subprocess.Popen(
        [sys.executable, *LAUNCHER, *arguments, root / "distributed"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    ) as launcher:
        # This process, which has imported everything, is the single one. It runs while the others start.
        with (
            mock.patch("sys.argv", [*arguments, str(root / "single")]),
            redirect_stdout(io.StringIO()) as stdout,
            redirect_stderr(io.StringIO()) as stderr,
        ):
            exec(SCRIPT, {})
        streams = {"single": (stdout.getvalue(), stderr.getvalue()), "distributed": launcher.communicate()}
    assert launcher.returncode == 0, streams["distributed"][1]
    for _, errors in streams.values():
        assert "Warning" not in errors
        assert errors.count("broken.png") == 3
    return [(root / name, text.replace(str(root / name), "OUT").splitlines()) for name, (text, _) in streams.items()]


def test_two_processes_fit_same_head_as_one(runs):
    expected, actual = (load_file(directory / "frozen/model.safetensors") for directory, _ in runs)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)


def test_two_processes_update_weights_as_one_does(runs, tiny_cnn):
    """Adam turns the rounding error of a gradient near 0 into a full step, so single weights may differ."""
    paths = [f"{tiny_cnn}/model.safetensors", *(directory / "tuned/model.safetensors" for directory, _ in runs)]
    initial, expected, actual = (
        torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items()) if weight.ndim == 4])
        for path in paths
    )
    assert (actual - expected).norm() < 0.1 * (expected - initial).norm()


def test_every_image_is_reported_once_and_in_order(runs):
    expected, actual = ([json.loads(line) for line in lines if line.startswith("{")] for _, lines in runs)
    assert len(expected) == 81 + 1
    for expected_record, record in zip(expected[:-1], actual[:-1], strict=True):
        assert record == pytest.approx(expected_record, abs=1e-3)
    assert actual[-1] == expected[-1]
    assert actual[-1]["pictures"] == 99
    expected_size, size = ((directory / "report.html").stat().st_size for directory, _ in runs)
    assert size == pytest.approx(expected_size, rel=0.02)


def test_summary_and_exit_status_are_printed_once(runs):
    expected, actual = ([line for line in lines if not line.startswith("{")] for _, lines in runs)
    assert actual == expected
    assert actual.count("status predict 1") == 1
