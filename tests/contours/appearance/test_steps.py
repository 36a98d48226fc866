"""Each step of AMAT, against a slow reference implementation."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from skimage.color import rgb2lab

from seewhy.contours.appearance import cover
from seewhy.contours.appearance.branches import connect_branches, group_branches
from seewhy.contours.appearance.cover import compute_cover, iter_disk_costs, smooth_l0
from seewhy.contours.appearance.geometry import Tile, gather_disks, list_disks, scatter_disks
from seewhy.contours.appearance.local_search import LocalSearch, compute_error_weights, fit_colors


def make_disk_mask(x, y, radius, shape):
    rows, columns = np.indices(shape)
    return (columns - x) ** 2 + (rows - y) ** 2 <= radius**2


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_smooth_l0_removes_noise_and_preserves_edge_and_border():
    clean = np.broadcast_to(np.where(np.arange(30) < 12, 0.2, 0.8), (3, 21, 30))
    result = smooth_l0(clean + np.random.default_rng(0).normal(0, 0.03, clean.shape), 0.02)
    assert np.abs(result - clean).max() < 0.02


def test_disk_cost_sums_over_all_inner_disks():
    rgb, shape = make_noise(15, 16, 3) / 255, (15, 16)
    lab = rgb2lab(rgb) / (100, 255, 255)
    for radius, costs in iter_disk_costs(np.moveaxis(rgb, -1, 0), 4):
        mask, total = make_disk_mask(8, 6, radius, shape), 0
        for inner in range(radius + 1):
            for y, x in np.argwhere(make_disk_mask(8, 6, radius - inner, shape)):
                difference = lab[mask].mean(0) - lab[make_disk_mask(x, y, inner, shape)].mean(0)
                total += difference**2 @ (0.5, 0.25, 0.25)
        assert costs[6, 8] == pytest.approx(total / mask.sum(), rel=1e-9)


def test_cover_matches_greedy_scan(monkeypatch):
    shape, radii = (14, 17), (2, 3, 4, 5)
    costs = 1.002 ** np.random.default_rng(0).permutation(4 * 14 * 17).reshape(4, *shape)
    padded = np.pad(costs, ((0, 0), (2, 9), (2, 9)))
    monkeypatch.setattr(cover, "iter_disk_costs", lambda *_: zip(radii, padded, strict=True))
    expected, covered = np.zeros(shape, int), np.zeros(shape, bool)
    for index, y, x in zip(*np.unravel_index(costs.argsort(None), costs.shape), strict=True):
        radius = radii[index]
        pixels = make_disk_mask(x, y, radius, shape)
        if (radius == 2 or radius <= min(y + 1, x + 1, 14 - y, 17 - x)) and not covered[pixels].all():
            expected[y, x], covered = max(expected[y, x], radius), covered | pixels
    assert np.array_equal(compute_cover(make_noise(*shape, 3), [Tile(0, 0, *shape)], 0, 0, 5, map), expected)


def test_cover_is_independent_of_tiling():
    rgb = make_noise(3, 30, 3).repeat(8, 0).repeat(10, 1) // 2 + make_noise(24, 300, 3) // 16
    tiles = [Tile(0, 0, 24, 130), Tile(0, 130, 11, 300), Tile(11, 130, 24, 300)]
    expected = compute_cover(rgb, [Tile(0, 0, 24, 300)], 0, 1e-3, 6, map)
    assert expected.max() > 3
    assert np.array_equal(compute_cover(rgb, tiles, 0, 1e-3, 6, map), expected)


@given(st.lists(st.tuples(st.integers(-9, 20), st.integers(-9, 20), st.integers(1, 12)), min_size=1, max_size=5))
def test_scatter_and_gather_match_masks(disks):
    masks = np.array([make_disk_mask(*disk, (9, 11)) for disk in disks], float)
    values, planes = make_noise(len(disks), 2), make_noise(2, 9, 11)
    assert np.array_equal(scatter_disks(np.array(disks), values, (9, 11)), np.einsum("nc,nyx->cyx", values, masks))
    assert np.array_equal(gather_disks(np.array(disks), planes), np.einsum("cyx,nyx->nc", planes, masks))


def test_fit_colors_solves_normal_equations():
    disks, planes = np.array([(2, 2, 4), (5, 2, 4), (8, 3, 4)]), np.tile(np.linspace(60, 200, 11), (3, 5, 1))
    masks = np.array([make_disk_mask(*disk, (5, 11)).ravel() for disk in disks], float).T
    design, target = masks / masks.sum(1, keepdims=True), planes[0].ravel()
    ridge, means = np.diag(0.05 * design.sum(0)), target @ masks / masks.sum(0)
    expected = np.linalg.solve(design.T @ design + ridge, design.T @ target + ridge @ means)
    colors = fit_colors(disks, planes, np.ones((5, 11)), np.zeros((4, 5, 11)))
    assert np.abs(expected - means).max() > 5
    assert np.array_equal(colors[:, 0], expected.round())


def test_local_search_reports_true_change_in_error():
    rgb, tile = make_noise(16, 16, 3), Tile(0, 0, 16, 16)
    radii, colors = compute_cover(rgb, [tile], 0, 1e-3, 4, map), np.zeros_like(rgb)
    search = LocalSearch(rgb, radii, colors, tile, 4)
    weights = compute_error_weights(np.moveaxis(rgb, -1, 0).astype(float))

    def compute_error():
        search.write_maps(radii, colors)
        masks = np.array([make_disk_mask(*disk, (16, 16)) for disk in list_disks(radii)], float)
        assert masks.sum(0).min() > 0
        reconstruction = np.einsum("nc,nyx->yxc", colors[radii > 0], masks / masks.sum(0))
        return (weights * ((reconstruction - rgb) ** 2).sum(2)).sum()

    before, old_radii = compute_error(), search.radii.copy()
    costs = search.remove_disks(np.arange(len(old_radii)), np.full(len(old_radii), 1e6), 30)
    assert (search.radii == 0).sum() == 30
    assert (search.radii > old_radii).any()
    after = compute_error()
    assert after - before == pytest.approx(costs[search.radii == 0].sum(), abs=1e-3)
    search.move_disks(np.flatnonzero(search.radii))
    assert compute_error() < after - 1


@pytest.mark.parametrize(
    ("x", "radius", "gray", "is_merged"),
    [(9, 6, 105, True), (10, 6, 100, False), (5, 3, 100, False), (5, 4, 100, True), (5, 8, 120, False)],
)
def test_points_merge_if_close_in_position_radius_and_color(x, radius, gray, is_merged):
    means = np.array([[100] * 3, [gray] * 3], np.uint8)
    branches = group_branches(np.array([(0, 0), (x, 0)]), np.array([8, radius]), means)
    assert branches.tolist() == [0, 0 if is_merged else 1]


def test_gradual_shading_does_not_chain_black_to_white():
    centers, radii = np.column_stack([np.arange(64), np.zeros(64, int)]), np.full(64, 3)
    branches = group_branches(centers, radii, np.arange(0, 256, 4, np.uint8)[:, None].repeat(3, 1))
    assert 4 <= branches.max() <= 12
    expected_edges = {(x, x + 1) for x in range(63) if branches[x] == branches[x + 1]}
    edges = connect_branches(centers, radii, branches).tolist()
    assert {tuple(sorted(edge)) for edge in edges} == expected_edges
