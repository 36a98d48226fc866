"""Measure train, predict and evaluate: python benchmarks/main_job.py DATA [BENCHMARK ...]

DATA contains the directory birds. Commands run in a subprocess, and each benchmark starts with an empty feature cache.
"""

import csv
import shutil
import sys
import tempfile
import time
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np
from measuring import SEEWHY, create_parser, get_benchmark_name, time_command
from PIL import Image

import seewhy
from seewhy.data.synthetic import KINDS, draw_synthetic_image, write_synthetic_dataset


def time_eager_baseline(model_directory: Path, paths: list[Path], batch_size: int = 4) -> float:
    """Return the seconds that a loaded eager timm model takes to decode and classify the images.

    The default `batch_size` is the fastest for DINOv2.
    """
    import timm
    import torch

    module = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    start = time.perf_counter()
    with torch.inference_mode():
        for batch in batched(paths, batch_size):
            module(torch.stack([transform(Image.open(path).convert("RGB")) for path in batch]))
    return time.perf_counter() - start


def compare_with_baseline(dataset: Path, work_directory: Path) -> None:
    """Time `train` and `predict --boxes` on the class directories in `dataset`, relative to eager timm."""
    paths, model = sorted(dataset.glob("*/*")), work_directory / "model"
    train_seconds, _ = time_command(*SEEWHY, "train", dataset, "-o", model, work_directory=work_directory)
    baseline = time_eager_baseline(model, paths)
    predict_seconds, single_seconds = (
        time_command(*SEEWHY, "predict", model, source, "--boxes", work_directory=work_directory)[0]
        for source in (dataset, paths[0])
    )
    per_image = (predict_seconds - single_seconds) / (len(paths) - 1)
    print(f"eager baseline on {len(paths)} images: {baseline:.1f} s, {1000 * baseline / len(paths):.0f} ms each")
    print(f"train: {train_seconds:.1f} s, {train_seconds / baseline:.2f}x")
    print(f"predict --boxes: {predict_seconds:.1f} s, {predict_seconds / baseline:.2f}x")
    print(f"  one image: {single_seconds:.1f} s")
    print(f"  each additional image: {1000 * per_image:.0f} ms, {per_image * len(paths) / baseline:.2f}x")


def measure_speed(birds: Path, work_directory: Path) -> None:
    dataset = shutil.copytree(birds / "train", work_directory / "train", copy_function=shutil.copyfile)
    compare_with_baseline(dataset, work_directory)
    for index, path in enumerate(sorted(birds.glob("train/*/*"))[::60]):
        (dataset / path.parent.name).chmod(0o755)
        Image.open(path).rotate(90).save(dataset / path.parent.name / f"new-{index}.jpg")
    model = work_directory / "model"
    seconds, _ = time_command(*SEEWHY, "train", dataset, "-o", model, work_directory=work_directory)
    print(f"train again with 10 more images: {seconds:.1f} s")


