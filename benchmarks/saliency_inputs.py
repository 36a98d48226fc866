"""Models, images, caching and printing for the saliency benchmarks."""

import csv
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn

SIZE = 224


@dataclass(frozen=True)
class Sample:
    name: str
    image: Tensor  # (1, 3, SIZE, SIZE), normalized
    label: int
    boxes: Tensor  # (K, 4), in the pixels of `image`


def load_model(name: str, *, bfloat16: bool = False, **options: int) -> nn.Module:
    model = timm.create_model(name, pretrained=True, **options).eval()
    return model.to(torch.bfloat16, memory_format=torch.channels_last) if bfloat16 else model


def load_imagenet_samples(data_directory: Path, model: nn.Module, count: int) -> list[Sample]:
    """Return the first `count` images of a fixed shuffle. Settings were tuned on those from index 500 on."""
    with (data_directory / "imagenet/labels.csv").open() as file:
        labels = {row["path"]: int(row["index"]) for row in csv.DictReader(file)}
    return _load_samples(data_directory / "imagenet", labels, model, count)


def load_bird_samples(data_directory: Path, split: str, model: nn.Module, count: int) -> list[Sample]:
    directory = data_directory / "birds"
    labels = {
        path.relative_to(directory).as_posix(): label
        for label, species in enumerate(sorted((directory / split).iterdir()))
        for path in sorted(species.iterdir())
    }
    return _load_samples(directory, labels, model, count)


def _load_samples(directory: Path, labels: dict[str, int], model: nn.Module, count: int) -> list[Sample]:
    boxes = defaultdict(list)
    with (directory / "boxes.csv").open() as file:
        for row in csv.DictReader(file):
            boxes[row["path"]].append([float(row[corner]) for corner in ("x0", "y0", "x1", "y1")])
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    samples = []
    for path in np.random.default_rng(0).permutation(list(labels))[:count]:
        with Image.open(directory / path) as original:
            pixels = np.array(original.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR))
            scale = SIZE / torch.tensor(original.size * 2)
        image = (torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255 - mean) / std
        samples.append(Sample(Path(path).stem, image[None], labels[path], torch.tensor(boxes[path]) * scale))
    return samples


def load_or_compute(file: Path, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, load_or_compute in `file` so that an interrupted run can resume."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)
    return torch.load(file)


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
