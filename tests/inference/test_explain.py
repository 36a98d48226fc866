import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import seewhy
from seewhy.errors import ModelError, OptionError, OutputError
from seewhy.inference.attribution import Attributor
from seewhy.inference.curves import find_font_families
from seewhy.localization import box_iou


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize(("size", "box"), [((900, 120), (700, 20, 860, 70)), ((150, 700), (10, 500, 70, 680))])
def test_box_and_overlay_align_with_upright_original(color_counter, draw_boxes, tmp_path, size, box, is_rotated):
    image, exif = Image.fromarray(draw_boxes(*size, red=box)), Image.Exif()
    if is_rotated:
        image, exif[274] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(tmp_path / "a.jpg", exif=exif, quality=95)
    (prediction,) = seewhy.predict(color_counter, tmp_path / "a.jpg", boxes=True)
    assert box_iou(prediction.box, box) > 0.75

    (explanation,) = seewhy.explain(color_counter, tmp_path / "a.jpg", tmp_path / "maps")
    overlay = np.asarray(Image.open(explanation.files[0]))
    assert overlay.shape[1::-1] == size
    rows, columns = np.nonzero(overlay[..., 1] > 130)  # only the top of the palette adds this much green
    assert columns.mean() == pytest.approx((box[0] + box[2]) / 2, abs=0.02 * size[0])
    assert rows.mean() == pytest.approx((box[1] + box[3]) / 2, abs=0.02 * size[1])


@pytest.mark.parametrize("method", ["cam", "grad-cam", "occlusion", "rise"])
def test_every_method_maps_requested_class(color_counter, draw_boxes, method):
    image = draw_boxes(128, 64, red=(8, 16, 40, 48), blue=(88, 16, 120, 48))
    for label, half in (("red", 0), ("BLUE", 1)):
        (explanation,) = seewhy.explain(color_counter, image, method=method, label=label, num_masks=300)
        assert explanation.label == label.lower()
        assert explanation.map.argmax() % 64 // 32 == half


def test_boxes_are_for_requested_class(color_counter, draw_boxes):
    image = draw_boxes(128, 64, red=(0, 8, 64, 56), blue=(88, 16, 120, 48))
    (explanation,) = seewhy.explain(color_counter, image, label="blue", boxes=True)
    assert explanation.prediction.best_guess == "red"
    assert box_iou(explanation.prediction.box, (88, 16, 120, 48)) > 0.8


def test_curves_and_raw_maps_are_written_on_request(color_counter, draw_boxes, tmp_path):
    image = draw_boxes(60, 40, red=(0, 0, 20, 20))
    (explanation,) = seewhy.explain(color_counter, image, tmp_path, curves=True, npy=True)
    assert [path.name for path in explanation.files] == ["picture.png", "picture.curves.png", "picture.npy"]
    assert np.array_equal(np.load(explanation.files[2]), explanation.map)
    assert explanation.deletion.areas < 0.45 < 0.8 < explanation.insertion.areas


def test_overlay_replaces_only_previous_overlay_of_same_source(trained, colors, tmp_path):
    for color in ("red", "blue"):
        (tmp_path / color).mkdir()
        shutil.copy(colors / "test" / color / "0.png", tmp_path / color)
    shutil.copy(colors / "test/green/0.png", tmp_path)
    for _ in range(2):
        explanations = seewhy.explain(trained, tmp_path, tmp_path)
        assert [explanation.files[0].name for explanation in explanations] == ["0-2.png", "0-3.png", "0-4.png"]
    assert (tmp_path / "0.png").read_bytes() == (colors / "test/green/0.png").read_bytes()
    assert seewhy.explain(trained, colors / "test/red/0.png", tmp_path)[0].files[0].name == "0-5.png"


def test_user_file_beside_previous_overlay_is_not_replaced(trained, colors, tmp_path):
    (tmp_path / "0.npy").write_text("mine")
    for npy, name in ((False, "0.png"), (True, "0-2.png"), (True, "0-2.png")):
        assert seewhy.explain(trained, colors / "test/red/0.png", tmp_path, npy=npy)[0].files[0].name == name
    assert (tmp_path / "0.npy").read_text() == "mine"


