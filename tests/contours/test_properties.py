import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

from seewhy import contours
from seewhy.contours import Drawing
from seewhy.errors import SeewhyError

DRAWING = Drawing.of([[(10, 50), (40, 50), (40, 10), (43, 6)], [(5, 5), (5, 25)]], (100, 60))
LAST_ANGLE = np.degrees(np.arctan2(3, 4))


def test_properties_match_hand_computed_values():
    assert_allclose(contours.lengths(DRAWING), [30, 40, 5, 20])
    assert_allclose(contours.contour_lengths(DRAWING), [75, 20])
    assert_allclose(contours.orientations(DRAWING), [0, 90, 90 - LAST_ANGLE, 270])
    assert_allclose(contours.orientations(DRAWING, clockwise=True), [0, 270, 270 + LAST_ANGLE, 90])
    assert_allclose(contours.curvatures(DRAWING), [90 / 30, LAST_ANGLE / 40, LAST_ANGLE / 5, 0])


def test_curvature_skips_zero_length_segment():
    drawing = Drawing.of([[(0, 0), (0, 10), (0, 10), (-20, 10)]], (50, 50))
    assert_allclose(contours.curvatures(drawing), [9, 0, 4.5])


def test_histograms_match_hand_computed_values():
    drawing = DRAWING + Drawing.of([[(20, 50), (20, 58)]], DRAWING.size)
    histograms = contours.histograms(drawing)
    assert_allclose(histograms["orientation"], [30, 0, 5, 0, 68, 0, 0, 0])
    assert_allclose(histograms["length"], [0, 0, 8, 20, 0, 0, 75, 0])
    assert_allclose(histograms["curvature"], [28, 40, 30, 5, 0, 0, 0, 0])
    assert histograms["junction_type"].tolist() == [1, 0, 0, 0, 0]
    assert histograms["junction_angle"].tolist() == [0, 0, 0, 0, 0, 0, 1, 0]
    assert contours.histograms(drawing, normalize=True, bins=2)["orientation"] == pytest.approx(
        np.array([30, 73]) * 10_000 / 103
    )


@pytest.mark.parametrize(
    ("lines", "pixel_count"),
    [
        ([], 0),
        ([[]], 0),
        ([[(5, 5)]], 1),
        ([[(5, 5), (5, 5), (5, 5)], [(5, 5), (5, 5)]], 1),
        ([[(3, 7), (22, 7)], []], 20),
        ([[(0, 0), (40, 0), (40, 30), (0, 30), (0, 0)]], 136),
        ([[(-1e6, 9), (1e6, 9)]], 40),
        ([[(-50, -50), (-20, -90)]], 0),
    ],
    ids=["blank", "empty", "dot", "zero length", "line", "border", "through", "outside"],
)
def test_degenerate_drawings_have_defined_results(lines, pixel_count):
    drawing = Drawing.of(lines, (40, 30))
    assert (contours.render(drawing) == 0).sum() == pixel_count
    assert contours.junctions(drawing) == []
    assert all(np.isfinite(values).all() for values in contours.histograms(drawing, normalize=True).values())
    assert sum((contours.render(half) == 0).sum() for half in contours.split_by_score(drawing)) == pixel_count
    middles, _ = contours.split_at_junctions(drawing)
    assert contours.lengths(middles).sum() == pytest.approx(contours.lengths(drawing).sum() / 2)
    assert_allclose(contours.lengths(contours.shift_contours(drawing)), contours.lengths(drawing))
    for name in contours.COLORINGS:
        assert (contours.render(*contours.colored(drawing, name)) < 255).any(axis=2).sum() >= pixel_count
    buffer = io.BytesIO()
    contours.write_vecld(buffer, contours.symmetry_scores(drawing))
    (loaded,) = contours.read_vecld(io.BytesIO(buffer.getvalue()))
    assert loaded.offsets.tolist() == drawing.offsets.tolist()


@pytest.mark.parametrize(
    ("lines", "size", "message"),
    [([[(0, np.nan), (1, 1)]], (9, 9), "NaN"), ([[(1, 2, 3)]], (9, 9), r"\(1, 3\)"), ([], (0, 9), r"\(0, 9\)")],
)
def test_drawing_rejects_invalid_contours_or_size(lines, size, message):
    with pytest.raises(SeewhyError, match=message):
        Drawing.of(lines, size)


def test_medial_axis_rejects_oversized_canvas():
    with pytest.raises(SeewhyError, match="1000000x1000000"):
        contours.medial_axis(Drawing.of([[(1, 1), (9, 9)]], (10**6, 10**6)))


def test_render_applies_orientation_colors_and_line_width():
    drawing = Drawing.of([[(5, 5), (30, 5)], [(30, 15), (5, 15)], [(35, 5), (35, 25)]], (40, 30))
    image = contours.render(*contours.colored(drawing, "orientation"))
    assert image[4, 10].tolist() == image[14, 10].tolist() == [255, 0, 0]
    assert image[10, 34, 0] == 0
    assert (contours.render(drawing, line_width=3)[:, 10] == 0).nonzero()[0].tolist() == [3, 4, 5, 13, 14, 15]
