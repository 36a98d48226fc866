import io
import shutil

import numpy as np
import pytest
from sklearn import metrics

import seewhy
from seewhy.errors import DatasetError


def test_metrics_match_scikit_learn_in_any_class_order(color_counter, create_color_image):
    rng = np.random.default_rng(0)
    targets = ["blue"] * 7 + ["red"] * 3
    predictions = ["blue"] * 4 + ["red"] * 2 + ["green"] + ["red"] * 3
    pairs = [(create_color_image(color, rng), name.upper()) for color, name in zip(predictions, targets, strict=True)]
    evaluation = seewhy.evaluate(color_counter, pairs)
    assert evaluation.accuracy == metrics.accuracy_score(targets, predictions)
    assert evaluation.balanced_accuracy == pytest.approx((4 / 7 + 1) / 2)
    expected = metrics.classification_report(targets, predictions, output_dict=True, zero_division=0)
    for name, actual in evaluation.per_class.items():
        assert (actual.count, actual.accuracy, actual.precision, actual.f1) == pytest.approx(
            [expected[name][key] for key in ("support", "recall", "precision", "f1-score")]
        )
    assert evaluation.per_class["blue"].confused_with == "red"
    assert "open_set" not in evaluation.to_dict()


def test_metrics_are_omitted_if_data_does_not_allow_them(trained, colors, tmp_path, caplog):
    shutil.copytree(colors / "test/yellow", tmp_path / "yellow")
    result = seewhy.evaluate(trained, tmp_path).to_dict()
    assert "accuracy" not in result
    assert result["open_set"] == {"unknown_rejected": 1}
    assert "duplicates" not in caplog.text
    assert list(seewhy.evaluate(trained, colors / "train").open_set) == ["known_rejected"]
    assert "42 evaluated images look like duplicates" in caplog.text


def test_faithfulness_is_mean_of_curve_areas(color_counter):
    images = np.full((2, 40, 60, 3), 128, np.uint8)
    images[0, :20, :20] = images[1, :20, 30:50] = (255, 0, 0)
    evaluation = seewhy.evaluate(color_counter, [(image, "red") for image in images], faithfulness=True)
    explanations = seewhy.explain(color_counter, images, curves=True)
    for key in ("deletion", "insertion"):
        areas = [float(getattr(explanation, key).areas) for explanation in explanations]
        assert evaluation.faithfulness[key] == pytest.approx(np.mean(areas))


def test_evaluate_reads_encoded_images_and_reports_unreadable_one(color_counter, colors):
    red, blue = ((colors / "test" / name / "0.png").read_bytes() for name in ("red", "blue"))
    pairs = [(io.BytesIO(red), "red"), (b"not an image", "red"), (blue, "blue")]
    evaluation = seewhy.evaluate(color_counter, pairs, faithfulness=True)
    assert (evaluation.pictures, evaluation.accuracy, list(evaluation.unreadable)) == (2, 1, ["image 1"])
    assert evaluation.faithfulness["pictures"] == 2


@pytest.mark.parametrize("command", [seewhy.predict, seewhy.evaluate])
def test_swapped_model_and_data_are_refused(trained, colors, command):
    with pytest.raises(DatasetError, match="give the model first"):
        command(colors, trained)
