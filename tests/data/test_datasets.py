import io
import os
import re
import unicodedata
from pathlib import Path

import pytest

from seewhy.data.datasets import read_splits, select_split
from seewhy.data.names import ClassIndex
from seewhy.data.sources import expand_sources
from seewhy.errors import DatasetError
from seewhy.utils.concurrency import map_threaded


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def read_pairs(data, root, split="all"):
    dataset = read_splits(data)[split]
    paths = [Path(source).relative_to(root).as_posix() for source in dataset.sources]
    return list(zip(paths, dataset.labels, strict=True))


def test_class_directories_include_subdirectories_and_skip_hidden_files(tmp_path):
    create_files(tmp_path, "cat/1.JPG", "cat/day 2/2.Png", "dog/3.heic", "cat/.4.jpg", "cat/._1.JPG", "cat/notes.txt")
    create_files(tmp_path, "cat/.ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", ".git/5.png", "README.md")
    assert read_pairs(tmp_path, tmp_path) == [("cat/1.JPG", "cat"), ("cat/day 2/2.Png", "cat"), ("dog/3.heic", "dog")]


def test_symlink_cycle_is_walked_once(tmp_path):
    create_files(tmp_path, "cat/1.jpg")
    (tmp_path / "cat/again").symlink_to(tmp_path / "cat")
    assert read_pairs(tmp_path, tmp_path) == [("cat/1.jpg", "cat")]


def test_decomposed_names_are_composed(tmp_path):
    create_files(tmp_path, *(unicodedata.normalize("NFD", name) for name in ("고양이/1.jpg", "café/2.jpg")))
    assert set(read_splits(tmp_path)["all"].labels) == {"고양이", "café"}


def test_splits_are_distinguished_from_classes(tmp_path):
    create_files(tmp_path / "splits", "Train/cat/1.jpg", "valid/cat/2.jpg", "test/cat/3.jpg")
    splits = read_splits(tmp_path / "splits")
    assert set(splits) == {"train", "val", "test"}
    assert select_split(splits, "test", "val").sources == [str(tmp_path / "splits/test/cat/3.jpg")]
    create_files(tmp_path / "vehicles", "train/steam/1.jpg", "bus/2.jpg")
    assert read_splits(tmp_path / "vehicles")["all"].labels == ["bus", "train"]
    create_files(tmp_path / "forms", "valid/1.jpg", "invalid/2.jpg")
    assert read_splits(tmp_path / "forms")["all"].labels == ["invalid", "valid"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "has no JPEG"),
        (["1.jpg"], "no class directories"),
        (["train/1.jpg", "test/2.jpg"], "have no labels"),
        (["train/cat/1.jpg", "train/dog/2.jpg", "dev/cat/3.jpg"], "a class or the training set"),
    ],
)
def test_directory_without_classes_raises(tmp_path, names, message):
    with pytest.raises(DatasetError, match=message):
        read_splits(create_files(tmp_path, *names))


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,cat\nb 2.png,개\n",
        "a/1.jpg,cat\nb 2.png,개",
        "\ufeffPath;Label\r\na/1.jpg;cat\r\n;\r\nb 2.png;개\r\n;\r\n",
        "sep=;\nfile;class\na\\1.jpg;cat\nb 2.png;개\n",
        "My pets, 2024\n\nlabel\tfilename\ncat\ta/1.jpg\n개\tb 2.png\n",
        "My pets,,\n,,\n,image,animal\n0,a/1.jpg,cat\n1,b 2.png,개\n",
        'path,notes,label\n"a/1.jpg","one; two, three", cat \n b 2.png ,"a\nb", "개"\n',
        "path,label\ra/1.jpg,cat\rpath,label\rb 2.png,개\ra/1.jpg,cat\rTotal,2\r",
        unicodedata.normalize("NFD", "path|label\n./a/1.jpg|cat\nb 2.png|개\n"),
    ],
)
def test_csv_dialects_give_same_labels(tmp_path, text):
    create_files(tmp_path, "a/1.jpg", "b 2.png")
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_pairs(tmp_path / "labels.csv", tmp_path) == [("a/1.jpg", "cat"), ("b 2.png", "개")]


