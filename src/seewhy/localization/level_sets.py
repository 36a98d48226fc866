"""The bounding boxes of a grayscale image's contours, at all 256 thresholds at once.

Each row is split into unimodal runs, each run is linked by steepest ascent to a local maximum, and the pixels
that reach the same maximum form a watershed basin. The pixels of a basin above any level are connected, so a
component is a union of such sets, and basins merge at the level of their saddle. That takes a few passes
over the pixels, whereas a contour search takes one per level.
"""

from dataclasses import dataclass

import numpy as np

NUM_LEVELS = 256

type _Merge = tuple[int, int, int]  # a basin, the parent basin that absorbs it, and the level of their saddle


@dataclass(frozen=True)
class Contours:
    """Boxes are x0, y0, x1, y1 of a contour's outermost pixels. Level t has the contours of `image > t`."""

    levels: np.ndarray  # (M,)
    boxes: np.ndarray  # (M, 4) of every outer border and every hole's border
    largest: np.ndarray  # (L, 4) of the contour with the largest area, at each level that has a contour


def find_contour_boxes(image: np.ndarray) -> Contours:
    """Return what OpenCV's `findContours` finds in `floor(image) > t` for all t. `image` is in [0, 255]."""
    values, levels = _pad_border(image, -1), _pad_border(image.astype(np.uint8), 0)
    tree = _ComponentTree(values, levels, diagonal=True)
    # Holes are the components of the inverted image that do not touch its border.
    inverted = _ComponentTree(-values, ~levels, diagonal=False)
    is_hole = inverted.boxes[:, 0] > 0
    hole_levels, holes = NUM_LEVELS - 1 - inverted.levels[is_hole], inverted.boxes[is_hole] + [-1, -1, 1, 1]

    # A contour's area includes its holes. They are filled only if they could change which one is largest.
    largest = tree.find_largest(np.bincount(hole_levels + 1, box_area(holes), NUM_LEVELS + 1))
    if largest is None:
        fill_levels = ~inverted.compute_border_saddles()
        filled = _ComponentTree(np.maximum(values, fill_levels), np.maximum(levels, fill_levels), diagonal=True)
        largest = filled.find_largest(np.zeros(NUM_LEVELS))
    assert largest is not None
    is_outer = tree.levels > 0
    contour_levels = np.concatenate([tree.levels[is_outer] - 1, hole_levels])
    return Contours(contour_levels, np.concatenate([tree.boxes[is_outer], holes]) - 1, largest[1:] - 1)


def label_components(mask: np.ndarray) -> np.ndarray:
    """Label the 8-connected components of an (H, W) `mask`. Labels outside the mask are undefined.

    `scipy.ndimage.label` does the same, but its import takes twice as long as NumPy's, which would dominate
    the start of a prediction with an exported model.
    """
    levels = _pad_border(mask.astype(np.uint8), 0)
    basins, basin_count, _ = _find_basins(levels, diagonal=True)
    labels = np.arange(basin_count)
    for basin, parent, saddle in reversed(_find_merges(basins, basin_count, levels, diagonal=True)):
        if saddle:
            labels[basin] = labels[parent]
    return labels.take(basins[1:-1, 1:-1])


