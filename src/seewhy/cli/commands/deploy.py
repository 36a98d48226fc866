"""`seewhy compress` and `seewhy export`."""

from typing import Annotated, Any

from typer import BadParameter, Option

import seewhy
from seewhy.cli.compression import print_compression
from seewhy.cli.options import Cache, Data, Model, ModelOutput, Overwrite, Seed, add_runtime_options, validate_with
from seewhy.cli.summaries import print_next_step
from seewhy.cli.terminal import exit_if_unreadable


def _validate_drop(value: float) -> float:
    if not 0 <= value < 1:
        raise BadParameter("give a fraction from 0 to below 1, such as 0.01 for one point")
    return value


@add_runtime_options("img_size", "batch_size", "workers", "device")
def compress(
    model: Model,
    data: Data,
    output: ModelOutput,
    max_drop: Annotated[
        float, Option(metavar="RATE", callback=_validate_drop, help="The accuracy that may be lost; 0.01 is one point.")
    ] = 0.01,
    topk: Annotated[int, Option(min=1, metavar="K", help="Measure the drop in top-k accuracy.")] = 1,
    methods: Annotated[
        str,
        Option(
            metavar="NAMES",
            callback=validate_with("seewhy.deploy.compress:parse_methods"),
            help="What to try: auto, or some of size, decouple, spatial, channel, prune and int8, joined with +.",
        ),
    ] = "auto",
    epochs: Annotated[int, Option(min=0, metavar="N", help="Distill each candidate for this many epochs.")] = 0,
    layers: Annotated[bool, Option("--layers", help="List what was done to each layer.")] = False,
    seed: Seed = 0,
    cache: Cache = True,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Make a model faster on this machine, within a drop in accuracy."""
    options |= {"max_drop": max_drop, "topk": topk, "methods": methods, "epochs": epochs, "seed": seed}
    classifier = seewhy.compress(model, data, output, cache=cache, overwrite=overwrite, **options)
    print_compression(classifier, layers=layers)
    print_next_step(output)
    exit_if_unreadable(len(classifier.unreadable))


@add_runtime_options("img_size")
def export(
    model: Model,
    output: Annotated[str, Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")],
    boxes: Annotated[bool, Option(help="Include the map that boxes are made from.")] = True,
    check: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Also compare the file with the model on these images.")
    ] = None,
    **options: Any,
) -> None:
    """Write one ONNX file that runs without PyTorch."""
    exported = seewhy.export(model, output, boxes=boxes, check=check or None, **options)
    (height, width), megabytes = exported.preprocessing.size, exported.path.stat().st_size / 1e6
    has_threshold, has_maps = exported.threshold is not None, exported.supports_maps()
    outputs = ", ".join(["probabilities", *["unknown decisions"] * has_threshold, *["maps"] * has_maps])
    print(f"Exported {len(exported.labels):,} classes at {width} x {height} pixels, in {megabytes:,.1f} MB.")
    print(f"The file reproduced the model's {outputs} on generated images{' and on yours' if check else ''}.")
    print_next_step(output, boxes=has_maps)
