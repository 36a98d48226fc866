"""`seewhy amat`."""

from typing import Annotated

from typer import Option

from seewhy.cli.options import Sources, convert_usage_errors
from seewhy.cli.terminal import exit_if_unreadable
from seewhy.utils.text import escape_controls


def amat(
    sources: Sources,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The output directory.")],
    detail: Annotated[
        str, Option(metavar="NAME", help="fine for a faithful reconstruction, coarse for object axes.")
    ] = "fine",
    smoothing: Annotated[
        float | None, Option(metavar="STRENGTH", help="0 for none; by default 0.004 if fine, 0.02 if coarse.")
    ] = None,
    max_radius: Annotated[int, Option(metavar="PIXELS", help="The maximum disk radius, from 2 to 100.")] = 41,
    max_points: Annotated[
        float, Option(metavar="FRACTION", help="The maximum fraction of pixels that are medial points.")
    ] = 0.1,
    simplify: Annotated[bool, Option(help="Prune the greedy cover, and fit its colors.")] = True,
    scale: Annotated[float, Option(metavar="FACTOR", help="Downscale each image first, e.g. by 0.5.")] = 1.0,
    color_by: Annotated[str, Option(metavar="NAME", help="Color the axis by branch, radius or color.")] = "branch",
    workers: Annotated[
        int | None, Option("--workers", "-j", min=0, metavar="N", help="Threads; by default one per core.")
    ] = None,
) -> None:
    """Compute a photograph's medial axis, and reconstruct the image from it."""
    from seewhy.analysis.amat import AmatOptions, iter_results

    with convert_usage_errors():
        options = AmatOptions(detail, smoothing, max_radius, max_points, simplify, workers, scale, color_by)
    unreadable_count = 0
    for result in iter_results(sources, output, options):
        if (axis := result.axis) is None:
            unreadable_count += 1
            continue
        counts = f"points {len(axis):,} ({axis.share:.1%}), branches {axis.branches.max() + 1:,}"
        print(escape_controls(f"{result.path}: {counts}, PSNR {result.psnr:.1f} dB -> {result.files[0]}"))
    exit_if_unreadable(unreadable_count)
