import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, strategies as st
from PIL import Image, ImageOps

from seewhy.data.images import compute_content_digest, get_source_id, get_source_path, measure_value_range, read_image
from seewhy.data.intensity import ValueRange, fit_intensity_range, rescale_samples
from seewhy.errors import UnreadableError
from seewhy.schemas import IntensityRange


@pytest.fixture
def scene():
    """A smooth image that every rotation and reflection changes."""
    y, x = np.mgrid[:60, :90]
    return np.stack([x * 2.8, y * 4.2, (x + y) * 1.5], axis=-1).astype(np.uint8)


def compute_mae(pixels, expected):
    return np.abs(pixels.astype(float) - expected).mean()


def save_image(pixels, path, **options):
    """Save without registering the HEIF plugin, so that the tests show that seewhy does not need it."""
    image = Image.fromarray(pixels)
    if path.suffix.lower() == ".heic":
        pillow_heif.from_pillow(image).save(path, **options)
    else:
        image.save(path, **options)
    return path


def read_path_and_bytes(path, size=None):
    """Return the image at `path`, after asserting that its bytes give the same result."""
    content = path.read_bytes()
    expected, actual = read_image(path, size), read_image(content, size)
    np.testing.assert_array_equal(actual.pixels, expected.pixels, strict=True)
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert measure_value_range(content) == measure_value_range(path)
    assert compute_content_digest(content) == compute_content_digest(path)
    return expected


def get_error_message(path, function=read_image):
    """Return the error for `path`, after asserting that its bytes give the same one."""
    with pytest.raises(UnreadableError) as path_error:
        function(path)
    with pytest.raises(UnreadableError) as bytes_error:
        function(path.read_bytes())
    assert str(bytes_error.value) == str(path_error.value)
    return str(path_error.value)


@pytest.mark.parametrize("suffix", ["jpg", "JPEG", "png", "webp", "TIF", "bmp", "gif", "avif", "HEIC", "ppm"])
def test_every_format_decodes(tmp_path, scene, suffix):
    decoded = read_path_and_bytes(save_image(scene, tmp_path / f"a.{suffix}"))
    assert (decoded.width, decoded.height) == (90, 60)
    assert compute_mae(decoded.pixels, scene) < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_agrees_with_pillow(tmp_path, scene, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save_image(scene, tmp_path / f"a.{suffix}", exif=exif.tobytes())
    with (pillow_heif.HeifImageFile if suffix == "heic" else Image.open)(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    decoded = read_path_and_bytes(path, (20, 32))
    assert (decoded.width, decoded.height) == upright.size == ((60, 90) if orientation > 4 else (90, 60))
    assert compute_mae(decoded.pixels, np.asarray(upright.resize((32, 20)))) < 1.5


def test_reduced_jpeg_decoding_preserves_size_and_content(tmp_path, scene):
    large = Image.fromarray(scene).resize((1203, 805))
    large.save(tmp_path / "a.jpg", quality=95)
    decoded = read_path_and_bytes(tmp_path / "a.jpg", (64, 64))
    assert (decoded.width, decoded.height) == (1203, 805)
    assert compute_mae(decoded.pixels, np.asarray(large.resize((64, 64)))) < 1


def test_wide_image_is_not_cropped():
    strip = np.zeros((20, 2000, 3), np.uint8)
    strip[:, :70, 0] = strip[:, -70:, 2] = 255
    pixels = read_image(strip, (32, 32)).pixels
    assert pixels[:, 0, 0].min() > 200
    assert pixels[:, -1, 2].min() > 200


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tif"), ("RGBA", "png"), ("P", "png")])
def test_color_modes_convert_to_rgb(tmp_path, scene, mode, suffix):
    Image.fromarray(scene).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}")
    assert compute_mae(read_path_and_bytes(tmp_path / f"a.{suffix}").pixels, scene) < 4


@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
def test_transparency_is_composited_on_contrasting_background(foreground, background):
    drawing = np.random.default_rng(0).integers(0, 256, (10, 10, 4), dtype=np.uint8)
    drawing[..., 3] = 0
    drawing[4] = (foreground, foreground, foreground, 255)
    expected = np.full((10, 10, 3), background)
    expected[4] = foreground
    assert (read_image(drawing).pixels == expected).all()


def write_high_depth(path, samples):
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(samples))
    elif path.stem == "planar":
        tifffile.imwrite(path, np.moveaxis(samples, -1, 0), photometric="rgb", planarconfig="separate")
    else:
        tifffile.imwrite(path, samples, compression="lzw" if path.stem == "lzw" else None, byteorder=">")
    return path


