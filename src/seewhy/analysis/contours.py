"""The command `contours`: properties, visualizations and stimuli of drawings. Nothing here imports PyTorch."""

import csv
import hashlib
import io
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from seewhy import contours
from seewhy.analysis.drawing_sources import MAX_SIZE, DrawingDataset, DrawingSource, Sample
from seewhy.analysis.parallel import map_parallel
from seewhy.contours import Drawing, Junction, MedialAxis, Scores
from seewhy.contours.tracing import IMAGE_KINDS
from seewhy.data.encoding import encode_png
from seewhy.errors import OptionError, SeewhyError, UnreadableError
from seewhy.utils.outputs import OutputDirectory, OutputFiles
from seewhy.utils.progress import Progress, track_progress
from seewhy.utils.text import format_csv_cell

STIMULI = ("middles", "junctions", "symmetric", "asymmetric", "shifted", "channels")
FORMATS = ("png", "svg", "mat")
_MIN_DRAWINGS_FOR_PROCESSES = 32  # threads finish fewer before processes would have started
_SIZE_PER_LINE_PIXEL = 800

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ContourSummary:
    """One drawing's row of histograms.csv. If the drawing could not be read, `error` gives the cause."""

    path: str | None
    number: int | None  # the position in a vecLD file of several drawings, from 1
    name: str
    label: str  # the class directory, or ""
    method: str = ""  # "photo", "drawing", "svg", or a vecLD's lineMethod
    width: int = 0
    height: int = 0
    contours: int = 0
    segments: int = 0
    junctions: int = 0
    length: float = 0
    histograms: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    files: tuple[Path, ...] = ()
    error: str | None = None


@dataclass
class ContourOptions:
    """The validated arguments of `analyze_contours`. A list of names may be a comma-separated string."""

    color_by: Sequence[str]
    stimuli: Sequence[str]
    formats: Sequence[str]
    score: str
    channels: Sequence[str]
    kind: str
    size: int | None
    line_width: int | None
    bins: int
    normalize: bool
    seed: int

    def __post_init__(self) -> None:
        self.color_by = _select_names("color_by", self.color_by, contours.COLORINGS)
        self.stimuli = _select_names("stimuli", self.stimuli, STIMULI)
        self.formats = _select_names("formats", self.formats, FORMATS)
        self.channels = _split_names(self.channels)
        _check_names("channels", self.channels, ("contours", *contours.SCORES))
        _check_names("score", [self.score], contours.SCORES)
        _check_names("kind", [self.kind], IMAGE_KINDS)
        if len(self.channels) != 3:
            raise OptionError(f"channels has {len(self.channels)} names; give three, for red, green and blue")
        limits = {"size": (8, MAX_SIZE), "line_width": (1, 64), "bins": (1, 360), "seed": (0, 2**32)}
        for option, (low, high) in limits.items():
            if (value := getattr(self, option)) is not None and value not in range(low, high + 1):
                raise OptionError(f"{option} is {value}; give an integer from {low} to {high}")


def _split_names(value: Sequence[str]) -> list[str]:
    return (value if isinstance(value, str) else ",".join(value)).lower().replace(",", " ").split()


def _select_names(option: str, value: Sequence[str], choices: Sequence[str]) -> list[str]:
    """Return the `choices` that `value` names, in their own order. It may also be "all" or "none"."""
    _check_names(option, names := _split_names(value), (*choices, "all", "none"))
    return [choice for choice in choices if choice in names or "all" in names]


def _check_names(option: str, names: Sequence[str], choices: Sequence[str]) -> None:
    for name in names:
        if name not in choices:
            raise OptionError(f"{option} cannot be {name!r}; choose from {', '.join(choices)}")


def analyze_contours(
    sources: DrawingSource | Iterable[DrawingSource],
    output: str | os.PathLike[str] | None = None,
    *,
    color_by: str | Sequence[str] = "orientation",
    stimuli: str | Sequence[str] = (),
    formats: str | Sequence[str] = FORMATS,
    score: str = "ribbon",
    channels: str | Sequence[str] = ("contours", "ribbon", "separation"),
    kind: str = "auto",
    size: int | None = None,
    line_width: int | None = None,
    bins: int = 8,
    normalize: bool = False,
    seed: int = 0,
    workers: int | None = None,
    progress: Progress = True,
) -> list[ContourSummary]:
    """Return a summary of each drawing, and write its files and histograms.csv to `output` if given.

    Args:
        sources: An image, SVG or vecLD file, directory, glob, image in memory or `Drawing`, or an iterable.
        color_by: Names from `contours.COLORINGS`, or "all" or "none".
        stimuli: Any of "middles", "junctions", "symmetric", "asymmetric", "shifted" and "channels", or "all".
        formats: Any of "png", "svg" and "mat", or "none".
        score: The score that separates the symmetric half from the asymmetric half.
        channels: The red, green and blue channels of the stimulus "channels".
        kind: Whether images are a "drawing" or a "photo". "auto" detects this for each image.
        size: Scale every drawing so that its longer dimension has this many pixels.
        line_width: In pixels; by default 1 for every 800 pixels of the longer dimension.
        bins: The number of bins in each histogram.
        normalize: Return histograms per 10,000 pixels of contour.
        seed: The random seed of the stimulus "shifted".
        workers: The number of drawings to process concurrently; by default one per core.
    """
    options = ContourOptions(color_by, stimuli, formats, score, channels, kind, size, line_width, bins, normalize, seed)
    is_single = isinstance(sources, str | bytes | bytearray | memoryview) or hasattr(sources, "read")
    is_single = is_single or getattr(sources, "ndim", 0) in (2, 3) or not isinstance(sources, Iterable)
    items: Any = [sources] if is_single else sources
    # The sources are listed before they are read, and a generator may reuse one array for every frame.
    source_list = [item.copy() if isinstance(item, np.ndarray) else item for item in items]
    return list(iter_summaries(source_list, output, options, workers, progress))


