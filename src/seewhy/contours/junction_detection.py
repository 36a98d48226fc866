"""Junctions with their angles and types (Walther and Shen, 2014). A k-d tree finds the intersections."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing, contour_lengths, lengths
from seewhy.errors import SeewhyError

KINDS = ("T", "Y", "X", "arrow", "star")
_JUNCTION_RADIUS = 2.0  # pixels within which intersections merge, and a segment ends at the junction
_MIN_CONTOUR_LENGTH = 1.0
# A segment is extended at each end by this many pixels, but at most by this fraction of its length.
_EXTENSION, _MAX_EXTENSION_FRACTION = 1.0, 0.3
_MAX_CHUNK_LENGTH, _MAX_CHUNKS, _MAX_PAIRS = 12.0, 2_000_000, 20_000_000


@dataclass(frozen=True)
class Junction:
    position: tuple[float, float]  # x, y in the drawing's coordinates
    kind: str  # one of KINDS
    angles: tuple[float, ...]  # degrees between adjacent rays, which sum to 360
    segments: tuple[int, ...]  # the rows of `drawing.segments` that meet here


def junctions(drawing: Drawing, *, self_crossings: bool = False) -> list[Junction]:
    """Return the points at which three or more rays of different contours meet.

    Three rays are a Y if their largest angle is under 160 degrees, a T up to 200, and an arrow above.
    Four are an X, and more are a star. With `self_crossings`, a contour can also intersect itself.
    """
    is_long_enough = (contour_lengths(drawing) >= _MIN_CONTOUR_LENGTH)[drawing.contour_ids]
    valid = np.flatnonzero((lengths(drawing) > 0) & is_long_enough)
    if len(valid) < 2:
        return []
    segments, contour_ids = drawing.segments[valid], drawing.contour_ids[valid]
    pairs, points = find_intersections(segments, np.arange(len(valid)) if self_crossings else contour_ids)
    is_corner = (pairs[:, 1] - pairs[:, 0] == 1) & (contour_ids[pairs[:, 0]] == contour_ids[pairs[:, 1]])
    pairs, points = pairs[~is_corner], points[~is_corner]
    if not len(pairs):
        return []
    cluster_ids = _cluster_points(points)
    positions = compute_centroids(points, cluster_ids)
    keys = np.unique(cluster_ids[:, None].astype(np.intp) * len(valid) + pairs)
    junction_ids, segment_ids, directions = _find_rays(keys, positions, segments, contour_ids)

    order = np.lexsort((directions, junction_ids))
    directions, offsets = directions[order], ragged.find_run_offsets(junction_ids[order])
    next_directions = np.roll(directions, -1)
    next_directions[offsets[1:] - 1] = directions[offsets[:-1]] + 360
    angles, members = (next_directions - directions).tolist(), valid[segment_ids[order]].tolist()
    return [
        _create_junction((x, y), angles[start:stop], members[start:stop])
        for (x, y), (start, stop) in zip(positions.tolist(), pairwise(offsets.tolist()), strict=True)
        if stop - start > 2
    ]


def _find_rays(
    keys: np.ndarray, positions: np.ndarray, segments: np.ndarray, contour_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return every ray's junction, segment and direction. A key is `junction_id * len(segments) + segment_id`."""
    junction_ids, segment_ids = np.divmod(keys, len(segments))
    to_start, to_end = (ends - positions[junction_ids] for ends in np.hsplit(segments[segment_ids], 2))
    start_distances, end_distances = np.hypot(*to_start.T), np.hypot(*to_end.T)
    passes = np.minimum(start_distances, end_distances) >= _JUNCTION_RADIUS
    signs = np.where(start_distances <= end_distances, 1, -1)[~passes]  # 1 if ray and segment point alike
    end_junctions, end_segments = junction_ids[~passes], segment_ids[~passes]

    # Where a segment ends, its contour may continue with a segment that has no intersection.
    adjacent = np.clip(end_segments - signs, 0, len(segments) - 1)
    is_listed = np.isin(end_junctions * len(segments) + adjacent, keys)
    continues = (contour_ids[adjacent] == contour_ids[end_segments]) & ~is_listed

    vectors = segments[:, 2:] - segments[:, :2]
    rays = [
        (junction_ids[passes], segment_ids[passes], to_start[passes]),
        (junction_ids[passes], segment_ids[passes], to_end[passes]),
        (end_junctions, end_segments, vectors[end_segments] * signs[:, None]),
        (end_junctions[continues], adjacent[continues], (vectors[adjacent] * -signs[:, None])[continues]),
    ]
    junction_ids, segment_ids, vectors = map(np.concatenate, zip(*rays, strict=True))
    return junction_ids, segment_ids, np.degrees(np.arctan2(-vectors[:, 1], vectors[:, 0])) % 360


