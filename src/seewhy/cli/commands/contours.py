"""`seewhy contours`."""

from typing import Annotated

from typer import Argument, Option

from seewhy.cli.options import Seed, convert_usage_errors
from seewhy.cli.terminal import exit_if_unreadable
from seewhy.utils.text import escape_controls


def contours(
    sources: Annotated[list[str], Argument(metavar="SOURCE", help="Image, SVG or vecLD files; directories or globs.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The output directory.")],
    color_by: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES",
            help="A comma-separated list of orientation (the default), length, curvature, junctions, axis, "
            "ribbon, separation, taper and mirror; or all or none.",
        ),
    ] = None,
    stimuli: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="middles, junctions, symmetric, asymmetric, shifted, channels or all."),
    ] = None,
    formats: Annotated[
        list[str] | None, Option(metavar="NAMES", help="png, svg, mat or none; by default all three.")
    ] = None,
    score: Annotated[
        str, Option(metavar="NAME", help="Splits off the symmetric half: ribbon, separation, taper, mirror.")
    ] = "ribbon",
    channels: Annotated[
        str, Option(metavar="NAMES", help="The red, green and blue channels of the stimulus 'channels'.")
    ] = "contours,ribbon,separation",
    kind: Annotated[str, Option(metavar="NAME", help="The kind of image: auto, drawing or photo.")] = "auto",
    size: Annotated[int | None, Option(metavar="PIXELS", help="Scale the longer dimension to this.")] = None,
    line_width: Annotated[
        int | None, Option(metavar="PIXELS", help="By default 1 per 800 pixels of the longer dimension.")
    ] = None,
    bins: Annotated[int, Option(metavar="N", help="The number of bins in each histogram.")] = 8,
    normalize: Annotated[bool, Option("--normalize", help="Count per 10,000 pixels of contour.")] = False,
    seed: Seed = 0,
    workers: Annotated[
        int | None, Option("--workers", "-j", min=0, metavar="N", help="Workers; by default one per core.")
    ] = None,
) -> None:
    """Measure line drawings, and create stimuli from them."""
    from seewhy.analysis.contours import ContourOptions, iter_summaries

    with convert_usage_errors():
        names = (color_by or "orientation", stimuli or "none", formats or "all")
        options = ContourOptions(*names, score, channels, kind, size, line_width, bins, normalize, seed)
    unreadable_paths = set()
    for row in iter_summaries(sources, output, options, workers):
        if row.error is not None:
            unreadable_paths.add(str(row.path))
            continue
        source = row.path if row.number is None else f"{row.path}({row.number})"
        details = filter(None, [row.method, f"contours {row.contours:,}", f"junctions {row.junctions:,}"])
        destination = f" -> {row.files[0]}" if row.files else ""
        print(escape_controls(f"{source}: {', '.join(details)}{destination}"))
    exit_if_unreadable(len(unreadable_paths))