def iter_summaries(
    sources: Sequence[DrawingSource],
    output: str | os.PathLike[str] | None,
    options: ContourOptions,
    workers: int | None = None,
    progress: Progress = True,
) -> Iterator[ContourSummary]:
    """Yield the results of `analyze_contours` as they complete."""
    directory = None if output is None else OutputDirectory(output)
    dataset = DrawingDataset(sources, directory)
    total, summaries = dataset.estimate_length(), []
    function = partial(_analyze_sample, options=options, encode_files=directory is not None)
    use_processes = total >= _MIN_DRAWINGS_FOR_PROCESSES
    with track_progress("Analyzing drawings", total, progress) as advance:
        for sample, result in map_parallel(function, dataset, attrgetter("path"), workers, use_processes):
            advance()
            if isinstance(result, UnreadableError):
                yield ContourSummary(sample.path, sample.number, sample.name, sample.label, error=str(result))
                continue
            summary, files, is_downscaled = result
            if is_downscaled:
                logger.warning("%s was scaled down to %d pixels", sample.path or sample.name, MAX_SIZE)
            if directory is not None and files:
                paths = directory.add_files(sample.get_id(), sample.name, files)
                summary = replace(summary, name=paths[0].stem, files=paths)
            summaries.append(summary)
            yield summary
    if directory is not None and summaries:
        table = _encode_csv(summaries)
        (path,) = directory.add_files(dataset.source_id or table, "histograms", {".csv": table})
        logger.info("Wrote the histograms to %s.", path)


def _analyze_sample(
    sample: Sample, options: ContourOptions, encode_files: bool
) -> tuple[ContourSummary, OutputFiles, bool]:
    try:
        drawing, is_downscaled = sample.load_drawing(options.kind, options.size)
        junctions, axis = contours.junctions(drawing), contours.medial_axis(drawing)
        scores = contours.symmetry_scores(axis)
        views = _encode_views(junctions, axis, scores, options) if encode_files else ()
        files: OutputFiles = {(f"{view}/{sample.label}", suffix): content for view, suffix, content in views}
    except SeewhyError as error:  # a drawing that exceeds a limit is skipped like a damaged one
        prefix = "" if sample.number is None else f"drawing {sample.number}: "
        raise UnreadableError(f"{prefix}{error}") from error
    summary = ContourSummary(
        *(sample.path, sample.number, sample.name, sample.label, drawing.method, *drawing.size),
        contours=drawing.num_contours,
        segments=len(drawing.segments),
        junctions=len(junctions),
        length=float(contours.lengths(drawing).sum()),
        histograms=contours.histograms(drawing, junctions, scores, bins=options.bins, normalize=options.normalize),
    )
    return summary, files, is_downscaled


def _encode_views(
    junctions: list[Junction], axis: MedialAxis, scores: Scores, options: ContourOptions
) -> Iterator[tuple[str, str, bytes]]:
    """Yield the subdirectory, the suffix and the content of each of a drawing's files."""
    drawing = scores.raster.drawing
    base_width = options.line_width or max(1, round(max(drawing.size) / _SIZE_PER_LINE_PIXEL))
    views: dict[str, tuple[Drawing, np.ndarray | None]] = {"intact": (drawing, None)}
    for by in options.color_by:
        views[f"by-{by}"] = contours.colored(drawing, by, junction_list=junctions, axis=axis, scores=scores)
    requested, stimuli = set(options.stimuli), {}
    if requested & {"middles", "junctions"}:
        stimuli["middles"], stimuli["junctions"] = contours.split_at_junctions(drawing, junctions)
    if requested & {"symmetric", "asymmetric"}:
        stimuli["symmetric"], stimuli["asymmetric"] = contours.split_by_score(scores, options.score)
    if "shifted" in requested:
        # The digest gives each drawing its own shifts, independently of the other sources.
        digest = hashlib.sha256(drawing.segments.tobytes()).digest()
        stimuli["shifted"] = contours.shift_contours(drawing, [options.seed, *digest[:8]])
    views |= {name: (lines, None) for name, lines in stimuli.items() if name in requested}
    for view, (lines, colors) in views.items():
        # Colors are hard to distinguish on the thinnest lines.
        line_width = base_width if colors is None or options.line_width else 2 * base_width
        if "png" in options.formats:
            yield view, ".png", encode_png(contours.render(lines, colors, line_width=line_width))
        if "svg" in options.formats:
            contours.write_svg(buffer := io.BytesIO(), lines, colors, line_width=line_width)
            yield view, ".svg", buffer.getvalue()
        if "mat" in options.formats and colors is None:
            contours.write_vecld(buffer := io.BytesIO(), scores if view == "intact" else lines)
            yield view, ".mat", buffer.getvalue()
    if "channels" in options.stimuli:
        image = contours.score_channels(scores, options.channels, line_width=base_width)
        yield "channels", ".png", encode_png(image)


def _encode_csv(summaries: list[ContourSummary]) -> bytes:
    columns = [item.name for item in fields(ContourSummary) if item.name not in ("histograms", "files", "error")]
    header = columns.copy()
    for name, values in summaries[0].histograms.items():
        bin_names = contours.KINDS if name == "junction_type" else range(1, len(values) + 1)
        header += [f"{name}_{bin_name}" for bin_name in bin_names]
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    for summary in summaries:
        bins = np.concatenate(list(summary.histograms.values())).tolist()
        writer.writerow(map(format_csv_cell, [*attrgetter(*columns)(summary), *bins]))
    return buffer.getvalue().encode(errors="backslashreplace")
