"""Boxes through `evaluate` and `calibrate`, with a model whose attribution lies exactly on each color."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seewhy
from seewhy.cli import main
from seewhy.errors import DatasetError
from seewhy.localization import THRESHOLD, box_iou

# The last image is labeled blue, but shows more red.
SCENES = {
    "red/a.png": {"red": [(16, 8, 80, 48)]},
    "red/two.png": {"red": [(8, 8, 56, 56), (96, 16, 128, 48)]},
    "blue/a.jpg": {"blue": [(64, 16, 112, 56)]},
    "blue/mixed.png": {"red": [(0, 8, 64, 56)], "blue": [(88, 16, 120, 48)]},
}


@pytest.fixture
def data(tmp_path):
    """Class directories of 128 x 64 images, with boxes.csv and masks/ beside them. The JPEG is stored rotated."""
    lines = ["path,x0,y0,x1,y1"]
    for name, scene in SCENES.items():
        image, mask, exif = Image.new("RGB", (128, 64), "gray"), Image.new("L", (128, 64)), Image.Exif()
        for color, boxes in scene.items():
            for box in boxes:
                image.paste(color, box)
        for box in scene[name.partition("/")[0]]:
            mask.paste(1, box)
            lines.append(f"data/{name},{','.join(map(str, box))}")
        if name.endswith(".jpg"):
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        for path in (tmp_path / "data" / name, tmp_path / "masks" / name):
            path.parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "data" / name, exif=exif)
        mask.save((tmp_path / "masks" / name).with_suffix(".png"))
    (tmp_path / "boxes.csv").write_text("\n".join(lines) + "\n")
    return tmp_path / "data"


@pytest.mark.parametrize("method", ["auto", "grad-cam"])
def test_evaluate_scores_map_of_target_class(color_counter, data, method):
    metrics = seewhy.evaluate(
        color_counter, data, boxes=data.parent / "boxes.csv", masks=data.parent / "masks", box_method=method
    ).to_dict()["localization"]
    assert metrics.pop("pxap") > 0.97
    assert metrics == {
        **dict.fromkeys(("max_box_acc", "max_box_acc_v2", "gt_known", "main_box"), 1),
        "top1": 0.75,
        "threshold": THRESHOLD if method == "auto" else 0.2,
        "pictures": 4,
        "masks": 4,
        "problems": [],
    }


def test_evaluate_reports_invalid_boxes_by_line(color_counter, data, caplog):
    caplog.set_level("INFO")
    shutil.copy(data / "red/a.png", data.parent / "elsewhere.png")
    shutil.copy(data / "red/a.png", data / "blue")
    rows = [
        "path,x0,y0,x1,y1,label",
        "data/red/a.png,200,8,280,48,red",
        "data/red/gone.png,1,1,9,9,red",
        "a.jpg,64,16,112,70,blue",
        "a.png,1,1,9,9,red",
        "red/two.png,56,8,8,56,red",
        "elsewhere.png,1,1,9,9,red",
        "mixed.png,0,0,5,5,blue",
        "mixed.png,88,16,120,48,red",
    ]
    (data.parent / "boxes.csv").write_text("\n".join(rows))
    metrics = seewhy.evaluate(color_counter, data, boxes=data.parent / "boxes.csv").localization
    expected = [
        "line 2: the box 200 8 280 48 of data/red/a.png lies outside its image of 128 x 64, and is skipped",
        "line 3: data/red/gone.png matches no image",
        "line 4: the box 64 16 112 70 of a.jpg lies outside its image of 128 x 64, and is clipped",
        "line 5: a.png could be any of",
        "line 6: the box 56 8 8 56 of red/two.png is empty or inverted",
    ]
    for message, problem in zip(expected, sorted(metrics["problems"]), strict=True):
        assert message in problem
        assert message in caplog.text
    assert (metrics["pictures"], metrics["main_box"]) == (2, 0.5)
    assert "not used: 'elsewhere.png'" in caplog.text
    assert "3 of 5 images have no box" in caplog.text


def test_table_for_other_images_is_refused_before_model_loads(data):
    (data.parent / "boxes.csv").write_text("other/1.jpg,1,1,9,9")
    with pytest.raises(DatasetError, match=r"other/1\.jpg"):
        seewhy.evaluate("no such model", data, boxes=data.parent / "boxes.csv")


def test_names_are_matched_against_every_split(color_counter, data, tmp_path):
    shutil.copytree(data, tmp_path / "splits/train")
    shutil.copytree(data, tmp_path / "splits/test", ignore=shutil.ignore_patterns("two.png"))
    (tmp_path / "boxes.csv").write_text("mixed.png,1,1,9,9\ntwo.png,1,1,9,9\ntest/red/a.png,16,8,80,48")
    masks = shutil.move(tmp_path / "masks", tmp_path / "more/test")
    metrics = seewhy.evaluate(
        color_counter, tmp_path / "splits", boxes=tmp_path / "boxes.csv", masks=Path(masks).parent
    ).localization
    ambiguous, unmatched = metrics["problems"]
    assert "line 1: mixed.png could be any of" in ambiguous
    assert unmatched.endswith("two.png matches no image")
    assert (metrics["pictures"], metrics["masks"]) == (1, 3)


@pytest.mark.parametrize("is_tight", [False, True])
def test_calibrate_changes_box_threshold_only_if_iou_improves(color_counter, tmp_path, is_tight):
    rows, columns = np.mgrid[:64, :64]
    lines = []
    for number in range(8):
        color, x = ("red", "blue")[number % 2], 26 + number
        (tmp_path / color).mkdir(exist_ok=True)
        saturation = (1 - np.hypot(rows - 32, columns - x) / 26).clip(0)[..., None]
        pixels = 128 + saturation * ([127, -127, -127] if color == "red" else [-127, -127, 127])
        Image.fromarray(pixels.astype(np.uint8)).save(path := tmp_path / color / f"{number}.png")
        box = (x - 6, 26, x + 6, 38) if is_tight else next(seewhy.predict(color_counter, path, boxes=True)).box
        lines.append(",".join(map(str, (path, *box))))
    (tmp_path / "boxes.csv").write_text("\n".join(lines))
    tuned = seewhy.calibrate(color_counter, tmp_path, method="softmax", boxes=tmp_path / "boxes.csv")
    assert tuned.box_threshold > 0.65 if is_tight else tuned.box_threshold is None
    assert box_iou(next(seewhy.predict(tuned, path, boxes=True)).box, box) > 0.7


def test_command_prints_box_metrics(trained, colors, tmp_path, capsys):
    (tmp_path / "boxes.csv").write_text("".join(f"test/red/{number}.png,5,5,40,35\n" for number in range(4)))
    with pytest.raises(SystemExit) as exit_info:
        main(["evaluate", str(trained), str(colors), "--boxes", str(tmp_path / "boxes.csv")])
    stdout = capsys.readouterr().out
    assert (exit_info.value.code, "of 4 main boxes" in stdout, "MaxBoxAccV2" in stdout) == (0, True, True)
