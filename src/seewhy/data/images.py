"""Reading a path, an encoded image, a PIL image or an array as upright pixels of a requested size."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import numpy as np
from PIL import Image

from seewhy.data import decoding
from seewhy.data.decoding import RawImage
from seewhy.data.intensity import ValueRange, rescale_samples, resolve_intensity_range
from seewhy.errors import DatasetError, UnreadableError
from seewhy.schemas import IntensityRange, Preprocessing

type Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray

INTERPOLATIONS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
# By EXIF orientation. `ImageOps.exif_transpose` needs the metadata, which resized planes do not have.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A JPEG is decoded at a reduced size, but at no less than this multiple of the requested size.
_DRAFT_MARGIN = 1.25


@dataclass(frozen=True)
class DecodedImage:
    """Upright RGB pixels, and the size of the upright original."""

    pixels: np.ndarray  # (H, W, 3) from 0 to 255; uint8, or float32 for an image of more than 8 bits
    width: int
    height: int


def read_image(
    source: Source,
    size: tuple[int, int] | None = None,
    *,
    intensity_range: IntensityRange | None = None,
    interpolation: str = "bicubic",
) -> DecodedImage:
    """Return the full image, resized to `size` (height, width) if given. Raises `UnreadableError`."""
    resampling = INTERPOLATIONS[interpolation]
    with _open_source(source) as image:
        if isinstance(image, Image.Image):
            if (samples := decoding.read_high_depth_samples(image)) is None:
                # `draft` works in place, so it must not be called on the caller's image.
                return _read_8_bit(image, size, resampling, use_draft=image is not source)
            image = RawImage(samples, decoding.get_orientation(image))
        return _read_high_depth(image, size, resampling, intensity_range)


def read_model_input(source: Source, preprocessing: Preprocessing) -> DecodedImage:
    """Return the image at the model's input size, not yet normalized."""
    size, intensity_range = preprocessing.size, preprocessing.intensity_range
    return read_image(source, size, intensity_range=intensity_range, interpolation=preprocessing.interpolation)


def get_source_path(source: Source) -> str | None:
    """Return the path as the caller gave it, or None for any other source."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def get_source_id(source: Source) -> bytes:
    """Return what identifies a source: a file's resolved path, encoded bytes, or the pixels in memory."""
    if (path := get_source_path(source)) is not None:
        return os.fsencode(Path(path).resolve())
    source = materialize_source(source)
    return source if isinstance(source, bytes) else np.asarray(source).tobytes()


def measure_value_range(source: Source) -> ValueRange | None:
    """Return the range of an image of more than 8 bits. For other files, parse only the header and return None."""
    with _open_source(source) as image:
        samples = image.samples if isinstance(image, RawImage) else decoding.read_high_depth_samples(image)
        return None if samples is None else ValueRange.from_samples(_split_alpha(samples)[0])


def compute_content_digest(source: Source) -> bytes:
    """Return a 16-byte digest of the encoded file, or of the pixels of an image in memory."""
    source = materialize_source(source)
    if not isinstance(source, str | os.PathLike | bytes):
        pixels, value_range = read_image(source).pixels, measure_value_range(source)
        return hashlib.sha256(repr((pixels.shape, value_range)).encode() + pixels.tobytes()).digest()[:16]
    # The header is parsed first, so that a file above the pixel limit is refused before it is read.
    with _open_source(source), _open_file(source) as file:
        return hashlib.file_digest(file, "sha256").digest()[:16]


def is_file_object(source: object) -> bool:
    return hasattr(source, "read") and not isinstance(source, os.PathLike)


def read_file_object(file: IO[bytes], size: int | None = None) -> bytes:
    """Read from the current position of `file`. With a `size` of 0, only check that it is readable and binary."""
    try:
        if isinstance(file.read(0), bytes | bytearray):
            return bytes(file.read() if size is None else file.read(size))
    except (OSError, ValueError) as error:
        raise DatasetError(f"cannot read {file!r} ({error}); pass a file that is open in mode 'rb'") from error
    raise DatasetError(f"{file!r} is not a binary file; open it in mode 'rb', or pass its path")


