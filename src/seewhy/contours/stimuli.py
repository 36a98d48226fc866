"""Stimuli for scene perception experiments: drawings with contour sections removed or shifted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing, lengths, project_onto_segments
from seewhy.contours.junction_detection import Junction, junctions
from seewhy.contours.symmetry import Scores, symmetry_scores
from seewhy.errors import OptionError


def split_at_junctions(drawing: Drawing, junction_list: Sequence[Junction] | None = None) -> tuple[Drawing, Drawing]:
    """Return the middles and the junctions, each with half of the total length (Wilder et al., 2018).

    Contours are cut at `junction_list`, by default at all junctions. The middle half of each section goes to the
    first drawing, and its outer quarters to the second. A free end counts as a junction, and so does the start
    of a closed contour without junctions.
    """
    junction_list = junctions(drawing) if junction_list is None else junction_list
    arc_lengths = np.concatenate([[0], np.cumsum(lengths(drawing))])
    segment_ids = np.array([index for junction in junction_list for index in junction.segments], np.intp)
    positions = [junction.position for junction in junction_list for _ in junction.segments]
    fractions = project_onto_segments(np.reshape(positions, (-1, 2)), drawing.segments[segment_ids])
    order = np.argsort(segment_ids, kind="stable")
    all_cuts = (arc_lengths[segment_ids] + fractions * np.diff(arc_lengths)[segment_ids])[order]
    contour_cuts = ragged.split_sequences(all_cuts, np.searchsorted(segment_ids[order], drawing.offsets))
    halves: tuple[list[np.ndarray], list[np.ndarray]] = ([np.empty((0, 2))], [np.empty((0, 2))])
    for (start, stop), cuts in zip(pairwise(drawing.offsets), contour_cuts, strict=True):
        if arc_lengths[stop] > arc_lengths[start]:
            is_closed = math.dist(drawing.segments[start, :2], drawing.segments[stop - 1, 2:]) < 1e-6
            bounds, is_middle_first = _get_bounds(arc_lengths[start], arc_lengths[stop], cuts, is_closed)
            indices = np.interp(bounds, arc_lengths[start : stop + 1], np.arange(start, stop + 1))
            intervals = np.column_stack([indices[:-1], indices[1:]])
            halves[not is_middle_first].append(intervals[::2])
            halves[is_middle_first].append(intervals[1::2])
    middles, ends = (drawing.extract_intervals(*np.concatenate(half).T) for half in halves)
    return middles, ends


def _get_bounds(start: float, stop: float, cuts: np.ndarray, is_closed: bool) -> tuple[np.ndarray, bool]:
    """Return the arc lengths at which middles and junctions alternate, and whether a middle comes first."""
    cuts = np.unique(cuts)
    is_cyclic = is_closed and len(cuts) > 0
    cuts = np.append(cuts, cuts[0] + stop - start) if is_cyclic else np.unique([start, *cuts, stop])
    quarters = (cuts[:-1, None] + np.diff(cuts)[:, None] * [0.25, 0.75]).ravel()
    wraps = quarters > stop
    quarters = np.sort(quarters - wraps * (stop - start))
    return np.concatenate([[start], quarters, [stop]]), bool(wraps.sum() % 2)


def split_by_score(source: Drawing | Scores, score: str = "ribbon", *, smoothing: float = 5) -> tuple[Drawing, Drawing]:
    """Return the half of the line pixels with the higher `score`, and the other half (Wilder et al., 2019).

    Scores are first smoothed along each contour by a Gaussian with a sigma of `smoothing` pixels, to avoid tiny
    fragments. Among equal scores, the pixels that are drawn first go to the first half.
    """
    scores = symmetry_scores(source) if isinstance(source, Drawing) else source
    raster = scores.raster
    values = ragged.smooth_sequences(scores[score], raster.contour_ids, smoothing)
    flat_indices = raster.rows * raster.drawing.size[0] + raster.columns
    _, first_occurrences, pixel_ids = np.unique(flat_indices, return_index=True, return_inverse=True)
    means = np.round(np.bincount(pixel_ids, values) / np.bincount(pixel_ids), 6)
    is_higher = np.zeros(len(means), bool)
    is_higher[np.lexsort((first_occurrences, -means))[: len(means) // 2]] = True
    sections, mask = raster.split_by_label(is_higher[pixel_ids])
    return sections.select_contours(mask), sections.select_contours(~mask)


def shift_contours(
    drawing: Drawing, seed: int | Sequence[int] | np.random.Generator = 0, *, max_shift: int | None = None
) -> Drawing:
    """Translate each contour by a random integer number of pixels, within the canvas (Walther and Shen, 2014).

    This preserves lengths, orientations and curvatures, but not junctions.
    """
    if max_shift is not None and max_shift < 0:
        raise OptionError(f"max_shift is {max_shift}; give 0 or more pixels, or None for no limit")
    contour_ids, end_points = drawing.contour_ids, drawing.segments.reshape(-1, 2, 2)
    low, high = np.full((2, drawing.num_contours, 2), [[drawing.size], [[1, 1]]], float)
    np.minimum.at(low, contour_ids, end_points.min(axis=1))
    np.maximum.at(high, contour_ids, end_points.max(axis=1))
    margins = np.floor(np.clip([low - 1, drawing.size - high], 0, max_shift)).astype(np.intp)
    shifts = np.random.default_rng(seed).integers(-margins[0], margins[1], endpoint=True)
    return replace(drawing, segments=drawing.segments + np.tile(shifts, 2)[contour_ids])


def score_channels(
    source: Drawing | Scores, channels: Sequence[str] = ("contours", "ribbon", "separation"), *, line_width: int = 1
) -> np.ndarray:
    """Return a white (H, W, 3) uint8 image whose lines are 255 (1 - score) in each channel; "contours" is 0."""
    if len(channels) != 3:
        raise OptionError(f"channels has {len(channels)} names; give three, for red, green and blue")
    scores = symmetry_scores(source) if isinstance(source, Drawing) else source
    values = [np.ones(len(scores.ribbon)) if name == "contours" else scores[name] for name in channels]
    return scores.raster.draw_lines(np.rint(255 * (1 - np.column_stack(values))).astype(np.uint8), line_width)
