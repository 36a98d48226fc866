"""The medial axis between a drawing's lines (Dimitrov et al., 2003), and its scores (Rezanejad et al., 2019).

The axis is where the average outward flux is high. Directions and radii are measured to the segments, not to
their pixels, and each point is moved to be equidistant from its two lines, so radii are rotation invariant.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import distance_transform_edt

from seewhy.contours import ragged
from seewhy.contours.compilation import compile_kernel
from seewhy.contours.drawing import Drawing, project_onto_segments
from seewhy.contours.junction_detection import label_components
from seewhy.contours.rendering import Raster
from seewhy.contours.skeleton import NEIGHBORS, Chains, build_pixel_graph, douglas_peucker, get_displacement, thin_mask
from seewhy.errors import OptionError

SCORES = ("ribbon", "separation", "taper", "mirror")
# Between two lines the flux is at most 2 / pi. It is higher if lines enclose the point, as in a circle.
_ENCLOSED_FLUX = 0.7
_CHUNK_ROWS = 128
_MIN_LENGTH_FRACTION = 0.025  # of the longer canvas dimension
# The outward normal, averaged over the unit circle, within the arc that falls on each kind of neighbor.
_AXIAL_WEIGHT = float(np.sin(np.pi / 6) / np.pi)
_DIAGONAL_WEIGHT = float(np.sin(np.pi / 12) / np.pi / np.sqrt(2))
_CONTACT_RADIUS = 4  # line pixels within this distance of a disk's contact point receive its scores
_STRAIGHTNESS_TOLERANCE = 1.5  # pixels; an arc's mean distance from its chord is then 1


@dataclass(frozen=True, eq=False)
class Branch:
    points: np.ndarray  # (N, 2) x, y, about a pixel apart
    radii: np.ndarray


@dataclass(frozen=True, eq=False)
class MedialAxis:
    """The centers of the maximal empty disks, ragged by branch. A fork is a point of each of its branches."""

    points: np.ndarray  # (N, 2) x, y in the drawing's coordinates
    radii: np.ndarray
    flux: np.ndarray
    contact_points: np.ndarray  # (N, 2, 2) the two points at which each disk touches a line
    is_cap: np.ndarray  # the axis ends here, in a disk that touches along an arc
    offsets: np.ndarray  # index of each branch's first point
    raster: Raster

    @property
    def branches(self) -> list[Branch]:
        points, radii = (ragged.split_sequences(values, self.offsets) for values in (self.points, self.radii))
        return list(map(Branch, points, radii))


@dataclass(frozen=True, eq=False)
class Scores:
    """Four scores from 0 to 1 for each pixel of `raster`. A pixel that no disk touches has 0."""

    raster: Raster
    ribbon: np.ndarray
    separation: np.ndarray
    taper: np.ndarray
    mirror: np.ndarray

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in SCORES:
            raise OptionError(f"there is no score {name!r}; choose from {', '.join(SCORES)}")
        return getattr(self, name)

    def image(self, name: str) -> np.ndarray:
        """Return the score `name` as an (H, W) float32 map, with NaN for the background."""
        return self.raster.to_map(self[name], np.nan, np.float32)

    def compute_contour_means(self, name: str) -> np.ndarray:
        contour_ids, count = self.raster.contour_ids, self.raster.drawing.num_contours
        return np.bincount(contour_ids, self[name], count) / np.bincount(contour_ids, None, count).clip(1)


def medial_axis(drawing: Drawing, *, threshold: float = 0.25, min_length: float | None = None) -> MedialAxis:
    """Return the axis between a drawing's lines. The border is not a line, so one straight line has no axis.

    Args:
        threshold: The minimum flux, which is about (2 / pi) sin(a) where the contact points subtend 2a.
        min_length: Connected components with fewer pixels are removed, unless they are the center of a closed
            shape. The default is 2.5% of the longer canvas dimension.
    """
    if not 0 < threshold < 1:
        raise OptionError(f"threshold is {threshold}; give a value between 0 and 1, such as 0.25")
    raster = Raster.from_drawing(drawing)
    nearest, vectors = _find_nearest_segments(raster)
    flux = _compute_outward_flux(vectors)
    flux[raster.rows, raster.columns] = 0
    pixels, edges = build_pixel_graph(thin_mask(flux > threshold))
    flux = flux[tuple(pixels.T)]
    labels, is_enclosed = label_components(edges, len(pixels)), flux > _ENCLOSED_FLUX
    min_length = _MIN_LENGTH_FRACTION * max(drawing.size) if min_length is None else min_length
    is_selected = ((np.bincount(labels) >= min_length) | (np.bincount(labels, is_enclosed) > 0))[labels]
    chains = Chains.from_edges(edges[is_selected[edges[:, 0]]], len(pixels))
    isolated = np.flatnonzero(is_selected & (chains.degrees == 0))
    order = np.concatenate([chains.vertices, isolated])
    offsets = np.concatenate([chains.offsets, chains.offsets[-1] + 1 + np.arange(len(isolated))])
    points, radii, contact_points = _refine_centers(pixels[order], nearest, vectors, drawing.segments)
    is_cap = (chains.degrees[order] <= 1) & is_enclosed[order]
    return MedialAxis(points, radii, flux[order], contact_points, is_cap, offsets, raster)


def _find_nearest_segments(raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's nearest segment, and the (2, H, W) x, y vectors to it, which are 0 on a line."""
    nearest = raster.to_map(raster.segment_ids, -1, np.int32)
    vectors = np.zeros((2, *nearest.shape), np.float32)
    if len(raster.rows):
        rows, columns = distance_transform_edt(nearest < 0, return_distances=False, return_indices=True)
        nearest, segments = nearest[rows, columns], np.array(raster.drawing.segments, float, order="C")
        _refine_nearest(nearest, segments, raster.drawing.contour_ids, vectors)
        vectors[:, raster.rows, raster.columns] = 0
    return nearest, vectors


