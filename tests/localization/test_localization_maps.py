"""Two objects with equal features on a 20 x 20 grid, and attribution on only one corner of each."""

import pytest
import torch
import torch.nn.functional as F

from seewhy.localization import box_iou, find_objects
from seewhy.localization.maps import localize_from_attention, localize_from_gradient

LEFT, RIGHT = (2, 3, 8, 15), (13, 8, 18, 17)


def compute_map(method, left, right):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(1, 32, 20, 20, generator=generator)
    object_features = torch.randn(32, 1, 1, generator=generator)
    attribution = torch.zeros(1, 20, 20)
    for (x0, y0, x1, y1), value in ((LEFT, left), (RIGHT, right)):
        features[0, :, y0:y1, x0:x1] += 3 * object_features
        attribution[0, y0 : y0 + 3, x0 : x0 + 3] = value
    if method == "attention":
        return localize_from_attention(attribution, -attribution, attribution.abs(), features)[0]
    gradient = attribution.abs()[:, None].expand_as(features)
    return localize_from_gradient(attribution, gradient, features, F.interpolate(features, scale_factor=2))[0]


@pytest.mark.parametrize("method", ["attention", "gradient"])
@pytest.mark.parametrize(("left", "right", "expected"), [(1, -1, [LEFT]), (-1, 1, [RIGHT]), (1, 1, [LEFT, RIGHT])])
def test_map_covers_all_objects_of_class_and_no_others(method, left, right, expected):
    boxes = sorted(find_objects(compute_map(method, left, right).numpy(), 200, 200).boxes)
    assert len(boxes) == len(expected)
    assert box_iou(boxes, 10 * torch.tensor(expected).numpy()).min() > 0.75


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (2, 2), (9, 140)])
def test_any_grid_size_and_zero_features_give_maps_in_unit_range(shape):
    for features in (torch.zeros(2, 4, *shape), torch.randn(2, 4, *shape)):
        attribution = features[:, 0]
        for maps in (
            localize_from_attention(attribution, attribution, attribution, features),
            localize_from_gradient(attribution, features, features, features),
        ):
            assert ((maps >= 0) & (maps <= 1)).all()
