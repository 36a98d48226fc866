"""Running a model over a labeled dataset, and computing an `Evaluation`."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from seewhy.data.datasets import Dataset
from seewhy.data.duplicates import project_features
from seewhy.data.loader import record_unreadable
from seewhy.errors import DatasetError
from seewhy.evaluation.ground_truth import GroundTruth, LocalizationEvaluator
from seewhy.evaluation.metrics import compute_balanced_accuracy, compute_class_metrics, warn_of_training_samples
from seewhy.inference.backend import match_classes
from seewhy.inference.predictor import ImageResult, Predictor
from seewhy.localization import Objects, find_objects
from seewhy.openset import metrics
from seewhy.schemas import Evaluation, FaithfulnessMetrics, OpenSetMetrics, to_dict
from seewhy.utils.progress import track_progress
from seewhy.utils.statistics import wilson_interval

if TYPE_CHECKING:
    from seewhy.inference.attribution import Attributor

# The usual threshold for class activation maps. They fall off from a peak, whereas score maps have a plateau.
_ATTRIBUTION_THRESHOLD = 0.2
_COLUMNS = [("is_readable", bool), ("prediction", int), ("raw_score", float), ("is_unknown", bool)]


class Observer[Record](Protocol):
    """Receives every image's result, as a report does."""

    needs_maps: bool

    def create_record(self, result: ImageResult) -> Record:
        """Return the little that is needed of `result`, in the process that computed it."""

    def add_record(self, record: Record) -> None:
        """Receive the records of all processes, in input order."""


class _Row(NamedTuple):
    """What is kept of one image's result, and what the processes exchange."""

    error: str | None
    values: tuple[bool, int, float, bool]  # see `_COLUMNS`
    embedding: np.ndarray | None
    objects: Objects | None  # of the true class
    record: Any