def test_split_column_separates_test_images(tmp_path):
    (tmp_path / "t.csv").write_text("path,label,split\n1.jpg,cat,train\n2.jpg,cat,Test\n")
    assert read_pairs(tmp_path / "t.csv", tmp_path, "train") == [("1.jpg", "cat")]
    assert read_pairs(tmp_path / "t.csv", tmp_path, "test") == [("2.jpg", "cat")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\n1.jpg,cat\n2.jpg,\n", "line 3: 2.jpg has no label"),
        (b"1.jpg,cat\n1.jpg,dog\n", "both 'cat' and 'dog'"),
        (b"path,size,color\n1.jpg,3,red\n", "'size', 'color'"),
        (b"path,label\n1.jpg,cat, tabby\n", "in quotes"),
        (b'path,label\n1.jpg,"cat\n2.jpg,dog\n', "unclosed quote"),
        ("1.jpg,café\n".encode("cp1252"), "CSV UTF-8"),
        (b"path,label\n", "no row"),
    ],
)
def test_ambiguous_table_raises_with_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(DatasetError, match=message):
        read_splits(tmp_path / "t.csv")


def test_sources_expand_in_input_order(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "b/2.jpg", "b/1.jpg", "b/c/3.jpg", "b/x.txt", "shot[1].jpg"))
    expanded = list(expand_sources(["shot[1].jpg", "b", "gone[2].jpg", "b/*.*", "b/**/*"]))
    descendants = [os.path.normpath(name) for name in ("b/1.jpg", "b/2.jpg", "b/c/3.jpg")]
    assert expanded == ["shot[1].jpg", *descendants, "gone[2].jpg", *descendants[:2], *descendants]


@pytest.mark.parametrize("source", ["empty", "*.png"])
def test_source_without_images_raises_before_iteration(tmp_path, monkeypatch, source):
    monkeypatch.chdir(create_files(tmp_path, "a.jpg", "empty/notes.txt"))
    with pytest.raises(DatasetError, match=re.escape(source)):
        expand_sources(["a.jpg", source])


def test_prefetch_preserves_order_and_is_bounded():
    consumed = []
    sources = (consumed.append(number) or str(number) for number in range(1000))
    for count, (source, result) in enumerate(map_threaded(int, sources, workers=3, prefetch=4)):
        assert int(source) == result == count
        assert len(consumed) <= count + 5
    assert count == 999


def test_class_index_prefers_exact_match_and_rejects_ambiguity():
    index = ClassIndex(
        ["a", "A", "Fish_Crow", "crane (n1)", "crane (n2)"], {"crane (n1)": ["n1", "crane"], "crane (n2)": ["crane"]}
    )
    assert index.find_all(["A", "a", "fish crow", "n1", "owl"]).tolist() == [1, 0, 2, 3, -1]
    with pytest.raises(DatasetError, match="'crane'"):
        index.find("crane")


@pytest.mark.parametrize("source_type", [bytes, bytearray, memoryview, io.BytesIO])
def test_encoded_image_is_one_source_of_bytes(source_type):
    content = b"first line\nsecond line"
    results = [
        list(expand_sources(source_type(content))),
        list(expand_sources([source_type(content)])),
        list(expand_sources(source_type(content) for _ in range(1))),
        read_splits([(source_type(content), "cat")])["all"].sources,
    ]
    assert results == [[content]] * 4
    assert {type(sources[0]) for sources in results} == {bytes}


def test_file_object_is_read_lazily_from_its_position_and_stays_open():
    file = io.BytesIO(b"prefix:image")
    file.seek(7)
    sources = expand_sources([file])
    assert file.tell() == 7
    assert list(sources) == [b"image"]
    assert not file.closed


def test_generator_may_close_each_file_after_yielding_it():
    def iter_pairs():
        for content in (b"first", b"second"):
            with io.BytesIO(content) as file:
                yield file, "cat"

    assert read_splits(iter_pairs())["all"].sources == [b"first", b"second"]
    assert list(expand_sources(file for file, _ in iter_pairs())) == [b"first", b"second"]


def test_text_mode_or_closed_file_raises(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8\xff")
    with open(tmp_path / "a.jpg", encoding="utf-8") as text_file:
        for sources in (text_file, [b"image", text_file]):
            with pytest.raises(DatasetError, match=r"a\.jpg.*'rb'"):
                expand_sources(sources)
        with pytest.raises(DatasetError, match="'rb'"):
            read_splits([(text_file, "cat")])
    (closed_file := io.BytesIO()).close()
    with pytest.raises(DatasetError, match="closed"):
        expand_sources(closed_file)


@pytest.mark.parametrize("data", [None, [], b"image", ["a.jpg"], [("a.jpg", "cat", 1)]])
def test_data_without_pairs_raises(data):
    with pytest.raises(DatasetError, match="pairs"):
        read_splits(data)


def test_error_in_pair_generator_propagates():
    with pytest.raises(TypeError):
        read_splits(("a.jpg", len(number)) for number in range(1))
