"""The command `amat`: computes, saves and draws the medial axes of images. Nothing here imports PyTorch."""

import io
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from seewhy.analysis.parallel import map_parallel
from seewhy.contours.appearance.axis import MedialAppearance, check_color_by, draw_axis
from seewhy.contours.appearance.transform import TransformOptions, compute_axis
from seewhy.data.encoding import encode_png, to_pil_image
from seewhy.data.images import Source, get_source_id, get_source_path, read_image
from seewhy.data.sources import Sources, expand_sources
from seewhy.errors import DatasetError, OptionError, UnreadableError
from seewhy.utils.concurrency import count_cores
from seewhy.utils.outputs import UNNAMED_STEM, OutputDirectory, OutputFiles
from seewhy.utils.progress import Progress, track_progress


@dataclass(frozen=True)
class AmatResult:
    """One image's axis. If the image could not be read, `error` gives the cause."""

    path: str | None
    axis: MedialAppearance | None = None
    psnr: float | None = None  # of the reconstruction, in decibels; infinite if it is exact
    files: tuple[Path, ...] = ()  # the visualization, the reconstruction and the saved axis
    error: str | None = None


@dataclass(frozen=True)
class AmatOptions(TransformOptions):
    """The arguments of `amat`, validated before any image is read."""

    scale: float
    color_by: str

    def __post_init__(self) -> None:
        super().__post_init__()
        check_color_by(self.color_by)
        if not 0 < self.scale <= 1:
            raise OptionError(f"scale is {self.scale}; give a factor in (0, 1], such as 0.5")


def amat(
    sources: Sources,
    output: str | os.PathLike[str] | None = None,
    *,
    detail: str = "fine",
    smoothing: float | None = None,
    max_radius: int = 41,
    max_points: float = 0.1,
    simplify: bool = True,
    scale: float = 1.0,
    color_by: str = "branch",
    workers: int | None = None,
    progress: Progress = True,
) -> list[AmatResult]:
    """Return each image's medial axis, and write it with two PNG files to the directory `output` if given.

    Args:
        sources: A file, directory, glob or image in memory, or any iterable of those.
        scale: Downscale each image by this factor first. The axis is in the pixels of the scaled image.
        color_by: What the colors of the visualization show: "branch", "radius" or "color".

    The other arguments are those of `seewhy.contours.amat`.
    """
    options = AmatOptions(detail, smoothing, max_radius, max_points, simplify, workers, scale, color_by)
    return list(iter_results(sources, output, options, progress))


def iter_results(
    sources: Sources, output: str | os.PathLike[str] | None, options: AmatOptions, progress: Progress = True
) -> Iterator[AmatResult]:
    """Yield the results of `amat` without accumulating them."""
    directory = None if output is None else OutputDirectory(output)
    # List the sources first, because `output` may be inside one. A generator may reuse one array.
    images = [
        source.copy() if isinstance(source, np.ndarray | Image.Image) else source
        for source in expand_sources(sources)
        if directory is None or not directory.is_previous_output(source)
    ]
    if not images:
        raise DatasetError("the sources contain no images apart from previous results; give other sources")
    # With fewer images than cores, the remaining cores process tiles.
    core_count = count_cores() if options.workers is None else options.workers
    image_workers = max(min(core_count, len(images)), 1)
    options = replace(options, workers=core_count // image_workers)
    function = partial(_transform_image, options=options, encode_files=directory is not None)
    thread_count = image_workers if image_workers > 1 else 0  # the calling thread can be interrupted
    with track_progress("Computing axes", len(images), progress) as advance:
        for source, outcome in map_parallel(function, images, get_source_path, workers=thread_count):
            advance()
            if isinstance(outcome, UnreadableError):
                yield AmatResult(get_source_path(source), error=str(outcome))
                continue
            result, files = outcome
            if directory is not None:
                stem = UNNAMED_STEM if result.path is None else Path(result.path).stem
                result = replace(result, files=directory.add_files(get_source_id(source), stem, files))
            yield result


def _transform_image(source: Source, options: AmatOptions, encode_files: bool) -> tuple[AmatResult, OutputFiles]:
    rgb = read_image(source).pixels
    height, width = (max(round(length * options.scale), 1) for length in rgb.shape[:2])
    rgb = np.asarray(to_pil_image(rgb).resize((width, height), Image.Resampling.BICUBIC))
    axis = compute_axis(rgb, options)
    reconstruction = axis.reconstruct()
    result = AmatResult(get_source_path(source), axis, _compute_psnr(rgb, reconstruction))
    if not encode_files:
        return result, {}
    axis.save(buffer := io.BytesIO())
    return result, {
        ".axis.png": encode_png(draw_axis(axis, options.color_by, reconstruction)),
        ".reconstruction.png": encode_png(reconstruction),
        ".axis.npz": buffer.getvalue(),
    }


def _compute_psnr(rgb: np.ndarray, reconstruction: np.ndarray) -> float:
    # Row by row, because scikit-image's floating-point copies of a large image would dominate the memory.
    error = sum(np.square(rgb[y] - reconstruction[y].astype(float)).sum() for y in range(len(rgb)))
    return 10 * math.log10(255**2 * rgb.size / error) if error else math.inf
