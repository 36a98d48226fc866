import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.metrics import average_precision_score

from seewhy.localization import BoxAccuracy, PixelPrecision, find_objects
from seewhy.localization.level_sets import find_contour_boxes
from seewhy.localization.metrics import preprocess_map

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/localization_sweep.py"))


def get_corners(contour):
    x, y, width, height = cv2.boundingRect(contour)
    return [x, y, x + width - 1, y + height - 1]


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 12), st.integers(2, 5))
def test_contours_match_opencv_with_holes_nesting_and_ties(seed, width, height, levels):
    image = np.random.default_rng(seed).integers(0, levels, (height, width))
    result = find_contour_boxes(image.astype(float))
    assert len(result.largest) == image.max()
    for level in range(levels):
        binary = (image > level).astype(np.uint8)
        contours, _ = cv2.findContours(binary, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
        assert sorted(result.boxes[result.levels == level].tolist()) == sorted(map(get_corners, contours))
        if contours:
            assert result.largest[level].tolist() == get_corners(max(contours, key=cv2.contourArea))


def test_sweep_matches_loop_over_thresholds():
    rng, examples = np.random.default_rng(0), []
    for shape in [(7, 7), (4, 4), (14, 14), (7, 4), (224, 224), (2, 2)]:
        values = cv2.resize(rng.normal(size=(5, 5)), shape[::-1]) + rng.normal(0, 0.02, shape)
        starts = rng.uniform(0, 150, (6, 2))
        examples.append((values, np.c_[starts, starts + rng.uniform(80, 180, (6, 2))], (333, 400)))
    examples.append((values, find_objects(values, 333, 400).boxes, (333, 400)))
    examples.append((np.ones((7, 7)), [[0, 0, 1, 1]], (500, 500)))  # without a contour, the box is the first pixel
    expected = sum(BENCHMARK["compute_reference_hits"](*example, 100).astype(int) for example in examples)
    assert all(len(set(row)) > 1 for row in expected)
    assert np.array_equal(BENCHMARK["compute_sweep_hits"](examples, 100), expected)


def test_threshold_is_common_to_all_images_and_top1_requires_correct_label():
    values = np.zeros((224, 224))
    values[20:120, 20:120], values[20:60, 20:60] = 0.5, 1
    metric = BoxAccuracy()
    metric.add(values, [[40, 20, 240, 120]], (448, 224), correct=False)
    metric.add(values, [[20, 20, 60, 60]], (224, 224))
    assert metric.max_box_acc() == metric.max_box_acc_v2() == 0.5
    assert (metric.gt_known(0.2), metric.top1(0.2), metric.top1(0.8)) == (0.5, 0, 0.5)


def test_only_max_box_acc_v2_counts_smaller_contour():
    values = np.zeros((224, 224))
    values[:100, :100] = values[150:200, 150:200] = 1
    metric = BoxAccuracy()
    metric.add(values, [[150, 150, 200, 200]], (224, 224))
    assert (metric.max_box_acc(), metric.max_box_acc_v2()) == (0, 1)


def test_pxap_equals_average_precision_of_unignored_pixels():
    rng, metric, levels, targets = np.random.default_rng(0), PixelPrecision(100), [], []
    for shape in [(50, 333), (224, 224), (500, 375)]:
        values = rng.normal(size=(7, 7))
        mask = cv2.resize(values, shape[::-1]) + rng.normal(size=shape) > 0.5
        ignore = rng.random(shape) < 0.3
        metric.add(values, mask, ignore)
        foreground, ignored = (
            cv2.resize(array.astype(np.uint8), (224, 224), interpolation=cv2.INTER_NEAREST) > 0
            for array in (mask, ignore)
        )
        levels.append(np.floor(preprocess_map(values) * 100)[foreground | ~ignored])
        targets.append(foreground[foreground | ~ignored])
    assert metric.pxap() == pytest.approx(average_precision_score(np.concatenate(targets), np.concatenate(levels)))


def test_metric_without_data_raises():
    with pytest.raises(ValueError, match="no image has been added"):
        BoxAccuracy().max_box_acc()
    with pytest.raises(ValueError, match="boxes is empty"):
        BoxAccuracy().add(np.eye(3), [], (5, 5))
    with pytest.raises(ValueError, match="no mask has an object"):
        PixelPrecision().pxap()
