"""An export takes seconds, so most tests share one file, of a model with every scorer."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import seewhy
from seewhy import ExportedModel, decomposition, errors
from seewhy.deploy.export import find_mismatch, generate_pixels
from seewhy.deploy.onnx import capture, model as onnx_model
from seewhy.inference.torch_backend import TorchBackend
from seewhy.openset import SCORERS, Adversarial
from seewhy.schemas import ONNX_OUTPUTS, IntensityRange

ROOT = Path(__file__).parents[2]


def create_waves(count):
    y, x, channel = np.mgrid[:16, :16, :3]
    images = [np.sin(x * n / 7 + y * (n % 5) + channel * n) * 40 + 80 + 90 * (channel == n % 3) for n in range(count)]
    return np.array(images, np.uint8)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A class-token transformer with every scorer."""
    torch.manual_seed(0)
    module = timm.create_model("test_vit", img_size=16, patch_size=4, embed_dim=16, depth=1)
    pairs = list(zip(create_waves(30), "rgb" * 10, strict=True))
    directory = tmp_path_factory.mktemp("docs") / "my-model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Adversarial.__init__.__kwdefaults__, "steps", 5)
        seewhy.train(pairs, directory, model=module, method="+".join(SCORERS), img_size=16)
    return directory


@pytest.fixture(scope="module")
def example_globals(directory):
    """The variables of the examples in docs/export.md, after they have run beside that model."""
    Image.fromarray(create_waves(1)[0]).save(directory.parent / "photo.jpg", quality=100, subsampling=0)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory.parent)
        exec("\n".join(examples), names := {})
    return names


@pytest.fixture
def file(directory, example_globals):
    return directory.parent / "model.onnx"


@pytest.fixture
def reuse_graph(file, monkeypatch):
    """Make every export write the shared file's graph, which takes no time."""
    monkeypatch.setattr(onnx_model, "build_onnx_model", lambda *_: onnx.load(file))


def test_documented_onnx_runtime_example_matches_predict(directory, example_globals):
    (expected,) = seewhy.predict(directory, directory.parent / "photo.jpg")
    assert example_globals["label"] == example_globals["prediction"].label == expected.label == "r"
    assert example_globals["probabilities"].max() == pytest.approx(expected.confidence, abs=1e-4)
    assert [value.name for value in example_globals["session"].get_inputs()] == ["pixels"]


def test_file_matches_directory_at_any_batch_size(directory, file):
    images = np.concatenate([create_waves(60), generate_pixels((16, 16))]).astype(np.uint8)
    predictions = list(seewhy.predict(directory, images, boxes=True, topk=3))
    assert {prediction.label for prediction in predictions} == {"r", "g", "b", None}
    for batch_size in (1, 65):
        results = seewhy.predict(file, images, boxes=True, topk=3, batch_size=batch_size)
        for actual, expected in zip(results, predictions, strict=True):
            assert (actual.label, actual.box) == (expected.label, expected.box)
            assert actual.unknown_score == pytest.approx(expected.unknown_score)
            assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-4)
    data = list(zip(images, [*"rgb" * 20, *"?" * 5], strict=True))
    assert seewhy.evaluate(file, data) == seewhy.evaluate(directory, data)


def test_file_is_self_contained_standard_and_free_of_local_paths(file):
    assert {path.name for path in file.parent.iterdir()} == {"model.onnx", "my-model", "photo.jpg"}
    onnx.checker.check_model(file, full_check=True)
    assert [opset.domain for opset in onnx.load(file).opset_import] == [""]
    content = file.read_bytes()
    for text in (".py", "site-packages", "pkg.torch", str(file.parent), str(ROOT)):
        assert text.encode() not in content


class CustomModel(nn.Module):
    """A user's model: grayscale, not square, with `len`, a hidden layer and a single output probability.

    Its layers are those of seewhy that behave differently during tracing or training.
    """

    def __init__(self):
        super().__init__()
        layers = seewhy.nn
        self.features = nn.Sequential(
            layers.HideAndSeek(),
            layers.BoundaryConv2d(1, 4),
            layers.LocalContextNorm(4, window=3),
            nn.MaxPool2d(2),
            layers.ADL(),
            layers.MaxDrop(),
        )
        self.head = nn.Sequential(nn.Linear(4 * 2 * 3, 8), nn.Hardswish(), nn.Linear(8, 1), nn.Sigmoid())
        for parameter in self.parameters():  # many start at zero, where they would hide an error
            parameter.data += 0.2 * torch.randn_like(parameter)

    def forward(self, images):
        pooled = nn.functional.adaptive_avg_pool2d(self.features(images), (2, 3))
        return self.head(pooled.view(len(images), -1))


def test_custom_module_exports_and_is_not_modified(tmp_path):
    torch.manual_seed(0)
    model = seewhy.Classifier(CustomModel().double(), ["ok", "größer"], img_size=(10, 14), mean=[0.5], std=[0.2])
    preprocessing = msgspec.structs.replace(
        model.preprocessing, interpolation="bilinear", intensity_range=IntensityRange(0, 4095)
    )
    model = model.replace(preprocessing=preprocessing, aliases={"ok": ["fine"]}, box_threshold=0.3)
    events = []
    exported = seewhy.export(model, tmp_path / "new/directory/a.onnx", progress=events.append)
    assert events[-1] == seewhy.ProgressEvent("Exporting", 3, 3, is_finished=True)
    assert model.module.training
    assert model.module.head[0].weight.dtype == torch.float64

    for name in ("labels", "aliases", "preprocessing", "box_threshold"):
        assert getattr(ExportedModel(exported), name) == getattr(model, name)
    pixels, maps = np.random.default_rng(0).uniform(0, 255, (7, 10, 14, 3)).astype(np.float32), []
    for classes in (None, np.array([0, 1, -1, 0, 1, -1, 0])):
        actual, expected = (
            backend.run(pixels, with_map=True, classes=classes) for backend in (exported, TorchBackend(model))
        )
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
        assert actual.score_map == pytest.approx(expected.score_map, abs=1e-3)
        assert actual.is_unknown is None
        maps.append(actual.score_map)
    assert np.abs(maps[0] - maps[1]).max() > 0.3