@compile_kernel
def _refine_nearest(nearest: np.ndarray, segments: np.ndarray, contour_ids: np.ndarray, vectors: np.ndarray) -> None:
    """From the segment of the nearest line pixel, follow its contour while the distance decreases."""
    for row in range(nearest.shape[0]):
        for column in range(nearest.shape[1]):
            start, min_squared_distance = np.intp(nearest[row, column]), np.inf
            for is_backward in range(2):
                k = start - is_backward
                while 0 <= k < len(segments) and contour_ids[k] == contour_ids[start]:
                    x1, y1, x2, y2 = segments[k, 0], segments[k, 1], segments[k, 2], segments[k, 3]
                    dx, dy = get_displacement(column + 1.0, row + 1.0, x1, y1, x2, y2)
                    if dx * dx + dy * dy >= min_squared_distance:
                        break
                    min_squared_distance = dx * dx + dy * dy
                    nearest[row, column], vectors[0, row, column], vectors[1, row, column] = k, dx, dy
                    k += 1 - 2 * is_backward


def _compute_outward_flux(vectors: np.ndarray) -> np.ndarray:
    """Return the (H, W) mean outward component of the normalized `vectors` on a circle around each pixel."""
    flux = np.empty(vectors.shape[1:], np.float32)
    for top in range(0, len(flux), _CHUNK_ROWS):
        rows = np.arange(top - 1, min(top + _CHUNK_ROWS, len(flux)) + 1)
        chunk = np.pad(vectors.take(rows, axis=1, mode="clip"), ((0, 0), (0, 0), (1, 1)), mode="edge")
        x, y = chunk / np.sqrt(chunk[0] ** 2 + chunk[1] ** 2 + 1e-12)
        dx, dy = x[:, 2:] - x[:, :-2], y[2:] - y[:-2]
        diagonal = dx[:-2] + dx[2:] + dy[:, :-2] + dy[:, 2:]
        flux[top : top + _CHUNK_ROWS] = _AXIAL_WEIGHT * (dx[1:-1] + dy[:, 1:-1]) + _DIAGONAL_WEIGHT * diagonal
    return flux


