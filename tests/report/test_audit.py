import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import seewhy

TINTS = {"red": (200, 60, 60), "blue": (60, 60, 200)}


def create_scene(rng, tint):
    """Return an image of random smooth blobs."""
    coarse = (np.array(tint) + rng.normal(0, 30, (8, 8, 3))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(coarse).resize((96, 72))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Two splits, with three mislabeled images and one mirrored duplicate."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("scenes")
    for split, count in (("train", 80), ("test", 6)):
        for label, tint in TINTS.items():
            (directory / split / label).mkdir(parents=True)
            for number in range(count):
                create_scene(rng, tint).save(directory / split / label / f"{number}.png")
    for name in ("train/blue/wrong.png", "train/blue/wrong-too.png", "test/blue/wrong.png"):
        create_scene(rng, TINTS["red"]).save(directory / name)
    ImageOps.mirror(Image.open(directory / "train/red/4.png")).save(directory / "test/red/copy.jpg")
    return directory


@pytest.fixture(scope="module")
def classifier(data_directory, tiny_cnn):
    return seewhy.train(data_directory, model=tiny_cnn, method="softmax", seed=1)


@pytest.fixture
def evaluate_with_report(classifier, tmp_path, read_page_data):
    def evaluate_with_report(data):
        """Return the mislabeled images' names, the duplicates' originals by name, and the page's text."""
        seewhy.evaluate(classifier, data, report=(page := tmp_path / "r.html"))
        records = read_page_data(page)["records"]
        originals = {row["name"]: row.get("original", {}).get("name") for row in records if "isDuplicate" in row}
        return {row["name"] for row in records if "labelOdds" in row}, originals, page.read_text("utf-8")

    return evaluate_with_report


def test_mislabeled_image_and_duplicate_are_listed(evaluate_with_report, data_directory):
    mislabeled, originals, text = evaluate_with_report(data_directory)
    assert mislabeled == {"test/blue/wrong.png"}
    assert originals == {"test/red/copy.jpg": "train/red/4.png"}
    assert "On the other 13, accuracy is 92.3%" in text


def test_training_labels_are_checked_by_fold_heads(evaluate_with_report, data_directory):
    mislabeled, _, text = evaluate_with_report(data_directory / "train")
    assert mislabeled == {"blue/wrong.png", "blue/wrong-too.png"}
    assert "162 duplicates of training images" in text


@pytest.mark.parametrize(("removed", "expected"), [("red/9.png", "train/red/4.png"), ("blue/0.png", None)])
def test_feature_match_shows_original_only_at_its_recorded_index(
    evaluate_with_report, data_directory, tmp_path, monkeypatch, removed, expected
):
    monkeypatch.setattr("seewhy.report.audit.find_pixel_duplicates", lambda queries, _: np.full(len(queries), -1))
    directory = shutil.copytree(data_directory, tmp_path / "data")
    shutil.copy(directory / "train/red/4.png", directory / "test/red/same.png")
    (directory / "train" / removed).unlink()  # this shifts the indices of the later images
    (directory / "train/red/99.png").write_text("not an image")
    _, originals, _ = evaluate_with_report(directory)
    assert {Path(name).name: original for name, original in originals.items()}["same.png"] == expected
