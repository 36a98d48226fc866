"""Three small experiments on the layers, with three seeds each.

    python benchmarks/layers_experiments.py DATA [--only debayer|streets|attention]

DATA contains `photos/` (BSDS500) and `streets/` (CamVid). The attention plot uses Fashion-MNIST, which Debian
packages as `dataset-fashion-mnist`. All hyperparameters were fixed before any test image was evaluated.
"""

import argparse
import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import seewhy.nn as layers

type Metrics = dict[str, float]
type Split = tuple[Tensor, Tensor]  # images and targets
type NormFactory = Callable[[int], nn.Module]

SEEDS = (0, 1, 2)
CAMVID_CLASS_COUNT = 11  # also the label of unlabeled pixels


def train_model(model: nn.Module, compute_loss: Callable[[], Tensor], *, step_count: int, lr: float) -> None:
    """Train `model` in place, then freeze it in evaluation mode. `compute_loss` samples its own batch."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=step_count, pct_start=0.1)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        scheduler.step()
    model.eval().requires_grad_(False)


def print_metrics(name: str, trials: list[Metrics]) -> None:
    columns = {key: [trial[key] for trial in trials] for key in trials[0]}
    cells = [f"{key} {np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}" for key, values in columns.items()]
    print(f"{name:16}", *cells, sep="  ", flush=True)


def read_image(path: Path, downscale: int = 1) -> Tensor:
    pixels = np.array(Image.open(path).convert("RGB").reduce(downscale))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255 - 0.5


def apply_bayer_filter(images: Tensor) -> Tensor:
    """Zero all but one color per pixel, in the RGGB pattern."""
    rows, columns = (torch.arange(size) % 2 for size in images.shape[2:])
    mask = torch.arange(3)[:, None, None] == rows[:, None] + columns
    return (images * mask).contiguous(memory_format=torch.channels_last)


def sample_crops(images: list[Tensor], count: int, size: int, rng: np.random.Generator) -> Tensor:
    sampled = [images[index] for index in rng.integers(len(images), size=count)]
    corners = [rng.integers(np.array(image.shape[1:]) - size + 1) for image in sampled]
    crops = [image[:, y : y + size, x : x + size] for image, (y, x) in zip(sampled, corners, strict=True)]
    return torch.stack(crops)


def run_debayer_trial(padding: str, seed: int, train: list[Tensor], test: list[Tensor]) -> Metrics:
    torch.manual_seed(seed)
    build_conv = partial(nn.Conv2d, kernel_size=3, padding=1, padding_mode=padding.replace("boundary", "zeros"))
    hidden = [layer for _ in range(3) for layer in (build_conv(24, 24), nn.ReLU())]
    model = nn.Sequential(build_conv(3, 24), nn.ReLU(), *hidden, build_conv(24, 3))
    if padding == "boundary":
        model = layers.insert(model, "boundary")
    rng = np.random.default_rng(seed)

    def compute_loss() -> Tensor:
        crops = sample_crops(train, 8, 32, rng)
        return F.l1_loss(model(apply_bayer_filter(crops)), crops)

    train_model(model, compute_loss, step_count=4000, lr=3e-3)
    batches = sample_crops(test, 512, 64, np.random.default_rng(100)).split(32)
    mse = torch.cat([(model(apply_bayer_filter(batch)) - batch).square() for batch in batches]).mean((0, 1))
    is_border = F.pad(torch.zeros(60, 60), (2, 2, 2, 2), value=1).bool()
    regions = {"border": mse[is_border], "interior": mse[~is_border], "full tile": mse}
    return {name: -10 * region.mean().log10().item() for name, region in regions.items()}


def run_debayer_experiment(data_directory: Path) -> None:
    """PSNR in dB on 64-pixel tiles of 7 test photographs; the border is the outer two pixels."""
    images = [read_image(path) for path in sorted((data_directory / "photos").glob("*.jpg"))]
    for padding in ("zeros", "reflect", "replicate", "boundary"):
        print_metrics(padding, [run_debayer_trial(padding, seed, images[:18], images[18:]) for seed in SEEDS])


class SmallUNet(nn.Module):
    """A U-Net with feature maps at 1/2, 1/4 and 1/8 of the image size."""

    def __init__(self, build_norm: NormFactory) -> None:
        super().__init__()

        def build_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
            return nn.Sequential(conv, build_norm(out_channels), nn.ReLU())

        widths = ((3, 16), (16, 32), (32, 64))
        self.encoder = nn.ModuleList(nn.Sequential(build_block(a, b, 2), build_block(b, b)) for a, b in widths)
        self.decoder = nn.ModuleList([build_block(64 + 32, 32), build_block(32 + 16, 16)])
        self.head = nn.Conv2d(16, CAMVID_CLASS_COUNT, 1)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [x := stage(x) for stage in self.encoder]
        for block, skip in zip(self.decoder, pyramid[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def read_camvid(directory: Path) -> Split:
    """Return images at 240x180 and masks at 120x90, the size of the network's output."""
    paths = sorted((directory / "images").iterdir())
    masks = [np.array(Image.open(directory / "masks" / f"{path.stem}.png"))[2::4, 2::4] for path in paths]
    return torch.stack([read_image(path, 2) for path in paths]), torch.from_numpy(np.stack(masks)).long()