class _ComponentTree:
    """The connected components of `levels >= l` for every l. The image is padded, so that rows do not wrap.

    The attributes `levels` and `boxes` have each component's l and bounding box.
    """

    def __init__(self, values: np.ndarray, levels: np.ndarray, *, diagonal: bool) -> None:
        self._image, width = levels, levels.shape[1]
        self._basins, self._basin_count, row_peaks = _find_basins(values, diagonal)
        self._merges = _find_merges(self._basins, self._basin_count, levels, diagonal)
        # A component contains a 1-D local maximum in each of its rows, and in each of its columns.
        rising = np.ones(values.size + width, bool)
        rising[width:-width], rising[-width:] = (values[1:] > values[:-1]).ravel(), False
        column_peaks = np.flatnonzero(rising[:-width] > rising[width:])
        dtype = np.min_scalar_type(levels.size)
        sentinel = np.iinfo(dtype).max
        bounds = np.full(self._basin_count * NUM_LEVELS * 4, sentinel, dtype)  # min of x, index, ~x, ~index
        for axis, (peaks, positions) in enumerate([(column_peaks, column_peaks % width), (row_peaks, row_peaks)]):
            cells = (self._basins.take(peaks).astype(np.intp) * NUM_LEVELS + levels.take(peaks)) * 4 + axis
            np.minimum.at(bounds, cells, positions.astype(dtype))
            np.minimum.at(bounds, cells + 2, ~positions.astype(dtype))
        bounds = self._accumulate_table(bounds.reshape(-1, NUM_LEVELS, 4), np.minimum, sentinel).reshape(-1, 4)
        self._cells = np.flatnonzero(bounds[:, 0] != sentinel)
        self.levels = self._cells % NUM_LEVELS
        self.boxes = bounds.take(self._cells, axis=0) ^ np.array([0, 0, sentinel, sentinel])
        self._start_indices = self.boxes[:, 1].copy()
        self.boxes[:, 1::2] //= width

    def find_largest(self, hole_areas: np.ndarray) -> np.ndarray | None:
        """Return for every l the box of the largest polygon through pixel centers.

        Return None if holes with a total area of up to `hole_areas[l]` could change the result.
        """
        areas = self._accumulate_table(self._count_half_squares(), np.add, 0).take(self._cells) / 2
        # Among equal areas, OpenCV first lists the contour that starts last.
        order = np.lexsort((self._start_indices, areas, self.levels))
        largest = order[np.bincount(self.levels).cumsum() - 1]
        slack = hole_areas[self.levels]
        is_ambiguous = (slack > 0) & (np.minimum(areas + slack, box_area(self.boxes)) >= areas[largest][self.levels])
        is_ambiguous[largest] = False
        return None if is_ambiguous.any() else self.boxes[largest]

    def compute_border_saddles(self) -> np.ndarray:
        """Return for each pixel the highest l at which its basin is connected to the border, which is basin 0."""
        saddles = np.full(self._basin_count, NUM_LEVELS - 1, np.uint8)
        for basin, parent, saddle in reversed(self._merges):
            saddles[basin] = min(saddle, saddles[parent])
        return saddles.take(self._basins)

    def _count_half_squares(self) -> np.ndarray:
        """Return twice the area per basin and level: a 2 x 2 block adds half at its third and its last pixel."""
        levels, basins, width = self._image.ravel(), self._basins.ravel(), self._image.shape[1]
        low, high = np.minimum(levels[:-1], levels[1:]), np.maximum(levels[:-1], levels[1:])
        third = np.minimum(np.maximum(low[:-width], low[width:]), np.minimum(high[:-width], high[width:]))
        last = np.minimum(low[:-width], low[width:])
        # The higher of a block's two upper pixels is among its three highest.
        upper = basins[1:] + (basins[:-1] - basins[1:]) * (levels[:-1] > levels[1:])
        offsets, size = upper[:-width].astype(np.intp) * NUM_LEVELS, self._basin_count * NUM_LEVELS
        counts = np.bincount(offsets + third, minlength=size) + np.bincount(offsets + last, minlength=size)
        return counts.astype(np.int32).reshape(-1, NUM_LEVELS)

    def _accumulate_table(self, table: np.ndarray, operation: np.ufunc, identity: int) -> np.ndarray:
        """Reduce each (basin, level) entry of `table` with all higher levels and with the absorbed basins."""
        buffer = np.empty_like(table)
        for step in (1, 2, 4, 8, 16, 32, 64, 128):  # several times faster than `ufunc.accumulate`
            operation(table[:, :-step], table[:, step:], out=buffer[:, :-step])
            buffer[:, -step:] = table[:, -step:]
            table, buffer = buffer, table
        for basin, parent, saddle in self._merges:
            merged, absorbed = table[parent, : saddle + 1], table[basin, : saddle + 1]
            operation(merged, absorbed, out=merged)
            absorbed.fill(identity)
        return table


