from itertools import combinations

import numpy as np
import pytest

from seewhy import contours
from seewhy.contours import Drawing
from seewhy.contours.junction_detection import find_intersections
from seewhy.errors import SeewhyError


@pytest.mark.parametrize("degrees", [0, 33, 90, 211])
@pytest.mark.parametrize(
    ("kind", "angles"),
    [("T", [60, 120, 180]), ("Y", [100, 120, 140]), ("arrow", [40, 50, 270]), ("X", [70, 110] * 2), ("star", [72] * 5)],
)
def test_junction_kind_and_angles_are_rotation_invariant(rotate_lines, make_rays, kind, angles, degrees):
    (junction,) = contours.junctions(rotate_lines(make_rays(np.cumsum(angles)), degrees))
    assert junction.kind == kind
    assert junction.position == pytest.approx((100.3, 100))
    assert sorted(junction.angles) == pytest.approx(sorted(angles))


def test_t_junction_on_oblique_line_has_true_angles(rotate_lines):
    (junction,) = contours.junctions(rotate_lines([[(-50, 0), (50, 0)], [(0, 0), (30, 30)]], 20))
    assert sorted(junction.angles) == pytest.approx([45, 135, 180])
    assert junction.segments == (0, 1)


@pytest.mark.parametrize(("gap", "kinds"), [(0.9, ["T"]), (1.1, []), (-1.9, ["T"]), (-2.1, ["X"])])
def test_junction_kind_depends_on_gap_or_overshoot(rotate_lines, gap, kinds):
    junctions = contours.junctions(rotate_lines([[(-50, 0), (50, 0)], [(0, gap), (0, 40)]]))
    assert [junction.kind for junction in junctions] == kinds


def test_corner_is_junction_only_with_third_ray(rotate_lines):
    assert contours.junctions(rotate_lines([[(-50, 0), (0, 0)], [(0, 0), (0, 50)]])) == []
    (junction,) = contours.junctions(rotate_lines([[(-50, 0), (0, 0), (0, 50)], [(0, 0), (50, 0)]]))
    assert (junction.kind, junction.segments) == ("T", (0, 1, 2))


def test_self_intersections_require_self_crossings(rotate_lines):
    drawing = rotate_lines([[(-40, -20), (40, 20), (40, -20), (-40, 20), (-40, -20)]])
    assert contours.junctions(drawing) == []
    assert [junction.kind for junction in contours.junctions(drawing, self_crossings=True)] == ["X"]


@pytest.mark.parametrize("seed", range(0, 16, 2))
def test_find_intersections_matches_brute_force(make_random_drawing, seed):
    drawing = make_random_drawing(seed)
    is_nonzero = contours.lengths(drawing) > 0
    segments, groups, vectors = (
        drawing.segments[is_nonzero],
        drawing.contour_ids[is_nonzero],
        drawing.vectors[is_nonzero],
    )
    expected = []
    for i, j in combinations(range(len(segments)), 2):
        matrix = np.column_stack([vectors[i], -vectors[j]])
        if groups[i] != groups[j] and np.linalg.det(matrix):
            fractions = np.linalg.solve(matrix, segments[j, :2] - segments[i, :2])
            margins = np.minimum(0.3, 1 / np.abs(vectors[[i, j]]).max(axis=1))
            if (np.abs(fractions - 0.5) <= 0.5 + margins).all():
                expected.append([i, j, *segments[i, :2] + fractions[0] * vectors[i]])
    assert expected
    np.testing.assert_allclose(np.hstack(find_intersections(segments, groups)), expected)


def test_hundreds_of_rays_form_one_star(rotate_lines, make_rays):
    (junction,) = contours.junctions(rotate_lines(make_rays(np.arange(0, 360, 1.8))))
    assert (junction.kind, len(junction.angles)) == ("star", 200)


def test_junctions_rejects_too_many_overlaps():
    with pytest.raises(SeewhyError, match="20,000,000"):
        contours.junctions(Drawing.of([[(1, 1), (9, 5)]] * 10_000, (10, 10)))
