import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from seewhy import contours
from seewhy.errors import SeewhyError


def render_antialiased(drawing, width):
    """Draw with Pillow, as a reference that is independent of `contours.render`."""
    image = Image.new("L", (4 * drawing.size[0], 4 * drawing.size[1]), 255)
    for contour in drawing.contours:
        points = 4 * (np.vstack([contour[:1, :2], contour[:, 2:]]) - 0.5)
        ImageDraw.Draw(image).line(points.ravel().tolist(), 0, 4 * width, "curve")
    return np.asarray(image.reduce(4))


@pytest.mark.parametrize("width", [1, 3, 9])
@pytest.mark.parametrize(
    ("kind", "angles"), [("T", [0, 90, 180]), ("Y", [0, 120, 240]), ("arrow", [0, 55, 110]), ("X", [0, 50, 180, 230])]
)
def test_trace_recovers_drawn_junction(rotate_lines, make_rays, kind, angles, width):
    for degrees in (0, 31, 45):
        drawing = contours.trace(render_antialiased(rotate_lines(make_rays(angles), degrees), width))
        (junction,) = contours.junctions(drawing)
        assert (drawing.method, junction.kind, drawing.num_contours) == ("drawing", kind, len(angles))
        assert junction.position == pytest.approx((100.3, 100), abs=1.5)


def simulate_scan(image):
    illuminated = np.linspace(240, 150, image.shape[1]) * (0.3 + 0.7 * image / 255)
    noisy = illuminated[..., None] * (1, 0.95, 0.8) + np.random.default_rng(0).normal(0, 3, (*image.shape, 1))
    buffer = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=70)
    return Image.open(buffer)


@pytest.mark.parametrize(
    "convert_image",
    [
        lambda image: 255 - image,
        lambda image: image < 128,
        lambda image: image / 255,
        lambda image: image.astype(np.uint16) * 257,
        lambda image: np.dstack([image * 0 + 255, image * 0 + 255, image]),
        lambda image: np.dstack([image * 0 + 255] * 3 + [255 - image]),
        simulate_scan,
    ],
    ids=["white on black", "mask", "float", "16 bits", "yellow", "white on transparent", "scan"],
)
def test_trace_recovers_circle_from_any_encoding(rotate_lines, make_circle, convert_image):
    drawing = contours.trace(convert_image(render_antialiased(rotate_lines([make_circle(60)]), 3)))
    assert (drawing.method, drawing.num_contours) == ("drawing", 1)
    assert (drawing.segments[0, :2] == drawing.segments[-1, 2:]).all()
    assert np.hypot(*(drawing.segments[:, :2] - (100.3, 100)).T) == pytest.approx(60, abs=1.2)


def test_traced_lines_match_pixels_at_border():
    image = np.full((30, 40), 255, np.uint8)
    image[0, 5:30] = 0
    image[10:25, 39] = 170
    drawing = contours.trace(image)
    assert drawing.segments.tolist() == [[6, 1, 30, 1], [40, 11, 40, 25]]


def test_trace_outlines_filled_shape():
    image = np.zeros((100, 120), np.uint8)
    image[20:60, 30:90] = 255
    assert contours.contour_lengths(contours.trace(image)) == pytest.approx([196], abs=5)


@pytest.mark.parametrize("kind", ["auto", "photo"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9, 3), (20, 30)])
def test_blank_image_has_no_contours(shape, kind):
    drawing = contours.trace(np.full(shape, 200, np.uint8), kind=kind)
    assert (drawing.num_contours, drawing.size) == (0, (shape[1], shape[0]))


def test_trace_detects_photograph():
    drawing = contours.trace(data.camera()[::3, ::3])
    assert drawing.method == "photo"
    assert drawing.num_contours > 10


def test_large_photograph_keeps_coordinates_and_isoluminant_edges():
    photo = np.full((120, 2048, 3), (200, 60, 60), np.uint8)
    photo[:, 1500:] = (60, 200, 60)
    ((x1, y1, x2, y2),) = contours.trace(photo, kind="photo").segments
    assert (x1, x2) == pytest.approx((1500.5, 1500.5), abs=1.1)
    assert abs(y2 - y1) > 100


def test_trace_rejects_channels_first_array():
    with pytest.raises(SeewhyError, match=r"\(3, 20, 20\)"):
        contours.trace(np.zeros((3, 20, 20)))