def test_attention_map_is_each_patch_contribution_to_logit(draw_boxes):
    """With one block and no other path, that is the attention times its gradient."""
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=1, num_classes=3).eval()
    vit.norm = torch.nn.Identity()
    torch.nn.init.zeros_(vit.blocks[0].mlp.fc2.weight)
    classifier = seewhy.Classifier(vit)
    images = [draw_boxes(32, 32, red=(0, 0, 16, 16)), draw_boxes(32, 32, blue=(8, 8, 32, 32))]
    explanations = seewhy.explain(classifier, images, label="1")
    attention, predictor, weights = vit.blocks[0].attn, seewhy.Predictor(classifier), []
    attention.fused_attn = False
    for image, explanation in zip(images, explanations, strict=True):
        with attention.attn_drop.register_forward_hook(lambda _, inputs, output: weights.append(output)):
            logits = vit(classifier.normalize(image[None]))[0]
        (gradient,) = torch.autograd.grad(logits[1] - logits.mean(), weights[-1])
        contributions = (gradient * weights[-1])[0, :, 0, 1:].sum(0).view(1, 1, 4, 4).detach()
        expected = torch.nn.functional.interpolate(contributions, (32, 32), mode="bilinear")[0, 0].numpy()
        assert (explanation.method, explanation.prediction.box) == ("attention", None)
        results = list(predictor.map_results(lambda result: result, [image]))
        recomputed = Attributor(predictor, "attention").compute_maps(results, [1])
        assert recomputed[0].numpy() == pytest.approx(explanation.map, abs=1e-6)
        assert explanation.map == pytest.approx(expected, abs=1e-3 * float(np.abs(expected).max()))


def test_attention_map_is_float32_with_amp(draw_boxes):
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=1, num_classes=3)
    image = draw_boxes(32, 32, red=(0, 0, 16, 16))
    full, mixed = (seewhy.explain(vit, image, label="1", amp=amp)[0].map for amp in (False, True))
    assert mixed.dtype == np.float32
    assert mixed == pytest.approx(full, abs=0.1 * float(np.abs(full).max()))


def test_maps_stay_with_their_images_around_unreadable_file(color_counter, draw_boxes, tmp_path):
    sources = [tmp_path / f"{name}.png" for name in "abc"]
    Image.fromarray(draw_boxes(64, 64, red=(0, 0, 20, 20))).save(sources[0])
    Image.fromarray(draw_boxes(64, 64, blue=(44, 44, 64, 64))).save(sources[2])
    first, missing, last = seewhy.explain(color_counter, sources, tmp_path / "maps")
    assert (first.label, missing.label, last.label) == ("red", None, "blue")
    assert first.map.argmax() < 64 * 32 < last.map.argmax()
    assert [path.name for path in first.files + missing.files + last.files] == ["a.png", "c.png"]


def test_encoded_images_give_same_overlays_as_paths(color_counter, write_image, tmp_path):
    paths = [write_image("red.png", 0), write_image("blue.png", 40)]
    expected = [np.asarray(explanation.overlay()) for explanation in seewhy.explain(color_counter, paths)]
    for _ in range(2):
        sources = [paths[0].read_bytes(), b"not an image", io.BytesIO(paths[1].read_bytes())]
        first, invalid, last = seewhy.explain(color_counter, sources, tmp_path / "maps")
        assert invalid.prediction.error
        assert [path.name for path in first.files + last.files] == ["picture.png", "picture-2.png"]
    assert np.array_equal([Image.open(first.files[0]), last.overlay()], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "gren"}, "try 'green'"),
        ({"method": "attention"}, "grad-cam or cam"),
        ({"method": "lime"}, "lime"),
        ({"method": "rise", "num_masks": 1}, "num_masks is 1"),
        ({"method": "rise", "num_masks": 2.5}, "num_masks is 2.5"),
        ({"method": "rise", "seed": -1}, "seed is -1"),
        ({"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_invalid_option_is_refused(color_counter, draw_boxes, options, message):
    with pytest.raises(OptionError, match=message):
        seewhy.explain(color_counter, draw_boxes(8, 8), **options)


def test_image_path_as_output_is_refused(color_counter, colors, tmp_path):
    with pytest.raises(OutputError, match=r"why\.png"):
        seewhy.explain(color_counter, colors, tmp_path / "why.png")


def test_exported_file_is_refused(draw_boxes):
    with pytest.raises(ModelError, match="exported"):
        seewhy.explain(Path(__file__).parents[1] / "model/saved/export-1.onnx", draw_boxes(8, 8))


def test_plot_title_gets_fonts_for_characters_that_default_lacks():
    assert find_font_families("Fish crow") == ["DejaVu Sans"]
    assert len(find_font_families("crow \N{SCRIPT SMALL G}\N{MATHEMATICAL BOLD FRAKTUR SMALL A}")) > 1
