"""Drawing maps and boxes over images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from seewhy.data.encoding import to_pil_image
from seewhy.localization.boxes import Box

# RGBA, from a map's minimum to its maximum. Lightness increases, so the palette is also readable in grayscale.
_COLOR_STOPS = np.array(
    [(10, 10, 45, 110), (95, 20, 130, 110), (220, 50, 60, 140), (250, 145, 20, 170), (255, 250, 130, 195)]
)
PALETTE = np.stack([np.interp(np.linspace(0, 4, 256), range(5), stops) for stops in _COLOR_STOPS.T], axis=1)
_BOX_COLOR = (80, 255, 170)


def draw_overlay(
    pixels: np.ndarray, values: np.ndarray, boxes: Sequence[Box] = (), *, floor: float | None = None
) -> Image.Image:
    """Return (H, W, 3) `pixels` under the (h, w) map `values`, which spans the full image, and xyxy `boxes`.

    Values up to `floor`, by default the map's median, are dimmed equally, and the maximum is brightest.
    """
    image = to_pil_image(pixels)
    floor = float(np.median(values)) if floor is None else floor
    value_range = values.max() - floor
    is_constant = value_range <= 1e-6 * np.abs(values).max()
    normalized = np.zeros_like(values) if is_constant else ((values - floor) / value_range).clip(0, 1)
    heatmap = to_pil_image(normalized * 255).resize(image.size, Image.Resampling.BILINEAR)
    heatmap.putpalette(PALETTE.round().astype(np.uint8).tobytes(), "RGBA")
    heatmap = heatmap.convert("RGBA")
    image.paste(heatmap, mask=heatmap)
    line_width = max(max(image.size) // 150, 1)
    for x0, y0, x1, y1 in boxes:
        ImageDraw.Draw(image).rectangle((x0, y0, x1 - 1, y1 - 1), outline=_BOX_COLOR, width=line_width)
    return image
