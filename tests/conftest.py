"""Tiny models and datasets. Random weights are enough to distinguish colors."""

import numpy as np
import pytest
import timm
import torch
from hypothesis import settings
from PIL import Image

import seewhy  # it also turns ONNX Runtime's telemetry off, before any test imports that
from seewhy.cli import main

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

COLORS = {"red": (210, 40, 40), "green": (40, 190, 60), "blue": (40, 60, 210), "yellow": (220, 210, 40)}


def create_color_image(color, rng, size=(48, 40)):
    color = COLORS.get(color, color)
    pixels = np.array(color) + rng.normal(0, 10, 3) + rng.normal(0, 12, (size[1], size[0], 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_classes(directory, counts, seed=0):
    """`counts` maps a color's name, or (class name, color), to the number of images."""
    rng = np.random.default_rng(seed)
    for key, count in counts.items():
        name, color = key if isinstance(key, tuple) else (key, key)
        (directory / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(create_color_image(color, rng)).save(directory / name / f"{number}.png")
    return directory


@pytest.fixture(name="create_color_image", scope="session")
def create_color_image_fixture():
    return create_color_image


@pytest.fixture(name="write_classes", scope="session")
def write_classes_fixture():
    return write_classes


@pytest.fixture(autouse=True, scope="session")
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEEWHY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def save_backbone(directory, name, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, **options)
    timm.models.save_for_hf(model, directory, safe_serialization=True, data_config={"img_size": 48})
    return str(directory)


@pytest.fixture(scope="session")
def tiny_cnn(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("cnn"), "test_resnet")


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("vit"), "test_vit", img_size=48, num_classes=0)


@pytest.fixture(scope="session")
def colors(tmp_path_factory):
    """A directory with train/ of three classes, and test/ of those and yellow."""
    directory = tmp_path_factory.mktemp("colors")
    write_classes(directory / "train", {"red": 14, "green": 14, "blue": 14})
    write_classes(directory / "test", dict.fromkeys(COLORS, 5), seed=1)
    return directory


@pytest.fixture(scope="session")
def trained(tmp_path_factory, colors, tiny_cnn):
    """The directory of a model of red, green and blue. Tests must not change it."""
    directory = tmp_path_factory.mktemp("trained") / "model"
    seewhy.train(colors, directory, model=tiny_cnn)
    return directory


class ColorCounter(torch.nn.Module):
    """Classes red, green and blue, whose evidence lies exactly where that color does."""

    def __init__(self):
        super().__init__()
        self.detect = torch.nn.Conv2d(3, 3, 4, stride=4)
        self.relu = torch.nn.ReLU()
        self.head = torch.nn.Linear(3, 3)
        with torch.no_grad():
            self.detect.weight.copy_((3 * torch.eye(3) - 1)[:, :, None, None].expand(3, 3, 4, 4) / 16)
            self.detect.bias.fill_(-0.1)
            self.head.weight.copy_(20 * torch.eye(3))
            self.head.bias.zero_()

    def forward(self, images):
        return self.head(self.relu(self.detect(images)).mean((2, 3)))


@pytest.fixture
def color_counter():
    module = ColorCounter().eval()
    return seewhy.Classifier(module, ["red", "green", "blue"], img_size=64, mean=[0.5] * 3, std=[0.5] * 3)


@pytest.fixture
def run_command(capsys):
    """Run the command line in this process, and return its exit status, standard output and standard error."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, *capsys.readouterr()

    return run_command
