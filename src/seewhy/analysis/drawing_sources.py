"""Expanding files, directories and globs into drawings, each with a name and a class label."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image, ImageOps

from seewhy.contours import Drawing, read_svg, trace
from seewhy.contours.vecld import estimate_drawing_count, read_vecld
from seewhy.data.images import Source, get_source_id, get_source_path, read_image
from seewhy.data.sources import expand_sources
from seewhy.errors import DatasetError, UnreadableError
from seewhy.utils.outputs import UNNAMED_STEM, Manifest, OutputDirectory

type DrawingSource = Source | Drawing

MAX_SIZE = 4096  # a drawing with a longer dimension is scaled down to this
_VECLD_SUFFIX = re.compile(r"[_ -]?vecld$", re.IGNORECASE)
_FORMATS_BY_PRECISION = (".mat", ".svg", ".png")


@dataclass(frozen=True)
class Sample:
    """One drawing, or the source from which it will be loaded."""

    content: DrawingSource | UnreadableError
    path: str | None
    name: str
    label: str = ""  # the directory relative to the sources' common parent, with "/" as the separator
    number: int | None = None  # the position in a vecLD file, from 1

    @property
    def is_vecld(self) -> bool:
        return (self.path or "").lower().endswith(".mat")

    def get_id(self) -> bytes:
        if self.path is not None or isinstance(self.content, UnreadableError):
            return get_source_id(self.path or self.name) + f"\0{self.number}".encode()
        return get_source_id(self.content.segments if isinstance(self.content, Drawing) else self.content)

    def load_drawing(self, kind: str, size: int | None) -> tuple[Drawing, bool]:
        """Return the drawing with `size` as its longer dimension, and whether `MAX_SIZE` limited it."""
        if isinstance(self.content, UnreadableError):
            raise self.content
        name = self.name if self.path is None else Path(self.path).name
        if isinstance(self.content, Drawing):
            drawing, original_size = self.content, max(self.content.size)
        elif self.path is not None and self.path.lower().endswith((".svg", ".svgz")):
            drawing = read_svg(self.path, name=name)
            original_size = max(drawing.size)
        else:
            pixels, original_size = _read_pixels(self.content)
            drawing = trace(pixels, kind=kind, name=name)
        is_limited, size = not size and original_size > MAX_SIZE, size or min(original_size, MAX_SIZE)
        return drawing if size == max(drawing.size) else drawing.scale_to(size), is_limited


def _read_pixels(source: Source) -> tuple[np.ndarray, int]:
    """Return an image's pixels, scaled down to at most `MAX_SIZE`, and its original longer dimension."""
    pixels = read_image(source).pixels
    original_size = max(pixels.shape[:2])
    if pixels.dtype != np.uint8:
        pixels = pixels.clip(0, 255)
    if pixels.min() == 255 and (path := get_source_path(source)) is not None:
        # White lines on a transparent background vanish when composited onto white.
        with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
    if original_size > MAX_SIZE:
        thumbnail = Image.fromarray(pixels.astype(np.uint8, copy=False))
        thumbnail.thumbnail((MAX_SIZE, MAX_SIZE), Image.Resampling.BOX)
        pixels = np.asarray(thumbnail)
    return pixels, original_size


class DrawingDataset:
    """The drawings in `sources`, in order. A vecLD file is loaded when the iteration reaches it."""

    def __init__(self, sources: Sequence[DrawingSource], output_directory: OutputDirectory | None) -> None:
        # List the files first, because the output directory may be inside a source.
        self._samples: list[Sample] = []
        paths = [None if isinstance(source, Drawing) else get_source_path(source) for source in sources]
        self.source_id = b"\0".join(get_source_id(path) for path in paths if path)
        # Labels start below the deepest directory that is common to all sources.
        directories = [parts for path in paths if path and (parts := _get_directory_parts(path))]
        levels = zip(*directories, strict=False)
        depth = max(1, len(list(takewhile(lambda names: len(set(names)) == 1, levels))))
        for source, path in zip(sources, paths, strict=True):
            if isinstance(source, Drawing):
                self._samples.append(Sample(source, None, _get_safe_stem(source.name) or "drawing"))
            elif path is None:
                self._samples += [Sample(image, None, UNNAMED_STEM) for image in expand_sources([source])]
            else:
                for file in _list_files(path, output_directory):
                    label = "/".join(Path(os.path.abspath(file)).parts[depth:-1])
                    self._samples.append(Sample(file, file, Path(file).stem, label))
        if not self._samples:
            raise DatasetError("the sources contain no drawings apart from previous results; give others")

    def estimate_length(self) -> int:
        return sum(estimate_drawing_count(str(sample.path)) if sample.is_vecld else 1 for sample in self._samples)

    def __iter__(self) -> Iterator[Sample]:
        for sample in self._samples:
            yield from _expand_vecld(sample) if sample.is_vecld else [sample]


def _list_files(source: str, output_directory: OutputDirectory | None) -> list[str]:
    """Skip this output directory's results. Of another run's NAME.mat, .svg and .png, keep the most precise."""
    paths = list(map(str, expand_sources(source, also=(".svg", ".svgz", ".mat"))))
    paths = [path for path in paths if not (output_directory and output_directory.is_previous_output(path))]
    path_set, get_manifest = set(paths), cache(Manifest)

    @cache
    def is_generated(path: str) -> bool:
        file = Path(os.path.abspath(path))
        return any(get_manifest(root).get_owner(file.relative_to(root).as_posix()) for root in file.parents)

    def is_duplicate(path: str) -> bool:
        stem, suffix = os.path.splitext(path)
        rank = _FORMATS_BY_PRECISION.index(suffix) if suffix in _FORMATS_BY_PRECISION else 0
        alternatives = path_set.intersection(stem + other for other in _FORMATS_BY_PRECISION[:rank])
        return any(map(is_generated, alternatives)) and is_generated(path)

    return [path for path in paths if not is_duplicate(path)]


def _expand_vecld(file: Sample) -> list[Sample]:
    """A file with several drawings, or with a name like beaches_vecLD.mat, is a class."""
    try:
        drawings = read_vecld(str(file.path))
    except UnreadableError as error:
        return [replace(file, content=error)]
    if len(drawings) == 1 and not _VECLD_SUFFIX.search(file.name):
        return [replace(file, content=drawings[0])]
    class_name = _sanitize_name(_VECLD_SUFFIX.sub("", file.name)) or "drawings"
    label = Path(file.label, class_name).as_posix()
    return [
        Sample(drawing, file.path, _get_safe_stem(drawing.name) or f"{class_name}-{number}", label, number)
        for number, drawing in enumerate(drawings, 1)
    ]


def _get_directory_parts(path: str) -> tuple[str, ...]:
    """Return the parts of a directory, of a file's parent, or of a glob before its first wildcard."""
    parts = Path(os.path.abspath(path)).parts
    if os.path.exists(path):
        return parts if os.path.isdir(path) else parts[:-1]
    prefix = tuple(takewhile(lambda part: not re.search(r"[*?[]", part), parts))
    return prefix if len(prefix) < len(parts) else ()


def _get_safe_stem(stored_path: str) -> str:
    return _sanitize_name(PureWindowsPath(stored_path).stem)


def _sanitize_name(name: str) -> str:
    """Make an untrusted `name` safe to use as one path component on any system."""
    return re.sub(r"[^\w .,+()-]+", "-", name).strip(". ")