def run_segmentation_trial(build_norm: NormFactory, seed: int, train: Split, test: Split) -> Metrics:
    torch.manual_seed(seed)
    model = SmallUNet(build_norm)

    def compute_loss() -> Tensor:
        indices = torch.randperm(len(train[0]))[:2]
        flip_dims = [-1] if torch.rand(()) < 0.5 else []
        images, masks = (tensor[indices].flip(flip_dims) for tensor in train)
        return F.cross_entropy(model(images), masks, ignore_index=CAMVID_CLASS_COUNT)

    train_model(model, compute_loss, step_count=1200, lr=1e-2)
    images, masks = test
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(2)])
    pairs = (masks * CAMVID_CLASS_COUNT + predictions)[masks < CAMVID_CLASS_COUNT]
    confusion = pairs.bincount(minlength=CAMVID_CLASS_COUNT**2).view(CAMVID_CLASS_COUNT, -1)
    true_positives = confusion.diag()
    iou = true_positives / (confusion.sum(0) + confusion.sum(1) - true_positives)
    accuracy = true_positives.sum() / confusion.sum()
    return {"mIoU": 100 * iou.mean().item(), "pixel accuracy": 100 * accuracy.item()}


def run_segmentation_experiment(data_directory: Path) -> None:
    """Segmentation at batch size 2. GroupNorm has the same groups as LCN, so only the window differs."""
    train, test = (read_camvid(data_directory / "streets" / split) for split in ("train", "test"))
    norms = {
        "BatchNorm": nn.BatchNorm2d,
        "GroupNorm": lambda channels: nn.GroupNorm(channels // 2, channels),
        "LCN, window 63": partial(layers.LocalContextNorm, window=63),
        "LCN, window 31": partial(layers.LocalContextNorm, window=31),
    }
    for name, build_norm in norms.items():
        print_metrics(name, [run_segmentation_trial(build_norm, seed, train, test) for seed in SEEDS])


def read_fashion_mnist(directory: Path, split: str) -> Split:
    """Return the (N, 1, 28, 28) uint8 images and (N,) labels of a Fashion-MNIST split, "train" or "t10k"."""

    def read_idx(name: str, header_size: int) -> Tensor:
        content = gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_size)

    return read_idx("images-idx3", 16).view(-1, 1, 28, 28), read_idx("labels-idx1", 8).long()


def resize_on_canvas(images: Tensor, sizes: Tensor) -> Tensor:
    """Resize each image to its size in pixels, and center it on a black 48x48 canvas."""
    transforms = torch.eye(2, 3) * (48 / sizes)[:, None, None]
    grid = F.affine_grid(transforms, [len(images), 1, 48, 48], align_corners=False)
    return F.grid_sample(images / 255, grid, align_corners=False)


def run_attention_trial(seed: int, sizes: Tensor, train: Split, test: Split) -> tuple[Tensor, float]:
    """Return the (sizes, units) mean attention on the wide branch, and the accuracy over all sizes."""
    torch.manual_seed(seed)
    stem = [nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    units = [layers.SelectiveKernel(a, b, stride=s) for a, b, s in ((16, 16, 1), (16, 32, 2), (32, 64, 2))]
    model = nn.Sequential(*stem, *units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    model.to(memory_format=torch.channels_last)

    def compute_loss() -> Tensor:
        indices = torch.randint(len(train[0]), (64,))
        batch = resize_on_canvas(train[0][indices], torch.empty(64).uniform_(sizes[0], sizes[-1]))
        return F.cross_entropy(model(batch), train[1][indices])

    train_model(model, compute_loss, step_count=2000, lr=1e-2)
    images, labels = (tensor[:1000] for tensor in test)
    curves, is_correct = [], []
    for size in sizes:
        batch = resize_on_canvas(images, size.expand(len(images)))
        attention = layers.branch_attention(model, batch)
        curves.append([weights[:, 1].mean().item() for weights in attention.values()])
        is_correct.append(model(batch).argmax(1) == labels)
    return torch.tensor(curves), 100 * torch.cat(is_correct).float().mean().item()


def run_attention_experiment(fashion_directory: Path, plot_path: Path) -> None:
    """Train a small SK network on objects of many sizes, then plot its branch attention against the size."""
    from matplotlib.figure import Figure

    sizes = torch.linspace(16, 48, 9)
    train, test = (read_fashion_mnist(fashion_directory, "train"), read_fashion_mnist(fashion_directory, "t10k"))
    trials = [run_attention_trial(seed, sizes, train, test) for seed in SEEDS]
    print_metrics("accuracy", [{"percent": accuracy} for _, accuracy in trials])
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for unit, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        endpoints = [100 * curves[[0, -1], unit] for curves, _ in trials]
        print_metrics(f"unit {unit + 1}", [{"at 16": a, "at 48": b, "change": b - a} for a, b in endpoints])
        for seed, (curves, _) in zip(SEEDS, trials, strict=True):
            axes.plot(sizes, curves[:, unit], marker=".", label=f"seed {seed}")
        axes.set(title=f"SK unit {unit + 1}", xlabel="object size (pixels)")
    figure.axes[0].set_ylabel("attention on the wide branch")
    figure.axes[0].legend(frameon=False)
    figure.savefig(plot_path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["debayer", "streets", "attention"])
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--plot", type=Path, default=Path("docs/images/sk-attention.png"))
    args = parser.parse_args()
    experiments = {
        "debayer": partial(run_debayer_experiment, args.data),
        "streets": partial(run_segmentation_experiment, args.data),
        "attention": partial(run_attention_experiment, args.fashion_mnist, args.plot),
    }
    for name, run_experiment in experiments.items():
        if args.only in (None, name):
            print(f"{name}: {run_experiment.func.__doc__}", flush=True)
            run_experiment()
