"""The command `explain`: which regions of an image support a class."""

import difflib
import io
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from seewhy.data.encoding import encode_png
from seewhy.data.images import Source, get_source_id, read_image
from seewhy.data.names import ClassIndex
from seewhy.data.sources import Sources, expand_sources, has_image_suffix
from seewhy.errors import DatasetError, OptionError, OutputError, UnreadableError
from seewhy.inference.attribution import BLACK_BOX_METHODS, Attributor, parse_map_method
from seewhy.inference.overlay import draw_overlay
from seewhy.inference.postprocessing import Prediction
from seewhy.inference.predictor import AnyModel, Predictor
from seewhy.saliency import Curves
from seewhy.schemas import IntensityRange
from seewhy.utils.concurrency import map_threaded
from seewhy.utils.distributed import is_main_process, run_on_main
from seewhy.utils.outputs import OVERLAYS_MANIFEST, UNNAMED_STEM, OutputDirectory, OutputFiles
from seewhy.utils.progress import track_progress
from seewhy.utils.text import format_names

# Drawing an overlay takes about 15 bytes for each pixel, so larger ones are drawn one at a time.
_MAX_THREADED_PIXELS = 30_000_000


@dataclass(frozen=True)
class Explanation:
    """The attribution map of one image. For an unreadable image, only `prediction` is set, with the error."""

    prediction: Prediction
    label: str | None = None  # the class that the map is for
    method: str | None = None
    map: np.ndarray | None = None  # (H, W) float32 at the model's input size, spanning the full image
    deletion: Curves | None = None
    insertion: Curves | None = None
    files: tuple[Path, ...] = ()  # the files written, the overlay first
    source: Source | None = field(default=None, repr=False)
    intensity_range: IntensityRange | None = field(default=None, repr=False)
    size: tuple[int, int] = field(default=(0, 0), repr=False)  # width and height of the upright original

    def overlay(self) -> Image.Image:
        """Return the upright original at its own size, with the map and any boxes drawn over it."""
        return self._draw_overlay()[1]

    def _draw_overlay(self) -> tuple[np.ndarray, Image.Image]:
        """Return the original's pixels and the overlay, decoding the source once."""
        if self.source is None or self.map is None:
            raise UnreadableError(f"{self.prediction.path or 'the image'} has no map: {self.prediction.error}")
        pixels = read_image(self.source, intensity_range=self.intensity_range).pixels
        return pixels, draw_overlay(pixels, self.map, self.prediction.boxes)


@dataclass(frozen=True)
class ExplainConfig:
    """The options of `explain`."""

    method: str
    label: str | None
    boxes: bool
    curves: bool
    npy: bool
    num_masks: int | None
    seed: int


def explain(
    model: AnyModel,
    sources: Sources,
    output: str | os.PathLike[str] | None = None,
    *,
    method: str = "auto",
    label: str | None = None,
    boxes: bool = False,
    curves: bool = False,
    npy: bool = False,
    num_masks: int | None = None,
    seed: int = 0,
    **options: Any,
) -> list[Explanation]:
    """Return an explanation of each image, and write its overlay to the directory `output` if that is given.

    Args:
        model: A model directory, a timm name, a classifier, a predictor or any module.
        sources: A file, directory, glob, encoded bytes, binary file object, PIL image or (H, W, 3) RGB array, or
            any iterable of those.
        method: "auto", "attention", "cam", "grad-cam", "occlusion" or "rise".
        label: The class to explain; by default each image's most probable class.
        boxes: Also find and draw the boxes around the objects of that class.
        curves: Also compute the deletion and insertion curves, and plot them with the image and the overlay.
        npy: Also write each raw map as a NumPy file.
        num_masks: The number of forward passes for RISE.
        seed: The seed of RISE's masks.
        options: See `RuntimeOptions`.
    """
    config = ExplainConfig(method, label, boxes, curves, npy, num_masks, seed)
    return list(iter_explanations(model, sources, output, config, **options))


def iter_explanations(
    model: AnyModel, sources: Sources, output: str | os.PathLike[str] | None, config: ExplainConfig, **options: Any
) -> Iterator[Explanation]:
    """Yield the results of `explain` one by one, so that their maps do not accumulate in memory."""
    config = replace(config, method=parse_map_method(config.method))
    if output is not None and has_image_suffix(os.fspath(output)) and not os.path.isdir(output):
        raise OutputError(f"each map is named after its image; give a directory instead of {output}")
    directory = None if output is None else OutputDirectory(output, OVERLAYS_MANIFEST)
    # Listed before anything is written, because `output` may be inside a source directory.
    images = [source for source in expand_sources(sources) if not (directory and directory.is_previous_output(source))]
    if not images:
        raise DatasetError("there are no images to explain, other than previous overlays; give some")
    predictor = Predictor(model, **options)
    explanations = _compute_explanations(predictor, images, config)
    if directory is not None:
        explanations = _write_explanations(explanations, directory, config, predictor.options.workers)
    with track_progress("Explaining", len(images), predictor.options.progress) as advance:
        for explanation in explanations:
            advance()
            yield explanation


