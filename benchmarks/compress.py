"""Measure compress: python benchmarks/compress.py DATA MODEL [--methods NAMES] [--keep DIR] [--only BENCHMARK ...]

DATA contains the directories birds and imagenet. VGG-16 is compressed on the even rows of ImageNet's labels.csv and
evaluated on the odd rows. The other models are trained and compressed on the training birds, and evaluated on the
test birds. `--methods paper` decouples VGG-16 at rank 4 without data or search, on the layers of the authors' code.
"""

import argparse
import csv
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import seewhy
from seewhy import Classifier, decomposition
from seewhy.cli.compression import print_compression
from seewhy.data.images import read_model_input
from seewhy.data.names import ClassIndex
from seewhy.decomposition.timing import measure_min_times
from seewhy.defaults import BACKBONE, LATENCY_BATCH_SIZES

type Samples = list[tuple[Path, str]]  # the path and label of each image

MODELS = {"vgg16": "vgg16.tv_in1k", "resnet18": "resnet18.a1_in1k", "default": BACKBONE}
BENCHMARKS = ("compress", "speed", "accuracy", "boxes", "unknowns", "onnx", "epoch")


def load_splits(data: Path, model_name: str) -> tuple[Samples, Samples]:
    """Return the samples to compress on, and those to evaluate on."""
    if model_name != "vgg16":
        train, test = (
            [(path, path.parent.name) for path in sorted((data / "birds" / split).glob("*/*"))]
            for split in ("train", "test")
        )
        return train, test
    with open(data / "imagenet/labels.csv", encoding="utf-8") as file:
        samples = [(data / "imagenet" / row["path"], row["wnid"]) for row in csv.DictReader(file)]
    return samples[::2], samples[1::2]


