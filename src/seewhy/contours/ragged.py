"""Ragged arrays: sequence `k` is `values[offsets[k] : offsets[k + 1]]`."""

from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d


def counts_to_offsets(counts: np.ndarray | list[int]) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.intp)


def get_sequence_ids(offsets: np.ndarray) -> np.ndarray:
    """Return the index of the sequence that each element belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def enumerate_elements(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sequences of lengths `counts`, return each element's sequence and its index within it."""
    offsets = counts_to_offsets(counts)
    sequence_ids = get_sequence_ids(offsets)
    return sequence_ids, np.arange(len(sequence_ids)) - offsets[sequence_ids]


def find_run_offsets(*keys: np.ndarray) -> np.ndarray:
    """Return the offsets of the runs along which all `keys` are constant."""
    is_boundary = np.ones(len(keys[0]) + 1, bool)
    is_boundary[1:-1] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return np.flatnonzero(is_boundary)


def split_sequences(values: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def get_window_bounds(offsets: np.ndarray, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last index within `radius` of each element, clipped to its sequence."""
    ids = get_sequence_ids(offsets)
    indices = np.arange(len(ids))
    return np.maximum(indices - radius, offsets[ids]), np.minimum(indices + radius, offsets[ids + 1] - 1)


def compute_step_lengths(points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each (x, y) point's distance from the previous one, and 0 for the first of a sequence."""
    distances = np.hypot(*np.diff(points, axis=0, prepend=points[:1]).T)
    distances[offsets[:-1]] = 0
    return distances


def smooth_sequences(values: np.ndarray, sequence_ids: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a normalized Gaussian filter to each sequence separately."""
    if sigma <= 0 or not len(values):
        return values
    radius = int(3 * sigma) + 1
    indices = np.arange(len(values)) + radius * sequence_ids
    padded = np.zeros((2, indices[-1] + 1))
    padded[0, indices], padded[1, indices] = values, 1
    sums, weights = gaussian_filter1d(padded, sigma, mode="constant", radius=radius)[:, indices]
    return sums / weights