def test_model_without_feature_grid_exports_without_map(tmp_path, caplog):
    model = seewhy.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3)), img_size=8)
    exported = seewhy.export(model, tmp_path / "a.onnx")
    assert "no boxes" in caplog.text
    assert [value.name for value in onnx.load(exported.path).graph.input] == ["pixels"]
    with pytest.raises(errors.NoFeatureGridError):
        list(seewhy.predict(exported, np.zeros((8, 8)), boxes=True))


def test_data_dependent_branch_is_refused(color_counter, tmp_path):
    color_counter.module.register_forward_pre_hook(lambda _, x: x[0] / 2 if x[0].max() > 5 else x[0])
    with pytest.raises(errors.ExportError, match=r"torch\.where"):
        seewhy.export(color_counter, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_error_in_traced_model_code_becomes_export_error(color_counter, tmp_path):
    color_counter.module.register_forward_pre_hook(lambda *_: {}["key"] if torch.onnx.is_in_onnx_export() else None)
    with pytest.raises(errors.ExportError, match="KeyError"):
        seewhy.export(color_counter, tmp_path / "a.onnx")


def test_error_in_own_graph_code_propagates(color_counter, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "_fold_constants", lambda _: {}["key"])
    with pytest.raises(KeyError):
        seewhy.export(color_counter, tmp_path / "a.onnx", boxes=False)


def test_int8_model_in_other_thread_is_unaffected_by_tracing():
    torch.manual_seed(0)
    images = torch.randn(4, 16, 6, 6)
    model = decomposition.quantize(nn.Sequential(nn.Conv2d(16, 16, 3)), images)
    run_model, outputs = torch.no_grad()(model), []

    def run_in_other_thread(x):
        with ThreadPoolExecutor(1) as executor:
            outputs.append(executor.submit(run_model, images).result())
        return -x

    capture.capture_graph(run_in_other_thread, [torch.ones(3)])
    assert_close(outputs, 2 * [run_model(images)])


@pytest.mark.usefixtures("reuse_graph")
def test_file_that_differs_from_model_is_not_saved(directory, file, tmp_path):
    shutil.copy(file, tmp_path / "a.onnx")
    other = seewhy.load(directory)
    other.detector.scale[0] += other.detector.scale[1]
    with pytest.raises(errors.ExportError, match="raw_score"):
        seewhy.export(other, tmp_path / "a.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [file.read_bytes()]


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("probabilities", lambda values: values**1.1),
        ("probabilities", lambda values: values[:1]),
        ("raw_score", lambda values: values * np.nan),
        ("unknown_score", lambda values: 1 - values),
        ("unknown", np.logical_not),
        ("map", lambda values: values[:, ::-1]),
    ],
)
def test_verification_detects_error_in_any_output(file, name, corrupt):
    correct, faulty, pixels = ExportedModel(file), ExportedModel(file), generate_pixels((16, 16))
    assert find_mismatch(correct, faulty, pixels) is None
    output, field = correct.run(pixels, with_map=True, classes=np.arange(5) % 3), ONNX_OUTPUTS[name]
    faulty.run = lambda *_, **__: replace(output, **{field: corrupt(getattr(output, field))})
    assert f"{name} " in find_mismatch(correct, faulty, pixels)


def test_verification_ignores_map_that_is_noise_in_model(file):
    noisy, correct, rng = ExportedModel(file), ExportedModel(file), np.random.default_rng(0)

    def run_with_noise(pixels, **options):
        output = correct.run(pixels, **options)
        return replace(output, score_map=rng.random(output.score_map.shape))

    noisy.run = run_with_noise
    assert find_mismatch(noisy, correct, generate_pixels((16, 16))) is None
    assert "map" in find_mismatch(correct, noisy, generate_pixels((16, 16)))


@pytest.mark.usefixtures("reuse_graph")
def test_only_previous_export_is_replaced(directory, file, tmp_path, colors, run_command):
    quantized = onnx.load(file)
    quantized.producer_name = "onnx.quantize"
    user_files = {"notes.onnx": b"my notes", "quantized.onnx": quantized.SerializeToString(), "photo.png": b""}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    for name in (*user_files, "photo.png/a.onnx", "."):
        with pytest.raises(errors.OutputError):
            seewhy.export(directory, tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == user_files

    for _ in range(2):
        status, stdout, _ = run_command("export", directory, "-o", tmp_path / "a.onnx", "--check", colors / "test/red")
        assert status == 0
    assert "unknown decisions, maps on generated images and on yours" in stdout
    with pytest.raises(errors.UnreadableError, match=r"photo\.png"):
        seewhy.export(directory, tmp_path / "b.onnx", check=tmp_path / "photo.png")


def test_model_too_large_for_one_file_is_refused(color_counter, tmp_path):
    color_counter.module.register_buffer("huge", torch.zeros(1).expand(2**29 + 1), persistent=False)
    with pytest.raises(errors.ExportError, match=r"2\.0 GiB"):
        seewhy.export(color_counter, tmp_path / "a.onnx")


def test_opened_file_is_not_reopened(file, monkeypatch):
    model = ExportedModel(file)
    monkeypatch.setattr("seewhy.inference.onnx_backend._create_session", None)
    assert next(seewhy.predict(model, create_waves(1)[0])).best_guess in model.labels
