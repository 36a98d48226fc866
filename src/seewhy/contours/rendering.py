"""Rasterizing a drawing's segments."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing
from seewhy.errors import OptionError, SeewhyError

_MAX_CANVAS_PIXELS, _MAX_LINE_PIXELS = 100_000_000, 20_000_000
_EPSILON = 1e-6  # breaks ties identically for a segment and for any interval of it


@dataclass(frozen=True, eq=False)
class Raster:
    """The N pixels of a drawing's one-pixel lines, in drawing order. A pixel drawn twice is listed twice."""

    drawing: Drawing
    rows: np.ndarray
    columns: np.ndarray
    segment_ids: np.ndarray
    intervals: np.ndarray  # (2, N) the fractional segment indices at which each pixel starts and stops

    @classmethod
    def from_drawing(cls, drawing: Drawing) -> Self:
        """Sample each segment at the integers of its major axis, so an interval has a subset of its pixels."""
        is_steep, (width, height) = _is_steep(drawing), drawing.size
        transposed = np.where(is_steep[:, None], drawing.segments[:, [1, 0, 3, 2]], drawing.segments)
        major_start, minor_start, major_end, minor_end = transposed.T
        major_size, minor_size = np.where(is_steep, height, width), np.where(is_steep, width, height)
        signs = np.where(major_end < major_start, -1, 1)
        first, last = (np.clip(_round_half_up(end), -1, major_size + 2) for end in (major_start, major_end))
        counts = np.abs(last - first) + 1
        if width * height > _MAX_CANVAS_PIXELS or counts.sum() > _MAX_LINE_PIXELS:
            raise SeewhyError(f"a {width}x{height} drawing with these lines is too large; scale it down")
        ids, steps = ragged.enumerate_elements(counts)
        major, deltas = first[ids] + signs[ids] * steps, (major_end - major_start)[ids]
        # Each pixel's center, start and stop, as fractions of its segment.
        samples = major + np.array([[0], [-0.5 + 10 * _EPSILON], [0.5 - 10 * _EPSILON]]) * signs[ids]
        fractions = np.clip((samples - major_start[ids]) / np.where(deltas == 0, np.inf, deltas), 0, 1)
        fractions[1] = np.minimum(fractions[1], 1 - 1e-8)  # 1 would index the next segment
        minor = _round_half_up(minor_start[ids] + fractions[0] * (minor_end - minor_start)[ids])
        # A line on the border, at 0 or just past the last pixel, is drawn on the outermost pixels.
        visible = (np.minimum(major, minor) >= 0) & (major <= major_size[ids] + 1)
        visible &= minor <= minor_size[ids] + 1
        x, y = np.where(is_steep[ids], [minor, major], [major, minor])[:, visible]
        rows, columns = np.clip(y - 1, 0, height - 1), np.clip(x - 1, 0, width - 1)
        return cls(drawing, rows, columns, ids[visible], (ids + fractions[1:])[:, visible])

    @property
    def contour_ids(self) -> np.ndarray:
        return self.drawing.contour_ids[self.segment_ids]

    def to_map(self, values: np.ndarray, background: float, dtype: type) -> np.ndarray:
        """Return an (H, W) map with the (N,) `values` on the line pixels and `background` elsewhere."""
        plane: np.ndarray = np.full(self.drawing.size[::-1], background, dtype)
        plane[self.rows, self.columns] = values
        return plane

    def split_by_label(self, labels: np.ndarray) -> tuple[Drawing, np.ndarray]:
        """Split the contours wherever the (N,) `labels` change. Return the new contours and their labels."""
        starts, stops = self.intervals
        gap_counts = np.cumsum(starts - np.roll(stops, 1) > 0.01)  # a line has gaps outside the canvas
        offsets = ragged.find_run_offsets(labels, self.contour_ids, gap_counts)
        first, last = offsets[:-1], offsets[1:] - 1
        return self.drawing.extract_intervals(starts[first], stops[last]), labels[first]

    def draw_lines(self, colors: np.ndarray, line_width: int) -> np.ndarray:
        """Return a white uint8 image with (N,) gray or (N, 3) RGB `colors` on the line pixels.

        Lines widen only along their minor axis, so splitting a line adds no pixels.
        """
        if line_width < 1:
            raise OptionError(f"line_width is {line_width}; give an integer of 1 or more")
        width, height = self.drawing.size
        image = np.full((height, width, *colors.shape[1:]), 255, np.uint8)
        is_steep = _is_steep(self.drawing)[self.segment_ids]
        shifts = np.arange(line_width) - (line_width - 1) // 2

        def set_pixels(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
            image[np.clip(rows, 0, height - 1), np.clip(columns, 0, width - 1)] = values

        # Where a contour's major axis changes, a square fills the gap at the join.
        joins = np.flatnonzero((is_steep[1:] != is_steep[:-1]) & (np.diff(self.contour_ids) == 0))
        for shift in shifts:
            set_pixels(self.rows[joins] + shift, self.columns[joins] + shifts[:, None], colors[joins])
        for shift in sorted(shifts, key=abs, reverse=True):
            set_pixels(self.rows + shift * ~is_steep, self.columns + shift * is_steep, colors)
        return image


def render(drawing: Drawing, colors: np.ndarray | None = None, *, line_width: int = 1) -> np.ndarray:
    """Return black lines on white as (H, W) uint8, or (H, W, 3) given (S, 3) RGB `colors` for the segments."""
    raster = Raster.from_drawing(drawing)
    pixel_colors = np.zeros(len(raster.rows), np.uint8) if colors is None else colors[raster.segment_ids]
    return raster.draw_lines(pixel_colors, line_width)


def _is_steep(drawing: Drawing) -> np.ndarray:
    dx, dy = np.abs(drawing.vectors.T)
    return dy > dx * (1 + _EPSILON)


def _round_half_up(values: np.ndarray) -> np.ndarray:
    return np.floor(values + (0.5 + _EPSILON)).astype(np.intp)