def write_large_photos(birds: Path, work_directory: Path, count: int = 120) -> Path:
    """Upscale `count` training images to 12 megapixels, and return the directory of their class directories."""
    output_directory = work_directory / "large"
    # Noise increases each file to about 3 MB, the size of a camera's JPEG.
    noise = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    for path in sorted(birds.glob("train/*/*"))[:count]:
        image = Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR)
        pixels = (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)
        (class_directory := output_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(class_directory / path.name, quality=92)
    return output_directory


def measure_large_photos(birds: Path, work_directory: Path) -> None:
    compare_with_baseline(write_large_photos(birds, work_directory), work_directory)


def measure_start_up(_birds: Path, work_directory: Path) -> None:
    help_seconds, import_seconds = (
        min(time_command(*command, work_directory=work_directory)[0] for _ in range(3))
        for command in ((*SEEWHY, "--help"), (sys.executable, "-c", "import timm"))
    )
    ratio = help_seconds / import_seconds
    print(f"seewhy --help: {help_seconds:.3f} s; import timm: {import_seconds:.2f} s; {ratio:.3f}x")


def measure_accuracy(birds: Path, _work_directory: Path) -> None:
    classifier = seewhy.train(birds / "train")
    predictions = list(seewhy.predict(classifier, birds / "test"))
    is_correct = np.array([result.best_guess == Path(result.path).parent.name for result in predictions])
    confidences = np.array([result.confidence for result in predictions])
    bins = np.array_split(confidences.argsort(), 10)
    error = np.mean([abs(confidences[rows].mean() - is_correct[rows].mean()) for rows in bins])
    print(f"estimated in training: {classifier.summary.accuracy:.1%}; test accuracy: {is_correct.mean():.1%}")
    print(f"mean confidence: {confidences.mean():.1%}; calibration error over 10 equal bins: {error:.1%}")
    print(f"rejected as unknown: {np.mean([result.label is None for result in predictions]):.1%}")


def measure_maps(birds: Path, work_directory: Path) -> None:
    """Evaluate the default model's single-pass attribution maps, on synthetic shapes and on test birds."""
    write_synthetic_dataset(work_directory / "train", KINDS, 25, np.random.default_rng(25))
    rng = np.random.default_rng(3)
    with open(birds / "boxes.csv", encoding="utf-8") as file:
        rows = [row for row in csv.reader(file) if row[0].startswith("test")]
    shape_samples = [draw_synthetic_image(kind, rng) for kind in KINDS * 30]
    bird_samples = [(Image.open(birds / row[0]), row[1:].astype(float)) for row in rng.permutation(rows)[:120]]
    evaluate_maps("shapes", seewhy.train(work_directory / "train"), shape_samples)
    evaluate_maps("birds", seewhy.train(birds / "train"), bird_samples)


def evaluate_maps(title: str, classifier: "seewhy.Classifier", samples: list) -> None:
    """Print each method's metrics on the (image, box) `samples`. Margins are relative to attention."""
    images, areas = [image for image, _ in samples], {}
    for method in ("attention", "grad-cam", "cam"):
        explanations = seewhy.explain(classifier, images, method=method)
        pairs = zip(explanations, samples, strict=True)
        pointing, mass = np.mean([compare_with_box(result.map, *sample) for result, sample in pairs], axis=0)
        with_curves = seewhy.explain(classifier, images[:32], method=method, curves=True, amp=True)
        areas[method] = np.array(
            [(float(result.deletion.areas), float(result.insertion.areas)) for result in with_curves]
        )
        margins = np.diff(areas[method] - areas["attention"])
        print(
            f"{title}, {method}: peak in the box {pointing:.1%}, mass in the box {mass:.1%}; "
            f"deletion and insertion {areas[method].mean(0).round(3)}, "
            f"margin {margins.mean():+.3f} ± {margins.std(ddof=1) / len(margins) ** 0.5:.3f}",
            flush=True,
        )


def compare_with_box(values: np.ndarray, image: Image.Image, box: tuple) -> tuple[bool, float]:
    """Return whether the (H, W) map `values` peaks in `box`, and the fraction of its mass that is inside.

    `box` is xyxy in the pixels of `image`. The mass is the excess over the median, which an overlay colors.
    """
    left, top, right, bottom = (np.divide(box, image.size * 2) * (values.shape[::-1] * 2)).round().astype(int)
    mass = (values - np.median(values)).clip(0)
    inside = mass[top:bottom, left:right]
    return inside.max() == mass.max(), inside.sum() / mass.sum()


def write_crops(
    birds: Path, output_directory: Path, num_classes: int, images_per_class: int, size: int | None = None
) -> Path:
    """Write a dataset of random crops, resized to `size` if given. No two classes share an original."""
    rng = np.random.default_rng(0)
    paths = sorted(birds.glob("*/*/*"), key=lambda path: path.parent.name)
    for label, class_paths in enumerate(np.array_split(np.array(paths), num_classes)):
        (class_directory := output_directory / str(label)).mkdir(parents=True)
        for index, path in enumerate(islice(cycle(class_paths), images_per_class)):
            image = Image.open(path).convert("RGB")
            left, top, right, bottom = rng.uniform(0, 0.25, 4) * (image.size * 2)
            crop = image.crop((left, top, image.width - right, image.height - bottom))
            (crop.resize((size, size)) if size else crop).save(class_directory / f"{index}.jpg")
    return output_directory


def measure_memory(birds: Path, work_directory: Path) -> None:
    """Train on 10,000 distinct crops in 1,000 classes, with the default backbone."""
    dataset = write_crops(birds, work_directory / "crops", 1000, 10)
    command = (*SEEWHY, "train", dataset, "-o", work_directory / "model")
    for title in ("train", "train again, from the cache"):
        seconds, peak_memory = time_command(*command, work_directory=work_directory)
        print(f"{title}: 10,000 images of 1,000 classes, {seconds:.0f} s, peak {peak_memory:.0f} MB")


def measure_streaming(birds: Path, work_directory: Path) -> None:
    """Use a small backbone on thumbnails, so that 100,000 files take only minutes."""
    model, flags = work_directory / "model", ("--model", "resnet18.a1_in1k", "--img-size", 32)
    time_command(*SEEWHY, "train", birds / "train", "-o", model, *flags, work_directory=work_directory)
    thumbnails = [work_directory / f"{index}.jpg" for index in range(20)]
    for thumbnail, path in zip(thumbnails, sorted(birds.glob("train/*/*"))[::30], strict=True):
        Image.open(path).resize((32, 32)).save(thumbnail)
    for file_count in (1000, 100_000):
        (directory := work_directory / str(file_count)).mkdir()
        for index, thumbnail in enumerate(islice(cycle(thumbnails), file_count)):
            (directory / f"{index}.jpg").hardlink_to(thumbnail)
        command = (*SEEWHY, "predict", model, directory, "--format", "jsonl")
        seconds, peak_memory = time_command(*command, work_directory=work_directory)
        print(f"predict on {file_count:,} files: {seconds:.0f} s, peak {peak_memory:.0f} MB")


BENCHMARKS = (
    measure_start_up,
    measure_streaming,
    measure_memory,
    measure_speed,
    measure_large_photos,
    measure_accuracy,
    measure_maps,
)

if __name__ == "__main__":
    arguments = create_parser(__doc__, BENCHMARKS).parse_args()
    for benchmark in arguments.benchmarks:
        print(f"== {get_benchmark_name(benchmark)}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            benchmark(arguments.data / "birds", Path(directory))
