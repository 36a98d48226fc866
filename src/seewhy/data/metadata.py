"""Removing the metadata of JPEG and PNG files, without decoding or re-encoding their pixels."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Within a scan, 0xFF is followed by a stuffed zero or a restart marker. More 0xFF may pad any marker.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _APP0, _APP2, _APP14 = 0xDA, 0xE0, 0xE2, 0xEE
_CODING_MARKERS = {*range(0xC0, 0xD0), *range(0xDA, 0xE0)} - {0xC8}  # frames, scans and their tables
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}  # application segments and comments

_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"\0\0\0\0IEND\xaeB`\x82"
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
_PNG_COLOR_CHUNKS = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"sBIT"}


def strip_metadata(content: bytes) -> bytes | None:
    """Return the JPEG or PNG file `content` with only its first image and that image's color information.

    The EXIF orientation is removed too, so the caller must apply it if it is not 1. The result is None for any
    other format, and for a malformed file, in which metadata cannot be told from pixels.
    """
    with suppress(ValueError, struct.error):
        if content.startswith(_JPEG_START):
            return b"".join([_JPEG_START, *_iter_jpeg_segments(content), _JPEG_END])
        if content.startswith(_PNG_START):
            return b"".join([_PNG_START, *_iter_png_chunks(content), _PNG_END])
    return None


def _iter_jpeg_segments(content: bytes) -> Iterator[bytes]:
    """Yield what decoding needs, up to the first end marker. Second images and videos are stored after that."""
    offset, is_in_scan = len(_JPEG_START), False
    while match := _JPEG_MARKER.search(content, offset):
        if is_in_scan:
            yield content[offset : match.start()]
        if match[0] == _JPEG_END:
            return
        marker, length = struct.unpack_from(">BH", content, match.start() + 1)
        if length < 2 or marker not in _CODING_MARKERS | _METADATA_MARKERS:
            break
        offset, is_in_scan = match.end() + length, marker == _START_OF_SCAN
        payload = _filter_jpeg_payload(marker, content[match.end() + 2 : offset])
        if payload is not None:
            yield match[0] + struct.pack(">H", len(payload) + 2) + payload
    raise ValueError(f"no valid JPEG segment after offset {offset}")


def _filter_jpeg_payload(marker: int, payload: bytes) -> bytes | None:
    if marker in _CODING_MARKERS or (marker == _APP2 and payload.startswith(b"ICC_PROFILE\0")):
        return payload
    # Decoders infer the color space from these two.
    if marker == _APP0 and payload.startswith(b"JFIF\0") and len(payload) >= 14:
        return payload[:12] + b"\0\0"  # a thumbnail of 0 x 0 pixels
    if marker == _APP14 and payload.startswith(b"Adobe"):
        return payload[:12]
    return None


def _iter_png_chunks(content: bytes) -> Iterator[bytes]:
    offset = len(_PNG_START)
    while True:
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        if chunk_type == b"IEND":
            return
        end = offset + length + 12  # with the length, the type and the checksum
        if chunk_type in _PNG_PIXEL_CHUNKS | _PNG_COLOR_CHUNKS:
            yield content[offset:end]
        elif not chunk_type[:1].islower():
            raise ValueError(f"unknown critical PNG chunk {chunk_type!r}")
        offset = end
