"""Time every command on small and large inputs: python benchmarks/scale.py DATA [BENCHMARK ...]

DATA contains the directory birds, from which all images are derived. The backbone is ResNet-18 at 64 pixels, which
takes about a millisecond, so that seewhy's overhead is visible. Each command runs in a subprocess, then in this one.
"""

import logging
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from main_job import time_eager_baseline, write_crops, write_large_photos
from measuring import SEEWHY, create_parser, get_benchmark_name, time_call, time_command

import seewhy

BACKBONE, IMAGE_SIZE = "resnet18.a1_in1k", 64
SINGLE_IMAGE_ROWS = ["predict", "predict --boxes", "explain", "predict, exported"]


class Job(NamedTuple):
    """One call of a command. If the command writes an output, that is the last of `arguments`."""

    command: str
    arguments: list
    options: dict

    def to_command_line(self) -> list:
        arguments = list(self.arguments)
        if self.command not in ("predict", "evaluate"):
            arguments.insert(-1, "-o")
        for name, value in self.options.items():
            flag = name.replace("_", "-")
            arguments += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", value]
        return [*SEEWHY, self.command, *arguments]

    def run_in_process(self) -> None:
        result = getattr(seewhy, self.command)(*self.arguments, **self.options)
        if self.command == "predict":
            list(result)


def create_jobs(data: Path, output: Path) -> dict[str, Job]:
    """Return the job of each table row. The jobs read `data`, and write into the directory `output`."""
    model, onnx_path = output / "model", output / "model.onnx"
    options = {"model": BACKBONE, "img_size": IMAGE_SIZE, "cache": False}
    return {
        "train": Job("train", [data, model], options),
        "train --epochs 1": Job("train", [data, output / "tuned"], options | {"epochs": 1, "unfreeze": 1}),
        "calibrate": Job("calibrate", [model, data, output / "calibrated"], {"cache": False}),
        "predict": Job("predict", [model, data], {}),
        "predict --boxes": Job("predict", [model, data], {"boxes": True}),
        "explain": Job("explain", [model, data, output / "maps"], {}),
        "annotate": Job("annotate", [model, data, output / "annotations"], {}),
        "evaluate": Job("evaluate", [model, data], {}),
        "evaluate --report": Job("evaluate", [model, data], {"report": output / "report.html"}),
        "compress": Job("compress", [model, data, output / "compressed"], {"cache": False}),
        "export": Job("export", [model, onnx_path], {}),
        "predict, exported": Job("predict", [onnx_path, data], {}),
    }


def time_jobs(data: Path, work_directory: Path, rows: list[str] | None, image: Path | None = None) -> None:
    """Print the table's `rows`, by default all. If `image` is given, `data` only trains the model."""
    outputs = work_directory / "command", work_directory / "python"
    rows = rows or list(create_jobs(data, work_directory))
    prerequisites = ["train", "export"] if "predict, exported" in rows else ["train"]
    for output in outputs:
        for row in prerequisites:
            if row not in rows:
                create_jobs(data, output)[row].run_in_process()
    for row in rows:
        command_job, python_job = (create_jobs(image or data, output)[row] for output in outputs)
        seconds, peak_memory = time_command(*command_job.to_command_line(), work_directory=work_directory)
        _, python_seconds = time_call(python_job.run_in_process)
        print(f"| {row} | {seconds:.1f} s, {peak_memory:.0f} MB | {python_seconds:.2f} s |", flush=True)
    paths = [image] if image else sorted(data.glob("*/*"))
    print(f"| eager baseline | | {time_eager_baseline(outputs[1] / 'model', paths, batch_size=32):.2f} s |")


def measure_one_thumbnail(birds: Path, work_directory: Path, rows: list[str] | None) -> None:
    data = write_crops(birds, work_directory / "data", 2, 20, IMAGE_SIZE)
    time_jobs(data, work_directory, rows or SINGLE_IMAGE_ROWS, min(data.glob("*/*")))


def measure_one_photo(birds: Path, work_directory: Path, rows: list[str] | None) -> None:
    (photo,) = write_large_photos(birds, work_directory, 1).glob("*/*")
    data = write_crops(birds, work_directory / "data", 2, 20, IMAGE_SIZE)
    time_jobs(data, work_directory, rows or SINGLE_IMAGE_ROWS, photo)


def measure_photos(birds: Path, work_directory: Path, rows: list[str] | None) -> None:
    """60 images of 12 megapixels in 2 classes."""
    time_jobs(write_large_photos(birds, work_directory, 60), work_directory, rows)


def measure_thousand(birds: Path, work_directory: Path, rows: list[str] | None) -> None:
    """1,000 thumbnails in 2 classes."""
    time_jobs(write_crops(birds, work_directory / "data", 2, 500, IMAGE_SIZE), work_directory, rows)


def measure_ten_thousand(birds: Path, work_directory: Path, rows: list[str] | None) -> None:
    """10,000 thumbnails in 2 classes."""
    time_jobs(write_crops(birds, work_directory / "data", 2, 5000, IMAGE_SIZE), work_directory, rows)


def measure_many_classes(birds: Path, work_directory: Path, rows: list[str] | None) -> None:
    """10,000 thumbnails in 1,000 classes."""
    time_jobs(write_crops(birds, work_directory / "data", 1000, 10, IMAGE_SIZE), work_directory, rows)


BENCHMARKS = (
    measure_one_thumbnail,
    measure_one_photo,
    measure_photos,
    measure_thousand,
    measure_ten_thousand,
    measure_many_classes,
)

if __name__ == "__main__":
    parser = create_parser(__doc__, BENCHMARKS)
    parser.add_argument("--rows", nargs="+", choices=list(create_jobs(Path(), Path())), help="by default all")
    arguments = parser.parse_args()
    logging.getLogger("seewhy").setLevel(logging.ERROR)
    for benchmark in arguments.benchmarks:
        print(f"\n| {get_benchmark_name(benchmark)} | Command | Python |", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            os.environ["SEEWHY_CACHE"] = directory
            benchmark(arguments.data / "birds", Path(directory), arguments.rows)