def evaluate_samples(classifier: Classifier, samples: Samples, topk: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each sample whether its label is among the `topk` classes, and whether it is rejected as unknown."""
    predictions = list(seewhy.predict(classifier, [path for path, _ in samples], topk=topk))
    targets = ClassIndex(classifier.labels, classifier.aliases).find_all([label for _, label in samples])
    pairs = zip(predictions, targets, strict=True)
    is_correct = [classifier.labels[target] in dict(prediction.top) for prediction, target in pairs]
    return np.array(is_correct), np.array([prediction.label is None for prediction in predictions])


def print_latency(runtime: str, batch_size: int, before: float, after: float) -> None:
    print(f"{runtime}, batch {batch_size}: {1000 * before:.1f} ms to {1000 * after:.1f} ms, {before / after:.2f}x")


def measure_speed(classifiers: list[Classifier]) -> None:
    """Time the forward passes of the original and the compressed model, on the kernels that `predict` uses."""

    def run_network(classifier: Classifier, images: Tensor) -> None:
        with classifier.inference_mode():
            classifier.network(images)

    generator = torch.Generator().manual_seed(0)
    for batch_size in LATENCY_BATCH_SIZES:
        calls = []
        for classifier in classifiers:
            pixels = torch.randint(256, (batch_size, *classifier.preprocessing.size, 3), generator=generator)
            calls.append(partial(run_network, classifier, classifier.normalize(pixels)))
        print_latency("PyTorch", batch_size, *measure_min_times(calls, classifiers[0].device, 3))


def measure_accuracy(classifiers: list[Classifier], samples: Samples, topk: int) -> None:
    (was_correct, was_unknown), (is_correct, is_unknown) = (
        evaluate_samples(classifier, samples, topk) for classifier in classifiers
    )
    lost_count, gained_count = (was_correct & ~is_correct).sum(), (is_correct & ~was_correct).sum()
    accuracies = f"{was_correct.mean():.2%} to {is_correct.mean():.2%}"
    print(f"top-{topk} on {len(samples)}: {accuracies}; {lost_count} lost, {gained_count} gained")
    print(f"rejected as unknown: {was_unknown.mean():.1%} to {is_unknown.mean():.1%}")


def measure_unknowns(backbone: str, train: Samples, test: Samples) -> None:
    """Compress a model of 14 species, and evaluate it on all 20."""
    labels = sorted({label for _, label in train})
    known_labels = {labels[index] for index in np.random.RandomState(0).permutation(20)[:14]}
    samples = [(path, label) for path, label in train if label in known_labels]
    original = seewhy.train(samples, model=backbone)
    for classifier in (original, seewhy.compress(original, samples)):
        print(classifier.preprocessing.size, seewhy.evaluate(classifier, test).open_set)


def measure_onnx(classifiers: list[Classifier], samples: Samples, output_directory: Path) -> None:
    exported = [
        seewhy.export(classifier, output_directory / f"{index}.onnx", boxes=False)
        for index, classifier in enumerate(classifiers)
    ]
    for batch_size in LATENCY_BATCH_SIZES:
        times = []
        for model in exported:  # not interleaved, because the idle threads of a session busy-wait
            pixels = np.zeros((batch_size, *model.preprocessing.size, 3), np.uint8)
            times += measure_min_times([partial(model.run, pixels)], torch.device("cpu"), 1)
        print_latency("ONNX Runtime", batch_size, *times)
    paths = [path for path, _ in samples]
    expected, actual = (seewhy.Predictor(model).predict(paths) for model in (classifiers[1], exported[1]))
    pairs = list(zip(expected, actual, strict=True))
    label_count = sum(a.best_guess != b.best_guess for a, b in pairs)
    unknown_count = sum((a.label is None) != (b.label is None) for a, b in pairs)
    print(f"ONNX against PyTorch: {label_count} labels and {unknown_count} unknown decisions of {len(pairs)} differ")


def decouple_as_published(vgg: Classifier, output_directory: Path) -> None:
    layers = [f"features.{index}" for index in (2, 5, 7, 10, 12, 14, 17, 19, 21)]
    decoupled = decomposition.decouple(vgg.module, rank=4, layers=layers)
    image = vgg.normalize(torch.zeros(1, 224, 224, 3))
    before, after = (decomposition.count_operations(module, image) for module in (vgg.module, decoupled))
    print(f"{before / after:.2f}x fewer operations")
    Classifier(decoupled).save(output_directory, overwrite=True)


def estimate_epoch_seconds(classifier: Classifier, samples: Samples) -> float:
    """Return the time of a plain float32 training epoch, extrapolated from a fifth of the images in memory."""
    pixels = np.stack([read_model_input(path, classifier.preprocessing).pixels for path, _ in samples[::5]])
    batches, module = classifier.normalize(pixels).split(24), classifier.module.train()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-5)

    def train_batch(images: Tensor) -> None:
        module(images).logsumexp(1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    train_batch(batches[0])  # warm-up
    start = time.perf_counter()
    for images in batches:
        train_batch(images)
    return (time.perf_counter() - start) * len(samples) / len(pixels)


def run_benchmarks(args: argparse.Namespace, work_directory: Path) -> None:
    train, test = load_splits(args.data, args.model)
    topk = 5 if args.model == "vgg16" else 1
    models_directory = args.keep or work_directory
    original = MODELS["vgg16"] if args.model == "vgg16" else models_directory / args.model
    compressed = models_directory / f"{args.model}-{args.methods}-{args.epochs}"
    if args.model != "vgg16" and not Path(original).exists():
        seewhy.train(train, original, model=MODELS[args.model])
    if "compress" in args.only and args.methods == "paper":
        decouple_as_published(seewhy.load(original), compressed)
    elif "compress" in args.only:
        start = time.perf_counter()
        result = seewhy.compress(
            original, train, compressed, topk=topk, methods=args.methods, epochs=args.epochs, overwrite=True
        )
        print(f"compress took {time.perf_counter() - start:.0f} s")
        print_compression(result, layers=True)
    classifiers = [seewhy.load(original), seewhy.load(compressed)]
    if "speed" in args.only:
        measure_speed(classifiers)
    if "accuracy" in args.only:
        measure_accuracy(classifiers, test, topk)
    if "boxes" in args.only:
        for classifier in classifiers:
            print(seewhy.evaluate(classifier, test, boxes=args.data / "birds/boxes.csv").localization)
    if "unknowns" in args.only:
        measure_unknowns(MODELS[args.model], train, test)
    if "onnx" in args.only:
        measure_onnx(classifiers, test, work_directory)
    if "epoch" in args.only:
        print(f"a training epoch takes {estimate_epoch_seconds(classifiers[0], train):.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--methods", default="auto")
    parser.add_argument("--epochs", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a directory that stores the models between runs")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS[:3])
    with tempfile.TemporaryDirectory() as directory:
        run_benchmarks(parser.parse_args(), Path(directory))