def _create_junction(position: tuple[float, float], angles: list[float], segment_ids: list[int]) -> Junction:
    if len(angles) > 3:
        kind = "X" if len(angles) == 4 else "star"
    else:
        kind = "Y" if max(angles) < 160 else "T" if max(angles) <= 200 else "arrow"
    return Junction(position, kind, tuple(angles), tuple(sorted(set(segment_ids))))


def find_intersections(segments: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K, 2) index pairs of intersecting `segments` from different `groups`, and the (K, 2) points.

    No segment may have zero length. Parallel segments never intersect.
    """
    origins, vectors = segments[:, :2], segments[:, 2:] - segments[:, :2]
    margins = np.minimum(_MAX_EXTENSION_FRACTION, _EXTENSION / np.abs(vectors).max(axis=1))
    extensions = margins[:, None] * vectors
    i, j = _find_candidate_pairs(origins - extensions, vectors + 2 * extensions, groups)
    (dx, dy), (xi, yi), (xj, yj) = (origins[j] - origins[i]).T, vectors[i].T, vectors[j].T
    with np.errstate(all="ignore"):
        determinants = xi * yj - yi * xj  # Cramer's rule
        fractions_i, fractions_j = (dx * yj - dy * xj) / determinants, (dx * yi - dy * xi) / determinants
    intersects = (fractions_i >= -margins[i]) & (fractions_i <= 1 + margins[i])
    intersects &= (fractions_j >= -margins[j]) & (fractions_j <= 1 + margins[j])
    i, j = i[intersects], j[intersects]
    return np.column_stack([i, j]), origins[i] + fractions_i[intersects, None] * vectors[i]


def _find_candidate_pairs(origins: np.ndarray, vectors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (2, K) segment indices. Cut into short chunks, intersecting segments have close midpoints."""
    norms = np.hypot(*vectors.T)
    chunk_length = max(min(_MAX_CHUNK_LENGTH, norms.mean()), norms.sum() / max(_MAX_CHUNKS, 4 * len(norms)))
    counts = np.ceil(norms / chunk_length).astype(np.intp)
    ids, positions = ragged.enumerate_elements(counts)
    midpoints = origins[ids] + ((positions + 0.5) / counts[ids])[:, None] * vectors[ids]
    if _estimate_pair_count(midpoints, chunk_length) > _MAX_PAIRS:
        raise SeewhyError(f"its lines overlap over {_MAX_PAIRS:,} times; remove hatching or repeated lines")
    i, j = ids[_query_pairs(midpoints, chunk_length * (1 + 1e-9))].T
    keys = np.sort((i * len(norms) + j)[groups[i] != groups[j]])
    return np.array(np.divmod(keys[ragged.find_run_offsets(keys)[:-1]], len(norms)))


def _cluster_points(points: np.ndarray) -> np.ndarray:
    """Return each point's single-linkage cluster at the threshold `_JUNCTION_RADIUS`."""
    inverse = np.arange(len(points))
    if _estimate_pair_count(points, _JUNCTION_RADIUS) > 100 * len(points):  # e.g. where hundreds of lines meet
        cells = np.round(points / (_JUNCTION_RADIUS / 4)) @ [1, 1j]
        _, representatives, inverse = np.unique(cells, return_index=True, return_inverse=True)
        points = points[representatives]
    return label_components(_query_pairs(points, _JUNCTION_RADIUS), len(points))[inverse]


def label_components(edges: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return each vertex's connected component in the undirected graph with (E, 2) `edges`."""
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(vertex_count, vertex_count))
    return connected_components(graph, directed=False)[1]


def compute_centroids(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(labels, values) / np.bincount(labels) for values in points.T])


def _query_pairs(points: np.ndarray, distance: float) -> np.ndarray:
    return KDTree(points, balanced_tree=False).query_pairs(distance, output_type="ndarray")


def _estimate_pair_count(points: np.ndarray, distance: float) -> float:
    """Return the approximate number of pairs within `distance`, without listing them."""
    cells = np.sort(np.floor(points / distance) @ [1, 2.0**26])
    return float((np.diff(ragged.find_run_offsets(cells)) ** 2).sum())
