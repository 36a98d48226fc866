"""Measure the accuracy of the default boxes, their dependence on the class, and their cost.

python benchmarks/localization.py DATA [birds] [imagenet] [scenes] [cost] [--keep DIRECTORY]
"""

import csv
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import create_parser
from PIL import Image

import seewhy
from seewhy.data.box_table import read_box_table
from seewhy.data.synthetic import KINDS, draw_synthetic_image
from seewhy.defaults import BACKBONE
from seewhy.localization import box_iou

METRICS = ("max_box_acc", "max_box_acc_v2", "gt_known", "top1", "main_box")
TILE_SIZE = 300


class Sample(NamedTuple):
    image: Image.Image
    box: tuple[float, ...]  # xyxy in pixels
    label: str


def print_evaluation(title: str, evaluation: seewhy.Evaluation) -> None:
    rates = [evaluation.accuracy, *(evaluation.localization[name] for name in METRICS)]
    cells = " | ".join(f"{100 * rate:.1f}" for rate in rates)
    print(f"| {title} | {evaluation.pictures} | {cells} |", flush=True)


def load_bird_classifier(data: Path, work_directory: Path) -> seewhy.Classifier:
    """Return the default model of the birds, which is trained unless `work_directory` has it already."""
    if not (work_directory / "birds").exists():
        seewhy.train(data / "birds", work_directory / "birds")
    return seewhy.load(work_directory / "birds")


def measure_birds(data: Path, work_directory: Path) -> None:
    classifier = load_bird_classifier(data, work_directory)
    evaluation = seewhy.evaluate(classifier, data / "birds", boxes=data / "birds/boxes.csv")
    print_evaluation(f"birds, {BACKBONE}", evaluation)


def measure_imagenet(data: Path, _work_directory: Path) -> None:
    """The constants were tuned on every fourth image. The others are held out."""
    with (data / "imagenet/labels.csv").open() as file:
        pairs = [(str(data / "imagenet" / row["path"]), row["wnid"]) for row in csv.DictReader(file)]
    splits = {"all": pairs, "held out": [pair for index, pair in enumerate(pairs) if index % 4]}
    classifier, boxes = seewhy.load("resnet50.tv_in1k"), data / "imagenet/boxes.csv"
    for split, method in (("all", "auto"), ("held out", "auto"), ("held out", "cam")):
        evaluation = seewhy.evaluate(classifier, splits[split], boxes=boxes, box_method=method)
        print_evaluation(f"imagenet {split}, resnet50.tv_in1k, {method}", evaluation)


def compose_scene(samples: list[Sample]) -> tuple[Image.Image, np.ndarray]:
    """Return one image with two `samples` next to each other, and their (2, 4) boxes in it."""
    canvas, boxes = Image.new("RGB", (2 * TILE_SIZE, TILE_SIZE)), []
    for offset, (image, box, _) in zip((0, TILE_SIZE), samples, strict=True):
        canvas.paste(image.resize((TILE_SIZE, TILE_SIZE)), (offset, 0))
        boxes.append(np.array(box) * TILE_SIZE / np.tile(image.size, 2) + [offset, 0, offset, 0])
    return canvas, np.array(boxes)


def evaluate_scenes(
    title: str, classifier: seewhy.Classifier, samples: list[Sample], rng: np.random.Generator, scene_count: int
) -> None:
    """Evaluate the boxes on random pairs of `samples`: first of two classes, and then of the same class."""
    by_label = {label: [sample for sample in samples if sample.label == label] for label in classifier.labels}
    min_class_size = min(map(len, by_label.values()))
    for is_same_class in (False, True):
        label_pairs = [
            rng.choice(classifier.labels, 2, replace=False)[[0, 1 - is_same_class]].tolist() for _ in range(scene_count)
        ]
        scenes = []
        for labels in label_pairs:
            indices = rng.choice(min_class_size, 2, replace=False)
            scenes.append(compose_scene([by_label[label][i] for label, i in zip(labels, indices, strict=True)]))
        correct_count = exclusive_count = hit_count = both_hit_count = 0
        predictions = seewhy.predict(classifier, [image for image, _ in scenes], boxes=True)
        for prediction, (_, target_boxes), labels in zip(predictions, scenes, label_pairs, strict=True):
            ious = box_iou(np.array(prediction.boxes)[:, None], target_boxes)
            both_hit_count += (ious.max(0) >= 0.5).all()
            if prediction.best_guess in labels:
                index = labels.index(prediction.best_guess)
                correct_count += 1
                hit_count += ious[0, index] >= 0.5
                exclusive_count += ious[0].argmax() == index and ious[:, 1 - index].max() < 0.1
        if is_same_class:
            print(f"{title}, same class: each object has its own box in {both_hit_count} of {scene_count}")
        else:
            print(
                f"{title}, two classes: {correct_count} predict one of them; "
                f"{exclusive_count} box only that object, {hit_count} at IoU 0.5"
            )


def measure_scenes(data: Path, work_directory: Path) -> None:
    rng = np.random.default_rng(1)
    rows = [row for row in read_box_table(data / "birds/boxes.csv") if row.name.startswith("test/")]
    birds = [Sample(Image.open(row.path).convert("RGB"), row.box, Path(row.path).parent.name) for row in rows]
    evaluate_scenes("birds", load_bird_classifier(data, work_directory), birds, rng, 60)
    shapes = [Sample(*draw_synthetic_image(kind, rng), kind) for _ in range(30) for kind in KINDS]
    train, test = shapes[:60], shapes[60:]
    classifier = seewhy.train([(sample.image, sample.label) for sample in train], method="softmax")
    predictions = seewhy.predict(classifier, [sample.image for sample in test], boxes=True)
    ious = [box_iou(prediction.box, sample.box) for prediction, sample in zip(predictions, test, strict=True)]
    print(f"shapes: {sum(iou >= 0.5 for iou in ious)} of {len(test)} at IoU 0.5")
    evaluate_scenes("shapes", classifier, test, rng, 40)


def measure_cost(data: Path, work_directory: Path) -> None:
    paths = sorted(map(str, (data / "birds/test").glob("*/*")))[::36][:16]
    for name in (BACKBONE, "resnet50.tv_in1k", "resnet18.a1_in1k"):
        classifier = load_bird_classifier(data, work_directory) if name == BACKBONE else seewhy.load(name)
        min_ms = {False: np.inf, True: np.inf}
        for boxes in (False, True) * 4:
            start = time.perf_counter()
            list(seewhy.predict(classifier, paths, boxes=boxes))
            min_ms[boxes] = min(min_ms[boxes], 1000 * (time.perf_counter() - start) / len(paths))
        overhead = min_ms[True] / min_ms[False] - 1
        print(f"{name}: {min_ms[False]:.1f} ms per image, {min_ms[True]:.1f} with boxes, {overhead:+.1%}")


if __name__ == "__main__":
    parser = create_parser(__doc__, (measure_birds, measure_imagenet, measure_scenes, measure_cost))
    parser.add_argument("--keep", type=Path, help="a directory that stores the birds' model between runs")
    arguments = parser.parse_intermixed_args()
    print("| Data | Images | Accuracy | MaxBoxAcc | MaxBoxAccV2 | GT-known | Top-1 | Main box |")
    with tempfile.TemporaryDirectory() as directory:
        for benchmark in arguments.benchmarks:
            benchmark(arguments.data, arguments.keep or Path(directory))
