import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import seewhy
from seewhy.errors import DatasetError
from seewhy.models import hub
from seewhy.schemas import IntensityRange


def predict_classes(model, images):
    return [prediction.best_guess for prediction in seewhy.predict(model, images)]


def test_model_classifies_known_classes_and_rejects_others(trained, colors):
    evaluation = seewhy.evaluate(trained, colors)
    assert evaluation.accuracy == seewhy.load(trained).summary.accuracy == 1
    assert evaluation.open_set["unknown_rejected"] == 1
    assert evaluation.open_set["known_rejected"] < 0.2


def test_train_is_deterministic_and_preserves_module_and_rng_state(colors, tiny_cnn, trained):
    module = seewhy.load(tiny_cnn).module
    torch.manual_seed(5)
    state = torch.get_rng_state()
    classifier = seewhy.train(colors, model=module)
    assert torch.equal(torch.get_rng_state(), state)
    assert module.fc.out_features == 1000
    assert torch.equal(classifier.module.fc.weight, seewhy.load(trained).module.fc.weight)


def test_array_pairs_train_custom_module(color_counter, create_color_image):
    rng = np.random.default_rng(0)
    pairs = [(create_color_image(color, rng), label) for label, color in enumerate(["blue", "red"]) for _ in range(10)]
    classifier = seewhy.train(pairs, model=color_counter)
    assert predict_classes(classifier, [create_color_image("red", rng), create_color_image("blue", rng)]) == ["1", "0"]


@pytest.mark.parametrize("options", [{}, {"epochs": 1, "keep": "last"}])
def test_encoded_pairs_give_same_model_as_files(colors, tiny_cnn, options):
    pairs = [(path.read_bytes(), path.parent.name) for path in sorted(colors.glob("train/*/*.png"))]
    actual, expected = (
        seewhy.train(data, model=tiny_cnn, cache=False, **options)
        for data in (iter([*pairs, (b"not an image", "red")]), colors)
    )
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert list(actual.unreadable) == ["image 42"]


def test_callback_receives_progress_of_every_step(colors, tiny_cnn, capsys):
    events = []
    classifier = seewhy.train(colors, model=tiny_cnn, epochs=2, keep="last", progress=events.append)
    epoch_size = 42 - classifier.summary.held_out
    assert [(event.description, event.completed, event.total) for event in events if event.is_finished] == [
        ("Checking images", 42, 42),
        ("Reading images", 42, 42),
        ("Fitting the head", 10, 10),
        ("Epoch 1 of 2", epoch_size, epoch_size),
        ("Epoch 2 of 2", epoch_size, epoch_size),
        ("Setting the unknown threshold", 0, None),
    ]
    assert [event.completed for event in events if event.description == "Reading images"] == [*range(43), 42]
    assert capsys.readouterr() == ("", "")


def test_val_is_measured_and_test_is_not_read(tmp_path, write_classes, tiny_cnn):
    write_classes(tmp_path / "train", {"red": 10, "blue": 10})
    write_classes(tmp_path / "val", {"red": 3, ("blue", "red"): 1}, seed=1)
    (tmp_path / "test/red").mkdir(parents=True)
    (tmp_path / "test/red/broken.jpg").touch()
    classifier = seewhy.train(tmp_path, model=tiny_cnn)
    assert (classifier.summary.pictures, classifier.summary.validation_accuracy) == (20, 0.75)
    assert classifier.unreadable == {}


def test_weakest_classes_are_indistinguishable_ones(tmp_path, write_classes, tiny_cnn):
    write_classes(tmp_path, {"red": 12, "blue": 12, ("navy", "blue"): 12})
    weakest = seewhy.train(tmp_path, model=tiny_cnn).summary.weakest()
    confusions = {label: metrics.confused_with for label, metrics in weakest.items()}
    assert confusions == {"blue": "navy", "navy": "blue"}


def test_near_duplicates_do_not_inflate_accuracy(tiny_cnn):
    images = np.random.default_rng(0).integers(0, 250, (40, 4, 4, 3), dtype=np.uint8)
    pairs = [(image + offset, index % 2) for index, image in enumerate(images) for offset in (0, 0, 1, 1)]
    assert seewhy.train(pairs, model=tiny_cnn).summary.accuracy < 0.7


