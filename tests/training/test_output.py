"""Which models `train` and `calibrate` may replace, and the lock on their output directory."""

import errno
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import seewhy
from seewhy.errors import (
    DatasetError,
    ModelError,
    OutputError,
    OutputInUseError,
    OverwriteError,
    ResumeError,
    StoppedError,
)
from seewhy.training.fine_tuning.checkpoint import Checkpoint

SAVED = Path(__file__).parents[1] / "model/saved/format-1"
FINE_TUNING = {"epochs": 2, "keep": "last"}
LOCK_SCRIPT = """
import errno, pathlib, sys
from unittest import mock
from seewhy.utils.files import lock_directory

if sys.argv[2] == "False":
    mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")).start()
with lock_directory(pathlib.Path(sys.argv[1]), "-run"):
    print("locked", flush=True)
    sys.stdin.read()
"""


def fail_on_progress(event):
    pytest.fail(f"the step {event.description!r} started")


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, colors, tiny_cnn):
    directory = tmp_path_factory.mktemp("tuned") / "model"
    seewhy.train(colors, directory, model=tiny_cnn, **FINE_TUNING)
    return directory


@pytest.fixture
def output(tuned, tmp_path):
    """A directory with a fine-tuned model."""
    return shutil.copytree(tuned, tmp_path / "model")


@pytest.fixture(params=[True, False], ids=["flock", "no_flock"])
def has_flock(request, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not request.param:
        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_enolck)
    return request.param


@pytest.mark.parametrize("kind", ["tuned", "compressed"])
@pytest.mark.parametrize(
    ("command", "options"),
    [("train", {}), ("train", {"epochs": 3}), ("train", {"epochs": 3, "resume": True}), ("calibrate", {})],
    ids=["frozen", "fine_tuning", "resume", "calibrate"],
)
def test_unrelated_model_requires_overwrite(colors, trained, tmp_path, read_files, kind, command, options):
    output = shutil.copytree(SAVED / kind, tmp_path / "model")
    options = options | {"model": trained, "data": colors, "output": output}
    with pytest.raises(OverwriteError):
        getattr(seewhy, command)(progress=fail_on_progress, **options)
    assert read_files(output) == read_files(SAVED / kind)
    getattr(seewhy, command)(overwrite=True, **options)
    assert seewhy.load(output).labels == ["blue", "green", "red"]


@pytest.mark.parametrize("command", ["train", "calibrate"])
def test_cli_replaces_unrelated_model_only_with_flag(colors, trained, output, run_cli, capsys, command):
    arguments = [colors, "--model", trained] if command == "train" else [trained, colors]
    assert run_cli(command, *arguments, "-o", output) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert seewhy.load(output).summary.tuning is not None
    assert run_cli(command, *arguments, "-o", output, "--overwrite") == 0
    assert seewhy.load(output).summary.tuning is None
    assert not list(output.glob("history*"))


def test_frozen_model_is_replaced_without_overwrite(colors, tiny_cnn, tmp_path):
    output = shutil.copytree(SAVED / "frozen", tmp_path / "model")
    seewhy.train(colors, output, model=tiny_cnn)
    assert seewhy.load(output).labels == ["blue", "green", "red"]


@pytest.mark.parametrize("kind", ["tuned", "compressed"])
def test_model_is_retrained_and_calibrated_in_place(colors, tmp_path, kind):
    output = shutil.copytree(SAVED / kind, tmp_path / "model")
    labels = seewhy.load(output).labels
    names = dict(zip(("red", "green", "blue"), labels, strict=True))
    pairs = [(path, names[path.parent.name]) for path in colors.glob("train/*/*.png")]
    seewhy.calibrate(output, pairs, output, reject_rate=0.3)
    assert seewhy.load(output).detector.reject_rate == 0.3
    seewhy.train(colors, output, model=output)
    assert seewhy.load(output).labels == ["blue", "green", "red"]


def test_new_head_on_fine_tuned_backbone_is_protected(colors, tiny_cnn, output):
    seewhy.train(colors / "test", output, model=seewhy.load(output))
    with pytest.raises(OverwriteError):
        seewhy.train(colors, output, model=tiny_cnn)


def test_finished_run_resumes_only_with_same_inputs(colors, tiny_cnn, tuned, output, read_files, caplog):
    assert seewhy.train(colors, output, model=tiny_cnn, resume=True, **FINE_TUNING).summary.tuning.kept == 2
    assert seewhy.train(colors, output, resume=True, reject_rate=0.2).detector.reject_rate == 0.05
    assert "calibrate" in caplog.text
    for data, options in ((colors / "test", {}), (colors, {"seed": 1})):
        with pytest.raises(OverwriteError):
            seewhy.train(data, output, model=tiny_cnn, resume=True, **FINE_TUNING, **options)
    assert read_files(output) == read_files(tuned)


