"""Collecting a record of each image while `predict` or `evaluate` runs, and then writing the report."""

import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seewhy.data.datasets import Dataset
from seewhy.data.images import Source
from seewhy.inference.postprocessing import Prediction
from seewhy.inference.predictor import ImageResult, Predictor
from seewhy.report.audit import Audit
from seewhy.report.contents import ReportContents, ResultCounts
from seewhy.report.files import REPORT_FILE_TYPE
from seewhy.report.names import create_display_names, get_base_name, replace_path
from seewhy.report.records import NO_LABEL, ReportRecord, UnreadableFile, select_records
from seewhy.report.render import render_page
from seewhy.report.thumbnails import create_thumbnail
from seewhy.schemas import Evaluation
from seewhy.utils.distributed import run_on_main
from seewhy.utils.progress import track_progress

_TOP_COUNT, _MAX_UNREADABLE_NAMES = 3, 200
_BATCH_SIZE, _PRUNE_INTERVAL = 128, 1024  # records between two audits, and between two selections
_MAX_RAW_SCORE = 1e30  # JSON has no infinity

logger = logging.getLogger(__name__)


class LabeledData(NamedTuple):
    """What `evaluate` knows about its images."""

    data: object  # as the caller passed it
    dataset: Dataset
    targets: np.ndarray  # each image's class index in the model, or -1
    train_split: Dataset | None  # None if the data has none, or if that is the evaluated split
    maps_true_class: bool


class Reporter:
    """An `Observer` that writes a report. Every process has one, and makes the same calls."""

    def __init__(self, path: str | os.PathLike[str], predictor: Predictor, data: LabeledData | None = None) -> None:
        self.needs_maps = predictor.backend.supports_maps()
        training = None if predictor.classifier is None else predictor.classifier.summary
        self._contents = contents = ReportContents(
            model_name=get_base_name(predictor.origin or (training and training.backbone)) or "Model",
            class_names=list(predictor.labels),
            counts=ResultCounts(len(predictor.labels), predictor.backend.threshold),
            has_maps=self.needs_maps,
            is_exported=predictor.classifier is None,
            training=training,
        )
        self._path, self._progress = Path(path), predictor.options.progress
        self._pending: list[ReportRecord] = []
        self._audit = self._labels = None
        if data is not None:
            self._audit = Audit(predictor, data.train_split)
            contents.audit, contents.maps_true_class = self._audit.summary, data.maps_true_class
            contents.data_name = get_base_name(data.data)
            # The classes that the model lacks are numbered after its own.
            self._labels, is_other = data.targets.copy(), data.targets < 0
            names, indices = np.unique(np.array(data.dataset.labels, object)[is_other], return_inverse=True)
            self._labels[is_other] = len(predictor.labels) + indices
            contents.class_names += names.tolist()

    def create_record(self, result: ImageResult) -> ReportRecord | UnreadableFile:
        prediction, output, pixels = result.prediction, result.output, result.pixels
        if output is None or pixels is None:
            return UnreadableFile(result.index, prediction.path, prediction.error or "")
        top_indices = np.argsort(-output.probabilities, kind="stable")[:_TOP_COUNT].tolist()
        score = output.raw_score
        return ReportRecord(
            result.index,
            prediction.path,
            result.size,
            label=NO_LABEL if self._labels is None else int(self._labels[result.index]),
            top=tuple((index, float(output.probabilities[index])) for index in top_indices),
            is_rejected=prediction.label is None,
            raw_score=None if score is None else max(min(float(score), _MAX_RAW_SCORE), -_MAX_RAW_SCORE),
            unknown_score=prediction.unknown_score,
            thumbnail=create_thumbnail(pixels, prediction.objects),
            audit_inputs=None if self._audit is None else self._audit.extract_inputs(output, pixels),
        )

    def add_record(self, record: ReportRecord | UnreadableFile) -> None:
        contents = self._contents
        if isinstance(record, UnreadableFile):
            contents.unreadable_count += 1
            if len(contents.unreadable) < _MAX_UNREADABLE_NAMES:
                contents.unreadable.append(record)
        else:
            contents.counts.add_record(record)
            self._pending.append(record)
            if len(self._pending) == _BATCH_SIZE:
                self._flush_pending(prune=contents.counts.cells.total() % _PRUNE_INTERVAL == 0)

    def write_report(self, evaluation: Evaluation | None = None) -> None:
        """Write the file, in the main process. A previous report stays intact until the new one is complete."""
        self._contents.evaluation = evaluation
        with track_progress("Writing the report", None, self._progress):
            self._flush_pending(prune=True)
            if self._audit is not None:
                self._audit.attach_originals(self._contents.records)
            run_on_main(self._write_file)
        logger.info("Wrote the report to %s", self._path)

    def _flush_pending(self, *, prune: bool) -> None:
        if self._audit is not None and self._pending:
            self._audit.check_records(self._pending)
        records, self._pending = self._contents.records + self._pending, []
        self._contents.records = select_records(records, self._contents.counts.num_classes) if prune else records

    def _write_file(self) -> None:
        contents = self._contents
        originals = [record.original for record in contents.records if record.original is not None]
        files = [*contents.records, *originals, *contents.unreadable]
        public_names = {*contents.class_names, "train", "val", "test"}
        names = create_display_names((file.name for file in files if file.name), public_names)
        for file in files:
            if isinstance(file, UnreadableFile) and file.name:
                file.error = replace_path(file.error, file.name, names[file.name])
            file.name = names[file.name] if file.name else f"image {file.index}"
        page = render_page(contents)
        with REPORT_FILE_TYPE.stage_file(self._path) as temporary:
            temporary.write_bytes(page)


def iter_reported_predictions(
    path: str | os.PathLike[str], predictor: Predictor, sources: Iterable[Source], *, boxes: bool, topk: int
) -> Iterator[Prediction]:
    """Yield the same predictions as without a report, and write the report after the last one."""
    reporter = Reporter(path, predictor)

    def create_pair(result: ImageResult) -> tuple[Prediction, ReportRecord | UnreadableFile]:
        return result.prediction if boxes else result.prediction.without_boxes(), reporter.create_record(result)

    def iter_predictions() -> Iterator[Prediction]:
        try:
            for prediction, record in pairs:
                reporter.add_record(record)
                yield prediction
        except Exception:
            finalizer.detach()  # the error makes the warning redundant
            raise
        finalizer.detach()
        reporter.write_report()

    pairs = predictor.map_results(create_pair, sources, boxes=boxes or reporter.needs_maps, topk=topk)
    predictions = iter_predictions()
    message = "%s was not written, because the predictions were not consumed to the end"
    finalizer = weakref.finalize(predictions, logger.warning, message, os.fspath(path))
    return predictions
