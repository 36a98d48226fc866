"""Measure fine-tuning on the birds: python benchmarks/fine_tuning.py DATA [BENCHMARK ...]

DATA contains the directory birds. The test images are used only to evaluate finished models.
"""

import os
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from main_job import write_large_photos
from measuring import create_parser, measure_median_time, time_call
from pacing_fashion import SAMPLERS, flip_labels
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import seewhy

MODEL = "resnet18.a1_in1k"
LAYERS = ("se", "bam", "cbam", "sk")
# Both were chosen on 180 of the training birds.
MINIMAL_OPTIONS: dict[str, Any] = {"model": MODEL, "epochs": 6}
TUNED_OPTIONS: dict[str, Any] = {"model": MODEL, "epochs": 5, "unfreeze": 4, "img_size": 288}
NOISE_RATES_AND_BUDGETS = [(0, 1), (0, 2), (0.2, 2)]


def compute_test_accuracy(classifier: seewhy.Classifier, birds: Path, **options: Any) -> float:
    return 100 * seewhy.evaluate(classifier, birds / "test", **options).accuracy


def train_baseline(birds: Path) -> torch.nn.Module:
    """Train for five epochs with a conventional PyTorch loop."""
    torch.manual_seed(0)
    model = timm.create_model(MODEL, pretrained=True, num_classes=20).train()
    transform = timm.data.create_transform(224, is_training=True, scale=(0.5, 1), color_jitter=None)
    loader = DataLoader(ImageFolder(birds / "train", transform), 32, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 5 * len(loader))
    for _ in range(5):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
    return model.eval()


def measure_race(birds: Path, work_directory: Path) -> None:
    """Compare the accuracy and the time of `train` with those of the baseline loop."""
    module, baseline_seconds = time_call(partial(train_baseline, birds))
    baseline = seewhy.Classifier(module, sorted(path.name for path in (birds / "train").iterdir()))
    accuracy = compute_test_accuracy(baseline, birds)
    print(f"baseline loop, 5 epochs: {accuracy:.1f}% in {baseline_seconds:.0f} s", flush=True)
    for options in (MINIMAL_OPTIONS, TUNED_OPTIONS):
        classifier, seconds = time_call(
            partial(seewhy.train, birds, work_directory / "model", cache=False, overwrite=True, **options)
        )
        accuracy, ratio = compute_test_accuracy(classifier, birds), seconds / baseline_seconds
        print(f"seewhy {options}: {accuracy:.1f}% in {seconds:.0f} s ({ratio:.2f}x)", flush=True)


def time_forward_backward(image_count: int, memory_format: torch.memory_format) -> float:
    """Return the seconds of the forward and backward passes alone, on images that are in memory."""
    model = timm.create_model(MODEL, pretrained=True, num_classes=20).to(memory_format=memory_format)
    images, labels = torch.randn(16, 3, 224, 224).contiguous(memory_format=memory_format), torch.arange(16)
    return measure_median_time(lambda: F.cross_entropy(model(images), labels).backward(), 10) * image_count / 16


def measure_epoch(birds: Path, work_directory: Path) -> None:
    for title, data in (("birds", birds), ("12 megapixels", write_large_photos(birds, work_directory))):
        classifier = seewhy.train(data, work_directory / "model", model=MODEL, epochs=2, keep="last", overwrite=True)
        first, second = classifier.summary.tuning.history[1:3]
        seconds = second.seconds - first.seconds  # includes one validation and one checkpoint
        contiguous, channels_last = (
            time_forward_backward(second.pictures, memory_format)
            for memory_format in (torch.contiguous_format, torch.channels_last)
        )
        print(
            f"{title}: {second.pictures} images in {seconds:.2f} s; {seconds / contiguous:.2f}x the passes alone, "
            f"{seconds / channels_last:.2f}x with channels-last",
            flush=True,
        )


def measure_layers(birds: Path, _work_directory: Path) -> None:
    for layer in (None, *LAYERS):
        classifier = seewhy.train(birds, insert=layer, amp=True, **TUNED_OPTIONS)
        accuracy = compute_test_accuracy(classifier, birds)
        print(f"{layer}: {accuracy:.1f}%, epoch {classifier.summary.tuning.kept}", flush=True)


def measure_latency(_birds: Path, _work_directory: Path) -> None:
    base = timm.create_model(MODEL, num_classes=20).eval()
    modules = {"none": base} | {name: seewhy.nn.insert(base, name) for name in LAYERS}
    classifiers = {name: seewhy.Classifier(module) for name, module in modules.items()}
    times: dict[tuple[str, int], list[float]] = {key: [] for key in product(modules, (1, 8))}
    for _, (name, batch_size) in product(range(15), times):
        classifier = classifiers[name]
        images = classifier.normalize(torch.zeros(batch_size, 224, 224, 3))
        with classifier.inference_mode():
            times[name, batch_size].append(time_call(partial(classifier, images))[1] / batch_size)
    for name, module in modules.items():
        single_ms, batched_ms = (1000 * np.median(times[name, batch_size]) for batch_size in (1, 8))
        millions = sum(parameter.numel() for parameter in module.parameters()) / 1e6
        print(f"{name}: {millions:.2f} M parameters; {single_ms:.1f} ms at batch 1, {batched_ms:.1f} ms at batch 8")


def measure_samplers(birds: Path, _work_directory: Path) -> None:
    """Paced epochs are shorter, so 5 of them make as many updates as 4 uniform epochs."""
    dataset = ImageFolder(birds / "train")
    paths, targets = zip(*dataset.samples, strict=True)
    train_classifier = partial(
        seewhy.train, model=MODEL, img_size=128, unfreeze=2, amp=True, keep="last", method="softmax"
    )
    for (noise_rate, budget), sampler in product(NOISE_RATES_AND_BUDGETS, SAMPLERS):
        epochs, accuracies = budget * (4 if sampler == "uniform" else 5), []
        for seed in range(3):
            labels = [dataset.classes[target] for target in flip_labels(torch.tensor(targets), noise_rate, seed)]
            classifier = train_classifier(zip(paths, labels, strict=True), epochs=epochs, sampler=sampler, seed=seed)
            accuracies.append(compute_test_accuracy(classifier, birds, amp=True))
        update_count = classifier.summary.tuning.history[-1].updates
        accuracy = f"{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}"
        print(f"{noise_rate:.0%} flipped, {sampler}, {update_count} updates: {accuracy}", flush=True)


if __name__ == "__main__":
    benchmarks = (measure_race, measure_epoch, measure_layers, measure_latency, measure_samplers)
    arguments = create_parser(__doc__, benchmarks).parse_args()
    for benchmark in arguments.benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["SEEWHY_CACHE"] = os.path.join(directory, "cache")
            benchmark(arguments.data / "birds", Path(directory))