class Evaluator:
    """Measures `predictor` on `dataset`. The arguments are those of `seewhy.evaluate`."""

    def __init__(
        self,
        predictor: Predictor,
        dataset: Dataset,
        ground_truth: GroundTruth | None,
        *,
        box_method: str,
        faithfulness_method: str | None,
        seed: int,
    ) -> None:
        self._predictor, self._dataset, self._seed = predictor, dataset, seed
        self._localization = None if ground_truth is None else LocalizationEvaluator(ground_truth)
        # Whether the score maps are computed for the images' true classes, to be scored.
        self.maps_true_class = ground_truth is not None and box_method == "auto"
        self._box_attributor = self._create_attributor(box_method) if ground_truth and box_method != "auto" else None
        self._attributor = None if faithfulness_method is None else self._create_attributor(faithfulness_method)
        has_threshold = predictor.has_threshold
        outcome = "count as unknowns" if has_threshold else "are skipped, as it has no unknown threshold"
        # Each image's class index in the model, or -1.
        self.targets = match_classes(dataset.labels, predictor.backend, outcome, require_match=not has_threshold)

    def compute_evaluation(self, sample_size: int, observer: Observer[Any] | None = None) -> Evaluation:
        """`sample_size` is the number of images on which faithfulness is measured."""
        table, unreadable = self._predict_images(observer)
        localization = None if self._localization is None else to_dict(self._localization.compute_metrics())
        candidates = np.flatnonzero(table["is_readable"] & (self.targets >= 0))
        faithfulness = self._measure_faithfulness(candidates, sample_size)
        targets, table = self.targets[table["is_readable"]], table[table["is_readable"]]
        is_known, count = targets >= 0, len(candidates)
        per_class = compute_class_metrics(targets[is_known], table["prediction"][is_known], self._predictor.labels)
        accuracy = float(np.mean(table["prediction"][is_known] == targets[is_known])) if count else None
        return Evaluation(
            pictures=count,
            unknown_pictures=len(targets) - count,
            accuracy=accuracy,
            accuracy_interval=None if accuracy is None else wilson_interval(accuracy, count),
            balanced_accuracy=compute_balanced_accuracy(per_class) if count else None,
            per_class=per_class,
            open_set=to_dict(_compute_open_set_metrics(targets, table)) if self._predictor.has_threshold else None,
            localization=localization,
            faithfulness=None if faithfulness is None else to_dict(faithfulness),
            unreadable=unreadable,
        )

    def _create_attributor(self, method: str) -> "Attributor":
        from seewhy.inference.attribution import Attributor

        return Attributor(self._predictor, method, seed=self._seed)

    def _predict_images(self, observer: Observer[Any] | None) -> tuple[np.ndarray, dict[str, str]]:
        """Return a structured array with a row for each image, and the reasons why some cannot be read."""
        predictor, sources, targets = self._predictor, self._dataset.sources, self.targets
        training_record = predictor.classifier and predictor.classifier.training_record

        def create_row(result: ImageResult) -> _Row:
            output, record = result.output, None if observer is None else observer.create_record(result)
            if output is None:
                return _Row(result.prediction.error, (False, 0, 0, False), None, None, record)
            values = True, result.class_index, float(output.raw_score or 0), bool(output.is_unknown)
            embedding = project_features(output.embedding[None])[0] if training_record else None
            return _Row(None, values, embedding, self._find_objects(result), record)

        needs_maps = self.maps_true_class or (observer is not None and observer.needs_maps)
        classes = targets if self.maps_true_class else None
        rows = predictor.map_results(create_row, sources, boxes=needs_maps, classes=classes)
        table, embeddings = np.zeros(len(sources), _COLUMNS), []
        unreadable: dict[str, str] = {}
        with track_progress("Evaluating", len(sources), predictor.options.progress) as advance:
            for index, row in enumerate(rows):
                table[index] = row.values
                if row.error is not None:
                    record_unreadable(unreadable, sources[index], index, row.error)
                elif self._localization is not None and targets[index] >= 0:
                    is_correct = bool(table["prediction"][index] == targets[index])
                    self._localization.add_image(index, row.objects, is_correct=is_correct)
                embeddings += [] if row.embedding is None else [row.embedding]
                if observer is not None:
                    observer.add_record(row.record)
                advance()
        if not table["is_readable"].any():
            raise DatasetError("none of the images can be read; see the reasons above")
        if training_record:  # projecting an embedding again leaves it unchanged
            warn_of_training_samples(int(training_record.is_training_sample(np.stack(embeddings)).sum()), "evaluated")
        return table, unreadable

    def _find_objects(self, result: ImageResult) -> Objects | None:
        """Return the objects of the image's true class, if it has ground truth to be compared with."""
        target = int(self.targets[result.index])
        if self._localization is None or target < 0 or result.index not in self._localization.ground_truth:
            return None
        if self._box_attributor is None:
            return result.prediction.objects
        values = self._box_attributor.compute_maps([result], [target])[0].cpu().numpy()
        return find_objects(values, *result.size, threshold=_ATTRIBUTION_THRESHOLD)

    def _measure_faithfulness(self, candidates: np.ndarray, sample_size: int) -> FaithfulnessMetrics | None:
        if (attributor := self._attributor) is None:
            return None
        indices = np.sort(np.random.default_rng(self._seed).permutation(candidates)[:sample_size])

        def measure_areas(result: ImageResult) -> list[float]:
            if result.output is None:
                return []
            values = attributor.compute_maps([result], [result.class_index])[0]
            return [float(curves.areas) for curves in attributor.compute_curves(result, values, result.class_index)]

        areas, sources = [], [self._dataset.sources[index] for index in indices]
        with track_progress("Scoring maps", len(indices), self._predictor.options.progress) as advance:
            for pair in self._predictor.map_results(measure_areas, sources):
                areas += [pair] if pair else []
                advance()
        if not areas:
            return None
        deletion, insertion = np.mean(areas, axis=0).tolist()
        return FaithfulnessMetrics(deletion, insertion, attributor.method, len(areas))


def _compute_open_set_metrics(targets: np.ndarray, table: np.ndarray) -> OpenSetMetrics:
    known, unknown = table[targets >= 0], table[targets < 0]
    known_rate, unknown_rate = (float(rows["is_unknown"].mean()) if len(rows) else None for rows in (known, unknown))
    if not len(known) or not len(unknown):
        return OpenSetMetrics(known_rejected=known_rate, unknown_rejected=unknown_rate)
    scores = known["raw_score"], unknown["raw_score"]
    return OpenSetMetrics(
        auroc=metrics.auroc(*scores),
        fpr95=metrics.fpr95(*scores),
        oscr=metrics.oscr(*scores, known["prediction"] == targets[targets >= 0]),
        macro_f1=metrics.macro_f1(targets, np.where(table["is_unknown"], -1, table["prediction"])),
        known_rejected=known_rate,
        unknown_rejected=unknown_rate,
    )
