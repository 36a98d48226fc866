import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import seewhy
from seewhy.errors import OutputError, OutputInUseError, OverwriteError
from seewhy.models import destination
from seewhy.models.destination import ModelDestination

MODEL_FILES = ["calibration.safetensors", "config.json", "model.safetensors"]


class SimulatedKill(BaseException):
    pass


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def test_save_killed_at_any_step_leaves_one_complete_model(model_copy, colors, predict_colors, tiny_vit, monkeypatch):
    old, new = seewhy.load(model_copy), seewhy.train(colors, model=tiny_vit)
    expected = [predict_colors(old), predict_colors(new)]
    (model_copy / "notes.txt").write_text("mine")
    outcomes = []
    for fatal_step in range(7):
        old.save(model_copy)
        steps = iter(range(100))

        def inject_kill(function, steps=steps, fatal_step=fatal_step):
            def run_step(*arguments):
                if next(steps) == fatal_step:
                    raise SimulatedKill
                return function(*arguments)

            return run_step

        with monkeypatch.context() as patch:
            for owner, name in ((os, "fsync"), (Path, "rename"), (Path, "replace")):
                patch.setattr(owner, name, inject_kill(getattr(owner, name)))
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process removes nothing
            with pytest.raises(SimulatedKill):
                new.save(model_copy)
        outcomes.append(expected.index(predict_colors(model_copy)))
    assert outcomes == [0, 0, 0, 0, 1, 1, 1]
    assert (model_copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "output", ["mine", "new/../mine", "link", "new/../link", "deep_link/..", "file", "file/below", "timm"]
)
def test_foreign_path_is_never_written(trained, tiny_cnn, colors, tmp_path, monkeypatch, output):
    (tmp_path / "mine/child").mkdir(parents=True)
    (tmp_path / "mine/config.json").write_text("{}")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("mine")
    (tmp_path / "deep_link").symlink_to("mine/child")
    shutil.copytree(tiny_cnn, tmp_path / "timm")
    monkeypatch.chdir(tmp_path)
    expected, classifier = read_tree(tmp_path), seewhy.load(trained)
    for write_model in (
        lambda: classifier.save(output, overwrite=True),
        lambda: seewhy.train(colors, output, model=tiny_cnn, overwrite=True),
        lambda: seewhy.calibrate(classifier, colors, output, overwrite=True),
    ):
        with pytest.raises(OutputError):
            write_model()
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("report", ["mine.html", "new/../mine.html", "link.html"])
def test_report_never_replaces_foreign_file(trained, colors, tmp_path, report):
    (tmp_path / "mine.html").write_text("mine")
    (tmp_path / "link.html").symlink_to("mine.html")
    expected = read_tree(tmp_path)
    for command in (seewhy.predict, seewhy.evaluate):
        with pytest.raises(OutputError):
            command(trained, colors / "test", report=tmp_path / report)
    assert read_tree(tmp_path) == expected


def test_save_follows_symbolic_link_to_new_directory(trained, tmp_path):
    (tmp_path / "link").symlink_to("target")
    seewhy.load(trained).save(tmp_path / "new/../link")
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]
    assert sorted(os.listdir(tmp_path / "target")) == MODEL_FILES


def test_directory_that_gains_foreign_files_during_run_is_refused(trained, tmp_path):
    output = ModelDestination(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(OutputError):
        output.save(seewhy.load(trained).components)
    assert read_tree(tmp_path) == {tmp_path / "config.json": b"{}"}


@pytest.mark.parametrize("kind", ["tuned", "compressed"])
def test_save_over_expensive_model_requires_overwrite(released_models, trained, tmp_path, kind):
    directory = shutil.copytree(released_models / kind, tmp_path / kind)
    seewhy.load(directory).replace(box_threshold=0.4).save(directory)  # the same weights
    expected, other = read_tree(directory), seewhy.load(trained)
    with pytest.raises(OverwriteError):
        other.save(directory)
    assert read_tree(directory) == expected
    other.save(directory, overwrite=True)
    assert read_weights(directory) == read_weights(trained)


def test_save_over_frozen_model_requires_no_overwrite(model_copy, released_models):
    seewhy.load(released_models / "frozen").save(model_copy)
    assert seewhy.load(model_copy).labels == ["b", "g", "r"]


def test_new_head_on_fine_tuned_backbone_is_protected(released_models, trained, colors, tmp_path):
    assert seewhy.train(colors, tmp_path, model=released_models / "tuned").summary.tuning is None
    with pytest.raises(OverwriteError):
        seewhy.load(trained).save(tmp_path)


def test_history_files_are_removed_with_their_model(trained, tiny_cnn, colors, tmp_path):
    tuned = seewhy.train(colors, tmp_path, model=tiny_cnn, epochs=1, keep="last")
    seewhy.calibrate(tuned, colors, tmp_path)
    assert len(list(tmp_path.glob("history.*"))) == 2
    seewhy.load(trained).save(tmp_path, overwrite=True)
    assert not list(tmp_path.glob("history.*"))


@pytest.mark.parametrize("is_protected", [False, True])
def test_concurrent_saves_leave_one_complete_model(released_models, trained, tmp_path, monkeypatch, is_protected):
    sources = [released_models / "tuned", released_models / "compressed"]
    sources = sources if is_protected else [released_models / "frozen", trained]
    classifiers, barrier = [seewhy.load(source) for source in sources], threading.Barrier(2, timeout=60)
    atomic_file_set = destination.atomic_file_set

    def open_after_barrier(directory):
        barrier.wait()  # both threads have found the directory empty
        return atomic_file_set(directory)

    monkeypatch.setattr(destination, "atomic_file_set", open_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(classifier.save, tmp_path) for classifier in classifiers]
    errors = [type(future.exception()) for future in futures if future.exception()]
    assert errors == [OverwriteError] * is_protected
    assert sorted(os.listdir(tmp_path)) == MODEL_FILES
    assert not seewhy.load(tmp_path).has_stale_threshold()


def test_reserve_refuses_second_run_and_removes_empty_directories(tmp_path):
    with (
        ModelDestination(tmp_path / "a/b").reserve(),
        pytest.raises(OutputInUseError),
        ModelDestination(tmp_path / "a/b").reserve(),
    ):
        pass
    assert not os.listdir(tmp_path)


def test_train_saves_without_file_locks(colors, tiny_cnn, tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)
    seewhy.train(colors, tmp_path, model=tiny_cnn)
    assert sorted(os.listdir(tmp_path)) == MODEL_FILES