def materialize_source(source: Source) -> Source:
    """Return an encoded image as `bytes`, and any other source unchanged. A file object is read, not closed."""
    if isinstance(source, bytearray) or (isinstance(source, memoryview) and source.ndim == 1):
        return bytes(source)
    return read_file_object(cast(IO[bytes], source)) if is_file_object(source) else source


def _open_file(source: str | os.PathLike[str] | bytes) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


@contextmanager
def _open_source(source: Source) -> Iterator[Image.Image | RawImage]:
    """Yield a PIL image, or (H, W, C) samples of more than 8 bits."""
    source = materialize_source(source)
    with decoding.convert_decoder_errors():
        if isinstance(source, str | os.PathLike | bytes):
            with _open_file(source) as file:
                image = decoding.open_image(file, get_source_path(source) or "")
                yield _convert_array(*image) if isinstance(image, RawImage) else image
        else:
            yield source if isinstance(source, Image.Image) else _convert_array(np.asarray(source))


def _convert_array(array: np.ndarray, orientation: int = 1) -> Image.Image | RawImage:
    samples = array[..., None] if array.ndim == 2 else array
    if samples.ndim != 3 or samples.shape[2] > 4 or samples.size == 0 or samples.dtype.kind not in "buif":
        raise UnreadableError(
            f"an array of shape {array.shape} and type {array.dtype} is not an image; "
            "pass numbers of shape (H, W) or (H, W, 3), with the channels last"
        )
    if samples.dtype not in (np.uint8, np.bool_):
        return RawImage(samples, orientation)
    return _apply_orientation(Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples), orientation)


def _read_8_bit(
    image: Image.Image, size: tuple[int, int] | None, resampling: Image.Resampling, *, use_draft: bool
) -> DecodedImage:
    header_size, draft = image.size, None
    if size is not None and use_draft:
        min_size = round(max(size) * _DRAFT_MARGIN)
        draft = image.draft(None, (min_size, min_size))
    image = decoding.load_pixels(image)
    orientation = decoding.get_orientation(image)
    width, height = _orient_size(header_size if draft else image.size, orientation)
    image = decoding.to_rgb(image)
    if size is not None:
        box = draft[1] if draft else None
        image = image.resize(_orient_size(size[::-1], orientation), resampling, box, reducing_gap=3)
    return DecodedImage(np.asarray(_apply_orientation(image, orientation).convert("RGB")), width, height)


def _read_high_depth(
    image: RawImage, size: tuple[int, int] | None, resampling: Image.Resampling, intensity_range: IntensityRange | None
) -> DecodedImage:
    colors, opacity = _split_alpha(image.samples)
    intensity_range = resolve_intensity_range(ValueRange.from_samples(colors), intensity_range)
    planes = []
    for channel in np.moveaxis(colors, -1, 0):
        # The bounds only limit hot pixels: an image brighter than any training image keeps its brightness.
        values = rescale_samples(channel, intensity_range).clip(-255, 4 * 255)
        plane = Image.fromarray(values if opacity is None else values * opacity + 255 * (1 - opacity))
        if size is not None:
            plane = plane.resize(_orient_size(size[::-1], image.orientation), resampling)
        planes.append(np.asarray(_apply_orientation(plane, image.orientation)))
    width, height = _orient_size((colors.shape[1], colors.shape[0]), image.orientation)
    return DecodedImage(np.stack(planes * (3 // len(planes)), axis=-1), width, height)


def _split_alpha(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return one or three finite color channels, and the (H, W) opacity from 0 to 1 if there is an alpha channel."""
    if samples.dtype.kind == "f" and not (is_finite := np.isfinite(samples)).all():
        samples = np.where(is_finite, samples, samples[is_finite].min() if is_finite.any() else 0)
    if samples.shape[2] in (1, 3):
        return samples, None
    alpha = samples[..., -1].astype(np.float32)
    return samples[..., :-1], alpha / alpha.max() if alpha.any() else alpha


def _orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Convert a stored size to the upright one, or the reverse."""
    return size[::-1] if 5 <= orientation <= 8 else size


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image