def _find_class(predictor: Predictor, label: str) -> int:
    if (index := ClassIndex(predictor.labels, predictor.backend.aliases).find(label)) is None:
        suggestions = difflib.get_close_matches(str(label), predictor.labels) or predictor.labels
        raise OptionError(f"the model has no class {label!r}; try {format_names(suggestions)}")
    return index


def _compute_explanations(predictor: Predictor, sources: list[Source], config: ExplainConfig) -> Iterator[Explanation]:
    target = None if config.label is None else _find_class(predictor, config.label)
    attributor = Attributor(predictor, config.method, num_masks=config.num_masks, seed=config.seed)
    boxes = config.boxes or attributor.method == "attention"  # the pass for boxes also computes this map
    classes = None if target is None else [target] * len(sources)
    results = predictor.map_results(lambda result: result, sources, boxes=boxes, classes=classes)
    for batch in batched(results, attributor.batch_size):
        readable = [result for result in batch if result.output is not None]
        targets = [result.class_index if target is None else target for result in readable]
        maps = zip(attributor.compute_maps(readable, targets, reuse=True) if readable else (), targets, strict=True)
        for result in batch:
            if result.output is None:
                yield Explanation(result.prediction)
                continue
            values, index = next(maps)
            deletion, insertion = attributor.compute_curves(result, values, index) if config.curves else (None, None)
            yield Explanation(
                result.prediction if config.boxes else result.prediction.without_boxes(),
                label=predictor.labels[index],
                method=attributor.method,
                map=values.cpu().numpy(),
                deletion=deletion,
                insertion=insertion,
                source=result.source,
                intensity_range=predictor.backend.preprocessing.intensity_range,
                size=result.size,
            )


def _write_explanations(
    explanations: Iterator[Explanation], directory: OutputDirectory, config: ExplainConfig, workers: int | None
) -> Iterator[Explanation]:
    """Draw on threads, since a large overlay takes longer than its map, and write in input order."""

    def is_serial(explanation: Explanation) -> bool:
        is_mutable = isinstance(explanation.source, Image.Image | np.ndarray)
        return is_mutable or math.prod(explanation.size) > _MAX_THREADED_PIXELS

    # Matplotlib, which plots the curves, is not thread-safe. A slow map should not wait for later ones.
    workers = 0 if config.curves or config.method in BLACK_BOX_METHODS else workers
    encode = partial(_encode_files, npy=config.npy)
    for explanation, files in map_threaded(encode, explanations, workers=workers, prefetch=0, is_serial=is_serial):
        yield run_on_main(partial(_write_files, directory, explanation, files, config))


def _encode_files(explanation: Explanation, *, npy: bool) -> OutputFiles:
    if explanation.map is None or not is_main_process():
        return {}
    pixels, overlay = explanation._draw_overlay()
    files: dict[str | tuple[str, str], bytes] = {".png": encode_png(overlay)}
    if explanation.deletion and explanation.insertion:
        from seewhy.inference.curves import draw_curves

        title = f"{explanation.label} ({explanation.method})"
        plot = draw_curves(pixels, overlay, explanation.deletion, explanation.insertion, title)
        files[".curves.png"] = encode_png(plot)
    if npy:
        np.save(buffer := io.BytesIO(), explanation.map)
        files[".npy"] = buffer.getvalue()
    return files


def _write_files(
    directory: OutputDirectory, explanation: Explanation, files: OutputFiles | UnreadableError, config: ExplainConfig
) -> Explanation:
    if isinstance(files, UnreadableError):  # the file changed after the model read it
        return Explanation(Prediction(explanation.prediction.path, error=str(files)))
    if explanation.source is None:
        return explanation
    # An explicit method or label is part of the name, so that the results of two such runs can be compared.
    tags = [explanation.method if config.method != "auto" else None, config.label and explanation.label]
    stem = Path(explanation.prediction.path or UNNAMED_STEM).stem
    stem = ".".join([stem, *(re.sub(r"\W+", "-", tag) for tag in tags if tag)])
    return replace(explanation, files=directory.add_files(get_source_id(explanation.source), stem, files))
