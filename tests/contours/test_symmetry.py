import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from seewhy import contours
from seewhy.contours.drawing import project_onto_segments
from seewhy.contours.skeleton import Chains, build_pixel_graph, thin_mask

ROTATIONS = pytest.mark.parametrize("degrees", [0, 17, 45, 110])
CENTER = (100.3, 100)


def compute_median_scores(drawing):
    scores = contours.symmetry_scores(drawing, power=1)
    return {name: np.median(scores[name]) for name in contours.SCORES}


@ROTATIONS
@pytest.mark.parametrize("radius", [3, 15])
def test_parallel_lines_have_constant_radius_and_maximal_ribbon(rotate_lines, radius, degrees):
    drawing = rotate_lines([[(-70, sign * radius), (70, sign * radius)] for sign in (-1, 1)], degrees)
    (branch,) = contours.medial_axis(drawing).branches
    is_between = np.hypot(*(branch.points - CENTER).T) < 68
    assert_allclose(branch.radii[is_between], radius, atol=1e-6)
    expected = {"ribbon": 1, "separation": 1 - 1 / radius, "taper": 1, "mirror": 1 - 1 / 150}
    assert compute_median_scores(drawing) == pytest.approx(expected, abs=2e-3)


@ROTATIONS
@pytest.mark.parametrize("half_angle", [10, 30])
def test_wedge_has_analytic_radii_and_scores(rotate_lines, half_angle, degrees):
    cos, sin = np.cos(np.radians(half_angle)), np.sin(np.radians(half_angle))
    drawing = rotate_lines([[(120 * cos - 60, -120 * sin), (-60, 0), (120 * cos - 60, 120 * sin)]], degrees)
    axis = contours.medial_axis(drawing)
    apex_distances = np.hypot(*(axis.points - drawing.segments[0, 2:]).T)
    is_inside = (apex_distances > 20) & (apex_distances < 115)
    assert is_inside.sum() > 60
    assert_allclose(axis.radii[is_inside], apex_distances[is_inside] * sin, atol=1e-3)
    assert np.median(axis.flux[is_inside]) == pytest.approx(2 / np.pi * cos, rel=0.25)
    scores = compute_median_scores(drawing)
    assert scores["ribbon"] == pytest.approx((1 + sin**2) ** -0.5, abs=1e-3)
    assert scores["taper"] == pytest.approx(1, abs=1e-3)
    assert np.median(contours.symmetry_scores(drawing).ribbon) == pytest.approx((1 + sin**2) ** -5, abs=0.01)


@ROTATIONS
@pytest.mark.parametrize("radius", [12, 60.5])
def test_circle_axis_is_its_center(rotate_lines, make_circle, radius, degrees):
    axis = contours.medial_axis(rotate_lines([make_circle(radius)], degrees))
    assert np.hypot(*(axis.points - CENTER).T).max() < 1.5
    assert_allclose(axis.radii, radius, atol=0.2)
    assert_allclose(contours.symmetry_scores(axis, power=1).separation, 1 - 1 / radius, atol=2e-3)


def test_ring_has_maximal_ribbon_and_lower_mirror(rotate_lines, make_circle):
    scores = compute_median_scores(rotate_lines([make_circle(40), make_circle(60)]))
    assert scores["ribbon"] == pytest.approx(1, abs=1e-3)
    assert 0.9 < scores["mirror"] < 0.96


def test_line_and_point_have_taper_of_parabola(rotate_lines):
    axis = contours.medial_axis(rotate_lines([[(-95, 0), (95, 0)], [(0, 60)]]))
    x = axis.points[:, 0] - CENTER[0]
    assert_allclose(axis.radii, (x**2 + 60**2) / 120, atol=0.02)
    # At the vertex R = 30 and R'' = 1 / 60.
    taper = contours.axis_scores(axis, power=1)["taper"][np.abs(x).argmin()]
    assert taper == pytest.approx((1 + 0.5**2) ** -0.5, abs=0.01)


def test_line_pixel_gets_maximum_of_adjacent_branches(rotate_lines):
    scores = contours.symmetry_scores(rotate_lines([[(-80, y), (80, y)] for y in (-10, 0, 40)]), power=1)
    assert_allclose(scores.image("separation")[[89, 99, 139], 100], [1 - 1 / 5, 1 - 1 / 20, 1 - 1 / 20], 1e-6)
    assert np.isnan(scores.image("ribbon")[120, 100])


@ROTATIONS
def test_single_line_has_no_axis(rotate_lines, degrees):
    axis = contours.medial_axis(rotate_lines([[(-70, 0), (70, 0)]], degrees))
    assert axis.branches == []
    assert not contours.symmetry_scores(axis).ribbon.any()


@pytest.mark.parametrize("seed", range(4))
def test_disks_are_empty_and_touch_lines(make_random_drawing, seed):
    drawing = make_random_drawing(seed, count=6)
    axis = contours.medial_axis(drawing)
    distances = []
    for segment in drawing.segments:
        fractions = project_onto_segments(axis.points, np.tile(segment, (len(axis.points), 1)))[:, None]
        distances.append(np.hypot(*(segment[:2] * (1 - fractions) + segment[2:] * fractions - axis.points).T))
    errors = np.abs(np.min(distances, axis=0) - axis.radii)
    assert np.median(errors) < 0.01
    assert errors.max() < 1.5


@pytest.mark.parametrize("seed", range(6))
def test_thinning_preserves_topology_and_chains_use_each_edge_once(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 50)), seed / 3) > 0
    skeleton = thin_mask(mask)
    assert (skeleton <= mask).all()
    assert not ndimage.minimum_filter(skeleton, 3, mode="constant").any()
    assert ndimage.label(skeleton, np.ones((3, 3)))[1] == ndimage.label(mask, np.ones((3, 3)))[1]
    assert ndimage.label(~np.pad(skeleton, 1))[1] == ndimage.label(~np.pad(mask, 1))[1]
    pixels, edges = build_pixel_graph(skeleton)
    assert sorted(np.sort(Chains.from_edges(edges, len(pixels)).get_edges()).tolist()) == sorted(edges.tolist())