def test_saved_model_distinguishes_12_bit_images_by_brightness(tmp_path, tiny_cnn):
    rng = np.random.default_rng(0)

    def create_image(max_value):
        return (rng.random((20, 20)) * max_value * rng.uniform(0.9, 1)).astype(np.uint16)

    for name, max_value in (("dim", 1000), ("bright", 4000)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(10):
            Image.fromarray(create_image(max_value)).save(tmp_path / "data" / name / f"{index}.tif")
    seewhy.train(tmp_path / "data", tmp_path / "model", model=tiny_cnn)
    assert seewhy.load(tmp_path / "model").preprocessing.intensity_range == IntensityRange(0, 4095)
    assert predict_classes(tmp_path / "model", [create_image(1000), create_image(4000)]) == ["dim", "bright"]


@pytest.mark.parametrize(("counts", "label"), [({"red": 5}, "'red'"), ({"red": 5, "blue": 1}, "'blue'")])
def test_too_small_dataset_is_refused_before_model_loads(tmp_path, write_classes, counts, label):
    with pytest.raises(DatasetError, match=label):
        seewhy.train(write_classes(tmp_path, counts), model="missing-model")


def test_train_continues_after_unreadable_file(tmp_path, write_classes, tiny_cnn, caplog):
    write_classes(tmp_path, {"red": 3, "blue": 3})
    (tmp_path / "blue/0.png").write_bytes(b"")
    classifier = seewhy.train(tmp_path, model=tiny_cnn)
    assert list(classifier.unreadable) == [str(tmp_path / "blue/0.png")]
    assert (classifier.summary.pictures, classifier.summary.accuracy) == (5, 1)
    assert "reject rate of 5%, which takes 19" in caplog.text
    (tmp_path / "blue/1.png").write_bytes(b"")
    with pytest.raises(DatasetError, match="readable images of 'blue'"):
        seewhy.train(tmp_path, model=tiny_cnn)


def test_image_in_two_classes_is_reported(tmp_path, write_classes, tiny_cnn, caplog):
    write_classes(tmp_path, {"red": 10, "blue": 10})
    shutil.copy(tmp_path / "red/0.png", tmp_path / "blue/copy.png")
    seewhy.train(tmp_path, model=tiny_cnn)
    assert "copy.png" in caplog.text


@pytest.mark.parametrize("num_classes", [2, 5])
def test_classes_of_identical_images_are_reported_and_classified(tiny_cnn, caplog, num_classes):
    images = np.random.default_rng(0).integers(0, 256, (num_classes, 4, 4, 3), dtype=np.uint8)
    classifier = seewhy.train(list(zip(images, torch.arange(num_classes), strict=True)) * 6, model=tiny_cnn)
    assert "duplicates of one" in caplog.text
    labels = [prediction.label for prediction in seewhy.predict(classifier, images, batch_size=1)]
    assert labels == classifier.labels == list("01234")[:num_classes]


def test_transformer_input_size_is_rounded_up_to_patches(tmp_path):
    module = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1)
    timm.models.save_for_hf(module, tmp_path, safe_serialization=True)
    assert seewhy.load(tmp_path, img_size=40).preprocessing.size == (48, 48)


def test_sknet50_trains_from_weights_of_equivalent_timm_model(colors, tmp_path, monkeypatch):
    reference = timm.create_model("skresnext50_32x4d", zero_init_last=False)
    save_file(reference.state_dict(), tmp_path / "reference.safetensors")
    cached = {"timm/skresnext50_32x4d.ra_in1k": str(tmp_path / "reference.safetensors")}
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda repository, *_, **__: cached[repository])
    seewhy.train(colors, tmp_path / "model", model="sknet50", img_size=32, method="knn")
    loaded = seewhy.load(tmp_path / "model")
    assert torch.equal(loaded.module.conv1.weight, reference.conv1.weight)
    assert seewhy.evaluate(loaded, colors).accuracy == 1


def test_generated_overlays_and_plots_are_not_training_images(tiny_cnn, tmp_path, write_classes):
    data = write_classes(tmp_path, {"red": 8, "blue": 8})
    model = seewhy.train(data, data / "model", model=tiny_cnn, epochs=1)
    seewhy.explain(model, data / "red", data / "maps")
    (explanation,) = seewhy.explain(model, data / "blue/0.png", data / "blue")
    retrained = seewhy.train(data, model=tiny_cnn)
    assert (retrained.labels, retrained.summary.pictures) == (["blue", "red"], 16)
    explanation.files[0].write_bytes((data / "blue/1.png").read_bytes())  # a user's image under that name
    assert seewhy.train(data, model=tiny_cnn).summary.pictures == 17


def test_evaluate_reports_images_that_fine_tuned_backbone(tiny_cnn, colors, tmp_path, write_classes, caplog):
    tuned = seewhy.train(colors, model=tiny_cnn, epochs=1, keep="last")
    other_data = write_classes(tmp_path, {"red": 6, "green": 6, "blue": 6}, seed=5)
    seewhy.evaluate(seewhy.train(other_data, model=tuned), colors / "train")
    assert "duplicates of training images" in caplog.text
