"""The command `demo`: every step of the main job, on images that need no download."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from seewhy.commands import evaluate
from seewhy.data.encoding import encode_png
from seewhy.data.synthetic import KINDS, write_synthetic_dataset
from seewhy.errors import OutputError
from seewhy.inference.explain import explain
from seewhy.inference.postprocessing import Prediction
from seewhy.models.classifier import Classifier
from seewhy.schemas import Evaluation
from seewhy.training.train import train
from seewhy.utils.files import check_writable, write_atomically

_UNKNOWN_CLASS = "ring"
_TRAIN_COUNT, _TEST_COUNT, _MONTAGE_COUNT = 25, 8, 2  # images of each class
_MARKER_FILE = ".seewhy-demo"
_TILE_SIZE, _TILE_GAP, _CAPTION_HEIGHT = 260, 10, 30


@dataclass(frozen=True)
class DemoResult:
    classifier: Classifier
    evaluation: Evaluation
    predictions: list[Prediction]  # of the images in the montage
    montage_path: Path
    report_path: Path


def run_demo(output: str | os.PathLike[str], *, model: str, **options: Any) -> DemoResult:
    """Draw shapes on textures, train on all classes but one, and test on new images of every class."""
    directory, resolved = Path(output), Path(output).resolve()
    check_writable(resolved)
    if resolved.exists() and not (resolved / _MARKER_FILE).exists() and any(resolved.iterdir()):
        raise OutputError(f"{output} is neither empty nor a previous demo; choose a new directory")
    directory = resolved if ".." in directory.parts else directory
    write_atomically(directory / _MARKER_FILE, b"")
    rng, known_classes = np.random.default_rng(0), tuple(name for name in KINDS if name != _UNKNOWN_CLASS)
    write_synthetic_dataset(directory / "train", known_classes, _TRAIN_COUNT, rng)
    write_synthetic_dataset(directory / "test", KINDS, _TEST_COUNT, rng)

    montage_path, report_path = directory / "results.png", directory / "report.html"
    classifier = train(directory / "train", directory / "model", model=model, **options)
    evaluation = evaluate(classifier, directory / "test", report=report_path, **options)
    columns = [sorted((directory / "test" / name).glob("[!.]*")) for name in (*known_classes, _UNKNOWN_CLASS)]
    paths = [column[row] for row in range(_MONTAGE_COUNT) for column in columns]
    explanations = explain(classifier, paths, directory / "maps", boxes=True, **options)
    predictions = [explanation.prediction for explanation in explanations]
    montage = _draw_montage([explanation.overlay() for explanation in explanations], predictions, len(columns))
    write_atomically(montage_path, encode_png(montage))
    return DemoResult(classifier, evaluation, predictions, montage_path, report_path)


def _draw_montage(images: Sequence[Image.Image], predictions: Sequence[Prediction], column_count: int) -> Image.Image:
    """Return `images` in a grid, each above its label."""
    cell_width, cell_height = _TILE_SIZE + _TILE_GAP, _TILE_SIZE + _CAPTION_HEIGHT + _TILE_GAP
    row_count = -(-len(images) // column_count)
    canvas = Image.new("RGB", (column_count * cell_width + _TILE_GAP, row_count * cell_height + _TILE_GAP), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(18)
    for index, (image, prediction) in enumerate(zip(images, predictions, strict=True)):
        left, top = (_TILE_GAP + index % column_count * cell_width, _TILE_GAP + index // column_count * cell_height)
        canvas.paste(ImageOps.pad(image, (_TILE_SIZE, _TILE_SIZE), color="white", centering=(0.5, 1)), (left, top))
        caption = f"{prediction.label}  {prediction.confidence:.0%}" if prediction.label else "unknown"
        draw.text((left + _TILE_SIZE / 2, top + _TILE_SIZE + _CAPTION_HEIGHT / 2), caption, "black", font, anchor="mm")
    return canvas