@pytest.mark.parametrize("name", ["a.png", "a.tif", "lzw.tif", "planar.tif", "gray.png", "gray.tif"])
@pytest.mark.parametrize("white", [65535, 4095, 1023])
def test_high_depth_image_matches_8_bit_version(tmp_path, scene, name, white):
    if name.startswith("gray"):
        scene = scene[..., 0]
    path = write_high_depth(tmp_path / name, (scene * (white / 255)).round().astype(np.uint16))
    assert compute_mae(read_path_and_bytes(path).pixels, read_image(scene).pixels) < 0.2
    assert compute_mae(read_path_and_bytes(path, (16, 16)).pixels, read_image(scene, (16, 16)).pixels) < 0.6


def test_dark_image_converted_to_16_bits_stays_dark(scene):
    dark = scene // 20
    assert compute_mae(read_image(dark.astype(np.uint16) * 257).pixels, dark) < 0.01


@pytest.mark.parametrize("white", [np.uint16(65535), np.float64(1)])
def test_high_depth_image_is_oriented(tmp_path, scene, white):
    samples = scene * (white / 255 if white == 1 else white // 255)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert compute_mae(read_path_and_bytes(tmp_path / "a.tif").pixels, np.rot90(scene, -1)) < 0.01


def test_float_array_range_is_1_or_255(scene):
    assert compute_mae(read_image(scene / 255).pixels, scene) < 0.01
    assert compute_mae(read_image(scene.astype(np.float32)).pixels, scene) < 0.01
    assert compute_mae(read_image(scene.astype(np.int64) // 10).pixels, scene // 10) < 0.01


def test_shared_intensity_range_preserves_relative_brightness():
    rng = np.random.default_rng(0)
    dim, bright = (rng.integers(offset, offset + 100, (40, 40), dtype=np.uint16) for offset in (400, 3000))
    dim[3:5, 3:6] = 65535  # hot pixels
    intensity_range = fit_intensity_range(map(measure_value_range, (dim, bright)))
    assert intensity_range == IntensityRange(0, 4095)
    assert np.median(read_image(dim, intensity_range=intensity_range).pixels) == pytest.approx(450 / 4095 * 255, abs=2)
    assert np.median(read_image(bright, intensity_range=intensity_range).pixels) == pytest.approx(
        3050 / 4095 * 255, abs=2
    )


@given(st.integers(-30000, 60000), st.integers(4, 30000))
def test_fitted_range_avoids_clipping_and_preserves_contrast(low, width):
    samples = np.repeat(np.array([[low, low + width]], np.int32), 2, axis=1)[..., None]
    darkest, *_, brightest = rescale_samples(samples, fit_intensity_range([ValueRange.from_samples(samples)])).ravel()
    assert 0 <= darkest < brightest <= 255.001
    assert brightest - darkest > 30


def test_image_far_outside_intensity_range_raises(scene):
    with pytest.raises(UnreadableError, match="0 to 4095"):
        read_image(scene.astype(np.uint16) * 257, intensity_range=IntensityRange(0, 4095))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif", "avif", "heic"])
def test_truncated_file_raises(tmp_path, create_color_image, suffix):
    path = save_image(create_color_image("red", np.random.default_rng(0), (200, 200)), tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert "damaged" in get_error_message(path, lambda source: read_image(source, (32, 32)))


@pytest.mark.parametrize(("content", "message"), [(b"", "empty"), (b"<html>", "not an image")])
def test_invalid_file_raises_with_cause(tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    assert message in get_error_message(tmp_path / "a.jpg")


def test_missing_file_raises(tmp_path):
    with pytest.raises(UnreadableError, match="no such"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("source_type", [bytes, bytearray, memoryview, io.BytesIO])
def test_every_function_accepts_encoded_image(tmp_path, scene, source_type):
    path = write_high_depth(tmp_path / "a.png", scene.astype(np.uint16) * 16)
    content = path.read_bytes()
    assert np.array_equal(read_image(source_type(content)).pixels, read_image(path).pixels)
    assert measure_value_range(source_type(content)).nominal_white == 4095
    assert compute_content_digest(source_type(content)) == compute_content_digest(path)
    assert get_source_id(source_type(content)) == content
    assert get_source_path(source_type(content)) is None


def write_header(path, width, height):
    """Write a tiny image whose header declares another size."""
    Image.new("L", (17, 19)).save(path)
    content = path.read_bytes()
    if path.suffix == ".png":
        header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
        content = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    elif path.suffix == ".jpg":
        content = content.replace(struct.pack(">HH", 19, 17), struct.pack(">HH", height, width), 1)
    elif path.suffix == ".tif":
        for tag, size, declared_size in ((256, 17, width), (257, 19, height)):
            content = content.replace(*(struct.pack("<HHII", tag, 4, 1, n) for n in (size, declared_size)))
    else:
        size_format = "<HH" if path.suffix == ".gif" else "<II"
        content = content.replace(struct.pack(size_format, 17, 19), struct.pack(size_format, width, height), 1)
    path.write_bytes(content)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "gif"])
@pytest.mark.parametrize("size", [16_000, 60_000])
def test_image_above_pixel_limit_raises_from_header(tmp_path, suffix, size):
    path = write_header(tmp_path / f"a.{suffix}", size, size)
    assert "250 megapixels" in get_error_message(path, measure_value_range)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif"])
def test_200_megapixel_header_is_accepted(tmp_path, suffix):
    assert measure_value_range(write_header(tmp_path / f"a.{suffix}", 16320, 12240)) is None


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_decodes(tmp_path):
    image = Image.new("L", (16320, 12240))
    image.paste(255, (0, 0, 8160, 12240))
    exif = Image.Exif()
    exif[274] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    decoded = read_image(tmp_path / "a.jpg", (8, 6))
    assert (decoded.width, decoded.height) == (12240, 16320)
    assert (decoded.pixels[0].min(), decoded.pixels[-1].max()) == (255, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *((suffix, "RGB") for suffix in ("jpg", "png", "tif", "bmp", "gif", "ppm", "heic", "avif")),
        *(("tif", mode) for mode in ("1", "L", "RGBA", "I;16", "F")),
    ],
)
def test_pillow_pixel_limit_does_not_affect_result(tmp_path, scene, monkeypatch, suffix, mode):
    """Lowering Pillow's limit makes a small file take the code path of a large one."""
    exif = Image.Exif()
    exif[274] = 6
    pixels = np.asarray(Image.fromarray(scene).convert("L" if mode == "I;16" else mode).convert(mode))
    path = save_image(pixels, tmp_path / f"a.{suffix}", exif=exif.tobytes())
    expected = read_image(path, (20, 16))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    actual = read_path_and_bytes(path, (20, 16))
    assert (actual.width, actual.height) == (expected.width, expected.height)
    np.testing.assert_allclose(actual.pixels, expected.pixels, atol=1e-3)


def test_10_bit_avif_above_pillow_limit_is_reduced_to_8_bits(scene, monkeypatch):
    content = bytes(imagecodecs.avif_encode(scene.astype(np.uint16) * 4, bitspersample=10))
    expected = read_image(content).pixels
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    np.testing.assert_allclose(read_image(content).pixels, expected, atol=1)


def test_reading_keeps_pillow_limit_and_does_not_import_heif(tmp_path, scene):
    code = """
import sys
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from seewhy.data.images import read_image
read_image(sys.argv[1])
print(Image.MAX_IMAGE_PIXELS == limit, "pillow_heif" in sys.modules)"""
    path = save_image(scene, tmp_path / "a.avif")
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).split() == ["True", "False"]


def test_channels_first_array_raises():
    with pytest.raises(UnreadableError, match="channels last"):
        read_image(np.zeros((3, 20, 20)))


def test_digest_depends_on_content(scene):
    changed = scene.copy()
    changed[5, 5, 0] ^= 1
    assert (
        compute_content_digest(scene)
        == compute_content_digest(Image.fromarray(scene))
        != compute_content_digest(changed)
    )
    twelve_bit = scene.astype(np.uint16) * 16
    assert compute_content_digest(twelve_bit) != compute_content_digest(twelve_bit * 4)


@pytest.mark.parametrize("gray", [False, True])
def test_float64_tiff_decodes(tmp_path, scene, gray):
    scene = scene[..., 0] if gray else scene
    tifffile.imwrite(tmp_path / "a.tif", scene / 255, photometric=None if gray else "rgb")
    assert compute_mae(read_path_and_bytes(tmp_path / "a.tif").pixels, read_image(scene).pixels) < 0.01


def test_16_bit_miniswhite_tiff_is_inverted(tmp_path, scene):
    tifffile.imwrite(tmp_path / "a.tif", ~(scene[..., 0].astype(np.uint16) * 257), photometric="miniswhite")
    assert compute_mae(read_path_and_bytes(tmp_path / "a.tif").pixels, scene[..., :1]) < 0.01
