"""Thinning a mask to a skeleton, splitting the skeleton into chains, and simplifying those to polylines."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from seewhy.contours import ragged
from seewhy.contours.compilation import compile_kernel

# Row and column offsets of the eight neighbors, counterclockwise from the right.
NEIGHBORS = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])


def thin_mask(mask: np.ndarray) -> np.ndarray:
    """Remove border pixels from each direction in turn, preserving topology and end points (Rosenfeld, 1975).

    Unlike scikit-image's thinning, this visits only foreground pixels and leaves no corner two pixels thick.
    """
    padded = np.pad(mask, 1)
    flat, offsets = padded.ravel(), NEIGHBORS @ [padded.shape[1], 1]
    pixels, previous_count = np.flatnonzero(flat), -1
    while len(pixels) != previous_count:
        previous_count = len(pixels)
        for direction in offsets[[2, 6, 0, 4]]:
            border = pixels[~flat[pixels + direction]]
            neighbors = flat[border + offsets[:, None]]
            crossing_numbers = (~neighbors[::2] & (neighbors[1::2] | neighbors[[2, 4, 6, 0]])).sum(axis=0)
            flat[border[(crossing_numbers == 1) & (neighbors.sum(axis=0) > 1)]] = False
            pixels = pixels[flat[pixels]]
    return padded[1:-1, 1:-1]


def build_pixel_graph(skeleton: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) rows and columns of the foreground pixels, and the (E, 2) edges between neighbors.

    A diagonal edge is omitted if two axis-aligned edges connect the same pixels.
    """
    padded = np.pad(skeleton, 1)
    flat, stride = padded.ravel(), padded.shape[1]
    pixels = np.flatnonzero(flat)
    left, right, below = flat[pixels - 1], flat[pixels + 1], flat[pixels + stride]
    masks_by_offset = {
        1: right,
        stride: below,
        stride + 1: flat[pixels + stride + 1] & ~right & ~below,
        stride - 1: flat[pixels + stride - 1] & ~left & ~below,
    }
    edges = [
        np.column_stack([np.flatnonzero(has_edge), np.searchsorted(pixels, pixels[has_edge] + offset)])
        for offset, has_edge in masks_by_offset.items()
    ]
    return np.column_stack(np.divmod(pixels, stride)) - 1, np.concatenate(edges)


@dataclass(frozen=True, eq=False)
class Chains:
    """A graph split into paths at every vertex whose degree is not 2. A cycle ends with its first vertex."""

    vertices: np.ndarray  # ragged, by chain
    offsets: np.ndarray
    degrees: np.ndarray  # of every vertex in the graph

    @classmethod
    def from_edges(cls, edges: np.ndarray, vertex_count: int) -> Self:
        # Arc 2e traverses edge e forward, and arc 2e + 1 backward.
        tails, arcs = edges.ravel(), np.arange(edges.size)
        heads, degrees = tails[arcs ^ 1], np.bincount(tails, minlength=vertex_count)
        outgoing_sums = np.bincount(tails, arcs, vertex_count).astype(np.intp)
        next_arcs = np.where(degrees[heads] == 2, outgoing_sums[heads] - (arcs ^ 1), -1)
        first_arcs = np.concatenate([arcs[degrees[tails] != 2], arcs])
        vertices, offsets = _traverse_arcs(first_arcs, next_arcs, tails)
        return cls(vertices, offsets, degrees)

    @property
    def ends(self) -> np.ndarray:
        """The (C, 2) first and last vertex of each chain."""
        return self.vertices[np.column_stack([self.offsets[:-1], self.offsets[1:] - 1])]

    @property
    def chain_ids(self) -> np.ndarray:
        return ragged.get_sequence_ids(self.offsets)

    def compute_lengths(self, points: np.ndarray) -> np.ndarray:
        step_lengths = ragged.compute_step_lengths(points[self.vertices], self.offsets)
        return np.bincount(self.chain_ids, step_lengths, len(self.offsets) - 1)

    def get_edges(self, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the (E, 2) edges of the chains that `mask` selects, by default of all."""
        ids = self.chain_ids
        indices = np.flatnonzero((ids[1:] == ids[:-1]) & (True if mask is None else mask[ids[1:]]))
        return self.vertices[np.column_stack([indices, indices + 1])]


@compile_kernel
def _traverse_arcs(first_arcs: np.ndarray, next_arcs: np.ndarray, tails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Follow `next_arcs` from each of `first_arcs` whose edge is unvisited. Return the vertices and offsets."""
    vertices, offsets = np.zeros(len(tails), np.intp), np.zeros(len(tails) // 2 + 1, np.intp)
    is_visited = np.zeros(len(tails) // 2, np.intp)
    chain_count = size = 0
    for arc in first_arcs:
        if is_visited[arc >> 1]:
            continue
        vertices[size] = tails[arc]
        size += 1
        while arc >= 0 and not is_visited[arc >> 1]:
            is_visited[arc >> 1] = True
            vertices[size] = tails[arc ^ 1]
            size += 1
            arc = next_arcs[arc]
        chain_count += 1
        offsets[chain_count] = size
    return vertices[:size], offsets[: chain_count + 1]


def douglas_peucker(points: np.ndarray, offsets: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the mask of the ragged (N, 2) `points` that approximate each polyline within `tolerance`."""
    is_corner = np.zeros(len(points), bool)
    is_corner[offsets[:-1]] = is_corner[offsets[1:] - 1] = True
    _mark_corners(*np.ascontiguousarray(points.T, dtype=float), tolerance, is_corner)
    return is_corner


@compile_kernel
def _mark_corners(x: np.ndarray, y: np.ndarray, tolerance: float, is_corner: np.ndarray) -> None:
    first = 0
    while first < len(x) - 1:
        last = first + 1
        while not is_corner[last]:
            last += 1
        farthest, max_squared_distance = -1, tolerance * tolerance
        for i in range(first + 1, last):
            dx, dy = get_displacement(x[i], y[i], x[first], y[first], x[last], y[last])
            if dx * dx + dy * dy > max_squared_distance:
                farthest, max_squared_distance = i, dx * dx + dy * dy
        if farthest < 0:
            first = last
        else:
            is_corner[farthest] = True


@compile_kernel
def get_displacement(x: float, y: float, x1: float, y1: float, x2: float, y2: float) -> tuple[float, float]:
    """Return the vector from (x, y) to the nearest point of the segment from (x1, y1) to (x2, y2)."""
    dx, dy = x2 - x1, y2 - y1
    fraction = ((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy + 1e-300)
    fraction = 0.0 if fraction < 0 else 1.0 if fraction > 1 else fraction
    return x1 + fraction * dx - x, y1 + fraction * dy - y
