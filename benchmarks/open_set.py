"""Measure the unknown scorers: python benchmarks/open_set.py DATA [BENCHMARK ...]

DATA contains the directory birds. By default, Fashion-MNIST's four files are read from the directory of Debian's
dataset-fashion-mnist. Every model is trained with the defaults, and no setting is chosen on the test images.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from layers_experiments import read_fashion_mnist
from measuring import create_parser, measure_min_time
from torch import Tensor

import seewhy
from seewhy import openset
from seewhy.defaults import BACKBONE
from seewhy.openset.examples import Activations, Examples
from seewhy.options import RuntimeOptions
from seewhy.training.extraction import extract_features

BACKBONES = (BACKBONE, "efficientnet_b0.ra_in1k", "resnet18.a1_in1k")


def compute_activations(classifier: seewhy.Classifier, sources: list, *, cache: bool) -> Activations:
    """Return the logits and features of `sources` on the CPU. Unlike `predict`, this can use the feature cache."""
    feature_set = extract_features(
        classifier, sources, [-1] * len(sources), RuntimeOptions(), cache=cache, unreadable={}
    )
    return Activations(classifier.apply_head(feature_set.features).logits, feature_set.features.pooled)


def evaluate_split(train: list, test: list, known_labels: set, **options: Any) -> dict[str, float]:
    """Return each scorer's AUROC, and the AUROC and reject rates of "auto", from (image, label) pairs."""
    train = [(image, label) for image, label in train if label in known_labels]
    classifier = seewhy.train(train, **options)
    train_outputs, test_outputs = (
        compute_activations(classifier, [image for image, _ in samples], cache=True) for samples in (train, test)
    )
    record, head = classifier.training_record, classifier.head.to_linear().cpu()
    logits = record.fold_heads.compute_logits(train_outputs.features, record.folds)
    labels = torch.tensor([classifier.labels.index(str(label)) for _, label in train])
    examples = Examples(Activations(logits, train_outputs.features), labels, record.folds, head)
    scorers = {name: examples.fit_scorer(name) for name in openset.SCORERS}
    scorers["openmax, published"] = openset.OpenMax(published=True).fit(logits, labels)

    verdict = classifier.detector.cpu()(test_outputs.logits, test_outputs.features)
    scores = {name: scorer.score(test_outputs.read_by(scorer)) for name, scorer in scorers.items()}
    scores["auto"] = verdict.score
    is_known = torch.tensor([label in known_labels for _, label in test])
    print(f"  auto selected {classifier.detector.method}", flush=True)
    return {name: openset.auroc(score[is_known], score[~is_known]) for name, score in scores.items()} | {
        "known rejected": float(verdict.unknown[is_known].float().mean()),
        "unknown rejected": float(verdict.unknown[~is_known].float().mean()),
    }


def evaluate_dataset(
    title: str, train: list, test: list, *, known_count: int, split_count: int, **options: Any
) -> None:
    """Print the metrics over `split_count` random choices of `known_count` classes to train on."""
    print(title)
    labels, metrics = sorted({label for _, label in train}), defaultdict(list)
    for seed in range(split_count):
        indices = np.random.RandomState(seed).permutation(len(labels))[:known_count]
        for name, value in evaluate_split(train, test, {labels[index] for index in indices}, **options).items():
            metrics[name].append(100 * value)
    for name, values in metrics.items():
        cells = " ".join(f"{value:.1f}" for value in values)
        print(f"  {name:22} {np.mean(values):5.1f}   ({cells})", flush=True)


def measure_birds(arguments: argparse.Namespace) -> None:
    train, test = (
        [(path, path.parent.name) for path in sorted(arguments.data.glob(f"birds/{split}/*/*"))]
        for split in ("train", "test")
    )
    for backbone in BACKBONES:
        evaluate_dataset(f"birds, {backbone}", train, test, known_count=14, split_count=4, model=backbone)


def measure_fashion(arguments: argparse.Namespace) -> None:
    def read_samples(split: str, count: int) -> list:
        images, labels = read_fashion_mnist(arguments.fashion, split)
        return list(zip(images[:count, 0].numpy(), labels[:count].tolist(), strict=True))

    train, test = read_samples("train", 3000), read_samples("t10k", 2000)
    evaluate_dataset("Fashion-MNIST at 112 pixels", train, test, known_count=6, split_count=5, img_size=112)


def fit_with_libmr(logits: Tensor, labels: Tensor) -> None:
    """Fit OpenMax's Weibull models in a loop over the classes."""
    import libmr

    values, targets = logits.numpy(), labels.numpy()
    is_correct = values.argmax(1) == targets
    for label in range(values.shape[1]):
        rows = values[is_correct & (targets == label)]
        mean = rows.mean(0)
        cosines = rows @ mean / np.linalg.norm(rows, axis=1) / np.linalg.norm(mean)
        libmr.MR().fit_high((np.linalg.norm(rows - mean, axis=1) / 200 + 1 - cosines).tolist(), 20)


def time_openmax() -> None:
    import libmr  # noqa: F401  (outside the timed call)
    from pytorch_ood.detector import OpenMax as BaselineOpenMax

    torch.manual_seed(0)
    for num_classes in (14, 100, 1000):
        labels = torch.arange(num_classes).repeat(50)
        logits = torch.randn(len(labels), num_classes) + 6 * torch.nn.functional.one_hot(labels)
        rows = logits[torch.randint(len(labels), [2000])]
        scorer, baseline = (openset.OpenMax().fit(logits, labels), BaselineOpenMax(None).fit_logits(logits, labels))
        seconds = measure_min_time(partial(scorer.score, rows), 20)
        baseline_seconds = measure_min_time(partial(baseline.predict_logits, rows), 2)
        print(
            f"score 2,000 rows of {num_classes} classes: {1000 * seconds:.1f} ms; "
            f"pytorch-ood {baseline_seconds:.2f} s; {baseline_seconds / seconds:.0f}x"
        )
    seconds = measure_min_time(lambda: openset.OpenMax().fit(logits, labels))
    baseline_seconds = measure_min_time(partial(fit_with_libmr, logits, labels))
    print(
        f"fit 50,000 rows of 1,000 classes: {seconds:.3f} s; "
        f"libmr loop {baseline_seconds:.3f} s; {baseline_seconds / seconds:.2f}x"
    )


def time_detector(classifier: seewhy.Classifier, paths: list[Path]) -> None:
    """Print the detector's time for each image, and its fraction of the time of `predict`."""
    batch_size = seewhy.Predictor(classifier).batch_size
    batch = compute_activations(classifier, paths[:batch_size], cache=False)
    seconds = measure_min_time(lambda: classifier.detector(batch.logits, batch.features), 50) / batch_size
    predict_seconds = measure_min_time(lambda: list(seewhy.predict(classifier, paths)), 2) / len(paths)
    fraction = seconds / predict_seconds
    print(f"{classifier.detector.method}: {1000 * seconds:.2f} ms per image, {fraction:.2%} of predict")


def measure_speed(arguments: argparse.Namespace) -> None:
    time_openmax()
    time_detector(seewhy.train(arguments.data / "birds/train"), sorted(arguments.data.glob("birds/test/*/*"))[:40])


if __name__ == "__main__":
    parser = create_parser(__doc__, (measure_birds, measure_fashion, measure_speed))
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    for benchmark in arguments.benchmarks:
        benchmark(arguments)
