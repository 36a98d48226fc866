"""Encoding pixels as image files."""

import io

import imagecodecs
import numpy as np
from PIL import Image


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Return (H, W) or (H, W, 3) `pixels` from 0 to 255 as an 8-bit image."""
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.round().clip(0, 255).astype("u1"))


def encode_png(image: Image.Image | np.ndarray) -> bytes:
    """Encode grayscale or RGB pixels. One fixed filter with RLE is faster than Pillow's search, and smaller."""
    png, pixels = imagecodecs.PNG, np.ascontiguousarray(image)
    return bytes(imagecodecs.png_encode(pixels, level=1, filter=png.FILTER.UP, strategy=png.STRATEGY.RLE))


def encode_jpeg(image: Image.Image, quality: int = 95) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()
