"""Compare the samplers on Fashion-MNIST, in a plain training loop.

python benchmarks/pacing_fashion.py FASHION_DIRECTORY [accuracy] [clock] [selection]
"""

import argparse
import time
from functools import partial
from itertools import chain, islice, product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from layers_experiments import read_fashion_mnist
from measuring import create_parser, measure_min_time
from torch import Tensor, nn

from seewhy import pacing

SAMPLERS = ("uniform", "spl", "spld", "spl-advise")
TRAIN_SIZE, BATCH_SIZE, UPDATE_COUNT = 8000, 64, 1500


def load_split(directory: Path, split: str, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the first `count` images of `split`, normalized, and their labels."""
    images, labels = read_fashion_mnist(directory, split)
    return (images[:count] / 255 - 0.29) / 0.35, labels[:count]


def flip_labels(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Return `labels` with exactly `fraction` of them changed to another class, drawn uniformly."""
    rng, num_classes = np.random.default_rng(seed), int(labels.max()) + 1
    rows = rng.permutation(len(labels))[: round(fraction * len(labels))]
    noisy = labels.clone()
    noisy[rows] = (labels[rows] + torch.from_numpy(rng.integers(1, num_classes, len(rows)))) % num_classes
    return noisy


def create_sampler(name: str, images: Tensor, labels: Tensor, update_count: int, seed: int) -> pacing.Uniform:
    pace = pacing.Pace()
    epochs = round(update_count * BATCH_SIZE / len(labels) / ((pace.start + pace.end) / 2))
    if name == "spl":
        return pacing.SelfPaced(labels, epochs, pace=pace, seed=seed)
    if name == "spld":  # its paper clusters features that exist before training
        groups = pacing.ClusterIndex(F.avg_pool2d(images, 4).flatten(1), labels, seed=seed).clusters
        return pacing.DiverseSelfPaced(labels, groups, epochs, pace=pace, seed=seed)
    if name == "spl-advise":
        return pacing.Advise(labels, epochs, pace=pace, seed=seed)
    return pacing.Uniform(labels, seed=seed)


def build_model() -> nn.Sequential:
    """Return a CNN of three layers, as a backbone followed by a head."""
    stages = [
        (nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU())
        for in_channels, out_channels, stride in ((1, 16, 2), (16, 32, 1), (32, 64, 2))
    ]
    backbone = nn.Sequential(*chain(*stages), nn.Flatten(), nn.Linear(64 * 49, 64), nn.ReLU())
    return nn.Sequential(backbone, nn.Linear(64, 10)).to(memory_format=torch.channels_last)


def train_model(
    sampler_name: str, images: Tensor, labels: Tensor, update_count: int, seed: int
) -> tuple[nn.Module, float, float]:
    """Return the model after exactly `update_count` batches, the total seconds, and the seconds spent on pacing."""
    torch.manual_seed(seed)
    backbone, head = model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, update_count, pct_start=0.15)

    def compute_losses(rows: Tensor) -> tuple[Tensor, Tensor]:
        features = backbone(images[rows])
        return F.cross_entropy(head(features), labels[rows], reduction="none"), features

    start, update_seconds, remaining_count = time.perf_counter(), 0.0, update_count
    sampler = create_sampler(sampler_name, images, labels, update_count, seed)
    while remaining_count:
        for rows in islice(torch.tensor(list(sampler)).split(BATCH_SIZE), remaining_count):
            update_start = time.perf_counter()
            losses, features = compute_losses(rows)
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            scheduler.step()
            update_seconds += time.perf_counter() - update_start
            sampler.update(rows, losses, features)
            remaining_count -= 1
        model.eval()
        with torch.no_grad():
            for rows in filter(len, sampler.overdue().split(2 * BATCH_SIZE)):
                sampler.update(rows, *compute_losses(rows))
        model.train()
    seconds = time.perf_counter() - start
    return model.eval(), seconds, seconds - update_seconds


@torch.no_grad()
def compute_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(128)])
    return 100 * float((predictions == labels).double().mean())


def measure_accuracy(arguments: argparse.Namespace) -> None:
    (images, labels), test = (load_split(arguments.data, "train", TRAIN_SIZE), load_split(arguments.data, "t10k"))
    for noise_rate, sampler, update_count in product((0, 0.2), SAMPLERS, (UPDATE_COUNT // 2, UPDATE_COUNT)):
        accuracies = []
        for seed in range(3):
            model, _, _ = train_model(sampler, images, flip_labels(labels, noise_rate, seed), update_count, seed)
            accuracies.append(compute_accuracy(model, *test))
        accuracy = f"{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}"
        print(f"{noise_rate:.0%} flipped, {sampler}, {update_count} updates: {accuracy}", flush=True)


def measure_clock(arguments: argparse.Namespace) -> None:
    """Measure the wall-clock time of training, and the fraction of it that the sampler takes."""
    images, labels = load_split(arguments.data, "train", TRAIN_SIZE)
    train_model("spl-advise", images, labels, 200, 0)  # warm-up
    for sampler in SAMPLERS:
        _, seconds, pacing_seconds = train_model(sampler, images, labels, UPDATE_COUNT, 0)
        print(f"{sampler}: {seconds:.1f} s for {UPDATE_COUNT} updates, {pacing_seconds / seconds:.1%} on pacing")


def measure_selection(arguments: argparse.Namespace) -> None:
    for count in (10**6, 10**7) if arguments.large else (10**6,):
        losses, groups = torch.empty(count).exponential_(), torch.randint(8000, [count])
        spl = pacing.SelfPaced(groups // 8, 10, losses=losses)
        spld = pacing.DiverseSelfPaced(groups // 8, groups, 10, losses=losses)
        functions = {
            "torch.sort": losses.sort,
            "numpy.argsort": losses.numpy().argsort,
            "select": partial(pacing.select, losses, groups, 0.05, 0.2),
            "select, every loss close to the pace": partial(pacing.select, losses, groups, 0, 20),
            "SelfPaced.draw, with its shuffle": spl.draw,
            "DiverseSelfPaced.draw": spld.draw,
        }
        for name, function in functions.items():
            print(f"{count:,} examples, {name}: {1000 * measure_min_time(function):.0f} ms", flush=True)


if __name__ == "__main__":
    parser = create_parser(__doc__, (measure_accuracy, measure_clock, measure_selection))
    parser.add_argument("--large", action="store_true", help="also select among ten million examples")
    arguments = parser.parse_args()
    for benchmark in arguments.benchmarks:
        benchmark(arguments)
