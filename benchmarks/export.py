"""Compare ONNX files with their model directories: python benchmarks/export.py DATA [BENCHMARK ...]

DATA contains the directory birds. Each model is trained on the training birds, exported, and run on the test birds.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import SEEWHY, create_parser, time_command

import seewhy
from seewhy.defaults import BACKBONE
from seewhy.localization import box_iou

BACKBONES = (BACKBONE, "resnet18.a1_in1k")


def measure_agreement(model_directory: Path, onnx_path: Path, paths: list[Path]) -> None:
    expected, actual = (list(seewhy.predict(model, paths, boxes=True)) for model in (model_directory, onnx_path))
    pairs = list(zip(expected, actual, strict=True))
    for name in ("best_guess", "label", "box"):
        print(f"  same {name}: {sum(getattr(a, name) == getattr(b, name) for a, b in pairs)} of {len(pairs)}")
    print(f"  rejected as unknown: {sum(prediction.label is None for prediction in expected)}")
    print(f"  min IoU of the boxes: {min(box_iou(a.box, b.box) for a, b in pairs):.3f}")
    for name in ("confidence", "unknown_score"):
        print(f"  max difference in {name}: {max(abs(getattr(a, name) - getattr(b, name)) for a, b in pairs):.1e}")


def measure_cold_start(model_directory: Path, onnx_path: Path, paths: list[Path]) -> None:
    for flags in ([], ["--boxes"]):
        commands = [(*SEEWHY, "predict", model, paths[0], *flags) for model in (model_directory, onnx_path)]
        rounds = [
            [time_command(*command, work_directory=model_directory.parent)[0] for command in commands] for _ in range(3)
        ]
        torch_seconds, onnx_seconds = np.median(rounds, axis=0)
        print(
            f"  predict {' '.join(flags)}: PyTorch {torch_seconds:.2f} s, ONNX {onnx_seconds:.2f} s, "
            f"{torch_seconds / onnx_seconds:.1f}x faster"
        )


def measure_speed(model_directory: Path, onnx_path: Path, paths: list[Path]) -> None:
    models: dict[str, seewhy.Classifier | seewhy.ExportedModel] = {
        "PyTorch": seewhy.load(model_directory),
        "ONNX": seewhy.ExportedModel(onnx_path),
    }
    paths = paths[::25]
    for boxes in (False, True):
        min_ms = dict.fromkeys(models, np.inf)
        for name in [*models] * 2:
            start = time.perf_counter()
            list(seewhy.predict(models[name], paths, boxes=boxes))
            min_ms[name] = min(min_ms[name], 1000 * (time.perf_counter() - start) / len(paths))
        print(f"  boxes={boxes}: PyTorch {min_ms['PyTorch']:.1f} ms per image, ONNX {min_ms['ONNX']:.1f} ms")


BENCHMARKS = {"answers": measure_agreement, "cold-start": measure_cold_start, "speed": measure_speed}


def main() -> None:
    parser = create_parser(__doc__, BENCHMARKS)
    parser.add_argument("--models", type=Path, help="a directory that stores the models between runs")
    arguments = parser.parse_args()
    paths = sorted(arguments.data.glob("birds/test/*/*"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for backbone in BACKBONES:
            model_directory = (arguments.models or Path(temporary_directory)) / backbone.partition(".")[0]
            onnx_path = model_directory.with_suffix(".onnx")
            if not model_directory.exists():
                seewhy.train(arguments.data / "birds/train", model_directory, model=backbone)
            print(backbone)
            if not onnx_path.exists():
                command = (*SEEWHY, "export", model_directory, "-o", onnx_path)
                seconds, _ = time_command(*command, work_directory=model_directory.parent)
                print(f"  export: {seconds:.1f} s, {onnx_path.stat().st_size / 1e6:.0f} MB")
            for benchmark in arguments.benchmarks:
                benchmark(model_directory, onnx_path, paths)


if __name__ == "__main__":
    main()
