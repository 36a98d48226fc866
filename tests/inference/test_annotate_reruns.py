"""`annotate` into a directory that holds the results of previous runs."""

import hashlib
import json
import shutil
from functools import partial

import numpy as np
import pytest
import yaml
from PIL import Image

import seewhy
from seewhy.data.encoding import encode_jpeg
from seewhy.errors import OutputError

ALL_KINDS = "coco,yolo,masks,overlays"
CORRECTED_LABEL = "1 0.5 0.5 0.2 0.2\n"


@pytest.fixture
def data(tmp_path, write_image):
    """blue/a.png is written as a, and red/a.png as a-2."""
    for offset, name in enumerate(["blue/a.png", "blue/b.png", "red/a.png", "red/c.png"]):
        write_image(name, 4 * offset)
    return tmp_path / "data"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def annotate(color_counter, data, output):
    return partial(seewhy.annotate, color_counter, data, output)


def list_stems(directory):
    return sorted(path.stem for path in directory.iterdir() if path.is_file())


def list_yolo_images(output, splits=("train", "val")):
    return sorted(line for split in splits for line in (output / f"{split}.txt").read_text().splitlines())


def list_coco_images(path):
    return sorted(image["file_name"] for image in json.loads(path.read_text())["images"])


def read_classes(output):
    return {path.stem: path.read_text()[0] for path in (output / "labels").iterdir()}


def test_rerun_replaces_all_but_modified_files(annotate, data, output, caplog):
    annotate()
    (output / "labels/c.txt").write_text(CORRECTED_LABEL)
    (output / "labels/notes.txt").write_text("mine")
    (data / "blue/b.png").rename(data / "red/b.png")
    (data / "blue/a.png").unlink()
    for _ in range(2):
        caplog.clear()
        assert annotate().files == (output / "annotations.json", output / "data.yaml")
        assert read_classes(output) == {"a-2": "0", "b": "0", "c": "1", "notes": "m"}
        assert list_stems(output / "images") == list_stems(output / "masks") == ["a-2", "b", "c"]
        assert list_coco_images(output / "annotations.json") == ["a-2.png", "b.png", "c.png"]
        assert "kept 'labels/c.txt'" in caplog.text


@pytest.mark.parametrize(
    ("kind", "prefixes"),
    [
        ("overlays", ("overlays/",)),
        ("masks", ("masks/",)),
        ("coco", ("annotations.json",)),
        ("yolo", ("labels/", "data.yaml", "train.txt", "val.txt")),
    ],
)
def test_run_changes_only_saved_kinds(annotate, data, output, write_image, read_files, kind, prefixes):
    annotate(save=ALL_KINDS)
    before = read_files(output)
    (data / "blue/a.png").unlink()
    write_image("red/c.png", 30)
    write_image("red/new.png", 40)
    annotate(save=kind)
    after = read_files(output)
    assert all(after.get(name) == content for name, content in before.items() if not name.startswith(prefixes))
    prefixes += ("images/",) * (kind in ("coco", "yolo"))
    assert {name.startswith(prefixes) for name in after.keys() - before.keys()} == {True}
    for line in list_yolo_images(output):
        assert {line[2:], line[2:].replace("images", "labels").replace("png", "txt")} <= after.keys()
    assert {f"images/{name}" for name in list_coco_images(output / "annotations.json")} <= after.keys()

    annotate(save=ALL_KINDS)
    for directory in ("images", "labels", "masks", "overlays"):
        assert list_stems(output / directory) == ["a-2", "b", "c-2", "new"]


def test_image_is_removed_once_neither_coco_nor_yolo_uses_it(annotate, data, output):
    annotate(save="coco,yolo")
    (data / "red/c.png").unlink()
    annotate(save="yolo")
    assert (list_stems(output / "labels"), (output / "images/c.png").exists()) == (["a", "a-2", "b"], True)
    annotate(save="coco")
    assert list_stems(output / "images") == ["a", "a-2", "b"]


