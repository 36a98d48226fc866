"""One run of `annotate`, with a model whose attribution lies exactly on each color."""

import io
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import seewhy
from seewhy.cli import main
from seewhy.data.synthetic import write_synthetic_dataset
from seewhy.errors import DatasetError, OutputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

# The second image is labeled blue, but shows more red.
SCENES = {
    "blue/a.jpg": {"blue": [(64, 16, 112, 56)]},
    "blue/mixed.png": {"red": [(0, 8, 64, 56)], "blue": [(88, 16, 120, 48)]},
    "red/a.png": {"red": [(16, 8, 80, 48)]},
    "red/two.png": {"red": [(8, 8, 56, 56), (96, 16, 128, 48)]},
}


@pytest.fixture
def data(tmp_path):
    """Class directories of 128 x 64 images. The JPEG is stored rotated."""
    for name, scene in SCENES.items():
        image, exif = Image.new("RGB", (128, 64), "gray"), Image.Exif()
        for color, boxes in scene.items():
            for box in boxes:
                image.paste(color, box)
        if name.endswith(".jpg"):
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(path, exif=exif)
    return tmp_path / "data"


def read_yolo_splits(directory):
    """Return each split's images, resolved as Ultralytics does. Each must have a label file."""
    config, splits = yaml.safe_load((directory / "data.yaml").read_bytes()), {}
    for split in config.keys() - {"names"}:
        lines = (directory / config[split]).read_text().splitlines()
        splits[split] = {Path(line.replace("./", f"{directory}/")) for line in lines}
        for path in splits[split]:
            assert path.is_file()
            assert Path("/labels/".join(str(path).rsplit("/images/", 1))).with_suffix(".txt").is_file()
    return splits


def count_classes(paths):
    return Counter(path.stem.rstrip("0123456789") for path in paths)


def write_numbered_images(write_image, directory="", **offsets):
    for color, values in offsets.items():
        for offset in values:
            write_image(f"{directory}{color}/{color}{offset}.png", offset)


