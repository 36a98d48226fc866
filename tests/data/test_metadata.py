import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from seewhy.data.metadata import strip_metadata

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
TRAILER = b"\0\0\0\x18ftypmp42 SECRET video \xff\xd9"


def encode_image(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def decode_pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGBA"))


def create_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def create_chunk(chunk_type, payload):
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_blocks": 1}),
        ("RGB", {"keep_rgb": True}),  # has an Adobe segment
        ("RGB", {"icc_profile": PROFILE}),
        ("L", {}),
        ("CMYK", {}),
    ],
)
def test_jpeg_is_restored_to_its_bytes_without_metadata(mode, options):
    clean = encode_image(IMAGE.convert(mode), "JPEG", **options)
    thumbnail = encode_image(IMAGE.resize((8, 8)), "JPEG", comment="SECRET")
    payloads = [
        (0xE0, b"JFXX\0\x10" + thumbnail),
        (0xE1, b"Exif\0\0" + thumbnail),
        (0xE1, b"http://ns.adobe.com/xap/1.0/\0SECRET"),
        (0xE2, b"MPF\0SECRET"),
        (0xEB, b"JP SECRET provenance"),
        (0xED, b"Photoshop 3.0\0SECRET"),
        (0xEE, b"SECRET"),
        (0xFE, b"SECRET comment"),
    ]
    segments, last_scan = b"".join(create_segment(*pair) for pair in payloads), clean.rindex(b"\xff\xda")
    pieces = [clean[:2], clean[2:last_scan], clean[last_scan:-2], clean[-2:] + thumbnail + TRAILER]
    assert strip_metadata((segments + b"\xff").join(pieces)) == clean  # 0xFF may pad any marker


def test_jfif_thumbnail_is_removed():
    clean = encode_image(IMAGE, "JPEG")
    content = clean[:2] + create_segment(0xE0, clean[6:18] + b"\2\1SECRET") + clean[20:]
    assert np.array_equal(decode_pixels(content), decode_pixels(clean))
    assert strip_metadata(content) == clean


@pytest.mark.parametrize("format", ["MPO", "PNG"])
def test_later_frames_are_removed(format):
    content = encode_image(IMAGE, format, save_all=True, append_images=[IMAGE.rotate(180)])
    stripped = strip_metadata(content)
    assert np.array_equal(decode_pixels(stripped), decode_pixels(content))
    assert len(stripped) < 0.55 * len(content)


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"icc_profile": PROFILE}), ("L", {}), ("P", {"transparency": 3}), ("RGBA", {})]
)
def test_png_is_restored_to_its_bytes_without_metadata(mode, options):
    clean = encode_image(IMAGE.convert(mode), "PNG", **options)
    chunks = b"".join(create_chunk(name, b"SECRET") for name in b"eXIf tEXt zTXt iTXt tIME caBX prVt".split())
    assert strip_metadata(chunks.join([clean[:33], clean[33:-12], clean[-12:] + TRAILER])) == clean


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_truncated_file_is_not_stripped(format):
    content = encode_image(IMAGE.resize((8, 8)), format)
    assert {strip_metadata(content[:length]) for length in range(len(content) - 4)} == {None}


def test_jpeg_that_runs_into_second_image_is_not_stripped():
    content = encode_image(IMAGE, "JPEG")
    assert strip_metadata(content[:-2] + content) is None


def test_other_format_is_not_stripped():
    assert strip_metadata(encode_image(IMAGE, "WEBP")) is None
