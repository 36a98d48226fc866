"""Compare erasing methods with plain CAM and the default map, on ResNet-18 with equal training on the birds.

python benchmarks/localization_erasing.py DATA/birds [--keep DIRECTORY] [LAYER ...]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import seewhy
from seewhy.data.box_table import read_box_table
from seewhy.data.images import read_image
from seewhy.localization import BoxAccuracy

LAYERS = ("none", "adl", "hide_and_seek", "acol", "maxdrop", "spatial_dropout")
METRICS = ("max_box_acc", "max_box_acc_v2", "gt_known", "top1")
TRAIN_OPTIONS: dict[str, Any] = {
    "model": "resnet18.a1_in1k",
    "epochs": 5,
    "unfreeze": 4,
    "output_stride": 16,
    "keep": "last",
    "hflip": 0.5,
    "amp": True,
    "method": "softmax",
}


def evaluate_centered_blob(birds: Path) -> None:
    """Print the protocol's baseline, which uses the same Gaussian as the map of every image."""
    coordinates = np.linspace(-1, 1, 224)
    blob, metric = np.exp(-(coordinates[:, None] ** 2 + coordinates**2) / 2), BoxAccuracy()
    for row in read_box_table(birds / "boxes.csv"):
        if row.name.startswith("test/"):
            image = read_image(row.path, (8, 8))  # only the original size is needed
            metric.add(blob, [row.box], (image.width, image.height))
    print(f"| | centered blob | | {100 * metric.max_box_acc():.1f} | {100 * metric.max_box_acc_v2():.1f} | | |")


def evaluate_layer(birds: Path, layer: str, model_directory: Path) -> None:
    """Train with `layer` inserted, unless `model_directory` has the model already, and print its rows."""
    if not (model_directory / "config.json").exists():
        seewhy.train(birds, model_directory, insert=None if layer == "none" else layer, **TRAIN_OPTIONS)
    for method in ("cam", "auto") if layer == "none" else ("cam",):
        evaluation = seewhy.evaluate(model_directory, birds, boxes=birds / "boxes.csv", box_method=method, amp=True)
        rates = [evaluation.accuracy, *(evaluation.localization[name] for name in METRICS)]
        cells = " | ".join(f"{100 * rate:.1f}" for rate in rates)
        print(f"| {layer} | {'default' if method == 'auto' else 'CAM'} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("birds", type=Path)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument("--keep", type=Path, help="a directory that stores the models between runs")
    arguments = parser.parse_intermixed_args()
    print("| Trained with | Map | Accuracy | MaxBoxAcc | MaxBoxAccV2 | GT-known | Top-1 |")
    print("|---|---|---|---|---|---|---|")
    evaluate_centered_blob(arguments.birds)
    with tempfile.TemporaryDirectory() as directory:
        for layer in arguments.layers:
            evaluate_layer(arguments.birds, layer, (arguments.keep or Path(directory)) / layer)


if __name__ == "__main__":
    main()
