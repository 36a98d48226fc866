import numpy as np
import pytest
import torch
from timm.data import ImageNetInfo
from torchvision.datasets import ImageFolder

import seewhy
from seewhy.errors import OptionError
from seewhy.openset import SCORERS


@pytest.mark.parametrize("method", [name for name in SCORERS if name != "adversarial"] + ["knn+energy"])
def test_every_method_predicts_the_same_after_saving(trained, colors, tmp_path, method):
    classifier = seewhy.calibrate(trained, colors, tmp_path, method=method, reject_rate=0.1)
    loaded = seewhy.load(tmp_path)
    assert (loaded.detector.method, loaded.detector.reject_rate) == (method, 0.1)
    assert list(seewhy.predict(loaded, colors / "test")) == list(seewhy.predict(classifier, colors / "test"))


def test_training_images_reproduce_threshold_of_train(trained, colors):
    original = seewhy.load(trained)
    detector = seewhy.calibrate(original, colors / "train").detector
    torch.testing.assert_close(detector.reference, original.detector.reference, rtol=1e-3, atol=1e-3)
    assert detector is not original.detector


def test_reject_rate_holds_on_memorized_training_images(tiny_cnn):
    rng = np.random.default_rng(0)

    def create_noise_pairs(count):
        images = rng.integers(0, 200, (count, 4, 4, 3), dtype=np.uint8)
        images[::2, 0] += 55
        return [(image, index % 2) for index, image in enumerate(images)]

    pairs = create_noise_pairs(120)
    perturbed = [(image ^ (rng.random(image.shape) < 0.2), label) for image, label in pairs]
    model = seewhy.train(pairs, model=tiny_cnn)
    classifier = seewhy.calibrate(model, perturbed, method="softmax", reject_rate=0.2)
    metrics = seewhy.evaluate(classifier, create_noise_pairs(600)).open_set
    assert metrics["known_rejected"] == pytest.approx(0.2, abs=0.09)


def test_custom_module_rejects_unknowns_after_saving(color_counter, colors, tmp_path):
    classifier = seewhy.calibrate(color_counter, colors / "train", tmp_path)
    assert color_counter.detector is None
    loaded = seewhy.load(tmp_path, module=type(color_counter.module)())
    predictions = list(seewhy.predict(loaded, colors / "test"))
    assert predictions == list(seewhy.predict(classifier, colors / "test"))
    assert [prediction.label for prediction in predictions if "yellow" in prediction.path] == [None] * 5


def test_unlabeled_module_takes_class_names_from_directories(color_counter, colors):
    classifier = seewhy.calibrate(color_counter.module, colors / "train", img_size=32)
    assert classifier.labels == ["red", "green", "blue"]


def test_example_unknowns_are_not_reference_samples(trained, colors):
    by_class = seewhy.calibrate(trained, colors / "test")
    by_option = seewhy.calibrate(trained, colors / "train", unknowns=colors / "test/yellow")
    assert len(by_class.detector.reference) <= 15 < len(by_option.detector.reference) <= 42


def test_imagenet_model_calibrates_on_subset_of_classes(tiny_cnn, tmp_path, write_classes):
    data = write_classes(tmp_path / "data", {("n01443537", "red"): 10, ("tench", "green"): 10})
    module, info = seewhy.load(tiny_cnn).module, ImageNetInfo()
    module.pretrained_cfg |= {
        "label_names": info.label_names(),
        "label_descriptions": info.label_descriptions(as_dict=True),
    }
    seewhy.calibrate(module, data, tmp_path / "model")
    assert seewhy.evaluate(tmp_path / "model", data).open_set["known_rejected"] <= 0.1
    with pytest.raises(OptionError, match="998 of 1000"):
        seewhy.calibrate(module, data, method="mahalanobis")


@pytest.mark.parametrize(("name", "value"), [("reject_rate", 7), ("method", "best")])
def test_invalid_option_is_refused_before_model_and_data_are_read(name, value):
    with pytest.raises(OptionError, match=str(value)):
        seewhy.calibrate("missing-model", "missing-data", **{name: value})


def test_reject_rate_defaults_to_that_of_model(trained, colors):
    strict = seewhy.calibrate(trained, colors, reject_rate=0.2)
    assert seewhy.calibrate(strict, colors).detector.reject_rate == 0.2
    assert seewhy.calibrate(strict, colors, reject_rate=0.05).detector.reject_rate == 0.05


def test_single_example_unknown_does_not_change_scorers(trained, colors):
    classifier = seewhy.calibrate(trained, colors, unknowns=colors / "test/yellow/0.png")
    assert set(classifier.detector.scorers) == set(seewhy.load(trained).detector.scorers)


def test_torchvision_dataset_provides_class_names(color_counter, colors, caplog):
    calibrated = seewhy.calibrate(color_counter, ImageFolder(colors / "train"))
    assert calibrated.detector.reference.equal(seewhy.calibrate(color_counter, colors).detector.reference)
    assert "chance" not in caplog.text


def test_chance_accuracy_is_reported(color_counter, colors, caplog):
    seewhy.calibrate(color_counter.replace(labels=["green", "blue", "red"]), colors)
    assert "chance" in caplog.text


def test_encoded_pairs_give_same_threshold_as_files_and_report_progress(trained, colors):
    pairs = [(path.read_bytes(), path.parent.name) for path in sorted(colors.glob("train/*/*.png"))]
    events = []
    detector = seewhy.calibrate(trained, iter(pairs), cache=False, progress=events.append).detector
    assert detector.reference.equal(seewhy.calibrate(trained, colors, cache=False).detector.reference)
    steps = [(event.description, event.completed, event.total) for event in events if event.is_finished]
    assert steps == [("Reading images", 42, 42), ("Setting the unknown threshold", 0, None)]