def _refine_centers(
    pixels: np.ndarray, nearest: np.ndarray, vectors: np.ndarray, segments: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the subpixel center, the radius and the two contact points for each of the axis's `pixels`."""
    height, width = nearest.shape
    indices = pixels @ [width, 1]
    neighbors = np.clip(pixels[:, :1] + NEIGHBORS[:, 0], 0, height - 1) * width
    neighbors += np.clip(pixels[:, 1:] + NEIGHBORS[:, 1], 0, width - 1)
    # The second segment is the one, among the neighbors' nearest, that lies in the most opposite direction.
    dx, dy = vectors.reshape(2, -1)
    neighbor_dx, neighbor_dy = dx[neighbors] + NEIGHBORS[:, 1], dy[neighbors] + NEIGHBORS[:, 0]
    dot_products = neighbor_dx * dx[indices, None] + neighbor_dy * dy[indices, None]
    opposite = (dot_products / np.sqrt(neighbor_dx**2 + neighbor_dy**2 + 1e-12)).argmin(axis=1)
    pairs = segments[nearest.ravel()[[indices, neighbors[np.arange(len(indices)), opposite]]]]

    def measure_distances(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fractions = np.stack([project_onto_segments(points, rows) for rows in pairs])[..., None]
        displacements = pairs[..., :2] * (1 - fractions) + pairs[..., 2:] * fractions - points
        return displacements, np.hypot(displacements[..., 0], displacements[..., 1])

    # One Newton step on the difference between the two distances.
    points = pixels[:, ::-1] + 1.0
    displacements, distances = measure_distances(points)
    gradients = np.subtract(*(displacements / np.maximum(distances, 1e-9)[..., None]))
    norms = np.maximum(np.hypot(*gradients.T), 1e-9)
    points += (np.clip((distances[0] - distances[1]) / norms, -1.5, 1.5) / norms)[:, None] * gradients
    displacements, distances = measure_distances(points)
    return points, distances.mean(axis=0), (points + displacements).swapaxes(0, 1)


def axis_scores(axis: MedialAxis, *, window: int = 5, power: float = 10) -> dict[str, np.ndarray]:
    """Return each score at each point of `axis`. With s the arc length along a branch and R the radius:

    - ribbon: s divided by the length of the curve (s, R). Parallel lines have 1.
    - separation: 1 - 1 / R.
    - taper: the same as ribbon, with R R'' in place of the slope R'. Parallel lines and wedges have 1.
    - mirror: 1 - 1 / n, where the axis is straight for n pixels.

    Sums span `window` points in each direction. Scores cluster near 1, so each is raised to `power`.
    """
    if window < 1 or not power > 0:
        raise OptionError(f"window is {window} and power is {power}; give window >= 1 and power > 0")
    steps = ragged.compute_step_lengths(axis.points, axis.offsets)
    arc_lengths = np.cumsum(steps)
    first, last = ragged.get_window_bounds(axis.offsets, window)
    window_lengths = arc_lengths[last] - arc_lengths[first]

    def compute_slope(values: np.ndarray) -> np.ndarray:
        return (values[last] - values[first]) / np.maximum(window_lengths, 0.5)

    def compute_flatness(increments: np.ndarray) -> np.ndarray:
        curve_lengths = np.cumsum(np.hypot(steps, increments))
        return window_lengths / np.maximum(curve_lengths[last] - curve_lengths[first], 1e-9)

    # A corner belongs to the longer of its two straight sections. Between branches the length is 0.
    corners = np.flatnonzero(douglas_peucker(axis.points, axis.offsets, _STRAIGHTNESS_TOLERANCE))
    section_lengths = np.pad(np.diff(arc_lengths[corners]), 1)
    left, right = (np.searchsorted(corners, np.arange(len(steps)), mode) for mode in ("left", "right"))
    scores = {
        "ribbon": compute_flatness(np.diff(axis.radii, prepend=0)),
        "separation": 1 - 1 / np.maximum(axis.radii, 1),
        "taper": compute_flatness(steps * axis.radii * compute_slope(compute_slope(axis.radii))),
        "mirror": 1 - 1 / (1 + np.maximum(section_lengths[left], section_lengths[right])),
    }
    previous, following = ragged.get_window_bounds(axis.offsets, 1)
    return {
        name: np.clip((values[previous] + values + values[following]) / 3, 0, 1) ** power
        for name, values in scores.items()
    }


def symmetry_scores(source: Drawing | MedialAxis, *, window: int = 5, power: float = 10) -> Scores:
    """Return the `axis_scores` of a drawing's line pixels: the maximum over the branches that touch each."""
    axis = medial_axis(source) if isinstance(source, Drawing) else source
    values = np.column_stack(list(axis_scores(axis, window=window, power=power).values()))
    raster, pixel_count, padding = axis.raster, len(axis.raster.rows), _CONTACT_RADIUS
    index_map = np.pad(raster.to_map(np.arange(pixel_count), -1, np.int32), padding, constant_values=-1)
    contacts, point_ids = _find_contacts(axis, index_map)
    contacts = np.clip(contacts, 1, raster.drawing.size) - 1 + padding
    offsets, scores = np.searchsorted(point_ids, axis.offsets), np.zeros((pixel_count, len(SCORES)))
    _project_scores(contacts, offsets, values[point_ids], index_map, scores)
    return Scores(raster, *scores[index_map[raster.rows + padding, raster.columns + padding]].T.copy())


def _find_contacts(axis: MedialAxis, index_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all (K, 2) points at which a disk touches a line, and the sorted (K,) indices of those disks."""
    caps = np.flatnonzero(axis.is_cap)
    counts = np.ceil(np.pi * axis.radii[caps]).astype(np.intp)  # one sample per two pixels of circumference
    cap_ids, steps = ragged.enumerate_elements(counts)
    angles, caps = 2 * np.pi * steps / counts[cap_ids], caps[cap_ids]
    samples = axis.points[caps] + axis.radii[caps, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    x, y = np.clip(np.rint(samples).astype(np.intp), 1, axis.raster.drawing.size).T - 1 + _CONTACT_RADIUS
    shifts = np.arange(-1, 2)
    is_on_line = (index_map[y + shifts[:, None, None], x + shifts[:, None]] >= 0).any(axis=(0, 1))
    contacts = np.concatenate([axis.contact_points.reshape(-1, 2), samples[is_on_line]])
    point_ids = np.concatenate([np.arange(len(axis.points)).repeat(2), caps[is_on_line]])
    order = np.argsort(point_ids, kind="stable")
    return contacts[order], point_ids[order]


@compile_kernel
def _project_scores(
    contacts: np.ndarray, offsets: np.ndarray, values: np.ndarray, index_map: np.ndarray, scores: np.ndarray
) -> None:
    """For each branch, find each line pixel's nearest contact in one pass, and take its `values` in a second."""
    min_squares = np.full(len(scores), np.inf)
    for branch in range(len(offsets) - 1):
        for pass_index in range(2):
            for contact in range(offsets[branch], offsets[branch + 1]):
                x, y = contacts[contact, 0], contacts[contact, 1]
                for row in range(int(y) - _CONTACT_RADIUS + 1, int(y) + _CONTACT_RADIUS + 1):
                    for column in range(int(x) - _CONTACT_RADIUS + 1, int(x) + _CONTACT_RADIUS + 1):
                        pixel = index_map[row, column]
                        if pixel < 0:
                            continue
                        square = (column - x) * (column - x) + (row - y) * (row - y)
                        if pass_index == 0:
                            if square < min_squares[pixel] and square < _CONTACT_RADIUS * _CONTACT_RADIUS:
                                min_squares[pixel] = square
                        elif square == min_squares[pixel]:
                            min_squares[pixel] = np.inf  # reset for the next branch
                            for k in range(values.shape[1]):
                                scores[pixel, k] = max(scores[pixel, k], values[contact, k])
