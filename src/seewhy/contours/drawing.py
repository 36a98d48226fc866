"""Line drawings as contours of straight segments, and the segment properties of Walther and Shen (2014)."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from seewhy.contours import ragged
from seewhy.errors import SeewhyError

_MAX_COORDINATE = 1e8


@dataclass(frozen=True, eq=False)
class Drawing:
    """Contours on a canvas. x points right and y down; as in MATLAB, the first pixel's center is (1, 1)."""

    segments: np.ndarray = field(repr=False)  # (S, 4) x1, y1, x2, y2, ordered by contour
    offsets: np.ndarray = field(repr=False)  # (C + 1,) index of each contour's first segment
    size: tuple[int, int]  # width, height
    name: str = ""
    method: str = ""  # how the lines were obtained

    def __post_init__(self) -> None:
        if not (np.abs(self.segments) <= _MAX_COORDINATE).all():
            raise SeewhyError(f"a coordinate is NaN or exceeds {_MAX_COORDINATE:.0e}; remove its line")
        if len(self.size) != 2 or not all(1 <= length <= _MAX_COORDINATE for length in self.size):
            raise SeewhyError(f"the canvas size is {self.size}; give a width and a height of 1 or more")
        object.__setattr__(self, "size", (round(self.size[0]), round(self.size[1])))

    @classmethod
    def of(cls, contours: Iterable[ArrayLike], size: tuple[int, int], name: str = "", method: str = "") -> Self:
        """Create a drawing from `contours`, each a polyline of (N, 2) points or (S, 4) segments."""
        arrays = [_to_segments(contour) for contour in contours]
        offsets = ragged.counts_to_offsets([len(array) for array in arrays])
        return cls(np.concatenate([np.empty((0, 4)), *arrays]), offsets, size, name, method)

    @classmethod
    def from_ragged(cls, points: np.ndarray, offsets: np.ndarray, size: tuple[int, int]) -> Self:
        """Create a drawing from sequences of (x, y) `points`. A single point becomes a zero-length segment."""
        counts = np.diff(offsets)
        contour_ids, positions = ragged.enumerate_elements(np.maximum(counts - 1, 1))
        starts = offsets[contour_ids] + positions
        segments = np.hstack([points[starts], points[starts + (counts[contour_ids] > 1)]]).astype(float)
        return cls(segments, ragged.find_run_offsets(contour_ids), size)

    @property
    def contours(self) -> list[np.ndarray]:
        """Each contour's (S, 4) segments."""
        return self.by_contour(self.segments)

    @property
    def num_contours(self) -> int:
        return len(self.offsets) - 1

    @property
    def contour_ids(self) -> np.ndarray:
        """The (S,) index of each segment's contour."""
        return ragged.get_sequence_ids(self.offsets)

    @property
    def vectors(self) -> np.ndarray:
        return self.segments[:, 2:] - self.segments[:, :2]

    def by_contour(self, values: np.ndarray) -> list[np.ndarray]:
        """Split per-segment `values` into one array for each contour."""
        return ragged.split_sequences(values, self.offsets)

    def scale_to(self, max_size: int) -> Self:
        """Return a copy whose longer dimension is `max_size`, with the same aspect ratio."""
        scale = max_size / max(self.size)
        width, height = (max(1, round(length * scale)) for length in self.size)
        return replace(self, segments=(self.segments - 0.5) * scale + 0.5, size=(width, height))

    def extract_intervals(self, starts: np.ndarray, stops: np.ndarray) -> Self:
        """Return one contour per interval of fractional segment indices: 2.5 is the middle of segment 2."""
        first_indices = np.minimum(np.floor(starts).astype(np.intp), len(self.segments) - 1)
        counts = np.maximum(np.ceil(stops).astype(np.intp) - first_indices, 1)
        interval_ids, positions = ragged.enumerate_elements(counts)
        indices = first_indices[interval_ids] + positions
        fractions = np.clip([starts[interval_ids] - indices, stops[interval_ids] - indices], 0, 1)[..., None]
        points = self.segments[indices, :2] * (1 - fractions) + self.segments[indices, 2:] * fractions
        return replace(self, segments=np.hstack(list(points)), offsets=ragged.counts_to_offsets(counts))

    def select_contours(self, mask: np.ndarray) -> Self:
        offsets = ragged.counts_to_offsets(np.diff(self.offsets)[mask])
        return replace(self, segments=self.segments[mask[self.contour_ids]], offsets=offsets)

    def __add__(self, other: "Drawing") -> Self:
        """Return the contours of both drawings on this drawing's canvas."""
        offsets = np.concatenate([self.offsets, other.offsets[1:] + len(self.segments)])
        return replace(self, segments=np.concatenate([self.segments, other.segments]), offsets=offsets)


def _to_segments(contour: ArrayLike) -> np.ndarray:
    values = np.atleast_2d(np.asarray(contour, dtype=float))
    if values.size == 0:
        return np.empty((0, 4))
    if values.ndim != 2 or values.shape[1] not in (2, 4):
        raise SeewhyError(f"a contour has shape {values.shape}; give (N, 2) points or (S, 4) segments")
    if values.shape[1] == 4:
        return values
    return np.hstack([values[:-1], values[1:]] if len(values) > 1 else [values, values])


def project_onto_segments(points: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Return the position from 0 to 1 on each of (N, 4) `segments` that is nearest to its row of `points`."""
    vectors = segments[:, 2:] - segments[:, :2]
    dot_products = ((points - segments[:, :2]) * vectors).sum(axis=1)
    return np.clip(dot_products / np.maximum((vectors**2).sum(axis=1), 1e-300), 0, 1)


def lengths(drawing: Drawing) -> np.ndarray:
    """Return each segment's length in pixels."""
    return np.hypot(*drawing.vectors.T)


def contour_lengths(drawing: Drawing) -> np.ndarray:
    """Return each contour's length in pixels."""
    return np.bincount(drawing.contour_ids, lengths(drawing), drawing.num_contours).astype(float)


def orientations(drawing: Drawing, *, clockwise: bool = False) -> np.ndarray:
    """Return each segment's direction in [0, 360) degrees: 0 is right, and 90 is up.

    With `clockwise`, 90 is down, as in older vecLD files. A zero-length segment has 0.
    """
    dx, dy = drawing.vectors.T
    return np.degrees(np.arctan2(dy if clockwise else -dy, dx)) % 360 % 360  # -1e-20 % 360 is 360


def curvatures(drawing: Drawing) -> np.ndarray:
    """Return each segment's angle to the next one, divided by its length, in degrees per pixel.

    A contour's last segment uses the angle to the previous one. A contour's only segment has 0. A zero-length
    segment has 0 too, and its neighbors skip it.
    """
    segment_lengths = lengths(drawing)
    nonzero = np.flatnonzero(segment_lengths)
    previous, following = ragged.get_window_bounds(ragged.find_run_offsets(drawing.contour_ids[nonzero]), 1)
    neighbors = np.where(following > np.arange(len(nonzero)), following, previous)
    angles = orientations(drawing)[nonzero]
    differences = np.abs(angles[neighbors] - angles)
    values = np.zeros(len(segment_lengths))
    values[nonzero] = np.minimum(differences, 360 - differences) / segment_lengths[nonzero]
    return values
