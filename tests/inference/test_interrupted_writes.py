"""A full disk or a killed process, at each step of `annotate` and `explain`."""

import errno
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

import seewhy
from seewhy.data.sources import walk_images
from seewhy.errors import OutputError
from seewhy.utils.outputs import Manifest, OutputDirectory


@contextmanager
def intercept_steps(on_step):
    """Call `on_step` halfway through each write of a file, and after each rename and deletion."""
    open_file, replace_file, unlink_file = Path.open, Path.replace, Path.unlink

    class SplitWriter:
        def __init__(self, file):
            self.file = file

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, content):
            self.file.write(content[: len(content) // 2])
            self.file.flush()
            on_step("write")
            return self.file.write(content[len(content) // 2 :])

    def open_path(path, mode="r", *arguments, **options):
        file = open_file(path, mode, *arguments, **options)
        return SplitWriter(file) if mode in ("wb", "ab") else file

    def replace_path(path, target):
        replace_file(path, target)
        on_step("rename")

    def unlink_path(path, missing_ok=False):
        unlink_file(path, missing_ok)
        if not path.name.startswith("."):
            on_step("delete")

    with pytest.MonkeyPatch.context() as patch:
        for name, function in (("open", open_path), ("replace", replace_path), ("unlink", unlink_path)):
            patch.setattr(Path, name, function)
        yield


@pytest.fixture(params=["annotate", "explain"])
def run_command(request, color_counter, write_image, tmp_path):
    """Run the command into tmp_path/previous, change the sources, and return a function that runs it again."""
    predictor = seewhy.Predictor(color_counter, workers=0)
    options = {"npy": True} if request.param == "explain" else {}

    def run_into(output):
        getattr(seewhy, request.param)(predictor, tmp_path / "data", output, **options)

    for offset, name in enumerate(["red/a.png", "blue/a.png", "red/removed.png"]):
        write_image(name, offset)
    run_into(tmp_path / "previous")
    (tmp_path / "data/red/removed.png").unlink()
    write_image("red/a.png", 30)
    write_image("red/added.png", 40)
    return run_into


@pytest.fixture
def assert_recovery(run_command, read_files, tmp_path, caplog):
    """Return a function that checks an interrupted run's directory, and then the result of the next run."""
    previous = read_files(tmp_path / "previous")
    run_command(shutil.copytree(tmp_path / "previous", tmp_path / "expected"))
    expected = read_files(tmp_path / "expected")
    assert previous != expected

    def assert_directory(output):
        files = read_files(output)
        for name in previous.keys() | expected.keys() | files.keys():
            assert files.get(name) in (previous.get(name), expected.get(name))
        assert not [path for path in walk_images(output) if ".seewhy" in path]
        run_command(output)
        assert read_files(output) == expected
        assert len(list(output.rglob(".*"))) == 1  # the manifest
        assert not caplog.text

    return assert_directory


def test_rerun_recovers_from_kill_at_any_step(run_command, assert_recovery, tmp_path):
    """A copy of the directory at a step is what SIGKILL would leave there."""
    output, snapshots = tmp_path / "previous", []
    with intercept_steps(lambda _: snapshots.append(shutil.copytree(output, tmp_path / str(len(snapshots))))):
        run_command(output)
    assert sum(any(snapshot.rglob(".seewhy-tmp-*")) for snapshot in snapshots) >= 6
    for snapshot in snapshots:
        assert_recovery(snapshot)


def test_rerun_recovers_from_full_disk_at_any_write(run_command, assert_recovery, tmp_path):
    steps = []
    with intercept_steps(steps.append):
        run_command(shutil.copytree(tmp_path / "previous", tmp_path / "complete"))
    assert steps.count("write") >= 10
    for failing_index in range(steps.count("write")):

        def fail_write(step, indices=count(), failing_index=failing_index):  # noqa: B008  one for each iteration
            if step == "write" and next(indices) >= failing_index:
                raise OSError(errno.ENOSPC, "No space left on device")

        output = shutil.copytree(tmp_path / "previous", tmp_path / str(failing_index))
        with intercept_steps(fail_write), pytest.raises(OutputError, match="No space left"):
            run_command(output)
        assert not list(output.rglob(".seewhy-tmp-*"))
        assert_recovery(output)


def test_manifest_stays_bounded_over_reruns(run_command, write_image, read_files, tmp_path):
    for offset in range(10, 16):
        write_image("red/a.png", offset)
        run_command(output := tmp_path / "previous")
    (manifest,) = output.glob(".seewhy-*")
    assert len(manifest.read_bytes().splitlines()) <= len(read_files(output)) + 2


def test_compaction_keeps_temporary_file_of_other_writer(tmp_path):
    (report := tmp_path / ".seewhy-tmp-0123.html").touch()
    for content in (b"first", b"second"):
        OutputDirectory(tmp_path).add_files(b"source", "a", {".png": content})
    assert report.exists()


def test_concurrent_runs_record_all_files(tmp_path):
    def write_files(stem):
        for version in range(3):
            directory = OutputDirectory(tmp_path)
            for index in range(3):
                directory.add_files(b"source", f"{stem}{index}", {".png": bytes([version])})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_files, "abc"))
    manifest = Manifest(tmp_path)
    assert [manifest.is_modified(path.name) for path in tmp_path.glob("[!.]*")] == [False] * 9


def test_overlay_in_legacy_manifest_is_replaced(color_counter, write_image, tmp_path):
    source, lines = write_image("a.png", 0), []
    for content in (b"first overlay", b"second overlay"):
        (tmp_path / "a.png").write_bytes(content)
        digests = [hashlib.sha256(value).hexdigest()[:16] for value in (bytes(source.resolve()), content)]
        lines.append(json.dumps(["a.png", *digests]))
    (tmp_path / ".seewhy-overlays").write_text("\n".join([*lines, '["b.png", "12']))
    for _ in range(2):
        assert seewhy.explain(color_counter, source, tmp_path)[0].files == (tmp_path / "a.png",)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
