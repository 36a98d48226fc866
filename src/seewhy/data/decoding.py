"""Opening image files, and converting every color mode to 8-bit RGB or to raw samples."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, JpegImagePlugin, TiffImagePlugin

from seewhy.errors import UnreadableError

MAX_PIXELS = 250_000_000
FORMAT_NAMES = "JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF, HEIC or PGM"
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".heic", ".heif", ".hif", ".pgm", ".ppm", ".pbm", ".pnm"}
)
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_FORMAT_MISMATCH_ERRORS = (SyntaxError, IndexError, TypeError, struct.error)  # as in `Image.open`
_JPEG_FRAME_MARKERS = set(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}


class RawImage(NamedTuple):
    """Samples that Pillow has no mode for."""

    samples: np.ndarray  # (H, W) or (H, W, C)
    orientation: int = 1  # EXIF; not yet applied


@contextmanager
def convert_decoder_errors() -> Iterator[None]:
    """Convert any exception of a decoder to an `UnreadableError` that names the cause."""
    try:
        yield
    except UnreadableError:
        raise
    except FileNotFoundError as error:
        raise UnreadableError("no such file; check the path") from error
    except PermissionError as error:
        raise UnreadableError("permission denied; make the file readable") from error
    except Image.DecompressionBombError as error:
        raise UnreadableError("it is too large for Pillow in this format; save it as PNG or JPEG") from error
    except Exception as error:  # decoders raise anything from SyntaxError to IndexError on damaged files
        detail = str(error).strip() or type(error).__name__
        raise UnreadableError(f"it is truncated or damaged ({detail}); copy or export it again") from error


def open_image(file: IO[bytes], path: str = "") -> Image.Image | RawImage:
    """Parse the header of the seekable `file`. With its `path`, Pillow can map or read it on demand.

    Pillow's plugins are called directly, because `Image.open` enforces `Image.MAX_IMAGE_PIXELS`. That limit is
    too low for a 200-megapixel phone photo, and can be changed only for the entire process.
    """
    if not (signature := file.read(16)):
        raise UnreadableError("the file is empty; copy or export it again")
    if signature.startswith(b"\xff\xd8") and (large_jpeg := _open_large_jpeg(file)):
        return large_jpeg
    is_tiff = signature.startswith(tuple(TiffImagePlugin.PREFIXES))
    if not (is_tiff and _is_large_tiff(file, signature)):
        for plugin in _iter_plugins(signature):
            file.seek(0)
            with suppress(*_FORMAT_MISMATCH_ERRORS):
                image = plugin(file, path)
                _check_pixel_count(*image.size)
                return image
    if is_tiff:
        return _read_tiff(file)
    raise UnreadableError(f"it is not an image, or is damaged; save it as {FORMAT_NAMES}")


def _iter_plugins(signature: bytes) -> Iterator[type[ImageFile.ImageFile]]:
    """Yield the constructors of the formats whose files may start with `signature`."""
    Image.preinit()
    for name in _PILLOW_FORMATS:
        if name not in Image.OPEN:
            Image.init()
        plugin, accepts_signature = Image.OPEN[name]
        if accepts_signature and accepts_signature(signature) is True:
            yield plugin  # type: ignore[misc]
    if signature[4:8] == b"ftyp":
        from pillow_heif import HeifImageFile

        yield HeifImageFile


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableError(
            f"it has more than {MAX_PIXELS // 10**6} megapixels; scale it down or split it into tiles"
        )


def _exceeds_pillow_limit(width: int, height: int) -> bool:
    return width * height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)


def _open_large_jpeg(file: IO[bytes]) -> Image.Image | None:
    """Open a JPEG above Pillow's limit, which its JPEG parser checks too. Return None for any other file.

    The parser is given a copy that declares 1 x 1 pixels. The decoder, which can reduce the size, gets the original.
    """
    file.seek(2)
    while len(segment := file.read(9)) == 9:
        marker, length, _, height, width = struct.unpack(">HHBHH", segment)
        if marker in _JPEG_FRAME_MARKERS:
            break
        if not 0xFFC0 <= marker < 0xFFFF:
            return None
        file.seek(length + 2 - len(segment), io.SEEK_CUR)
    else:
        return None
    _check_pixel_count(width, height)
    if not _exceeds_pillow_limit(width, height):
        return None
    size_offset = file.tell() - 4
    file.seek(0)
    header = file.read(size_offset) + struct.pack(">HH", 1, 1)
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(header + file.read()[4:]))
    image.fp, image._size = file, (width, height)  # the attribute that Pillow documents for plugins
    return image if image.size == (width, height) else None


def _is_large_tiff(file: IO[bytes], signature: bytes) -> bool:
    """Return whether Pillow's TIFF parser would object to the size, and `_read_tiff` supports the color mode."""
    with suppress(*_FORMAT_MISMATCH_ERRORS, KeyError):
        tags = TiffImagePlugin.ImageFileDirectory_v2(signature if b"+" in signature[2:4] else signature[:8])
        file.seek(tags.next)
        tags.load(file)
        size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        _check_pixel_count(*size)
        is_gray_or_rgb = tags.get(ExifTags.Base.PhotometricInterpretation) in (0, 1, 2)
        is_packed = tags.get(ExifTags.Base.BitsPerSample, (1,))[0] in (2, 4)
        return _exceeds_pillow_limit(*size) and is_gray_or_rgb and not is_packed
    return False


