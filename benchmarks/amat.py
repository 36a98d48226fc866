"""Measure AMAT: python benchmarks/amat.py DATA [BENCHMARK ...]

DATA contains the directory photos. All benchmarks together take about two minutes on two cores.
"""

import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
from measuring import SEEWHY, create_parser, measure_median_time, time_command
from PIL import Image
from scipy import fft
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from seewhy import contours

SETTINGS = {
    "fine": {},
    "fine, 5% of pixels": {"max_points": 0.05},
    "fine, not simplified": {"simplify": False},
    "coarse": {"detail": "coarse"},
}
TUNING_SPLIT = slice(0, 24, 3)  # the sorted photographs on which the defaults were chosen


def load_photos(data: Path) -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in sorted((data / "photos").glob("*.jpg"))]


def compute_metrics(rgb: np.ndarray, reconstruction: np.ndarray) -> tuple[float, float]:
    psnr = peak_signal_noise_ratio(rgb, reconstruction)
    return psnr, structural_similarity(rgb, reconstruction, channel_axis=2)


def evaluate_amat(rgb: np.ndarray, options: dict) -> tuple[float, float, float]:
    """Return the PSNR, the SSIM and the fraction of pixels that are stored."""
    axis = contours.amat(rgb, **options)
    return *compute_metrics(rgb, axis.reconstruct()), axis.share


def evaluate_resampling(rgb: np.ndarray) -> tuple[float, float, float]:
    """The baseline stores a tenth of the pixels on a regular grid, which encodes no shape."""
    image = Image.fromarray(rgb)
    small = image.resize([round(size * 0.1**0.5) for size in image.size], Image.Resampling.LANCZOS)
    reconstruction = np.asarray(small.resize(image.size, Image.Resampling.LANCZOS))
    return *compute_metrics(rgb, reconstruction), small.width * small.height / (image.width * image.height)


def measure_fidelity(data: Path) -> None:
    images = [np.asarray(photo.resize((photo.width // 2, photo.height // 2))) for photo in load_photos(data)]
    is_tuning = np.zeros(len(images), bool)
    is_tuning[TUNING_SPLIT] = True
    results = {name: [evaluate_amat(rgb, options) for rgb in images] for name, options in SETTINGS.items()}
    results["resampling"] = [evaluate_resampling(rgb) for rgb in images]
    for name, rows in results.items():
        for split, selection in (("test", ~is_tuning), ("tuning", is_tuning), ("all", slice(None))):
            psnr, ssim, fraction = np.array(rows)[selection].T
            print(
                f"{name:22}{split:9}{psnr.mean():6.2f} dB (min {psnr.min():.1f})  SSIM {ssim.mean():.3f} "
                f"(min {ssim.min():.3f})  points {fraction.mean():.1%} (max {fraction.max():.1%})"
            )


def build_mosaic(data: Path, size: int) -> Image.Image:
    """Return a square mosaic of the test photographs at their original resolution."""
    photos = load_photos(data)
    del photos[TUNING_SPLIT]
    mosaic, tiles = Image.new("RGB", (size, size)), cycle(photos)
    for row, column in np.ndindex(size // 320 + 1, size // 320 + 1):
        mosaic.paste(next(tiles), (320 * column, 320 * row))
    return mosaic


def measure_speed(data: Path) -> None:
    rgb = np.asarray(build_mosaic(data, 256))
    plane, spectrum = rgb[..., 0].astype(float), fft.rfft2(rgb[..., 0])

    def run_ffts() -> None:
        """The disk costs need one forward and seven inverse transforms for each of 40 radii."""
        for _ in range(40):
            fft.rfft2(plane)
            for _ in range(7):
                fft.irfft2(spectrum)

    amat_seconds, fft_seconds = measure_median_time(lambda: contours.amat(rgb)), measure_median_time(run_ffts)
    print(f"256x256 in Python: {amat_seconds:.2f} s, {amat_seconds / fft_seconds:.1f}x its FFTs alone")


def time_amat_command(*arguments: object) -> str:
    with tempfile.TemporaryDirectory() as output:
        elapsed, peak_memory = time_command(*SEEWHY, "amat", *arguments, "-o", output, work_directory=output)
    return f"{elapsed:.1f} s, {peak_memory:.0f} MB"


def measure_scaling(data: Path) -> None:
    print("all photographs at half size:", time_amat_command(data / "photos", "--scale", 0.5))
    with tempfile.TemporaryDirectory() as directory:
        for size in (256, 648, 2048):
            build_mosaic(data, size).save(path := Path(directory, "mosaic.png"), compress_level=1)
            print(f"{size}x{size}:", time_amat_command(path))


if __name__ == "__main__":
    arguments = create_parser(__doc__, (measure_scaling, measure_speed, measure_fidelity)).parse_args()
    contours.amat(np.zeros((8, 8), np.uint8))  # compiles or loads the kernels
    for benchmark in arguments.benchmarks:
        benchmark(arguments.data)
