import base64
import gc
import io
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seewhy
from seewhy.cli import main
from seewhy.errors import OutputError
from seewhy.report import reporter

ROOT = Path(__file__).parents[2]


def decode_thumbnail(record):
    return Image.open(io.BytesIO(base64.b64decode(record["webp"])))


def test_report_holds_unchanged_predictions_of_single_pass(trained, colors, tmp_path, read_page_data):
    model, page, batch_sizes = seewhy.load(trained), tmp_path / "new/report.html", []
    expected = seewhy.evaluate(model, colors)
    with model.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0]))):
        assert seewhy.evaluate(model, colors / "test", report=page) == expected
    assert sum(batch_sizes) == 20 + 1  # one image probes whether the model supports maps
    data = read_page_data(page)
    records = sorted(data["records"], key=lambda record: record["index"])
    assert data["classNames"] == ["blue", "green", "red", "yellow"]
    for record, prediction in zip(records, seewhy.predict(model, colors / "test", boxes=True), strict=True):
        assert str(colors / "test" / record["name"]) == prediction.path
        assert data["classNames"][record["label"]] == Path(prediction.path).parent.name
        class_index = model.labels.index(prediction.best_guess)
        assert record["top"][0] == [class_index, pytest.approx(prediction.confidence, abs=1e-5)]
        assert ("isRejected" in record) == (prediction.label is None)
        assert record["boxes"] == [list(box) for box in prediction.boxes]
        assert decode_thumbnail(record).size == (48, 40)


def test_slider_matches_calibrate(trained, colors, tmp_path, read_page_data):
    seewhy.evaluate(trained, colors, report=tmp_path / "r.html")
    threshold = read_page_data(tmp_path / "r.html")["threshold"]
    stops = {stop["rate"]: stop for stop in threshold["stops"]}
    assert min(stops) == 0.03  # 42 images cannot guarantee a lower rate
    rejected_counts = []
    for rate in (0.2, 0.5):
        model = seewhy.calibrate(trained, colors, method=threshold["method"], reject_rate=rate)
        metrics = seewhy.evaluate(model, colors).open_set
        rejected_counts.append(stops[rate]["correct"] + stops[rate]["wrong"])
        assert rejected_counts[-1] / 15 == pytest.approx(metrics["known_rejected"])
        assert stops[rate]["other"] / 5 == pytest.approx(metrics["unknown_rejected"])
    assert rejected_counts[0] < rejected_counts[1]


def test_page_holds_no_path_or_camera_metadata(trained, tmp_path, capsys, read_page_data):
    (directory := tmp_path / "private-directory/photos").mkdir(parents=True)
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "the photographer"})  # orientation and artist
    Image.new("RGB", (40, 20), "red").save(directory / "rotated.jpg", exif=exif, comment="the photographer")
    shutil.copy(directory / "rotated.jpg", directory / os.fsdecode(b"caf\xe9.jpg"))
    (directory / "broken.jpg").write_text("not an image")
    with pytest.raises(SystemExit, match="1"):
        main(["predict", str(trained), str(directory), "--report", str(page := tmp_path / "r.html")])
    assert f"Wrote the report to {page}" in capsys.readouterr().err
    text = page.read_text("utf-8")
    assert "broken.jpg</bdi>" in text
    assert "<bdi>model</bdi>" in text
    assert not re.search(f"private-directory|{tmp_path.parent.name}", text)
    records = read_page_data(page)["records"]
    assert [decode_thumbnail(record).size for record in records] == [(20, 40)] * 2
    assert not any(b"photographer" in base64.b64decode(record["webp"]) for record in records)


