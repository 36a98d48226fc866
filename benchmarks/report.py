"""Measure the report: python benchmarks/report.py DATA [BENCHMARK ...]

DATA holds the directory birds. `checks` injects wrong labels and duplicates into the test split, and scores the
page's two lists. `size` and `streaming` use a one-layer model, so that the report's own cost dominates.
"""

import json
import logging
import re
import resource
import shutil
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from measuring import create_parser, get_benchmark_name
from PIL import Image, ImageEnhance, ImageOps

import seewhy
from seewhy.data.images import read_model_input
from seewhy.defaults import BACKBONE

FLIP_COUNT, DUPLICATE_COUNT = 30, 15  # of each kind


def crop_image(image: Image.Image, *fractions: float) -> Image.Image:
    """Remove the given `fractions` from the left, top, right and bottom."""
    borders = tuple(round(fraction * image.size[edge % 2]) for edge, fraction in enumerate(fractions))
    return ImageOps.crop(image, borders)


EDITS = {  # name: (function, JPEG quality)
    "recompressed": (lambda image: image, 30),
    "halved": (lambda image: image.reduce(2), 80),
    "brightened": (lambda image: ImageEnhance.Brightness(image).enhance(1.25), 90),
    "mirrored": (ImageOps.mirror, 90),
    "rotated": (lambda image: image.rotate(90, expand=True), 90),
    "5% cropped": (lambda image: crop_image(image, 0.025, 0.025, 0.025, 0.025), 90),
    "10% cropped on two sides": (lambda image: crop_image(image, 0.1, 0, 0, 0.1), 90),
    "20% cropped": (lambda image: crop_image(image, 0.1, 0.1, 0.1, 0.1), 90),
}


def read_records(page: Path) -> list[dict]:
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text("utf-8"))[1])["records"]


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def write_corrupted_split(birds: Path, directory: Path, classifier: seewhy.Classifier) -> None:
    """Write the test split with flipped labels and edited training images. Each file is named KIND@NAME."""
    rng, labels = np.random.default_rng(0), classifier.labels
    for label in labels:
        (directory / label).mkdir(parents=True)
    for index, path in enumerate(rng.permutation(sorted(birds.glob("test/*/*")))):
        kind, label = "clean", path.parent.name
        if index < 2 * FLIP_COUNT:
            confused_with = classifier.summary.per_class[label].confused_with if index >= FLIP_COUNT else None
            kind = "confusable" if confused_with else "random"
            label = confused_with or rng.choice([other for other in labels if other != label])
        shutil.copy(path, directory / label / f"{kind}@{path.name}")
    originals = rng.permutation(sorted(birds.glob("train/*/*")))[: DUPLICATE_COUNT * len(EDITS)]
    for path, (kind, (edit, quality)) in zip(originals, cycle(EDITS.items())):
        image = edit(Image.open(path).convert("RGB"))
        image.save(directory / path.parent.name / f"{kind}@{path.name}", quality=quality)


