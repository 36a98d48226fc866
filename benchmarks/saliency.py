"""Measure seewhy.saliency: python benchmarks/saliency.py DATA [BENCHMARK ...]

DATA holds the directories imagenet and birds. All benchmarks together take about an hour on two cores.
"""

import argparse
import tempfile
from pathlib import Path

import saliency_convergence
import saliency_faithfulness
import saliency_speed

RESNET18, RESNET50, MOBILENET = "resnet18.a1_in1k", "resnet50.tv_in1k", "mobilenetv3_large_100.ra_in1k"
VIT, DINO = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "vit_small_patch14_reg4_dinov2.lvd142m"
BENCHMARKS = ("memory", "grad-cam-speed", "rise-speed", "convergence", "faithfulness")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "benchmarks", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(BENCHMARKS)}; by default all"
    )
    parser.add_argument("--models", nargs="+", help="timm names")
    parser.add_argument(
        "--pictures", dest="image_count", type=int, help="images per model, for convergence and faithfulness"
    )
    parser.add_argument("--bfloat16", action="store_true", help="for convergence and faithfulness")
    parser.add_argument("--skip", nargs="+", default=[], choices=["occlusion", "rise"], help="in faithfulness")
    parser.add_argument("--plain-masks", type=int, default=8000, help="time this many masks and scale to 8000")
    parser.add_argument("--cache", type=Path, help="directory for intermediate results, to resume from")
    args = parser.parse_args()
    if unknown := set(args.benchmarks) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    benchmarks = args.benchmarks or BENCHMARKS

    if "memory" in benchmarks:  # first, because the peak memory of a process never decreases
        saliency_speed.measure_memory()
    if "grad-cam-speed" in benchmarks:
        saliency_speed.time_grad_cam(args.data, args.models or [RESNET18, RESNET50, VIT, DINO])
    if "rise-speed" in benchmarks:
        saliency_speed.time_rise(args.data, args.models or [RESNET18, MOBILENET, VIT], args.plain_masks)
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = {"bfloat16": args.bfloat16, "cache": args.cache or Path(temporary_directory)}
        if "convergence" in benchmarks:
            saliency_convergence.main(
                args.data, args.models or [RESNET18, MOBILENET], args.image_count or 10, **options
            )
        if "faithfulness" in benchmarks:
            saliency_faithfulness.main(
                args.data, args.models or [RESNET50, VIT, DINO], args.image_count or 12, args.skip, **options
            )


if __name__ == "__main__":
    main()
