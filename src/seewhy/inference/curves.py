"""Plotting an image, its overlay, and its deletion and insertion curves in one row."""

import warnings
from contextlib import suppress

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from seewhy.data.encoding import to_pil_image
from seewhy.saliency import Curves

_DEFAULT_FONT = "DejaVu Sans"  # bundled with Matplotlib


def draw_curves(
    pixels: np.ndarray, overlay: Image.Image, deletion: Curves, insertion: Curves, title: str
) -> Image.Image:
    """Return the plot for the (H, W, 3) `pixels` of one image, with `title` above `overlay`."""
    figure = Figure(figsize=(14, 3.6), dpi=100, layout="constrained")
    panels = figure.subplots(1, 4)
    for axes, image, heading in ((panels[0], to_pil_image(pixels), "Image"), (panels[1], overlay.copy(), title)):
        image.thumbnail((600, 600))
        axes.imshow(image)
        # A class name with dollar signs is not a formula.
        axes.set_title(heading, parse_math=False, family=find_font_families(heading))
        axes.set_axis_off()
    for axes, curves, heading, action, color in (
        (panels[2], deletion, "Deletion: {:.3f} (lower is better)", "removed", "#c1272d"),
        (panels[3], insertion, "Insertion: {:.3f} (higher is better)", "restored", "#0b6e99"),
    ):
        fractions, probabilities = curves.fractions.numpy(), curves.curves[0].numpy()
        axes.plot(fractions, probabilities, color=color)
        axes.fill_between(fractions, probabilities, color=color, alpha=0.15)
        axes.set(title=heading.format(float(curves.areas[0])), xlim=(0, 1), ylim=(0, 1.02))
        axes.set(xlabel=f"Fraction of pixels {action}", ylabel="Probability of the class")
        axes.spines[["top", "right"]].set_visible(False)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the printed result has the full class name
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def find_font_families(text: str) -> list[str]:
    """Return the default font, and installed fonts for the characters of `text` that it lacks, such as Korean."""
    families, missing = [], set(map(ord, text))
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != _DEFAULT_FONT, font.name))
    for font in fonts:
        if missing and (font.style, font.weight) == ("normal", 400) and not font.name.startswith("Last Resort"):
            with suppress(OSError, RuntimeError):  # uninstalled since Matplotlib listed it
                if covered := missing.intersection(font_manager.get_font(font.fname).get_charmap()):
                    families.append(font.name)
                    missing -= covered
    return families or [_DEFAULT_FONT]
