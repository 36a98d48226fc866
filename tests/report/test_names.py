import getpass
from pathlib import Path

import pytest

from seewhy.report.names import create_display_names, get_base_name, replace_path


@pytest.fixture(autouse=True)
def set_user_name(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["/home/ann/d/cat/1.jpg", "/home/ann/d/dog/x/1.jpg"], ["cat/1.jpg", "dog/x/1.jpg"]),
        (["/home/ann/1.jpg"], ["1.jpg"]),
        (["/home/ann/1.jpg", "/srv/secret/1.jpg"], ["place 1/1.jpg", "place 2/1.jpg"]),
        (["/media/ann/card/1.jpg", "/media/2.jpg"], ["place 1/1.jpg", "place 2/2.jpg"]),
        (["/a/\u1100\u1162.jpg"], ["개.jpg"]),
        ([], []),
    ],
)
def test_display_names_omit_machine_specific_directories(paths, expected):
    assert create_display_names(paths) == dict(zip(paths, expected, strict=True))


def test_base_name_is_never_user_name():
    assert [get_base_name(path) for path in ("/home/ann/birds/", "/home/ann", [])] == ["birds", None, None]


def test_path_is_replaced_in_decoder_message():
    assert replace_path(f"Is a directory: '{Path.cwd()}/a/b'", "a/b", "b") == "Is a directory: 'b'"
