import pytest
import torch

from seewhy.saliency import pointing_game


def make_peak_maps(*points):
    maps = torch.zeros(len(points), 40, 60)
    for values, (x, y) in zip(maps, points, strict=True):
        values[y, x] = 1
    return maps


def test_tolerance_is_euclidean_distance_from_last_inside_pixel():
    maps = make_peak_maps((5, 5), (24, 5), (25, 5), (18, 21), (20, 20))
    result = pointing_game(maps, [[0, 0, 10, 10]] * 5)
    assert result.hits.tolist() == [True, True, False, True, False]
    assert result.points[1].tolist() == [24, 5]
    assert result.accuracy == pytest.approx(0.6)


@pytest.mark.parametrize("tolerance", [0, 4, 15])
def test_boxes_and_masks_give_same_hits(tolerance):
    corners = torch.randint(0, 30, (60, 2, 2))
    boxes = torch.cat([corners, corners + torch.randint(1, 11, (60, 2, 2))], dim=2)
    masks = torch.zeros(60, 40, 60, dtype=torch.bool)
    for mask, pair in zip(masks, boxes, strict=True):
        for x0, y0, x1, y1 in pair:
            mask[y0:y1, x0:x1] = True
    maps = torch.rand(60, 40, 60)
    hits = pointing_game(maps, boxes, tolerance=tolerance).hits
    assert 0 < hits.sum() < 60
    assert torch.equal(hits, pointing_game(maps, masks, tolerance=tolerance).hits)


def test_labels_give_each_class_equal_weight():
    maps = make_peak_maps((1, 1), (2, 2), (3, 3), (59, 39))
    assert pointing_game(maps, [[0, 0, 5, 5]] * 4, [7, 7, 7, 2]).accuracy == 0.5


def test_plateau_peaks_at_centroid_and_constant_map_misses():
    maps = torch.zeros(2, 40, 60)
    maps[0, 10:15, 20:31] = 1
    result = pointing_game(maps, [[0, 0, 60, 40]] * 2)
    assert result.points[0].tolist() == [25, 12]
    assert result.hits.tolist() == [True, False]


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([], "0 region"),
        ([[5, 5, 2, 9]], "x0 < x1"),
        (torch.zeros(1, 40, 60, dtype=torch.bool), "region is empty"),
        (torch.ones(1, 40, 60), "boolean mask"),
    ],
)
def test_invalid_regions_raise(regions, message):
    with pytest.raises(ValueError, match=message):
        pointing_game(make_peak_maps((1, 1)), regions)