@pytest.mark.parametrize("is_label_modified", [False, True])
def test_source_moved_to_other_class_keeps_its_name(annotate, data, output, read_files, is_label_modified):
    annotate()
    images = read_files(output / "images")
    if is_label_modified:
        (output / "labels/a-2.txt").write_text(CORRECTED_LABEL)
    (data / "blue/a.png").rename(data / "a.png")
    (data / "red/a.png").rename(data / "blue/a.png")
    (data / "a.png").rename(data / "red/a.png")
    annotate()
    assert read_files(output / "images") == images
    assert read_classes(output) == {"a": "0", "a-2": "1" if is_label_modified else "2", "b": "2", "c": "0"}


def test_label_corrected_in_table_keeps_its_name(color_counter, data, output):
    for label, index in (("red", "0"), ("green", "1")):
        (data / "labels.csv").write_text(f"path,label\nred/a.png,{label}\nblue/a.png,blue\n")
        seewhy.annotate(color_counter, data / "labels.csv", output)
        assert read_classes(output) == {"a": index, "a-2": "2"}
        assert list_stems(output / "images") == ["a", "a-2"]


@pytest.mark.parametrize("first_kind", ["overlays", "masks", "coco,yolo"])
def test_names_survive_added_and_removed_sources_of_equal_name(annotate, data, output, write_image, first_kind):
    annotate(save=first_kind)
    (data / "blue/a.png").unlink()
    added = write_image("green/a.png", 40)
    annotate()
    assert (output / "images/a-2.png").read_bytes() == (data / "red/a.png").read_bytes()
    assert (output / "images/a-3.png").read_bytes() == added.read_bytes()
    assert list_stems(output / "images") == ["a-2", "a-3", "b", "c"]


def test_changed_source_keeps_its_name_unless_its_label_is_modified(annotate, output, write_image):
    annotate()
    content = write_image("red/c.png", 30).read_bytes()
    annotate()
    assert (output / "images/c.png").read_bytes() == content
    (output / "labels/c.txt").write_text(CORRECTED_LABEL)
    changed = write_image("red/c.png", 40)
    annotate()
    assert (output / "images/c.png").read_bytes() == content
    assert (output / "images/c-2.png").read_bytes() == changed.read_bytes()
    assert "./images/c.png" not in list_yolo_images(output)


def test_renamed_or_retagged_source_stays_with_modified_label(annotate, data, output, write_image):
    annotate()
    (output / "labels/c.txt").write_text(CORRECTED_LABEL)
    (exif := Image.Exif())[0x010F] = "camera"
    write_image("red/c.png", 12, exif=exif).rename(data / "red/d.png")
    (data / "blue/b.png").rename(data / "blue/e.png")
    annotate()
    assert list_stems(output / "images") == ["a", "a-2", "c", "e"]
    assert "./images/c.png" in list_yolo_images(output)


@pytest.mark.parametrize("is_label_modified", [False, True])
def test_source_moved_to_other_split_is_in_that_split_only(
    color_counter, write_image, tmp_path, output, is_label_modified
):
    paths = [write_image(f"{split}/red/{offset}.png", offset) for offset, split in enumerate(["train"] * 3 + ["test"])]
    seewhy.annotate(color_counter, tmp_path / "data", output)
    if is_label_modified:
        (output / "labels/train/0.txt").write_text(CORRECTED_LABEL)
    paths[0].rename(paths[3].with_name("0.png"))
    seewhy.annotate(color_counter, tmp_path / "data", output)
    (image,) = (output / "images").rglob("0*")
    assert image.parent.name == ("train" if is_label_modified else "test")
    assert list_yolo_images(output) == ["./images/train/1.png", "./images/train/2.png"]
    assert f"./images/{image.parent.name}/0.png" in list_yolo_images(output, ["test"])
    assert (output / "images/test" / list_coco_images(output / "test.json")[0]).samefile(image)


@pytest.mark.parametrize("name", ["images/b.png", "masks/b.png", "annotations.json", "data.yaml", "train.txt"])
def test_modified_file_is_preserved_and_not_duplicated(annotate, output, read_files, caplog, name):
    annotate()
    with (output / name).open("ab") as file:
        file.write(b"\n")
    before = read_files(output)
    for _ in range(2):
        annotate()
        assert read_files(output) == before
    assert caplog.text.count(f"kept {name!r}") == 2


