"""Checks of the labeled images themselves: for probably wrong labels, and for duplicates of training images."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from seewhy.data.datasets import Dataset
from seewhy.data.duplicates import PIXEL_INPUT_SIZE, compute_pixel_descriptor, find_pixel_duplicates
from seewhy.data.images import Source, get_source_path, read_image, read_model_input
from seewhy.errors import UnreadableError
from seewhy.inference.predictor import Predictor
from seewhy.models.output import ModelOutput
from seewhy.report.contents import AuditSummary
from seewhy.report.records import AuditInputs, ReportRecord, TrainingImage
from seewhy.report.thumbnails import create_thumbnail
from seewhy.utils.concurrency import map_threaded
from seewhy.utils.distributed import map_distributed
from seewhy.utils.progress import track_progress

# An image is probably mislabeled if another class is this many times more probable than its label. Wrong training
# labels cap a calibrated model's odds, and the cap is lower when they are spread over fewer classes.
_ODDS_PER_CLASS, _MAX_ODDS_THRESHOLD = 5, 100
_MAX_ORIGINALS = 200


class Audit:
    """Searches for duplicates in `train_split` by pixels, and in the model's training record by features."""

    def __init__(self, predictor: Predictor, train_split: Dataset | None) -> None:
        self._predictor, self._train_split = predictor, train_split
        self._descriptors = None if train_split is None else _read_descriptors(train_split.sources, predictor)
        self._record = None if predictor.classifier is None else predictor.classifier.training_record
        self._radius = 0.0 if self._record is None else self._record.index.estimate_max_radius()
        self._odds_threshold = min(_ODDS_PER_CLASS * len(predictor.labels), _MAX_ODDS_THRESHOLD)
        self.summary = AuditSummary(self._record is not None, train_split is not None)

    def extract_inputs(self, output: ModelOutput, pixels: np.ndarray) -> AuditInputs:
        descriptor = None if self._descriptors is None else compute_pixel_descriptor(pixels)
        return output.probabilities, None if self._record is None else output.embedding, descriptor

    def check_records(self, records: Sequence[ReportRecord]) -> None:
        """Mark the duplicates and the probably mislabeled images among one or more `records`."""
        inputs = [record.audit_inputs for record in records]
        probabilities, embeddings, descriptors = map(np.array, zip(*inputs, strict=True))
        pixel_matches = feature_matches = np.full(len(records), -1)
        if self._descriptors is not None:
            pixel_matches = find_pixel_duplicates(descriptors, self._descriptors)
        if self._record is not None:
            feature_matches = self._record.index.find_duplicates(embeddings, self._radius)
            # The final head agrees with its training labels, right or wrong, so use the heads that held them out.
            if self._record.fold_heads is not None and (rows := feature_matches >= 0).any():
                import torch

                features, folds = torch.from_numpy(embeddings[rows]), self._record.folds[feature_matches[rows]]
                probabilities[rows] = self._record.fold_heads.compute_logits(features, folds).softmax(1).numpy()
        for row, record in enumerate(records):
            is_known = record.label < probabilities.shape[1]
            record.audit_inputs, record.is_pixel_match = None, bool(pixel_matches[row] >= 0)
            record.original_index = int((pixel_matches if record.is_pixel_match else feature_matches)[row])
            if record.original_index >= 0:
                self.summary.duplicate_count += 1
                self.summary.known_duplicate_count += is_known
                self.summary.correct_duplicate_count += record.label == record.prediction
            values = probabilities[row]
            odds = float(values.max()) / max(float(values[record.label]), 1e-12) if is_known else 0
            if odds >= self._odds_threshold:
                record.suggested_label, record.label_odds = int(values.argmax()), odds
                self.summary.mislabeled_count += 1

    def attach_originals(self, records: Sequence[ReportRecord]) -> None:
        """Set `original` on the first duplicates that have a thumbnail, if there is a train split."""
        if (split := self._train_split) is None:
            return
        duplicates = [record for record in records if record.original_index >= 0 and record.thumbnail]
        del duplicates[_MAX_ORIGINALS:]
        # The training record has no paths, so verify that `split` still has its images at the same indices.
        feature_matches = {record.original_index for record in duplicates if not record.is_pixel_match}
        rows = sorted(index for index in feature_matches if index < len(split.sources))
        outputs = self._predictor.map_results(lambda result: result.output, [split.sources[row] for row in rows])
        verified = {
            row
            for row, output in zip(rows, outputs, strict=True)
            if output and self._record
            if self._record.index.find_duplicates(output.embedding[None], self._radius)[0] == row
        }
        for record in duplicates:
            if (index := record.original_index) in verified or record.is_pixel_match:
                with suppress(UnreadableError):
                    image = read_model_input(split.sources[index], self._predictor.backend.preprocessing)
                    path, size = get_source_path(split.sources[index]), (image.width, image.height)
                    thumbnail = create_thumbnail(image.pixels)
                    record.original = TrainingImage(index, path, size, split.labels[index], thumbnail)


def _read_descriptors(sources: Sequence[Source], predictor: Predictor) -> np.ndarray:
    """Return the pixel descriptors of `sources`. An unreadable image gets a blank one, which matches nothing."""
    intensity_range = predictor.backend.preprocessing.intensity_range
    blank = compute_pixel_descriptor(np.zeros((1, 1, 3), np.uint8))

    def read_descriptor(source: Source) -> np.ndarray:
        image = read_image(source, PIXEL_INPUT_SIZE, intensity_range=intensity_range)
        return compute_pixel_descriptor(image.pixels)

    def read_shard(shard: Iterable[Source]) -> Iterator[np.ndarray]:
        for _, result in map_threaded(read_descriptor, shard, workers=predictor.options.workers, prefetch=32):
            yield blank if isinstance(result, UnreadableError) else result

    descriptors = np.empty((len(sources), *blank.shape), blank.dtype)
    with track_progress("Reading training images", len(sources), predictor.options.progress) as advance:
        for row, descriptor in enumerate(map_distributed(read_shard, sources)):
            descriptors[row] = descriptor
            advance()
    return descriptors
