"""The commands `predict` and `evaluate`, which connect a `Predictor` or an `Evaluator` to an optional report."""

import os
from collections.abc import Iterator
from typing import Any

from seewhy import defaults
from seewhy.data.datasets import Data, read_splits, select_split
from seewhy.data.sources import Sources, expand_sources
from seewhy.errors import OptionError
from seewhy.inference.postprocessing import Prediction
from seewhy.inference.predictor import AnyModel, Predictor
from seewhy.report.files import check_report_path
from seewhy.schemas import Evaluation


def predict(
    model: AnyModel,
    sources: Sources,
    *,
    boxes: bool = False,
    topk: int = 1,
    report: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Iterator[Prediction]:
    """Yield a prediction for each image, in input order, as soon as it is ready.

    Args:
        model: A model directory, an exported file, a timm name, a classifier, a predictor or any module.
        sources: A file, directory, glob, encoded bytes, binary file object, PIL image or (H, W, 3) RGB array, or
            any iterable of those.
        boxes: Also find the boxes around the objects of the most probable class.
        topk: The number of classes to list in `top`.
        report: An HTML file to write, once the last prediction has been consumed.
        options: See `RuntimeOptions`.
    """
    check_report_path(report)
    images = expand_sources(sources)
    predictor = Predictor(model, **options)
    if report is None:
        return predictor.map_results(lambda result: result.prediction, images, boxes=boxes, topk=topk)
    from seewhy.report.reporter import iter_reported_predictions

    return iter_reported_predictions(report, predictor, images, boxes=boxes, topk=topk)


def evaluate(
    model: AnyModel,
    data: Data,
    *,
    boxes: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    box_method: str = "auto",
    faithfulness: bool = False,
    method: str = "auto",
    sample: int = defaults.FAITHFULNESS_SAMPLE_SIZE,
    seed: int = 0,
    report: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure `model` on labeled images, matching classes by name.

    Args:
        model: A model directory, an exported file, a timm name, a classifier, a predictor or any module.
        data: A directory of class directories, a CSV of path and label, or (image, label) pairs. Of data with
            splits, test is used, or else val. Images of a class that the model lacks count as unknowns.
        boxes: A CSV of path, x0, y0, x1, y1. The objects found for the true class are scored against it.
        masks: A directory of PNG masks, named like the images, for PxAP.
        box_method: "auto" scores the maps that boxes are made from. "cam" and the like score attribution maps.
        faithfulness: Also measure the deletion and insertion areas of the maps that `method` makes.
        sample: The number of images, drawn with `seed`, on which that is measured. Each takes about 60 passes.
        report: An HTML file to write, with the metrics, the images and checks of the data.
        options: See `RuntimeOptions`.
    """
    from seewhy.evaluation.evaluator import Evaluator
    from seewhy.evaluation.ground_truth import GroundTruth

    if sample < 1:
        raise OptionError(f"sample is {sample}; pass at least 1")
    check_report_path(report)
    splits = read_splits(data)
    dataset = select_split(splits, "test", "val", "train")
    ground_truth = None if boxes is None and masks is None else GroundTruth(dataset, splits.values(), boxes, masks)
    predictor = Predictor(model, **options)
    evaluator = Evaluator(
        predictor,
        dataset,
        ground_truth,
        box_method=box_method,
        faithfulness_method=method if faithfulness else None,
        seed=seed,
    )
    if report is None:
        return evaluator.compute_evaluation(sample)
    from seewhy.report.reporter import LabeledData, Reporter

    train_split = None if dataset is splits.get("train") else splits.get("train")
    reporter = Reporter(
        report, predictor, LabeledData(data, dataset, evaluator.targets, train_split, evaluator.maps_true_class)
    )
    evaluation = evaluator.compute_evaluation(sample, reporter)
    reporter.write_report(evaluation)
    return evaluation
