"""Vectorizing an image: find a drawing's strokes or a photograph's edges, thin them, and fit polylines."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from scipy import ndimage
from scipy.spatial import KDTree

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing
from seewhy.contours.junction_detection import compute_centroids, label_components
from seewhy.contours.skeleton import Chains, build_pixel_graph, douglas_peucker, thin_mask
from seewhy.errors import OptionError, SeewhyError

IMAGE_KINDS = ("auto", "drawing", "photo")
_MAX_PHOTO_SIZE = 1024  # a larger photograph is downscaled, because its finer edges are texture
_MIN_STROKE_PIXELS, _MIN_EDGE_PIXELS, _MAX_EDGE_SPUR = 3, 30, 10
_MIN_CONTRAST = 16  # gray levels between the foreground and the background
_MIN_FILL_DEPTH = 4.0  # a filled region has pixels at least this far from the background
_CANNY_SIGMA = 2.0
# The thresholds are tried in order, until this fraction of the pixels are edges.
_CANNY_THRESHOLDS, _MIN_EDGE_FRACTION = (0.24, 0.12, 0.06), 0.01
_GAP_LENGTH = 3.0  # pixels ahead of a free end at which to search for a line


def trace(image: ArrayLike | Image.Image, *, kind: str = "auto", name: str = "") -> Drawing:
    """Return the contours of an (H, W) or (H, W, 3) `image`, in its own pixels. They end at junctions.

    A "drawing" has lines of any color and width on any background color; strokes give their centerlines, and
    filled regions their outlines. A "photo" gives its edges. The result's `method` is the kind that was used.
    """
    if kind not in IMAGE_KINDS:
        raise OptionError(f"kind cannot be {kind!r}; choose from {', '.join(IMAGE_KINDS)}")
    pixels = _to_pixels(image)
    size = (pixels.shape[1], pixels.shape[0])
    if kind != "photo":
        contrast, noise_level = _subtract_background(pixels)
        if kind == "drawing" or _is_line_drawing(contrast, noise_level):
            strokes = _Strokes.from_mask(*_outline_filled_regions(_segment_strokes(contrast, noise_level)))
            points, offsets = strokes.remove_components(_MIN_STROKE_PIXELS).remove_spurs(0).fit_polylines()
            return replace(Drawing.from_ragged(points, offsets, size), name=name, method="drawing")
    scaled_size = np.maximum(np.rint(np.multiply(size, min(1, _MAX_PHOTO_SIZE / max(size)))), 1).astype(int)
    planes = [Image.fromarray(plane).resize(tuple(scaled_size)) for plane in np.moveaxis(pixels, 2, 0)]
    edges = _detect_edges(np.dstack([np.asarray(plane, np.float32) for plane in planes]))
    strokes = _Strokes.from_mask(edges, edges).remove_components(_MAX_EDGE_SPUR).close_gaps()
    points, offsets = strokes.remove_components(_MIN_EDGE_PIXELS).remove_spurs(_MAX_EDGE_SPUR).fit_polylines()
    points = (points - 0.5) * (size / scaled_size) + 0.5
    return replace(Drawing.from_ragged(points, offsets, size), name=name, method="photo")


def _to_pixels(image: ArrayLike | Image.Image) -> np.ndarray:
    """Return (H, W, 1 or 3) values from 0 to 255, as uint8 or float32."""
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        image = upright.convert("RGBA") if upright.mode in ("P", "LA", "CMYK") else upright
    array = np.asarray(image)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise SeewhyError(f"an array of shape {array.shape} is not an image; pass (H, W) or (H, W, 3)")
    pixels = np.atleast_3d(array)
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32), copy=False)
    if (max_value := pixels.max()) > 255 or 0 < max_value <= 1:
        pixels = pixels * np.float32(255 / max_value)
    if pixels.shape[2] == 4:  # the lines may have any color, so composite onto a contrasting background
        colors, alpha = pixels[..., :3], pixels[..., 3:] / np.float32(255)
        background = 0 if (colors * alpha).sum() > 3 * 200 * alpha.sum() else 255
        pixels = colors * alpha + background * (1 - alpha)
    is_gray = (pixels[..., 1:] == pixels[..., :1]).all()
    return pixels[..., :1] if is_gray else pixels


def _subtract_background(pixels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (H, W) contrast with the background in gray levels, and the level below which it is noise.

    The background may have any color and uneven lighting, so it is a quadratic surface, fitted to inliers.
    """
    height, width, _ = pixels.shape
    y, x = (np.linspace(-1, 1, length, dtype=np.float32) for length in (height, width))
    rows, columns = np.random.default_rng(0).integers((height, width), size=(4000, 2)).T
    samples, exponents = pixels[rows, columns].astype(float), np.arange(3)
    terms = (y[rows, None, None] ** exponents[:, None] * x[columns, None, None] ** exponents).reshape(-1, 9)
    errors = np.abs(samples - np.median(samples, axis=0)).max(axis=1)
    for _ in range(5):
        is_inlier = errors <= 2 * np.median(errors) + 1
        weights = np.linalg.lstsq(terms[is_inlier], samples[is_inlier])[0]
        errors = np.abs(samples - terms @ weights).max(axis=1)
    contrast = np.zeros((height, width), np.float32)
    for channel, coefficients in enumerate(weights.T.reshape(-1, 3, 3).astype(np.float32)):
        background = np.vander(y, 3, True) @ coefficients @ np.vander(x, 3, True).T
        np.maximum(contrast, np.abs(pixels[..., channel] - background), out=contrast)
    return contrast, max(_MIN_CONTRAST, 5 * float(np.median(errors)))