def _read_tiff(file: IO[bytes]) -> RawImage:
    """Decode a TIFF that Pillow does not open, such as one of float64."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        _check_pixel_count(page.imagewidth, page.imagelength)
        if page.samplesperpixel > 4:
            raise UnreadableError(f"it has {page.samplesperpixel} channels; save one or three of them")
        samples = np.moveaxis(page.asarray(), 0, -1) if page.axes.startswith("S") else page.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and samples.ndim == 2:
            samples = ~samples if samples.dtype.kind in "bu" else samples
        return RawImage(samples, int(page.tags.valueof(ExifTags.Base.Orientation, 1)))


def load_pixels(image: Image.Image) -> Image.Image:
    """Decode an 8-bit image, and return it with its metadata."""
    file = getattr(image, "fp", None)
    # Pillow's AVIF decoder fails above half of Pillow's limit, at 45 megapixels.
    if image.format != "AVIF" or file is None or not _exceeds_pillow_limit(2 * image.width, image.height):
        image.load()
        return image
    import imagecodecs

    file.seek(0)
    samples = imagecodecs.avif_decode(content := file.read(), index=0)
    samples >>= imagecodecs.avif_info(content, index=0)["bitspersample"] - 8
    decoded = Image.fromarray(samples.astype(np.uint8, copy=False))
    decoded.info = image.info
    return decoded


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is not yet applied. Pillow applies and clears it when it loads a TIFF."""
    with suppress(Exception):  # damaged metadata raises any type, and must not make the image unreadable
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def read_high_depth_samples(image: Image.Image) -> np.ndarray | None:
    """Return the (H, W, C) samples of an image with more than 8 bits per channel, and None for any other."""
    tags = image.getexif() if image.format == "TIFF" else Image.Exif()
    if image.mode.startswith("I") or image.mode == "F":
        samples = np.asarray(image)[..., None]
        is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # Pillow inverts only 8 bits
        return ~samples if is_inverted and samples.dtype.kind == "u" else samples
    # `tile` is empty once Pillow has loaded the pixels.
    if not (isinstance(image, ImageFile.ImageFile) and image.mode in ("RGB", "RGBA") and image.tile and image.fp):
        return None
    is_16_bit_png = image.format == "PNG" and ";16" in str(image.tile[0].args)
    if not is_16_bit_png and tags.get(ExifTags.Base.BitsPerSample, (8,))[0] != 16:
        return None
    import imagecodecs  # Pillow keeps only the top 8 bits of color, which leaves 12-bit data nearly black

    image.fp.seek(0)
    samples = np.asarray((imagecodecs.png_decode if is_16_bit_png else imagecodecs.tiff_decode)(image.fp.read()))
    return np.moveaxis(samples, 0, -1) if tags.get(ExifTags.Base.PlanarConfiguration) == 2 else samples


def to_rgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit image in mode L or RGB, as a viewer displays it."""
    if image.has_transparency_data:
        return _composite_on_background(image.convert("RGBA"))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # without a valid profile, fall back to Pillow's formula
            return ImageCms.applyTransform(image, _build_cmyk_transform(profile)) or image
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


@cache
def _build_cmyk_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on white, or on black if its content is white and would be invisible."""
    for color in ("white", "black"):
        composite = Image.new("RGB", image.size, color)
        composite.paste(image, mask=image)
        if np.min(composite.getextrema()) < 240:
            break
    return composite
