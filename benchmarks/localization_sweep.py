"""Compare the threshold sweep with one OpenCV contour search per threshold, in results and in time.

python benchmarks/localization_sweep.py DATA/imagenet [IMAGE_COUNT]
"""

import csv
import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

import seewhy
from seewhy.localization import BoxAccuracy
from seewhy.localization.metrics import IOUS


def compute_reference_hits(values, boxes, size, threshold_count):
    """Return (4, threshold_count) hits: of any contour at each of the three IoUs, then of the largest at 0.5."""
    scores = cv2.resize(np.asarray(values, float), (224, 224), interpolation=cv2.INTER_CUBIC)
    scores = (scores - scores.min()) / np.ptp(scores) if np.ptp(values) > 0 else np.zeros((224, 224))
    image = (scores * 255).astype(np.uint8)
    max_level, targets = int(image.max()), (np.array(boxes, float) * 224 / [*size, *size]).astype(int)
    hits = np.zeros((4, threshold_count), bool)
    for index, threshold in enumerate(np.arange(0, 1, 1 / threshold_count)):
        binary = cv2.threshold(image, int(threshold * max_level), 255, cv2.THRESH_BINARY)[1]
        contours = cv2.findContours(binary, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)[0]
        rectangles = np.array([cv2.boundingRect(contour) for contour in contours] or [(0, 0, 0, 0)])[:, None]
        starts, ends = rectangles[..., :2], np.minimum(rectangles[..., :2] + rectangles[..., 2:], 223)
        overlaps = (np.minimum(ends, targets[:, 2:]) - np.maximum(starts, targets[:, :2]) + 1).clip(0).prod(2)
        areas = (ends - starts + 1).prod(2) + (targets[:, 2:] - targets[:, :2] + 1).prod(1)
        ious = (overlaps / (areas - overlaps)).max(1)
        largest = np.argmax([cv2.contourArea(contour) for contour in contours] or [0])
        hits[:, index] = *(ious.max() >= iou for iou in IOUS), ious[largest] >= 0.5
    return hits


def compute_sweep_hits(examples, threshold_count):
    metric = BoxAccuracy(threshold_count)
    for example in examples:
        metric.add(*example)
    curves = [*map(metric.compute_curve, IOUS), metric.compute_largest_curve()]
    return np.round(np.stack(curves) * len(examples))


def main(directory, image_count=40):
    boxes = defaultdict(list)
    with Path(directory, "boxes.csv").open() as file:
        for row in csv.DictReader(file):
            boxes[Path(directory, row["path"])].append([float(row[key]) for key in ("x0", "y0", "x1", "y1")])
    paths, model = list(boxes)[:: len(boxes) // int(image_count)], seewhy.load("resnet18.a1_in1k")
    detections = [prediction.objects for prediction in seewhy.predict(model, paths, boxes=True)]
    maps_by_method = {
        "default": [objects.map for objects in detections],
        "CAM": [explanation.map for explanation in seewhy.explain(model, paths)],
    }
    for method, maps in maps_by_method.items():
        rows = zip(maps, paths, detections, strict=True)
        examples = [(values, boxes[path], (objects.width, objects.height)) for values, path, objects in rows]
        loop_start = time.perf_counter()
        expected = sum(compute_reference_hits(*example, 1000).astype(int) for example in examples)
        sweep_start = time.perf_counter()
        actual = compute_sweep_hits(examples, 1000)
        sweep_ms = 1000 * (time.perf_counter() - sweep_start) / len(paths)
        loop_ms = 1000 * (sweep_start - loop_start) / len(paths)
        print(
            f"{method} maps: loop {loop_ms:.1f} ms per image, sweep {sweep_ms:.2f} ms, {loop_ms / sweep_ms:.1f}x; "
            f"{(expected != actual).sum()} of {expected.size} counts differ"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