def test_resume_remembers_overwrite(colors, tiny_cnn, tuned, output, interrupt_training):
    interrupt_training(colors / "test", output, model=tiny_cnn, overwrite=True, **FINE_TUNING)
    assert read_weights(output) == read_weights(tuned)
    with pytest.raises(ResumeError):  # the data of the previous model must not end this run
        seewhy.train(colors, output, resume=True)
    seewhy.train(colors / "test", output, resume=True)
    assert "yellow" in seewhy.load(output).labels


def test_resume_refuses_model_that_was_saved_after_interruption(colors, tiny_cnn, tmp_path, interrupt_training):
    output = tmp_path / "model"
    interrupt_training(colors, output, model=tiny_cnn, **FINE_TUNING)
    seewhy.load(SAVED / "tuned").save(output)
    with pytest.raises(OverwriteError):
        seewhy.train(colors, output, resume=True, progress=fail_on_progress)


def test_run_that_diverged_in_first_epoch_restarts_without_overwrite(colors, tiny_cnn, tmp_path):
    with pytest.raises(StoppedError):
        seewhy.train(colors, tmp_path, model=tiny_cnn, lr=1e30, **FINE_TUNING)
    assert seewhy.load(tmp_path).summary.tuning.kept == 0
    assert seewhy.train(colors, tmp_path, model=tiny_cnn, **FINE_TUNING).summary.tuning.kept == 2


@pytest.mark.parametrize("is_in_place", [False, True])
def test_resume_after_kill_before_checkpoint_removal(colors, tiny_cnn, output, monkeypatch, is_in_place):
    if not is_in_place:
        shutil.rmtree(output)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "remove_files", lambda _: None)
        seewhy.train(colors, output, model=output if is_in_place else tiny_cnn, **FINE_TUNING)
    expected = read_weights(output)
    classifier = seewhy.train(colors, output, resume=True, reject_rate=0.1)
    assert classifier.detector.reject_rate == (0.05 if is_in_place else 0.1)
    assert read_weights(output) == expected
    assert not (output / "seewhy-checkpoint").exists()


def test_history_file_of_user_is_not_replaced(colors, trained, tiny_cnn, tmp_path):
    output = shutil.copytree(trained, tmp_path / "model")
    (output / "history.csv").write_text("user content")
    with pytest.raises(OutputError, match=r"history\.csv"):
        seewhy.train(colors, output, model=tiny_cnn, epochs=1)
    assert (output / "history.csv").read_text() == "user content"


def test_concurrent_run_is_refused_and_first_run_is_unaffected(
    colors, tiny_cnn, trained, tuned, tmp_path, read_files, has_flock
):
    output, errors = tmp_path / "model", []

    def start_other_runs(event):
        if not event.is_finished:
            return
        options = {"data": colors, "output": output, "overwrite": True, "progress": fail_on_progress}
        with ThreadPoolExecutor(1) as pool:
            futures = [
                pool.submit(seewhy.train, model=tiny_cnn, epochs=1, **options),
                pool.submit(seewhy.train, resume=True, **options),
                pool.submit(seewhy.calibrate, trained, **options),
            ]
        errors.extend(future.exception() for future in futures)

    seewhy.train(colors, output, model=tiny_cnn, progress=start_other_runs, **FINE_TUNING)
    assert set(map(type, errors)) == {OutputInUseError}
    assert read_weights(output) == read_weights(tuned)
    assert read_files(output).keys() == read_files(tuned).keys()


def test_lock_of_other_process_is_released_when_it_is_killed(colors, tiny_cnn, tmp_path, has_flock):
    command = [sys.executable, "-c", LOCK_SCRIPT, tmp_path, str(has_flock)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(OutputInUseError):
            seewhy.train(colors, tmp_path, model=tiny_cnn, epochs=1, progress=fail_on_progress)
        process.kill()
    seewhy.train(colors, tmp_path, model=tiny_cnn, epochs=1)
    assert not list(tmp_path.glob(".*"))


def test_failed_run_leaves_no_output_directory(colors, tiny_cnn, trained, tmp_path, write_classes):
    data, output = (write_classes(tmp_path / "data", {"yellow": 2, ("navy", "blue"): 2}), tmp_path / "new/model")
    for error_type, command, options in (
        (ModelError, seewhy.train, {"model": "missing-model", "data": colors}),
        (DatasetError, seewhy.train, {"model": tiny_cnn, "data": data, "epochs": 1}),
        (DatasetError, seewhy.calibrate, {"model": trained, "data": data}),
    ):
        with pytest.raises(error_type):
            command(output=output, **options)
        assert list(tmp_path.iterdir()) == [data]