@pytest.mark.parametrize("text", ["names: [red, green, blue]\npath: /mnt", "{invalid"])
def test_rewritten_config_is_preserved_unless_classes_differ(annotate, output, text):
    annotate()
    (output / "data.yaml").write_text(text)
    annotate()
    assert [path.read_text() for path in output.glob("*.yaml")] == [text]


@pytest.mark.parametrize("name", ["annotations.json", "labels/c.txt"])
def test_modified_file_keeps_image_of_removed_source(annotate, data, output, name):
    annotate()
    (output / name).write_text((output / name).read_text() + "\n")
    (data / "red/c.png").unlink()
    annotate()
    assert (output / "images/c.png").exists()
    assert "./images/c.png" not in list_yolo_images(output)


@pytest.mark.parametrize(("modified", "other"), [("val", "train"), ("train", "val")])
def test_modified_list_is_disjoint_from_other_list(annotate, output, modified, other):
    annotate()
    expected = list_yolo_images(output)
    with (output / f"{modified}.txt").open("a") as file:
        file.write(list_yolo_images(output, [other])[0] + "\n")
    annotate()
    assert len(list_yolo_images(output, [modified])) == 3
    assert list_yolo_images(output) == expected


def write_legacy_dataset(data, output, files):
    """Write `files` with the manifest of release 0.1, whose owner is the digest of the dataset's path."""
    for name, content in files.items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_bytes(content)
        digests = [hashlib.sha256(value).hexdigest()[:16] for value in (bytes(data.resolve()), content)]
        with (output / ".seewhy-outputs").open("a") as manifest:
            manifest.write(json.dumps([name, *digests]) + "\n")


@pytest.fixture
def legacy_output(data, output, write_image):
    """What release 0.1 left after a rerun: c is duplicated, and its metadata is not stripped."""
    (exif := Image.Exif())[0x010F] = "SECRET camera"
    write_image("red/c.png", 12, exif=exif)
    exif[0x0112] = 3
    upright = Image.open(write_image("red/d.jpg", 20, exif=exif)).rotate(180)
    sources = {"a": "blue/a", "b": "blue/b", "a-2": "red/a", "c": "red/c", "c-2": "red/c"}
    files = {f"images/{name}.png": (data / f"{source}.png").read_bytes() for name, source in sources.items()}
    files["images/d.jpg"] = encode_jpeg(Image.fromarray(np.asarray(upright)))
    files |= {f"labels/{name}.txt": b"0 0.5 0.5 1 1\n" for name in [*sources, "d"]}
    config = b'train: images\nval: images\nnames:\n  0: "red"\n  1: "green"\n  2: "blue"\n'
    write_legacy_dataset(data, output, files | {"data.yaml": config, "annotations-2.json": b"{}"})
    for name in ("a-2", "c", "d"):
        (output / f"labels/{name}.txt").write_text(CORRECTED_LABEL)


@pytest.mark.usefixtures("legacy_output")
def test_legacy_dataset_is_updated_without_duplicates(annotate, data, output, read_files):
    shutil.rmtree(data / "blue")
    for _ in range(2):
        annotate(save="coco,yolo")
        assert read_classes(output) == dict.fromkeys(["a-2", "c", "d"], "1")
        assert list_stems(output / "images") == ["a-2", "c", "d"]
    assert list_stems(output) == [".seewhy-outputs", "annotations", "data", "train", "val"]
    assert (output / "images/a-2.png").read_bytes() == (data / "red/a.png").read_bytes()
    assert yaml.safe_load((output / "data.yaml").read_text())["val"] == "val.txt"
    assert not any(b"SECRET" in content for content in read_files(output).values())


@pytest.mark.usefixtures("legacy_output")
def test_coco_adds_no_unlabeled_image_to_legacy_yolo_directory(annotate, write_image):
    assert annotate(save="coco").pictures == 5
    write_image("red/new.png", 40)
    with pytest.raises(OutputError, match=r"data\.yaml"):
        annotate(save="coco")


def test_legacy_masks_without_images_keep_their_names(annotate, data, output):
    write_legacy_dataset(data, output, {f"masks/{name}.png": b"mask" for name in ("a", "b", "a-2", "c")})
    annotate(save="coco")
    assert list_stems(output / "images") == ["a", "a-2", "b", "c"]
    assert (output / "images/a-2.png").read_bytes() == (data / "red/a.png").read_bytes()