def create_one_layer_model(paths: list[Path], img_size: int) -> seewhy.Classifier:
    """Return a nearest-neighbor classifier with a class for each image."""
    torch.manual_seed(0)
    body = [torch.nn.Conv2d(3, 32, 8, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    module = torch.nn.Sequential(*body, head := torch.nn.Linear(32, len(paths))).eval().requires_grad_(False)
    labels = [f"{path.parent.name} {index}" for index, path in enumerate(paths)]
    model = seewhy.Classifier(module, labels, img_size=img_size)
    batches = (read_model_input(path, model.preprocessing).pixels[None].copy() for path in paths)
    centers = torch.cat([module[:-1](model.normalize(pixels)) for pixels in batches])
    head.weight.copy_(400 * centers)
    head.bias.copy_(-200 * centers.square().sum(1))
    return seewhy.calibrate(model, list(zip(paths, labels, strict=True)), method="softmax")


def measure_checks(birds: Path, output_directory: Path, backbones: list[str]) -> None:
    for index, backbone in enumerate(backbones):
        data, page = output_directory / f"corrupted-{index}", output_directory / "checks.html"
        classifier = seewhy.train(birds / "train", model=backbone)
        write_corrupted_split(birds, data / "test", classifier)
        (data / "train").symlink_to(birds.resolve() / "train")
        seewhy.evaluate(classifier, data, report=page)
        records = read_records(page)
        kinds, names = np.array([Path(record["name"]).name.split("@") for record in records]).T
        is_suspect = np.array(["labelOdds" in record for record in records])
        is_duplicate = np.array(["isDuplicate" in record for record in records])
        is_flipped, is_edited = np.isin(kinds, ["random", "confusable"]), np.isin(kinds, list(EDITS))
        is_paired = [Path(record.get("original", {}).get("name", "")).name for record in records] == names
        print(backbone)
        print(f"  listed labels that were injected: {is_flipped[is_suspect].sum()} of {is_suspect.sum()}")
        for kind in ("random", "confusable"):
            print(f"    {kind}: found {is_suspect[kinds == kind].sum()} of {(kinds == kind).sum()}")
        precision = f"{is_edited[is_duplicate].sum()} of {is_duplicate.sum()}"
        print(f"  listed duplicates that were injected: {precision}", *names[is_duplicate & ~is_edited])
        print(f"  shown beside their true original: {is_paired.sum()}")
        for kind in EDITS:
            print(f"    {kind}: found {is_duplicate[kinds == kind].sum()} of {DUPLICATE_COUNT}")


def measure_size(birds: Path, output_directory: Path, backbones: list[str]) -> None:
    """Evaluate 10,000 photographs of 1,000 classes, a quarter of them mislabeled."""
    paths, rng = sorted(birds.glob("*/*/*.jpg"))[:1000], np.random.default_rng(0)
    model, targets = create_one_layer_model(paths, 224), np.arange(10_000) // 10
    is_mislabeled = rng.random(len(targets)) < 0.25
    indices = np.where(is_mislabeled, (targets + rng.geometric(0.3, len(targets))) % 1000, targets)
    data = [(paths[index], model.labels[target]) for index, target in zip(indices, targets, strict=True)]
    for report in (None, page := output_directory / "size.html"):
        start = time.process_time()
        seewhy.evaluate(model, data, report=report)
        print(f"  evaluate, report={bool(report)}: {time.process_time() - start:.1f} processor seconds")
    thumbnail_count = sum("webp" in record for record in read_records(page))
    print(f"  {page.stat().st_size / 1e6:.1f} MB, {thumbnail_count} images shown")


def measure_browser(birds: Path, output_directory: Path, backbones: list[str]) -> None:
    """Time the page that `size` wrote, up to the frame that shows each result."""
    from playwright.sync_api import sync_playwright

    paint_time = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
    actions = {
        "filter the gallery": 'document.querySelectorAll("#gallery-filters button")[1].click()',
        "move the slider": "rate.value = 20; rate.oninput()",
        "open a cell": 'document.querySelector("#matrix button").click()',
    }
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.goto((output_directory / "size.html").resolve().as_uri())
        print(f"  open: {page.evaluate(paint_time):.0f} ms")
        for name, action in actions.items():
            body = f"const start = performance.now(); {action}; return await {paint_time} - start;"
            print(f"  {name}: {page.evaluate(f'async () => {{ {body} }}'):.0f} ms")


def measure_streaming(birds: Path, output_directory: Path, backbones: list[str]) -> None:
    """Measure the peak memory of `predict` over 100,000 small images."""
    paths = []
    for path in sorted(birds.glob("train/*/*"))[::6]:
        paths.append(output_directory / path.name)
        Image.open(path).resize((48, 48)).save(paths[-1])
    model, page = create_one_layer_model(paths, 32), output_directory / "streaming.html"
    for count, _ in enumerate(seewhy.predict(model, islice(cycle(paths), 100_000), report=page, workers=0), 1):
        if count in (1_000, 20_000, 100_000):
            print(f"  after {count:,}: peak {get_peak_megabytes():.0f} MB")
    print(f"  after writing {page.stat().st_size / 1e6:.1f} MB: peak {get_peak_megabytes():.0f} MB")


if __name__ == "__main__":
    parser = create_parser(__doc__, (measure_streaming, measure_checks, measure_size, measure_browser))
    parser.add_argument("--backbones", nargs="+", default=[BACKBONE, "resnet18.a1_in1k"])
    parser.add_argument("--keep", type=Path, help="an empty directory to leave the pages in")
    arguments = parser.parse_args()
    logging.getLogger("seewhy").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        for benchmark in arguments.benchmarks:
            print(get_benchmark_name(benchmark), flush=True)
            benchmark(arguments.data / "birds", arguments.keep or Path(directory), arguments.backbones)
