"""Thumbnails: a fast JPEG while the model runs, and a WebP within the page's size budget afterwards."""

import io
from base64 import b64encode
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from seewhy.data.encoding import encode_jpeg, to_pil_image
from seewhy.localization import Objects
from seewhy.localization.resizing import normalize_map

_MAX_SIZE, _MIN_SIZE, _MAP_SIZE = 384, 24, 28  # of the longer edge
_MAX_BOXES = 12
_WEBP_QUALITY, _WEBP_BYTES_PER_PIXEL = 68, 0.17  # typical of a photograph at this quality


class Thumbnail(NamedTuple):
    """An image as the model received it, with its overlays."""

    jpeg: bytes  # at the aspect ratio of the model's input
    score_map: np.ndarray | None = None  # (h, w) uint8
    boxes: tuple[tuple[int, int, int, int], ...] = ()  # xyxy in the upright original


def create_thumbnail(pixels: np.ndarray, objects: Objects | None = None) -> Thumbnail:
    """Encode the (H, W, 3) `pixels` of a model's input. Unlike the source file, they carry no metadata."""
    image = to_pil_image(pixels)
    image.thumbnail((2 * _MAX_SIZE, 2 * _MAX_SIZE))
    jpeg = encode_jpeg(image, quality=90)
    if objects is None:
        return Thumbnail(jpeg)
    score_map = to_pil_image(normalize_map(objects.map) * 255)
    score_map.thumbnail((_MAP_SIZE, _MAP_SIZE), Image.Resampling.BILINEAR)
    return Thumbnail(jpeg, np.asarray(score_map), objects.boxes[:_MAX_BOXES])


def serialize_thumbnail(thumbnail: Thumbnail, size: tuple[int, int], budget: int) -> dict[str, Any]:
    """Return `thumbnail` at the aspect ratio of (width, height) `size`, in about `budget` bytes of JSON at most."""
    jpeg, score_map, boxes = thumbnail
    overlays: dict[str, Any] = {}
    if score_map is not None:
        overlays = {"map": b64encode(score_map.tobytes()).decode(), "mapWidth": score_map.shape[1], "boxes": boxes}
    max_bytes = (budget - len(str(overlays))) * 3 // 4  # Base64 adds a third
    image, aspect = Image.open(io.BytesIO(jpeg)), np.array(size) / max(size)
    estimated_length = np.sqrt(max(max_bytes, 1) / _WEBP_BYTES_PER_PIXEL / aspect.prod())
    length = min(_MAX_SIZE, max(size), 1.25 * max(image.size), estimated_length)
    while True:
        width, height = (max(round(length * fraction), 1) for fraction in aspect)
        image.resize((width, height)).save(buffer := io.BytesIO(), "WEBP", quality=_WEBP_QUALITY, method=1)
        if len(webp := buffer.getvalue()) <= max_bytes or length <= _MIN_SIZE:
            return overlays | {"webp": b64encode(webp).decode()}
        length *= 0.95 * np.sqrt(max(max_bytes / len(webp), 0.1))
