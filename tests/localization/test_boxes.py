import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy import ndimage
from torchvision.ops import box_iou as torchvision_box_iou

from seewhy.localization import box_iou, find_objects
from seewhy.localization.level_sets import label_components


def test_boxes_are_in_image_pixels_and_sorted_by_strength():
    values = np.zeros((120, 120))
    values[72:96, 12:36] = 1
    values[12:48, 60:108] = 0.9
    values[100:102, 100:102] = 1  # too small
    values[60:96, 60:96] = 0.7  # an attenuated object of another class
    objects = find_objects(values, 1000, 50)
    assert objects.boxes == ((500, 5, 900, 20), (100, 30, 300, 40))
    assert objects.scores == pytest.approx((0.9, 1))
    assert find_objects(values, 1000, 50, threshold=0.95).boxes == ((100, 30, 300, 40),)


def test_overlapping_component_is_merged_into_main_box():
    values = np.zeros((120, 120))
    values[10:90, 10:20] = values[80:90, 10:90] = values[5:50, 40:80] = 1
    assert find_objects(values, 120, 120).boxes == ((10, 5, 90, 90),)


def test_mask_matches_object_and_omits_small_components():
    rows, columns = np.mgrid[:120, :120]
    disk = np.hypot(rows - 50, columns - 70) < 30
    values = disk.astype(float)
    values[110, 5] = 1
    mask = find_objects(values, 360, 240).mask()
    expected = disk.repeat(2, 0).repeat(3, 1)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.98
    assert not mask[200:].any()


@pytest.mark.parametrize("value", [1, np.nan, np.inf])
def test_constant_or_non_finite_map_gives_full_image(value):
    objects = find_objects(np.full((7, 7), value), 30, 20)
    assert (objects.boxes, objects.scores) == (((0, 0, 30, 20),), (0,))
    assert objects.mask().all()


@given(st.integers(0, 10**6), st.integers(1, 900), st.integers(1, 900))
def test_boxes_are_nonempty_in_bounds_and_contain_mask(seed, width, height):
    objects = find_objects(np.random.default_rng(seed).normal(size=(7, 9)) ** 3, width, height)
    mask = objects.mask()
    assert all(mask[y0:y1, x0:x1].any() for x0, y0, x1, y1 in objects.boxes)
    for x0, y0, x1, y1 in objects.boxes:
        assert 0 <= x0 < x1 <= width
        assert 0 <= y0 < y1 <= height
        mask[y0:y1, x0:x1] = False
    assert not mask.any()


@given(st.integers(0, 10**6), st.integers(1, 20), st.integers(1, 20))
def test_component_labels_match_scipy(seed, width, height):
    mask = np.random.default_rng(seed).random((height, width)) < 0.4
    expected, count = ndimage.label(mask, np.ones((3, 3)))
    labels = label_components(mask)[mask].tolist()
    assert len(set(labels)) == len(set(zip(labels, expected[mask], strict=True))) == count


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"shape \(h, w\), not \(1, 7, 7\)"):
        find_objects(np.ones((1, 7, 7)), 9, 9)
    with pytest.raises(ValueError, match="threshold is 50"):
        find_objects(np.ones((7, 7)), 9, 9, threshold=50)


def test_box_iou_matches_torchvision():
    corners = np.random.default_rng(0).integers(0, 30, (2, 50, 2))
    boxes = np.concatenate([corners[0], corners[0] + corners[1] + 1], axis=1)
    expected = torchvision_box_iou(torch.tensor(boxes), torch.tensor(boxes)).numpy()
    assert box_iou(boxes[:, None], boxes[None]) == pytest.approx(expected, abs=1e-6)


def test_find_objects_imports_neither_torch_nor_scipy():
    code = (
        "import sys; from seewhy.localization import find_objects; find_objects([[0, 1]], 9, 9).mask(); "
        "print(sorted({'torch', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