def test_files_hold_boxes_of_each_label_as_detectors_read_them(color_counter, data, tmp_path):
    output = tmp_path / "output"
    result = seewhy.annotate(color_counter, data, output, save="coco, yolo, masks, overlays")
    assert (result.pictures, result.boxes) == (4, 5)
    assert result.files == (output / "annotations.json", output / "data.yaml")
    config = yaml.safe_load((output / "data.yaml").read_text())
    assert config == {"train": "train.txt", "val": "val.txt", "names": {0: "red", 1: "green", 2: "blue"}}
    coco, targets = COCO(output / "annotations.json"), []
    for image, name in zip(coco.dataset["images"], SCENES, strict=True):
        file, regions, label = Path(image["file_name"]), coco.imgToAnns[image["id"]], name.partition("/")[0]
        with Image.open(output / "images" / file) as copy, Image.open(output / f"overlays/{file.stem}.jpg") as overlay:
            assert copy.size == overlay.size == (image["width"], image["height"]) == (128, 64)
            assert not copy.getexif()
        mask = np.asarray(Image.open(output / f"masks/{file.stem}.png"))
        assert np.array_equal(255 * sum(map(coco.annToMask, regions)), mask)
        assert sum(region["area"] for region in regions) == np.count_nonzero(mask)
        lines = np.loadtxt(output / f"labels/{file.stem}.txt", ndmin=2)
        for region, line, (x0, y0, x1, y1) in zip(regions, lines, SCENES[name][label], strict=True):
            x, y, width, height = region["bbox"]
            assert config["names"][line[0]] == coco.cats[region["category_id"]]["name"] == label
            expected = [x + width / 2, y + height / 2, width, height]
            assert line[1:] * [128, 64, 128, 64] == pytest.approx(expected, abs=1e-3)
            box = [x0, y0, x1 - x0, y1 - y0]
            targets.append({"image_id": image["id"], "category_id": region["category_id"], "bbox": box, "score": 1})
    evaluator = COCOeval(coco, coco.loadRes(targets), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert evaluator.stats[2] == pytest.approx(1)  # at an IoU of 0.75


def test_datasets_and_class_lists_are_never_mixed(color_counter, data):
    with pytest.raises(OutputError, match="class of"):
        seewhy.annotate(color_counter, data, data / "output")
    classifier, output = color_counter.replace(labels=['a "b": c\n', "ü\u2028", "no"]), data / "red/output"
    for _ in range(2):
        result = seewhy.annotate(classifier, data / "red", output, guess=True)
        assert result.pictures == 2
    assert list(yaml.safe_load(result.files[-1].read_bytes())["names"].values()) == classifier.labels
    with pytest.raises(OutputError, match="other images"):
        seewhy.annotate(classifier, data / "blue", output, guess=True)
    with (output / "data.yaml").open("a") as config:
        config.write("  3: more")
    with pytest.raises(OutputError, match="other classes"):
        seewhy.annotate(classifier, data / "red", output, guess=True)


@pytest.mark.parametrize("name", ["annotations.json", "val.txt"])
def test_user_file_with_dataset_file_name_is_refused(color_counter, data, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(OutputError, match=name):
        seewhy.annotate(color_counter, data, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"data", name}


def test_list_of_images_never_replaces_results_of_another(color_counter, colors, tmp_path):
    first, second = ([(path, name) for path in (colors / "test" / name).iterdir()] for name in ("red", "blue"))
    seewhy.annotate(color_counter, first, tmp_path)
    assert seewhy.annotate(color_counter, first[::-1], tmp_path).pictures == len(first)
    with pytest.raises(OutputError, match="other images"):
        seewhy.annotate(color_counter, second, tmp_path)


def test_listed_directory_may_grow_and_contain_output(color_counter, tmp_path, write_classes):
    for count in (2, 3):
        directory = write_classes(tmp_path, {"red": count}) / "red"
        sources = [directory, directory / "0.png"]
        assert seewhy.annotate(color_counter, sources, directory / "set", guess=True).pictures == count
        Image.new("L", (48, 40)).save(directory / "set/masks/0.png")


def test_unlabeled_directory_requires_guess(color_counter, data, tmp_path):
    with pytest.raises(DatasetError, match="--guess"):
        seewhy.annotate(color_counter, data / "red", tmp_path / "output")


@pytest.mark.parametrize("guess", [False, True])
def test_encoded_images_are_copied_without_conversion(color_counter, write_image, tmp_path, read_files, guess):
    red, blue = write_image("red.jpg", 0).read_bytes(), write_image("blue.png", 40).read_bytes()
    for _ in range(2):
        sources = [io.BytesIO(red), b"not an image", blue]
        data = sources if guess else zip(sources, ["red", "red", "blue"], strict=True)
        result = seewhy.annotate(color_counter, data, tmp_path / "output", guess=guess)
        assert (result.pictures, list(result.unreadable)) == (2, ["image 1"])
        assert read_files(tmp_path / "output/images") == {"picture.jpg": red, "picture-2.png": blue}


def test_source_that_changes_during_run_is_reported(color_counter, write_image, tmp_path):
    write_numbered_images(write_image, red=range(3))

    def replace_source(event):
        if event.description == "Reading" and event.is_finished:
            write_image("red/red0.png", 30)

    result = seewhy.annotate(color_counter, tmp_path / "data", tmp_path / "output", progress=replace_source)
    assert (result.pictures, list(result.unreadable)) == (2, [str(tmp_path / "data/red/red0.png")])


def test_no_output_carries_metadata(color_counter, write_image, tmp_path, read_files):
    exif = Image.Exif()
    exif[0x010F], exif.get_ifd(0x8825)[27] = "SECRET camera", b"SECRET position"
    names = ["red/plain.jpg", "red/lossless.png", "red/other.webp", "red/scan.tif"]
    paths = [write_image(name, offset, exif=exif, comment="SECRET") for offset, name in enumerate(names)]
    exif[0x0112] = 6
    paths.append(write_image("red/rotated.jpg", 9, exif=exif, comment="SECRET", xmp=b"SECRET"))
    assert all(b"SECRET" in path.read_bytes() for path in paths)
    output = tmp_path / "output"
    seewhy.annotate(color_counter, tmp_path / "data", output, save="coco,yolo,masks,overlays")
    seewhy.explain(color_counter, paths[:-1], output / "maps", npy=True)
    seewhy.explain(color_counter, paths[-1], output / "maps", curves=True)
    files = read_files(output)
    assert len(files) == 4 * 5 + 4 + 10
    for name, content in files.items():
        assert b"SECRET" not in content
        assert bytes(tmp_path) not in content
        if name.endswith((".png", ".jpg")):
            assert all(key.startswith("jfif") for key in Image.open(output / name).info)
    for path in paths[:2]:
        assert np.array_equal(Image.open(output / "images" / path.name), Image.open(path))
    assert files["images/plain.jpg"].endswith(paths[0].read_bytes().partition(b"\xff\xda")[2])


@pytest.mark.parametrize("directory", ["", "train/"])
def test_validation_split_is_stratified_and_excludes_test(color_counter, write_image, tmp_path, directory):
    write_numbered_images(write_image, directory, red=range(15), blue=range(5))
    if directory:
        write_numbered_images(write_image, "test/", red=range(12))  # identical to training images
    for name in ("first", "second"):
        seewhy.annotate(color_counter, tmp_path / "data", tmp_path / name, save="yolo")
    splits = read_yolo_splits(tmp_path / "first")
    assert count_classes(splits["val"]) == {"red": 3, "blue": 1}
    assert count_classes(splits["train"]) == {"red": 12, "blue": 4}
    assert splits["train"] | splits["val"] == set((tmp_path / "first/images" / directory).iterdir())
    if directory:
        assert splits["test"] == set((tmp_path / "first/images/test").iterdir())
        assert {path.name for path in splits["val"]}.isdisjoint(path.name for path in splits["test"])
    assert (tmp_path / "first/val.txt").read_bytes() == (tmp_path / "second/val.txt").read_bytes()


def test_given_validation_split_is_used(color_counter, write_image, tmp_path):
    for offset, split in enumerate(("train", "val", "test")):
        write_image(f"{split}/red/a.png", offset)
    seewhy.annotate(color_counter, tmp_path / "data", output := tmp_path / "output")
    expected = {split: {output / f"images/{split}/a.png"} for split in ("train", "val", "test")}
    assert read_yolo_splits(output) == expected


def test_images_keep_their_split_when_data_grows(color_counter, write_image, tmp_path):
    output, previous = tmp_path / "output", {"train": set(), "val": set()}
    for count in (2, 5, 10, 20):
        write_numbered_images(write_image, red=range(count), blue=range(count))
        seewhy.annotate(color_counter, tmp_path / "data", output, save="yolo")
        splits = read_yolo_splits(output)
        assert all(previous[split] <= splits[split] for split in previous)
        assert count_classes(splits["val"]) == dict.fromkeys(("red", "blue"), max(count // 5, 1))
        previous = splits


def test_identical_images_are_in_one_split(color_counter, write_image, tmp_path):
    for offset in range(5):
        path = write_image(f"red/{offset}.jpg", offset)
        write_image(f"red/copy{offset}.jpg", offset, comment="only the metadata differs")
        (tmp_path / "data/blue").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / "data/blue")
    seewhy.annotate(color_counter, tmp_path / "data", tmp_path / "output")
    splits = read_yolo_splits(tmp_path / "output")
    assert (len(splits["train"]), len(splits["val"])) == (12, 3)
    assert len({path.read_bytes() for path in splits["val"]}) == 1


@pytest.mark.parametrize("names", [("red/a.png", "red/b\n.png"), ("red/a.png", "blue/a.png")])
def test_two_images_suffice_for_yolo(color_counter, write_image, tmp_path, names):
    for offset, name in enumerate(names):
        write_image(name, offset)
    seewhy.annotate(color_counter, tmp_path / "data", tmp_path / "output")
    splits = read_yolo_splits(tmp_path / "output")
    assert (len(splits["train"]), len(splits["val"]), len(splits["train"] | splits["val"])) == (1, 1, 2)


@pytest.mark.parametrize(
    "offsets", [{"test/red/a.png": 0, "test/red/b.png": 1}, {"val/red/a.png": 0, "test/red/b.png": 1}]
)
def test_yolo_is_refused_without_train_split(color_counter, write_image, tmp_path, offsets):
    for name, offset in offsets.items():
        write_image(name, offset)
    with pytest.raises(DatasetError, match="--save coco,masks"):
        seewhy.annotate(color_counter, tmp_path / "data", tmp_path / "output")
    assert not (tmp_path / "output").exists()
    assert seewhy.annotate(color_counter, tmp_path / "data", tmp_path / "output", save="coco,masks").files


@pytest.mark.parametrize(
    "offsets",
    [
        {"red/a.png": 0},
        {"red/a.png": 0, "red/copy.png": 0},
        {"train/red/a.png": 0, "test/red/b.png": 1},
        {"train/yellow/a.png": 0, "val/red/b.png": 1},
    ],
)
def test_labels_are_written_without_config_if_images_are_too_few(color_counter, write_image, tmp_path, offsets, caplog):
    for name, offset in offsets.items():
        write_image(name, offset)
    result = seewhy.annotate(color_counter, tmp_path / "data", tmp_path / "output")
    assert len(list((tmp_path / "output/labels").rglob("*.txt"))) == result.pictures > 0
    assert not (tmp_path / "output/data.yaml").exists()
    assert "wrote no data.yaml" in caplog.text


def test_no_config_is_written_if_unknowns_leave_one_image(trained, colors, tmp_path, caplog):
    result = seewhy.annotate(trained, [colors / "test/red/0.png", colors / "test/yellow"], tmp_path, guess=True)
    assert (result.pictures, result.unknown, result.files) == (1, 5, (tmp_path / "annotations.json",))
    assert not (tmp_path / "data.yaml").exists()
    assert "data.yaml" in caplog.text


def test_command_prints_counts_and_sets_exit_status(trained, colors, tmp_path, capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["annotate", *map(str, arguments)])
        return exit_info.value.code, capsys.readouterr().out

    assert run_command(trained, colors, "-o", tmp_path, "--save", "voc")[0] == 2
    status, stdout = run_command(trained, colors, "-o", output := tmp_path / "set", "--save", "yolo,coco")
    assert (status, "in 57 images" in stdout, "classes: 5" in stdout) == (0, True, True)
    assert {split: len(paths) for split, paths in read_yolo_splits(output).items()} == {
        "train": 33,
        "val": 9,
        "test": 15,
    }
    assert len(COCO(output / "test.json").imgs) == len(list((output / "labels/test").iterdir())) == 15

    (tmp_path / "empty.png").touch()
    status, stdout = run_command(trained, tmp_path / "*.png", "--guess", "-o", tmp_path / "other")
    assert (status, "in 0 images" in stdout) == (1, True)


def test_documented_examples_run(tmp_path, monkeypatch, tiny_cnn):
    monkeypatch.chdir(tmp_path)
    write_synthetic_dataset(tmp_path / "seewhy-demo/test", ("cross", "star"), 3, np.random.default_rng(0))
    seewhy.train("seewhy-demo/test", "seewhy-demo/model", model=tiny_cnn, method="softmax")
    page = (Path(__file__).parents[2] / "docs/localization.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert len(list((tmp_path / "detector-data/labels").iterdir())) == 6
