"""Finding the indexed image that another image is a near-duplicate of, by embeddings or by pixels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from seewhy.data.encoding import to_pil_image

EMBEDDING_SIZE = 64
# An image is a near-duplicate of an indexed one within this fraction of that one's neighbor distance.
RADIUS = 0.3
_MAX_RADIUS = 0.6  # for edited duplicates, where the data allows it
_RADIUS_SAMPLE_SIZE = 256
_MAX_PAIRS = 4_000_000  # distances held in memory at once

_THUMBNAIL_SIZE, _FREQUENCY_COUNT = 32, 8
PIXEL_INPUT_SIZE = (2 * _THUMBNAIL_SIZE, 2 * _THUMBNAIL_SIZE)  # decoding at this size is enough
_DCT = np.cos(np.outer(np.arange(_FREQUENCY_COUNT), np.arange(_THUMBNAIL_SIZE) + 0.5) * np.pi / _THUMBNAIL_SIZE)
# Low frequencies are the strongest in any photograph, and would dominate without this weighting.
_FREQUENCY_WEIGHTS = np.hypot(*np.indices((_FREQUENCY_COUNT, _FREQUENCY_COUNT)))
_MIRROR_SIGNS = np.resize(np.array([1, -1], np.float32), _FREQUENCY_COUNT)
_MIN_DESCRIPTOR_NORM = 100  # below it, a descriptor is rounding noise
# A duplicate has this correlation, and at most this fraction of the distance to the neighbor of this rank.
# Without the second condition, all images from a fixed camera would be duplicates of each other.
_MIN_CORRELATION, _MAX_DISTANCE_RATIO, _NEIGHBOR_RANK = 0.88, 0.4, 10


def project_features(features: ArrayLike) -> np.ndarray:
    """Sum (N, D) features into (N, 64) embeddings, which approximately preserves their distances."""
    values = np.asarray(features, np.float32)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % EMBEDDING_SIZE)))
    return padded.reshape(len(padded), padded.shape[1] // EMBEDDING_SIZE, EMBEDDING_SIZE).sum(1)


def _iter_squared_distances(queries: np.ndarray, points: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield consecutive rows of `queries` with their squared distances to all `points`."""
    center = points.mean(0)  # centering keeps the precision of small distances
    queries, points = queries - center, points - center
    point_norms, step = np.square(points).sum(1), max(_MAX_PAIRS // len(points), 1)
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        distances = (-2 * queries[rows]) @ points.T
        distances += point_norms
        distances += np.square(queries[rows]).sum(1, keepdims=True)
        yield rows, distances.clip(min=0, out=distances)


def find_nearest(queries: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's distance to the nearest of `points`, and that point's index."""
    nearest = np.zeros(len(queries), np.int64)
    for rows, distances in _iter_squared_distances(queries, points):
        nearest[rows] = distances.argmin(1)
    return np.linalg.norm(queries - points[nearest], axis=1), nearest


@dataclass(frozen=True)
class DuplicateIndex:
    """Images by the embeddings of their features, which survive recompression and resizing."""

    embeddings: np.ndarray  # (N, 64), from `project_features`
    neighbor_distances: np.ndarray  # (N,) to the nearest embedding of another group

    @classmethod
    def from_features(cls, features: ArrayLike, groups: ArrayLike) -> "DuplicateIndex":
        embeddings, group_ids = project_features(features), np.asarray(groups)
        squared = np.empty(len(embeddings), np.float32)
        for rows, distances in _iter_squared_distances(embeddings, embeddings):
            squared[rows] = distances.min(1, where=group_ids[rows, None] != group_ids, initial=np.inf)
        return cls(embeddings, np.sqrt(squared))

    @classmethod
    def create_empty(cls) -> "DuplicateIndex":
        return cls(np.empty((0, EMBEDDING_SIZE), np.float32), np.empty(0, np.float32))

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: ArrayLike) -> "DuplicateIndex":
        return DuplicateIndex(self.embeddings[np.asarray(rows)], self.neighbor_distances[np.asarray(rows)])

    def __add__(self, other: "DuplicateIndex") -> "DuplicateIndex":
        embeddings = np.concatenate([self.embeddings, other.embeddings])
        return DuplicateIndex(embeddings, np.concatenate([self.neighbor_distances, other.neighbor_distances]))

    def find_duplicates(self, features: ArrayLike, radius: float = RADIUS) -> np.ndarray:
        """Return for each row of (N, D) `features` the indexed row that it duplicates, or -1."""
        embeddings = project_features(features)
        if not len(self):
            return np.full(len(embeddings), -1)
        distances, nearest = find_nearest(embeddings, self.embeddings)
        return np.where(distances <= radius * self.neighbor_distances[nearest], nearest, -1)

    def estimate_max_radius(self) -> float:
        """Return the largest radius that distinct images stay outside of.

        Where images vary in few ways, one often lies near another by chance. The ratio of the distances to an
        indexed image's two nearest neighbors shows how near.
        """
        step, ratios = len(self) // _RADIUS_SAMPLE_SIZE + 1, []
        for rows, distances in _iter_squared_distances(self.embeddings[::step], self.embeddings):
            is_own_group = distances < np.square(0.999 * self.neighbor_distances[::step][rows, None])
            distances[is_own_group] = np.inf
            first, second = np.partition(distances, 1, axis=1)[:, :2].T
            with np.errstate(invalid="ignore"):
                ratios.append(np.nan_to_num(np.sqrt(first / second)))
        return float(np.clip(np.quantile(np.concatenate(ratios), 0.01) ** 2, RADIUS, _MAX_RADIUS))


def compute_pixel_descriptor(pixels: np.ndarray) -> np.ndarray:
    """Return the (3, F, F) lowest DCT coefficients of (H, W, 3) `pixels` at unit length; zeros for a blank image.

    They survive recompression, resizing, a brightness change and a slight crop, and need no model.
    """
    thumbnail = np.asarray(to_pil_image(pixels).resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX))
    coefficients = _DCT @ thumbnail.transpose(2, 0, 1) @ _DCT.T * _FREQUENCY_WEIGHTS
    norm = np.linalg.norm(coefficients)
    return (coefficients / norm if norm > _MIN_DESCRIPTOR_NORM else 0 * coefficients).astype(np.float32)


def find_pixel_duplicates(descriptors: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Return for each of (N, 3, F, F) `descriptors` the row of `originals` that it duplicates, or -1."""
    points, matches = originals.reshape(len(originals), -1), []
    rank = min(_NEIGHBOR_RANK, (len(points) + 1) // 2 + 1, len(points))
    step = max(_MAX_PAIRS // len(points), 1)
    for chunk in np.split(descriptors, range(step, len(descriptors), step)):
        correlations = np.zeros((len(chunk), len(points)), np.float32)
        # Mirroring or rotating an image only transposes its coefficients and changes their signs.
        for variant in (chunk, chunk.swapaxes(2, 3)):
            for signs in (1, _MIRROR_SIGNS, _MIRROR_SIGNS[:, None], _MIRROR_SIGNS * _MIRROR_SIGNS[:, None]):
                np.maximum(correlations, (variant * signs).reshape(len(chunk), -1) @ points.T, out=correlations)
        best, typical = correlations.max(1), np.partition(correlations, -rank, axis=1)[:, -rank]
        is_duplicate = (best >= _MIN_CORRELATION) & (1 - best <= _MAX_DISTANCE_RATIO * (1 - typical) + 1e-5)
        matches.append(np.where(is_duplicate, correlations.argmax(1), -1))
    return np.concatenate(matches)
