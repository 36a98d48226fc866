"""Histograms and color codings of a drawing's properties. Scales are fixed, so that drawings are comparable."""

from collections.abc import Sequence

import numpy as np

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing, contour_lengths, curvatures, lengths, orientations
from seewhy.contours.junction_detection import KINDS, Junction, junctions
from seewhy.contours.skeleton import douglas_peucker
from seewhy.contours.symmetry import SCORES, MedialAxis, Scores, medial_axis, symmetry_scores
from seewhy.errors import OptionError

COLORINGS = ("orientation", "length", "curvature", "junctions", "axis", *SCORES)
# In the order of KINDS: blue, green, red, orange, pink.
_JUNCTION_RGB = np.array([(0, 114, 178), (0, 158, 115), (213, 94, 0), (230, 159, 0), (204, 121, 167)], "u1")
_LINE_GRAY = 150
_COLOR_LEVELS = 32


def histograms(
    drawing: Drawing,
    junction_list: Sequence[Junction] | None = None,
    scores: Scores | None = None,
    *,
    bins: int = 8,
    normalize: bool = False,
) -> dict[str, np.ndarray]:
    """Return the histograms of Walther and Shen (2014) by name, computing junctions and scores if not given.

    orientation, length and curvature sum lengths; junction_type (in the order of `KINDS`) and junction_angle
    count junctions; the scores count line pixels. Values outside a range go to its first or last bin.
    With `normalize`, all are per 10,000 pixels of contour.
    """
    if bins < 1:
        raise OptionError(f"bins is {bins}; give 1 or more")
    junction_list = junctions(drawing) if junction_list is None else junction_list
    scores, segment_lengths = scores or symmetry_scores(drawing), lengths(drawing)

    def count_bins(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(np.clip(values * bins + 1e-9, 0, bins - 1).astype(np.intp), weights, bins)

    sums = {
        "orientation": count_bins((orientations(drawing) / 180 + 0.5 / bins) % 1, segment_lengths),
        "length": count_bins(_normalize_property(drawing, "length"), segment_lengths),
        "curvature": count_bins(_normalize_property(drawing, "curvature"), segment_lengths),
        "junction_type": np.bincount(_get_kind_indices(junction_list), minlength=len(KINDS)),
        "junction_angle": count_bins(np.array([min(junction.angles) for junction in junction_list]) / 120),
        **{name: count_bins(scores[name]) for name in SCORES},
    }
    scale = 10_000 / segment_lengths.sum() if normalize and segment_lengths.any() else 1.0
    return {name: values * scale for name, values in sums.items()}


def colored(
    drawing: Drawing,
    by: str,
    *,
    junction_list: Sequence[Junction] | None = None,
    axis: MedialAxis | None = None,
    scores: Scores | None = None,
) -> tuple[Drawing, np.ndarray]:
    """Return a drawing and its segments' (S, 3) uint8 RGB colors, for `render` or `write_svg`.

    `by` is one of `COLORINGS`. The other arguments are computed if they are needed and not given.
    """
    if by == "orientation":
        return drawing, _apply_colormap("hsv", orientations(drawing) % 180 / 180)
    if by in ("length", "curvature"):
        return drawing, _apply_colormap("turbo", _normalize_property(drawing, by))
    if by in SCORES:
        scores = scores or symmetry_scores(drawing)
        sections, levels = scores.raster.split_by_label(np.rint(scores[by] * _COLOR_LEVELS))
        return sections, _apply_colormap("turbo", levels[sections.contour_ids] / _COLOR_LEVELS)
    if by == "junctions":
        junction_list = junctions(drawing) if junction_list is None else junction_list
        angles = np.linspace(0, 2 * np.pi, 13)
        circle = max(3, max(drawing.size) / 160) * np.column_stack([np.cos(angles), np.sin(angles)])
        overlay = Drawing.of([circle + junction.position for junction in junction_list], drawing.size)
        colors = _JUNCTION_RGB[_get_kind_indices(junction_list)[overlay.contour_ids]]
    elif by == "axis":
        overlay, colors = _draw_axis(axis or medial_axis(drawing), drawing.size)
    else:
        raise OptionError(f"cannot color by {by!r}; choose from {', '.join(COLORINGS)}")
    return drawing + overlay, np.vstack([np.full((len(drawing.segments), 3), _LINE_GRAY, np.uint8), colors])


def _draw_axis(axis: MedialAxis, size: tuple[int, int]) -> tuple[Drawing, np.ndarray]:
    """Color `axis` by its radius, on a logarithmic scale up to a quarter of the longer canvas dimension."""
    levels = np.rint(np.log1p(axis.radii) / np.log1p(max(size) / 4) * _COLOR_LEVELS)
    is_vertex = douglas_peucker(axis.points, axis.offsets, 0.25)
    is_vertex[ragged.find_run_offsets(levels)[:-1]] = True
    offsets = np.searchsorted(np.flatnonzero(is_vertex), axis.offsets)
    overlay = Drawing.from_ragged(axis.points[is_vertex], offsets, size)
    segment_starts = offsets[overlay.contour_ids] + ragged.enumerate_elements(np.diff(overlay.offsets))[1]
    return overlay, _apply_colormap("turbo", levels[is_vertex][segment_starts] / _COLOR_LEVELS)


def _normalize_property(drawing: Drawing, name: str) -> np.ndarray:
    """Map each segment's "curvature", or its contour's "length", to [0, 1] on a logarithmic scale."""
    if name == "curvature":
        return np.log1p(curvatures(drawing)) / np.log1p(90)
    low, high = np.log1p([2, max(sum(drawing.size), 3)])
    return (np.log1p(contour_lengths(drawing))[drawing.contour_ids] - low) / (high - low)


def _get_kind_indices(junction_list: Sequence[Junction]) -> np.ndarray:
    return np.array([KINDS.index(junction.kind) for junction in junction_list], np.intp)


def _apply_colormap(name: str, values: np.ndarray) -> np.ndarray:
    from matplotlib import colormaps

    return colormaps[name](np.clip(values, 0, 1), bytes=True)[:, :3]
