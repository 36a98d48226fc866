import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from seewhy.errors import OutputError
from seewhy.utils.files import (
    FileType,
    atomic_file,
    atomic_file_set,
    lock_directory,
    read_committed_file,
    write_atomically,
)

UNSUPPORTED_ERRNOS = [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS]
REPORT = FileType("report", "report.html", (".html",), lambda path: path.read_text().startswith("report"))


def fail_with(code):
    def raise_error(*_):
        raise OSError(code, os.strerror(code))

    return raise_error


def write_file_set(directory, content):
    with atomic_file_set(directory) as staging:
        for name in "abc":
            (staging / name).write_text(content)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


@pytest.fixture(params=[None, *UNSUPPORTED_ERRNOS])
def patch_flock(request, monkeypatch):
    """Run a test with `flock`, and with each error of a file system that lacks it."""
    if request.param is not None:
        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_with(request.param))


@pytest.mark.usefixtures("patch_flock")
@pytest.mark.filterwarnings("error")
def test_concurrent_writers_leave_one_complete_set(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: write_file_set(tmp_path, str(index)), range(8)))
    files = read_files(tmp_path)
    assert files == dict.fromkeys("abc", files["a"])


@pytest.mark.usefixtures("patch_flock")
def test_lock_is_exclusive_and_leaves_no_file(tmp_path):
    with lock_directory(tmp_path), pytest.raises(TimeoutError), lock_directory(tmp_path, blocking=False):
        pass
    with lock_directory(tmp_path, blocking=False):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EACCES])
def test_failed_write_keeps_previous_content_and_names_cause(tmp_path, monkeypatch, code):
    write_file_set(tmp_path, "old")
    monkeypatch.setattr(os, "fsync", fail_with(code))
    for write in (lambda: write_file_set(tmp_path, "new"), lambda: write_atomically(tmp_path / "a", b"new")):
        with pytest.raises(OutputError, match=os.strerror(code)) as raised:
            write()
        assert ("free some space" in str(raised.value)) == (code in (errno.ENOSPC, errno.EDQUOT))
        assert read_files(tmp_path) == dict.fromkeys("abc", "old")


def test_file_system_without_fsync_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", fail_with(errno.EINVAL))
    write_file_set(tmp_path, "new")
    assert read_files(tmp_path) == dict.fromkeys("abc", "new")


def test_committed_set_is_read_before_it_is_moved_and_completed_by_next_writer(tmp_path):
    write_file_set(tmp_path, "old")
    (tmp_path / ".seewhy-written").mkdir()
    (tmp_path / ".seewhy-written/a").write_text("new")
    assert [read_committed_file(tmp_path, name) for name in "ab"] == [b"new", b"old"]
    with atomic_file_set(tmp_path):
        pass
    assert read_files(tmp_path) == {"a": "new", "b": "old", "c": "old"}


def test_files_behind_linked_commit_directory_are_not_moved(tmp_path):
    write_file_set(tmp_path / "mine", "mine")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/.seewhy-written").symlink_to(tmp_path / "mine")
    with pytest.raises(OutputError):
        write_file_set(tmp_path / "model", "new")
    assert read_files(tmp_path / "mine") == dict.fromkeys("abc", "mine")


def test_atomic_file_preserves_symbolic_link_and_mode(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "target").chmod(0o640)
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert read_files(tmp_path) == {"link": "new", "target": "new"}
    assert stat.S_IMODE((tmp_path / "target").stat().st_mode) == 0o640


def test_interrupted_atomic_file_leaves_nothing(tmp_path):
    def write_partially():
        with atomic_file(tmp_path / "a") as temporary:
            temporary.write_text("partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_partially()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["mine.html", "new/../mine.html", "link.html", "mine.html/a.html", "a.txt"])
def test_file_type_refuses_foreign_path(tmp_path, name):
    (tmp_path / "mine.html").write_text("mine")
    (tmp_path / "link.html").symlink_to("mine.html")
    with pytest.raises(OutputError):
        REPORT.check_path(tmp_path / name)


def test_file_type_replaces_only_its_own_kind(tmp_path):
    def write_report(content):
        with REPORT.stage_file(tmp_path / "a.html") as temporary:
            temporary.write_text(content)

    write_report("report 1")
    write_report("mine")
    with pytest.raises(OutputError):
        write_report("report 2")
    assert read_files(tmp_path) == {"a.html": "mine"}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_atomic_write_does_not_replace_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="pipe"):
        write_atomically(tmp_path / "pipe", b"content")
    assert (tmp_path / "pipe").is_fifo()
