"""`seewhy demo`, `seewhy train` and `seewhy calibrate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import seewhy
from seewhy import defaults
from seewhy.cli.options import (
    Cache,
    Data,
    Model,
    ModelOutput,
    Overwrite,
    Seed,
    add_runtime_options,
    validate_choice,
    validate_rate,
    validate_with,
)
from seewhy.cli.predictions import print_predictions
from seewhy.cli.summaries import print_evaluation, print_next_step, print_threshold, print_training
from seewhy.cli.terminal import exit_if_unreadable, format_command
from seewhy.utils.text import escape_controls

_REJECT_RATE_HELP = "The fraction of the images of known classes that is called unknown"

Backbone = Annotated[str, Option(metavar="NAME", help="The backbone: any timm name, or a model directory.")]
Scorer = Annotated[
    str,
    Option(
        metavar="NAME",
        callback=validate_with("seewhy.openset.registry:parse_method"),
        help="The unknown scorer: auto, softmax, max-logit, energy, scale, openmax, knn, mahalanobis, "
        "relative-mahalanobis, distance-ratio or adversarial. Join several with +.",
    ),
]
Unknowns = Annotated[
    list[str] | None, Option(metavar="SOURCE", help="Example images of no class, to guide the choice of scorer.")
]
Insert = Annotated[
    list[str] | None,
    Option(
        metavar="LAYER",
        callback=validate_with("seewhy.nn.registry:get_canonical_name"),
        help="Insert a layer into a CNN: se, cbam, bam, sk, residual_attention, lcn, boundary, adl, acol, "
        "hide_and_seek, maxdrop or spatial_dropout. May be repeated.",
    ),
]


def _create_choice_option(choices: tuple[str, ...], help: str) -> Any:
    return Option(metavar="NAME", callback=validate_choice(choices), help=help)


Sampler = Annotated[
    str, _create_choice_option(defaults.SAMPLERS, f"Which images an epoch uses: {', '.join(defaults.SAMPLERS)}.")
]
Augment = Annotated[
    str,
    _create_choice_option(
        defaults.AUGMENTATIONS, "none, light (shift and zoom) or strong (also rotation, contrast and brightness)."
    ),
]
Keep = Annotated[str | None, _create_choice_option(defaults.KEEP_CHOICES, "The epoch to keep: best (default) or last.")]


@add_runtime_options("device")
def demo(
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The working directory.")] = "seewhy-demo",
    model: Backbone = defaults.BACKBONE,
    **options: Any,
) -> None:
    """Try every step on generated images."""
    from seewhy.demo import run_demo

    result = run_demo(output, model=model, **options)
    print_training(result.classifier)
    print("\nNew images. Rings were held out of training, so they should be unknown:")
    print_predictions(result.predictions, result.classifier.labels, "table", boxes=True, topk=1, total=None)
    print()
    print_evaluation(result.evaluation, per_class=False)
    print(f"\nOpen {escape_controls(result.report_path)} in a browser.", end=" ")
    print(f"The maps and boxes are also in {escape_controls(result.montage_path)}. Next:")
    print(f"  {format_command('predict', Path(output, 'model'), Path(output, 'test'), '--boxes')}")
    print(f"  {format_command('train', 'YOUR_DIRECTORY', '-o', 'my-model')}")


@add_runtime_options("img_size", "batch_size", "workers", "device")
def train(
    context: Context,
    data: Data,
    output: ModelOutput,
    model: Backbone = defaults.BACKBONE,
    epochs: Annotated[int, Option(min=0, metavar="N", help="Fine-tune the backbone for this many epochs.")] = 0,
    insert: Insert = None,
    sampler: Sampler = "uniform",
    resume: Annotated[bool, Option("--resume", help="Continue the unfinished run in MODEL.")] = False,
    lr: Annotated[float | None, Option(metavar="RATE", help="By default chosen for the model.")] = None,
    unfreeze: Annotated[int | None, Option(min=0, metavar="N", help="Train only the last N blocks.")] = None,
    scratch: Annotated[bool, Option("--scratch", help="Start from random weights.")] = False,
    augment: Augment = "light",
    hflip: Annotated[float, Option(min=0, max=1, metavar="RATE", help="Mirror this fraction of the images.")] = 0.0,
    keep: Keep = None,
    output_stride: Annotated[int | None, Option(metavar="N", help="8 or 16 gives a CNN finer maps.")] = None,
    reject_rate: Annotated[
        float, Option(metavar="RATE", callback=validate_rate, help=f"{_REJECT_RATE_HELP}.")
    ] = defaults.REJECT_RATE,
    method: Scorer = "auto",
    unknowns: Unknowns = None,
    seed: Seed = 0,
    cache: Cache = True,
    overwrite: Overwrite = False,
    amp: Annotated[bool | None, Option(help="Use mixed precision: often faster, and results change slightly.")] = None,
    **options: Any,
) -> None:
    """Train a classifier on labeled images."""
    # Only the options that were typed are passed on, because a resumed run remembers the others.
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name: context.params[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
    classifier = seewhy.train(**given)
    print_training(classifier)
    print_next_step(output)
    exit_if_unreadable(len(classifier.unreadable))


@add_runtime_options()
def calibrate(
    model: Model,
    data: Data,
    output: ModelOutput,
    method: Scorer = "auto",
    reject_rate: Annotated[
        float | None,
        Option(
            metavar="RATE", callback=validate_rate, help=f"{_REJECT_RATE_HELP}; by default the model's own, or 0.05."
        ),
    ] = None,
    unknowns: Unknowns = None,
    boxes: Annotated[
        str | None, Option(metavar="FILE", help="Also tune the box threshold, on a CSV of path, x0, y0, x1, y1.")
    ] = None,
    seed: Seed = 0,
    cache: Cache = True,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give any model a threshold for "unknown"."""
    options |= {"method": method, "reject_rate": reject_rate, "unknowns": unknowns or None, "seed": seed}
    classifier = seewhy.calibrate(model, data, output, boxes=boxes, cache=cache, overwrite=overwrite, **options)
    print_threshold(classifier)
    print_next_step(output)
    exit_if_unreadable(len(classifier.unreadable))