def _pad_border(values: np.ndarray, fill_value: int) -> np.ndarray:
    padded = np.full((values.shape[0] + 2, values.shape[1] + 2), fill_value, values.dtype)
    padded[1:-1, 1:-1] = values  # `np.pad` has measurable overhead at this size
    return padded


def box_area(boxes: np.ndarray) -> np.ndarray:
    """Return (x1 - x0) * (y1 - y0) for (..., 4) `boxes`."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _find_basins(values: np.ndarray, diagonal: bool) -> tuple[np.ndarray, int, np.ndarray]:
    """Return each pixel's basin, the number of basins, and the flat index of each run's peak."""
    pixels, width = values.ravel(), values.shape[1]
    rising = np.append(False, pixels[1:] > pixels[:-1])
    starts = np.append(True, rising[1:] > rising[:-1])
    starts[::width], starts[1::width] = True, False
    ends = np.append(starts[1:] | ~rising[1:], True)
    rising[::width] = True
    starts, peaks = np.flatnonzero(starts), np.flatnonzero(rising & ends)

    # A peak links to its highest neighbor in the adjacent rows. Ties link upward, which prevents cycles.
    shifts = np.array([-1, 0, 1] if diagonal else [0])
    neighbors = peaks[:, None] + np.concatenate([shifts - width, [0], shifts + width])
    neighbors = np.where((neighbors < 0) | (neighbors >= len(pixels)), peaks[:, None], neighbors)
    highest = neighbors[np.arange(len(peaks)), pixels.take(neighbors).argmax(1)]
    roots = np.searchsorted(starts, highest, "right") - 1
    while not np.array_equal(ancestors := roots.take(roots), roots):  # pointer jumping
        roots = ancestors.take(ancestors)
    labels = np.cumsum(roots == np.arange(len(roots))) - 1
    basin_count = int(labels[-1]) + 1
    run_basins = labels.take(roots).astype(np.min_scalar_type(basin_count))
    return run_basins.repeat(np.diff(starts, append=len(pixels))).reshape(values.shape), basin_count, peaks


def _find_merges(basins: np.ndarray, basin_count: int, levels: np.ndarray, diagonal: bool) -> list[_Merge]:
    """Return the merges in descending order of saddle, by Kruskal's algorithm. The lower label is the parent."""
    width, bits = basins.shape[1], basin_count.bit_length()
    basins, levels = basins.ravel(), levels.ravel()
    packed_edges = []  # two basin labels and the saddle level in one integer
    for step in [1, width, width - 1, width + 1][: 4 if diagonal else 2]:
        indices = np.flatnonzero(basins[:-step] != basins[step:])
        source, target = basins.take(indices), basins[step:].take(indices)
        saddles = np.minimum(levels[:-step], levels[step:]).take(indices)
        pairs = np.minimum(source, target).astype(np.int64) << bits | np.maximum(source, target)
        packed_edges.append(pairs << 8 | saddles)
    edges = np.sort(np.concatenate(packed_edges))
    edges = edges[np.diff(edges >> 8, append=-1) != 0]  # the highest saddle of each pair of basins
    edges = edges[np.argsort(~edges.astype(np.uint8), kind="stable")]

    parents, merges = list(range(basin_count)), []
    columns = edges >> (8 + bits), edges >> 8 & ((1 << bits) - 1), edges & 255
    for first, second, saddle in zip(*(column.tolist() for column in columns), strict=True):
        while parents[first] != first:
            parents[first] = first = parents[parents[first]]
        while parents[second] != second:
            parents[second] = second = parents[parents[second]]
        if first != second:
            parent, basin = (first, second) if first < second else (second, first)
            parents[basin] = parent
            merges.append((basin, parent, saddle))
    return merges