def test_frames_in_reused_buffer_get_own_thumbnails_and_no_boxes(color_counter, tmp_path, read_page_data):
    def iter_frames(buffer):
        for channel in range(3):
            buffer[:] = 255 * np.eye(3, dtype=np.uint8)[channel]
            yield buffer

    page, buffer = tmp_path / "r.html", np.zeros((30, 60, 3), np.uint8)
    predictions = list(seewhy.predict(color_counter, iter_frames(buffer), report=page))
    assert predictions == list(seewhy.predict(color_counter, iter_frames(buffer)))
    records = read_page_data(page)["records"]
    channels = {record["name"]: np.argmax(decode_thumbnail(record).getpixel((5, 5))) for record in records}
    assert channels == {"image 0": 0, "image 1": 1, "image 2": 2}
    assert "It never says unknown" in page.read_text("utf-8")


def test_long_stream_retains_bounded_number_of_records(color_counter, tmp_path, monkeypatch, read_page_data):
    select_records, input_counts = partial(reporter.select_records, max_records=10, max_thumbnails=4), []

    def select_and_count(records, num_classes):
        input_counts.append(len(records))
        return select_records(records, num_classes)

    monkeypatch.setattr(reporter, "select_records", select_and_count)
    monkeypatch.setattr(reporter, "_BATCH_SIZE", 4)
    monkeypatch.setattr(reporter, "_PRUNE_INTERVAL", 8)
    list(seewhy.predict(color_counter, [np.zeros((8, 8, 3), np.uint8)] * 50, report=tmp_path / "r.html"))
    data = read_page_data(tmp_path / "r.html")
    assert max(input_counts) == 10 + 8
    assert (len(data["records"]), sum("webp" in record for record in data["records"])) == (10, 4)
    assert sum(count for *_, count in data["cells"]) == 50


def test_page_mentions_missing_maps_and_unreadable_input(tmp_path):
    model = seewhy.Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)), img_size=8)
    list(seewhy.predict(model, tmp_path / "missing.jpg", report=(page := tmp_path / "r.html")))
    assert re.search("1 unreadable file.*no maps or boxes", page.read_text("utf-8"), re.DOTALL)


def test_report_of_exported_file_imports_no_pytorch(colors, tmp_path, read_page_data):
    model, page = ROOT / "tests/model/saved/export-1.onnx", tmp_path / "r.html"
    call = f"seewhy.evaluate({str(model)!r}, {str(colors)!r}, report={str(page)!r})"
    script = f"import seewhy, sys; {call}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert sum("map" in record for record in read_page_data(page)["records"]) == 20
    assert "An exported file has no record of its training" in page.read_text("utf-8")


@pytest.mark.parametrize("name", ["mine.html", "photo.jpg", "directory.html", "mine.html/inside.html"])
@pytest.mark.parametrize("command", [seewhy.predict, seewhy.evaluate])
def test_invalid_report_path_is_refused_before_any_work(command, name, tmp_path):
    (tmp_path / "mine.html").write_text("<p>my own page")
    (tmp_path / "directory.html").mkdir()
    with pytest.raises(OutputError):
        command("no-such-model", "no-such-data", report=tmp_path / name)
    assert (tmp_path / "mine.html").read_text() == "<p>my own page"


def test_unfinished_run_preserves_previous_report_and_warns(color_counter, colors, tmp_path, caplog):
    list(seewhy.predict(color_counter, colors / "test/red", report=(page := tmp_path / "r.html")))
    previous_content = page.read_bytes()
    assert "not written" not in caplog.text
    next(seewhy.predict(color_counter, colors / "test/blue", report=page))
    gc.collect(1)
    assert "r.html was not written" in caplog.text
    assert (page.read_bytes(), os.listdir(tmp_path)) == (previous_content, ["r.html"])


def test_docs_example_runs(trained, colors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, directory in {"my-model": trained, "labeled-photos": colors, "photos": colors / "test"}.items():
        shutil.copytree(directory, name)
    exec(re.search("```python\n(.*?)```", (ROOT / "docs/report.md").read_text("utf-8"), re.DOTALL)[1], {})
    assert "Balanced accuracy" in Path("report.html").read_text("utf-8")
    assert "20 images" in Path("photos.html").read_text("utf-8")
