import io
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seewhy
from seewhy.cli.predictions import print_predictions
from seewhy.errors import NonFiniteError, OptionError, OutOfMemoryError
from seewhy.localization import box_iou

EXPORTED = Path(__file__).parents[1] / "model/saved/export-1.onnx"


@pytest.fixture(params=["directory", "classifier", "onnx"])
def predictor(request, trained):
    model = {"directory": trained, "onnx": EXPORTED}.get(request.param) or seewhy.load(trained)
    return seewhy.Predictor(model)


@pytest.fixture
def paths(colors):
    return sorted((colors / "test").glob("*/0.png"))


def assert_same_results(predictions, expected):
    for actual, other in zip(predictions, expected, strict=True):
        assert (actual.label, actual.unknown_score, actual.boxes) == (other.label, other.unknown_score, other.boxes)
        assert actual.confidence == pytest.approx(other.confidence, abs=1e-4)


def test_directory_and_classifier_give_same_predictions(trained, paths):
    predictions = seewhy.Predictor(trained).predict(paths, boxes=True)
    assert [prediction.label for prediction in predictions] == ["blue", "green", "red", None]
    assert seewhy.Predictor(seewhy.load(trained)).predict(paths, boxes=True) == predictions


def test_encoded_images_give_same_predictions_as_paths(predictor, paths):
    expected, contents = predictor.predict(paths, boxes=True), [path.read_bytes() for path in paths]
    assert all(prediction.box for prediction in expected)
    with paths[3].open("rb") as file:
        sources = [contents[0], bytearray(contents[1]), io.BytesIO(contents[2]), file]
        assert_same_results(predictor.predict(sources, boxes=True), expected)
        assert not file.closed
    for source in (contents[0], io.BytesIO(contents[0])):
        assert_same_results(predictor.predict(source, boxes=True), expected[:1])


def test_invalid_bytes_give_one_error_row(predictor, paths):
    content = paths[0].read_bytes()
    first, invalid, truncated, last = predictor.predict([content, b"not an image", content[:200], paths[1]])
    assert [(bool(row.error), row.best_guess) for row in (invalid, truncated)] == [(True, None)] * 2
    assert_same_results([first, last], predictor.predict(paths[:2]))


def test_concurrent_calls_give_serial_results(predictor, paths):
    def predict_image(path):
        return predictor.predict(path.read_bytes(), boxes=True)[0]

    expected = list(map(predict_image, paths))
    with ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(predict_image, paths * 8))
    assert_same_results(predictions, expected * 8)
    for actual, other in zip(predictions, expected * 8, strict=True):
        assert actual.objects.map == pytest.approx(other.objects.map, abs=1e-4)


def test_predictor_keeps_options_unless_overridden(trained):
    reopened = seewhy.Predictor(seewhy.Predictor(trained, batch_size=3, workers=1), workers=0)
    assert (reopened.batch_size, reopened.options.workers, reopened.origin) == (3, 0, str(trained))


@pytest.mark.parametrize("options", [{"amp": True}, {"img_size": 999}])
def test_exported_file_refuses_options_it_cannot_follow(options):
    with pytest.raises(OptionError, match=r"export-1\.onnx"):
        seewhy.Predictor(EXPORTED, **options)


@pytest.mark.parametrize("command", ["evaluate", "explain", "annotate"])
def test_commands_report_progress_to_callback(color_counter, paths, tmp_path, command):
    events, pairs = [], [(path, "red") for path in paths]
    arguments = {"evaluate": [pairs], "explain": [paths], "annotate": [pairs, tmp_path]}[command]
    getattr(seewhy, command)(seewhy.Predictor(color_counter, progress=events.append), *arguments)
    expected = [*((count, 4, False) for count in range(5)), (4, 4, True)]
    assert events
    for _, step in itertools.groupby(events, lambda event: event.description):
        assert [(event.completed, event.total, event.is_finished) for event in step] == expected


def test_supports_maps_is_false_only_without_feature_grid(color_counter):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    assert not seewhy.Predictor(seewhy.Classifier(module, img_size=8)).backend.supports_maps()
    assert seewhy.Predictor(color_counter).backend.supports_maps()
    assert seewhy.Predictor(EXPORTED).backend.supports_maps()


def test_supports_maps_raises_out_of_memory_error(color_counter):
    def raise_error(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    backend = seewhy.Predictor(color_counter).backend
    with color_counter.module.detect.register_forward_hook(raise_error), pytest.raises(OutOfMemoryError):
        backend.supports_maps()


def test_supports_maps_raises_non_finite_error(color_counter):
    backend = seewhy.Predictor(color_counter).backend
    torch.nn.init.constant_(color_counter.module.detect.bias, torch.nan)
    with pytest.raises(NonFiniteError):
        backend.supports_maps()


def test_paths_images_and_arrays_agree_at_any_batch_size(trained, paths):
    expected = list(seewhy.predict(trained, paths))
    assert [prediction.path for prediction in expected] == list(map(str, paths))
    for sources, batch_size in ((map(Image.open, paths), 1), (np.stack(list(map(Image.open, paths))), 3)):
        predictions = list(seewhy.predict(trained, sources, batch_size=batch_size))
        assert {prediction.path for prediction in predictions} == {None}
        assert_same_results(predictions, expected)


def test_predictions_stream_from_infinite_source(color_counter, draw_boxes):
    frame = draw_boxes(8, 8)

    def iter_frames():  # one buffer, overwritten for every frame
        for color in itertools.cycle(["red", "blue"]):
            frame[:] = draw_boxes(8, 8, **{color: (0, 0, 8, 8)})
            yield frame

    predictions = itertools.islice(seewhy.predict(color_counter, iter_frames()), 4)
    assert [prediction.label for prediction in predictions] == ["red", "blue"] * 2


def test_predict_continues_after_unreadable_file(trained, colors, tmp_path):
    (tmp_path / "empty.jpg").touch()
    sources = [tmp_path / "empty.jpg", colors / "test/red/0.png", tmp_path / "gone.jpg", colors / "test/blue/0.png"]
    predictions = list(seewhy.predict(trained, sources, topk=5))
    assert [prediction.best_guess for prediction in predictions] == [None, "red", None, "blue"]
    assert [bool(prediction.error) for prediction in predictions] == [True, False, True, False]
    assert sum(probability for _, probability in predictions[1].top) == pytest.approx(1)


def test_every_format_prints_every_instance(color_counter, capsys):
    image, boxes = Image.new("RGB", (128, 64), "gray"), [(8, 8, 56, 56), (96, 16, 128, 48)]
    for box in boxes:
        image.paste("red", box)
    (prediction,) = seewhy.predict(color_counter, image, boxes=True)
    assert box_iou(prediction.boxes, boxes).min() > 0.85
    first, second = (" ".join(map(str, box)) for box in prediction.boxes)
    printed = {}
    for format in ("jsonl", "csv", "table"):
        print_predictions([prediction], color_counter.labels, format, boxes=True, topk=1, total=1)
        printed[format] = capsys.readouterr().out
    record = json.loads(printed["jsonl"])
    assert (record["box"], record["boxes"]) == (list(prediction.box), list(map(list, prediction.boxes)))
    assert f"{first.replace(' ', ',')},{second}," in printed["csv"]
    assert re.search(f"{first}.*\n +{second}\n", printed["table"])
