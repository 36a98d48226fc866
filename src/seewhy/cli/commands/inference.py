"""`seewhy predict`, `seewhy explain`, `seewhy annotate` and `seewhy evaluate`."""

from typing import Annotated, Any, Literal

from typer import Option

import seewhy
from seewhy import defaults
from seewhy.cli.options import Data, Model, ModelOrFile, Seed, Sources, add_runtime_options, validate_with
from seewhy.cli.predictions import format_json, print_explanations, print_predictions
from seewhy.cli.summaries import print_evaluation
from seewhy.cli.terminal import exit_if_unreadable, format_command, print_stderr
from seewhy.utils.progress import is_interactive
from seewhy.utils.text import escape_controls

Boxes = Annotated[bool, Option("--boxes", help="Also find the boxes around the objects.")]
Report = Annotated[str | None, Option(metavar="FILE", help="Also write a report: one self-contained HTML file.")]
MapMethod = Annotated[
    str,
    Option(
        metavar="NAME",
        callback=validate_with("seewhy.inference.attribution:parse_map_method"),
        help="The map: auto, attention, cam, grad-cam, occlusion or rise.",
    ),
]


@add_runtime_options()
def predict(
    model: ModelOrFile,
    sources: Sources,
    boxes: Boxes = False,
    format: Annotated[Literal["table", "csv", "jsonl"], Option(help="How to print the results.")] = "table",
    topk: Annotated[int, Option(min=1, metavar="N", help="List this many classes for each image.")] = 1,
    report: Report = None,
    **options: Any,
) -> None:
    """Label images, or call them unknown."""
    from seewhy.data.sources import expand_sources
    from seewhy.report.files import check_report_path

    check_report_path(report)
    images = expand_sources(sources)  # a mistyped directory is refused before PyTorch loads
    total = sum(1 for _ in images) if is_interactive() else None
    predictor = seewhy.Predictor(model, **options)
    if not predictor.has_threshold:
        remedy = format_command("calibrate", model, "DATA", "-o", "MODEL")
        remedy = "calibrate the model, and export it again" if predictor.classifier is None else remedy
        print_stderr(f"This model has no unknown threshold, so it labels every image. To give it one: {remedy}")
    predictions = seewhy.predict(predictor, sources, boxes=boxes, topk=topk, report=report)
    topk = min(topk, len(predictor.labels))
    exit_if_unreadable(print_predictions(predictions, predictor.labels, format, boxes=boxes, topk=topk, total=total))


@add_runtime_options()
def explain(
    model: Model,
    sources: Sources,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The directory for the maps.")],
    method: MapMethod = "auto",
    label: Annotated[str | None, Option(metavar="NAME", help="The class; by default the predicted one.")] = None,
    boxes: Boxes = False,
    curves: Annotated[bool, Option("--curves", help="Also plot the deletion and insertion curves.")] = False,
    npy: Annotated[bool, Option("--npy", help="Also save each raw map as a NumPy file.")] = False,
    num_masks: Annotated[int | None, Option(min=2, metavar="N", help="The number of passes for rise.")] = None,
    seed: Seed = 0,
    **options: Any,
) -> None:
    """Draw where the evidence for a class lies."""
    from seewhy.inference.explain import ExplainConfig, iter_explanations

    config = ExplainConfig(method, label, boxes, curves, npy, num_masks, seed)
    exit_if_unreadable(print_explanations(iter_explanations(model, sources, output, config, **options)))


@add_runtime_options()
def annotate(
    model: ModelOrFile,
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The directory for the dataset.")],
    guess: Annotated[
        bool, Option("--guess", help="DATA is a file, directory or glob without labels; use the predicted classes.")
    ] = False,
    save: Annotated[
        str,
        Option(
            metavar="KINDS",
            callback=validate_with("seewhy.inference.detection_dataset:parse_output_kinds"),
            help="Any of coco, yolo, masks and overlays, separated by commas.",
        ),
    ] = "coco,yolo,masks",
    **options: Any,
) -> None:
    """Write boxes and masks as COCO, YOLO and PNG, to train a detector on."""
    result = seewhy.annotate(model, data, output, guess=guess, save=save, **options)
    print(f"Found {result.boxes:,} boxes in {result.pictures:,} images, and wrote them to {escape_controls(output)}.")
    if result.unknown:
        print(f"Skipped, as they are of none of the model's classes: {result.unknown:,}.")
    for path in result.files:
        print(f"  {escape_controls(path)}")
    exit_if_unreadable(len(result.unreadable))


@add_runtime_options()
def evaluate(
    model: ModelOrFile,
    data: Data,
    boxes: Annotated[
        str | None, Option(metavar="FILE", help="Also score boxes, against a CSV of path, x0, y0, x1, y1.")
    ] = None,
    masks: Annotated[
        str | None, Option(metavar="DIR", help="Also score PxAP, against PNG masks named like the images.")
    ] = None,
    box_method: Annotated[
        Literal["auto", "attention", "cam", "grad-cam", "occlusion", "rise"],
        Option(metavar="NAME", help="Score those on an attribution map instead, such as cam."),
    ] = "auto",
    faithfulness: Annotated[bool, Option("--faithfulness", help="Also score the model's maps.")] = False,
    method: MapMethod = "auto",
    sample: Annotated[
        int, Option(min=1, metavar="N", help="The number of maps to score.")
    ] = defaults.FAITHFULNESS_SAMPLE_SIZE,
    format: Annotated[Literal["table", "json"], Option(help="How to print the results.")] = "table",
    report: Report = None,
    seed: Seed = 0,
    **options: Any,
) -> None:
    """Measure a model on labeled images."""
    options |= {"faithfulness": faithfulness, "method": method, "sample": sample, "seed": seed}
    evaluation = seewhy.evaluate(model, data, boxes=boxes, masks=masks, box_method=box_method, report=report, **options)
    if format == "json":
        print(format_json(evaluation.to_dict()))
    else:
        print_evaluation(evaluation)
    exit_if_unreadable(len(evaluation.unreadable))
