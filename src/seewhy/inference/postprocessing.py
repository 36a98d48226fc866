"""From one row of a `ModelOutput` to a `Prediction`."""

from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import UNSET

from seewhy.inference.backend import Backend
from seewhy.localization.boxes import Box, Objects, find_objects
from seewhy.models.output import ModelOutput
from seewhy.schemas import PredictionRecord, RankedClass
from seewhy.utils.text import round_float


@dataclass(frozen=True)
class Prediction:
    """The result for one image. If the image could not be read, only `path` and `error` are set."""

    path: str | None  # None for an image in memory
    label: str | None = None  # None for an unknown
    best_guess: str | None = None  # the most probable class
    confidence: float | None = None  # its probability, given that the image is of a known class
    unknown_score: float | None = None  # the fraction of in-distribution images that score lower
    box: Box | None = None  # xyxy in the upright original; right and bottom are exclusive
    error: str | None = None
    top: tuple[tuple[str, float], ...] = ()  # the `topk` most probable classes with their probabilities
    objects: Objects | None = field(default=None, repr=False)  # all boxes, with their map and mask

    @property
    def boxes(self) -> tuple[Box, ...]:
        """A box for each instance of the class. The first is `box`."""
        return () if self.objects is None else self.objects.boxes

    def to_record(self, *, boxes: bool, top: bool) -> PredictionRecord:
        """Return what `predict --format jsonl` prints. `boxes` and `top` add the keys of those names."""
        return PredictionRecord(
            path=self.path,
            label=self.label,
            best_guess=self.best_guess,
            confidence=round_float(self.confidence),
            unknown_score=round_float(self.unknown_score),
            box=self.box,
            error=self.error,
            boxes=self.boxes if boxes else UNSET,
            top=tuple(RankedClass(label, round_float(value)) for label, value in self.top) if top else UNSET,
        )

    def without_boxes(self) -> "Prediction":
        return replace(self, box=None, objects=None)


def create_prediction(
    backend: Backend, path: str | None, output: ModelOutput, region: np.ndarray, topk: int
) -> Prediction:
    """Return the prediction for the `output` of one image, whose score map spans the xyxy `region`."""
    probabilities = output.probabilities
    ranking = [probabilities.argmax()] if topk == 1 else np.argsort(-probabilities, kind="stable")[:topk]
    top = tuple((backend.labels[index], float(probabilities[index])) for index in ranking)
    objects = None
    if output.score_map is not None:
        width, height = (region[2:] - region[:2]).tolist()
        objects = find_objects(output.score_map, width, height, threshold=backend.box_threshold)
    return Prediction(
        path=path,
        label=None if output.is_unknown else top[0][0],
        best_guess=top[0][0],
        confidence=top[0][1],
        unknown_score=None if output.unknown_score is None else float(output.unknown_score),
        box=None if objects is None else objects.boxes[0],
        top=top,
        objects=objects,
    )
