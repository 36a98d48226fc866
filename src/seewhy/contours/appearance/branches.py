"""Grouping medial points into branches, and connecting each branch's points into a tree."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import KDTree

from seewhy.contours.appearance.cover import to_scaled_lab
from seewhy.contours.compilation import compile_kernel

_MAX_RADIUS_DIFFERENCE = 4
_MAX_POINT_CONTRAST = 0.05
_MAX_BRANCH_CONTRAST = 0.08  # without it, gradual shading would chain dissimilar regions together
_CHUNK_SIZE = 2**15  # points times their radius


def group_branches(centers: np.ndarray, radii: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return each point's branch, given the (N, 3) uint8 `means` of the image over the disks.

    Neighbors of similar color merge, the most similar first, unless their current branches differ in color.
    Branches are numbered from 0 by descending sum of disk areas.
    """
    lab = to_scaled_lab(means)

    def compute_weights(i: np.ndarray, j: np.ndarray, _distances: np.ndarray) -> np.ndarray:
        contrasts = np.linalg.norm(lab[i] - lab[j], axis=1)
        return np.where(contrasts < _MAX_POINT_CONTRAST, 1 + contrasts, 0)

    graph = _build_neighbor_graph(centers, radii, compute_weights)
    edges = np.column_stack(graph.coords)[np.argsort(graph.data, kind="stable")].astype(np.int32)
    parents, areas = np.arange(len(radii)), radii.astype(float) ** 2
    _merge_sets(edges, lab, areas.copy(), parents)
    while (parents != (grandparents := parents[parents])).any():
        parents = grandparents
    order = np.argsort(-np.bincount(parents, areas), kind="stable")
    return np.argsort(order).astype(np.int32)[parents]


@compile_kernel
def _merge_sets(edges: np.ndarray, colors: np.ndarray, areas: np.ndarray, parents: np.ndarray) -> None:
    """Run union-find over `edges` in `parents`. A root holds the mean color and the total area of its set."""
    for edge in range(len(edges)):
        i, j = parents[edges[edge, 0]], parents[edges[edge, 1]]
        while parents[i] != i or parents[j] != j:
            i, j = parents[i], parents[j]
        squared_contrast = 0.0
        for channel in range(3):
            squared_contrast += (colors[i, channel] - colors[j, channel]) ** 2.0
        if i != j and squared_contrast < _MAX_BRANCH_CONTRAST * _MAX_BRANCH_CONTRAST:
            if areas[i] < areas[j]:
                i, j = j, i
            parents[j] = i
            areas[i] += areas[j]
            for channel in range(3):
                colors[i, channel] += (colors[j, channel] - colors[i, channel]) * areas[j] / areas[i]


def connect_branches(centers: np.ndarray, radii: np.ndarray, branches: np.ndarray) -> np.ndarray:
    """Return the (M, 2) edges of each branch's minimum spanning tree, by Euclidean distance."""
    graph = _build_neighbor_graph(centers, radii, lambda i, j, norms: norms * (branches[i] == branches[j]))
    return np.column_stack(minimum_spanning_tree(graph).nonzero())


def _build_neighbor_graph(centers: np.ndarray, radii: np.ndarray, compute_weights: Callable) -> coo_array:
    """Return weighted edges between disks of similar radius, of which the larger reaches the other's center.

    `compute_weights(i, j, distances)` returns 0 to reject an edge. A large disk has dozens of neighbors, so each
    chunk keeps only its minimum spanning forest. Their union contains that of the full graph.
    """
    forests = [(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int32))]
    for radius in np.unique(radii).tolist():
        queries = np.flatnonzero(radii == radius)
        candidates = np.flatnonzero((radii <= radius) & (radii >= radius - _MAX_RADIUS_DIFFERENCE))
        tree = KDTree(centers[candidates], balanced_tree=False)
        for chunk in np.array_split(queries, len(queries) * radius // _CHUNK_SIZE + 1):
            pairs = KDTree(centers[chunk]).sparse_distance_matrix(tree, radius + 1, output_type="ndarray")
            i, j = chunk[pairs["i"]], candidates[pairs["j"]]
            weights = compute_weights(i, j, pairs["v"])
            if (is_edge := ((radii[j] < radius) | (i < j)) & (weights > 0)).any():
                vertices, ends = np.unique(np.array([i[is_edge], j[is_edge]], np.int32), return_inverse=True)
                coords, shape = ends.reshape(2, -1).astype(np.int32), (len(vertices), len(vertices))
                forest = minimum_spanning_tree(coo_array((weights[is_edge], coords), shape=shape)).tocoo()
                forests.append((forest.data, vertices[forest.row], vertices[forest.col]))
    weights, i, j = map(np.concatenate, zip(*forests, strict=True))
    return coo_array((weights, (i, j)), shape=(len(radii), len(radii)))