def _is_line_drawing(contrast: np.ndarray, noise_level: float) -> bool:
    """Return whether the background is smooth, and all regions wider than a stroke have one uniform tone."""
    if noise_level > 2 * _MIN_CONTRAST:
        return False
    foreground = contrast > noise_level
    interior = contrast[ndimage.minimum_filter(foreground, max(7, max(foreground.shape) // 100))]
    if not len(interior):
        return True
    return bool((np.abs(interior - np.median(interior)) > _MIN_CONTRAST).sum() < 0.03 * foreground.sum())


def _segment_strokes(contrast: np.ndarray, noise_level: float) -> np.ndarray:
    """Return the foreground mask. The threshold is local, which preserves faint lines beside bold ones."""
    foreground = contrast > noise_level
    if not foreground.any():
        return foreground
    min_threshold = 0.2 * np.percentile(contrast[foreground], 99)
    local_max = ndimage.maximum_filter(contrast, 5)
    # A thin line may be spread over two pixels, while a bold one ends at half its contrast.
    is_bold = ndimage.maximum_filter(ndimage.minimum_filter(foreground & (contrast > 0.8 * local_max), 3), 7)
    thresholds = np.where(is_bold, np.float32(0.5), np.float32(0.35)) * local_max
    return foreground & (contrast > np.maximum(min_threshold, thresholds))


def _outline_filled_regions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `mask` without the interiors of filled regions, and its pixels' distances from the background."""
    if not ndimage.minimum_filter(mask, 3).any() or mask.all():
        return mask, mask.astype(np.float32)

    def measure_distances(targets: np.ndarray) -> np.ndarray:
        """Only foreground pixels are measured, which is faster than SciPy's full distance map."""
        nearest = ndimage.distance_transform_edt(~targets, return_distances=False, return_indices=True)
        distances = np.zeros(mask.shape, np.float32)
        distances[mask] = np.hypot(*(nearest[:, mask] - np.nonzero(mask)))
        return distances

    def find_filled(max_depths: np.ndarray) -> np.ndarray:
        return mask & (measure_distances(depth > max_depths) <= 1.5 * max_depths)

    # A stroke is much longer than it is wide, and not much wider than the other strokes.
    depth, labels = measure_distances(~mask), ndimage.label(mask, np.ones((3, 3), bool))[0]
    areas = np.bincount(labels[mask])
    median_depth = np.median(depth[mask & (depth == ndimage.maximum_filter(depth, 3))])
    depth_limit = max(_MIN_FILL_DEPTH, min(3 * median_depth, 0.1 * max(mask.shape)))
    max_depths = np.clip(np.sqrt(areas / 12), _MIN_FILL_DEPTH, depth_limit).astype(np.float32)[labels]
    if not (depth > max_depths).any():
        return mask, depth
    # A mostly filled component is a silhouette, whose narrow regions are not strokes either.
    is_silhouette = np.bincount(labels[find_filled(max_depths)], minlength=len(areas)) > areas / 2
    is_filled = find_filled(np.where(is_silhouette[labels], _MIN_FILL_DEPTH - 1, max_depths))
    return mask & ~ndimage.binary_erosion(is_filled, border_value=1), np.where(is_filled, 1, depth)


def _detect_edges(pixels: np.ndarray) -> np.ndarray:
    """Return the Canny edges of the first principal color component, and those that only the second has."""
    from skimage.feature import canny

    colors = pixels.reshape(-1, pixels.shape[2])
    covariance = np.atleast_2d(np.cov(colors[:: max(1, len(colors) // 20_000)].T, bias=True))
    components = pixels @ np.linalg.eigh(covariance)[1][:, :-3:-1].astype(np.float32)
    components /= max(float(np.ptp(components[..., 0])), 4 * _MIN_CONTRAST)
    for threshold in _CANNY_THRESHOLDS:
        edges = np.zeros(pixels.shape[:2], bool)
        for plane in np.moveaxis(components, 2, 0):
            plane_edges = canny(plane, _CANNY_SIGMA, 0.4 * threshold, threshold, mode="nearest")
            edges |= plane_edges & ~ndimage.maximum_filter(edges, 5)
        if edges.mean() >= _MIN_EDGE_FRACTION:
            break
    return edges


@dataclass(frozen=True, eq=False)
class _Strokes:
    """Centerlines as chains through `points`. The methods remove artifacts of thinning and edge detection."""

    chains: Chains
    points: np.ndarray  # (N, 2) x, y
    radii: np.ndarray  # half the stroke width; at a fork, the radius of the region where the strokes overlap

    @classmethod
    def from_mask(cls, mask: np.ndarray, depth: np.ndarray) -> Self:
        pixels, edges = build_pixel_graph(thin_mask(mask))
        radii = depth[tuple(pixels.T)].astype(float)
        return cls(Chains.from_edges(edges, len(pixels)), pixels[:, ::-1] + 1.0, radii)

    def remove_components(self, min_size: int) -> Self:
        """Remove the connected components with fewer than `min_size` points."""
        edges = self.chains.get_edges()
        labels = label_components(edges, len(self.points))
        return self._replace_edges(edges[np.bincount(labels)[labels[edges[:, 0]]] >= min_size])

    def remove_spurs(self, max_length: float) -> Self:
        """Remove the chains from a fork to a free end that are within `max_length` or the stroke width."""
        chains = self.chains
        degrees = chains.degrees[chains.ends]
        limits = np.where(degrees > 2, np.maximum(2 * self.radii[chains.ends], max_length), 0).max(axis=1)
        is_spur = (degrees == 1).any(axis=1) & (chains.compute_lengths(self.points) <= limits)
        return self._replace_edges(chains.get_edges(~is_spur))

    def close_gaps(self) -> Self:
        """Connect each free end to a line just ahead, because edge detectors stop short of junctions."""
        vertices, points = self.chains.vertices, self.points[self.chains.vertices]
        first, last = ragged.get_window_bounds(self.chains.offsets, 5)
        ends = np.flatnonzero(self.chains.degrees[vertices] == 1)
        tangents = points[ends] - points[first[ends] + last[ends] - ends]
        queries = points[ends] + _GAP_LENGTH * tangents / np.hypot(*tangents.T)[:, None]
        distances, neighbors = KDTree(points).query(queries, distance_upper_bound=_GAP_LENGTH - 0.5)
        new_edges = np.sort(vertices[np.column_stack([ends, neighbors])[np.isfinite(distances)]])
        return self._replace_edges(np.concatenate([self.chains.get_edges(), np.unique(new_edges, axis=0)]))

    def fit_polylines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ragged (N, 2) corners of one polyline for each chain, and their offsets."""
        tolerance = max(1.2, 0.5 * float(np.median(self.radii))) if len(self.radii) else 1
        strokes = self._merge_forks()._refine_forks()._merge_forks()
        chains = strokes.chains
        is_selected = strokes._measure_fork_distances().min(axis=1) >= 0
        is_selected[chains.offsets[:-1]] = is_selected[chains.offsets[1:] - 1] = True
        points, chain_ids = strokes.points[chains.vertices[is_selected]], chains.chain_ids[is_selected]
        is_corner = douglas_peucker(points, ragged.find_run_offsets(chain_ids), tolerance)
        return points[is_corner], ragged.find_run_offsets(chain_ids[is_corner])

    def _replace_edges(self, edges: np.ndarray) -> Self:
        return replace(self, chains=Chains.from_edges(edges, len(self.points)))

    def _measure_fork_distances(self) -> np.ndarray:
        """Return (N, 2): how far each chain vertex is outside the fork regions at its chain's two ends."""
        ends = self.chains.ends[self.chains.chain_ids]
        distances = np.linalg.norm(self.points[self.chains.vertices, None] - self.points[ends], axis=2)
        return np.where(self.chains.degrees[ends] > 2, distances - 1.5 * self.radii[ends] - 1, np.inf)

    def _merge_forks(self) -> Self:
        """Merge forks that nearly coincide, because thinning splits a crossing into two forks and a bridge."""
        chains, ends = self.chains, self.chains.ends
        widths = self.radii[ends].sum(axis=1) + 2
        distances = np.linalg.norm(self.points[ends[:, 0]] - self.points[ends[:, 1]], axis=1)
        is_bridge = (chains.degrees[ends] > 2).all(axis=1) & (distances <= widths / 2 + 1)
        is_bridge &= chains.compute_lengths(self.points) <= 3 * widths
        labels = label_components(ends[is_bridge], len(self.points)).astype(np.intp)
        centroids = compute_centroids(self.points, labels)
        radii = np.zeros(len(centroids))
        np.maximum.at(radii, labels, self.radii + np.hypot(*(self.points - centroids[labels]).T) / 1.5)
        edges = labels[chains.get_edges(~is_bridge)]
        return replace(self, points=centroids, radii=radii)._replace_edges(edges)

    def _refine_forks(self) -> Self:
        """Move each fork to the intersection of its arms, fitted outside the region where thinning bends them."""
        chains, arm_forks, distances = self.chains, self.chains.ends.ravel(), self._measure_fork_distances()
        is_near = distances < 8 + 2 * self.radii[chains.ends][chains.chain_ids]
        indices, end_ids = np.nonzero((distances >= 0).all(axis=1, keepdims=True) & is_near)
        arm_ids = 2 * chains.chain_ids[indices] + end_ids
        x, y = (self.points[chains.vertices[indices]] - self.points[arm_forks[arm_ids]]).T

        # Fit a line to each arm. For points as complex numbers, the square root of the variance is along it.
        counts = np.bincount(arm_ids, minlength=len(arm_forks))
        z, sums = x + 1j * y, np.zeros((2, len(arm_forks)), complex)
        np.add.at(sums.T, arm_ids, np.column_stack([z, z**2]))
        means, mean_squares = sums / counts.clip(1)
        rotated = 1j * np.exp(0.5j * np.angle(mean_squares - means**2)) * (counts >= 4)
        normals, intercepts = np.column_stack([rotated.real, rotated.imag]), (means * rotated.conj()).real

        # The least-squares intersection of a fork's lines, with a ridge term for nearly parallel ones.
        forks, fork_ids = np.unique(arm_forks, return_inverse=True)
        matrices, targets = np.tile(0.03 * np.eye(2), (len(forks), 1, 1)), np.zeros((len(forks), 2, 1))
        np.add.at(matrices, fork_ids, normals[:, :, None] * normals[:, None])
        np.add.at(targets, fork_ids, (normals * intercepts[:, None])[..., None])
        shifts = np.linalg.solve(matrices, targets)[..., 0]
        shifts[~(np.hypot(*shifts.T) <= 2.5 * self.radii[forks] + 1)] = 0  # reject implausible fits
        points, radii = self.points.copy(), self.radii.copy()
        points[forks] += shifts
        radii[forks] += np.hypot(*shifts.T) / 1.5
        return replace(self, points=points, radii=radii)
