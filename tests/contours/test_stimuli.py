import numpy as np
import pytest
from numpy.testing import assert_allclose

from seewhy import contours
from seewhy.contours import Drawing
from seewhy.contours.rendering import Raster


def render_mask(drawing):
    return contours.render(drawing) == 0


def test_split_at_junctions_separates_middles_from_ends():
    drawing = Drawing.of([[(10, 10), (130, 10)], [(50, 10), (50, 50)]], (140, 60))
    middles, ends = contours.split_at_junctions(drawing)
    assert_allclose(middles.segments, [(20, 10, 40, 10), (70, 10, 110, 10), (50, 20, 50, 40)])
    assert_allclose(contours.contour_lengths(ends), [10, 30, 20, 10, 10])
    assert [junction.kind for junction in contours.junctions(ends)] == ["T"]
    assert contours.junctions(middles) == []


@pytest.mark.parametrize("start", range(4))
def test_start_of_closed_contour_is_not_junction(start):
    corners = np.roll([(10, 10), (50, 10), (50, 50), (10, 50)], start, axis=0)
    drawing = Drawing.of([[*corners, corners[0]], [(30, 10), (30, 2)]], (60, 60))
    middles = render_mask(contours.split_at_junctions(drawing)[0])
    assert middles[49, 9:50].all()
    assert not middles[9:28].any()


@pytest.mark.parametrize("seed", range(6))
def test_splits_partition_drawing_into_equal_halves(make_random_drawing, seed):
    drawing = make_random_drawing(seed)
    higher, lower = map(render_mask, contours.split_by_score(drawing))
    assert ((higher ^ lower) == render_mask(drawing)).all()
    assert not (higher & lower).any()
    assert 0 <= lower.sum() - higher.sum() <= 1
    for half in contours.split_at_junctions(drawing):
        assert contours.lengths(half).sum() == pytest.approx(contours.lengths(drawing).sum() / 2)


def test_zero_length_interval_stays_on_its_contour():
    drawing = Drawing.of([[(2, 5), (9.5, 5)], [(20, 2), (20, 9)]], (30, 10))
    sections, _ = Raster.from_drawing(drawing).split_by_label(np.arange(17))
    assert (render_mask(sections) == render_mask(drawing)).all()


def test_split_by_score_separates_ribbon_from_wedge():
    ribbon = [[(10, 20), (110, 20)], [(10, 30), (110, 30)]]
    drawing = Drawing.of([[(290, 1), (190, 50), (290, 99)], *ribbon], (300, 100))
    higher, lower = map(render_mask, contours.split_by_score(drawing))
    assert higher[:, :150].sum() > 0.9 * higher.sum()
    assert lower[:, 150:].sum() > 0.9 * lower.sum()


def test_shift_contours_is_seeded_and_stays_on_canvas(make_random_drawing):
    drawing = make_random_drawing(1)
    shifted = contours.shift_contours(drawing, 3)
    assert_allclose(shifted.vectors, drawing.vectors)
    assert ((shifted.segments >= 1) & (shifted.segments <= drawing.size * 2)).all()
    assert len(np.unique(shifted.segments - drawing.segments, axis=0)) == drawing.num_contours
    assert (contours.shift_contours(drawing, 3).segments == shifted.segments).all()
    assert (contours.shift_contours(drawing, 4).segments != shifted.segments).any()
    assert np.abs(contours.shift_contours(drawing, max_shift=2).segments - drawing.segments).max() == 2


def test_score_channels_encode_scores():
    drawing = Drawing.of([[(1, 10), (100, 10)], [(1, 50), (100, 50)]], (100, 60))
    image = contours.score_channels(drawing)
    assert image[9, 50].tolist() == [0, 0, round(255 * (1 - (1 - 1 / 20) ** 10))]
    assert image[30, 50].tolist() == [255] * 3
