"""An image as colored disks along its medial axis: reconstruction, visualization and the file format."""

import os
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import ArrayLike
from scipy.ndimage import distance_transform_edt
from skimage.color import hsv2rgb

from seewhy.contours.appearance.branches import connect_branches
from seewhy.contours.appearance.geometry import scatter_colors
from seewhy.contours.files import File, open_for_parsing, open_for_writing
from seewhy.errors import OptionError, SeewhyError, UnreadableError

FORMAT_VERSION = 1
MAX_PIXELS = 250_000_000
_CHUNK_PIXELS, _CHUNK_POINTS = 2**19, 2**16
_HUE_STEP = (5**0.5 - 1) / 2  # the golden ratio gives successive branches distant hues
_MIN_OPAQUE_RADIUS = 6  # smaller disks mostly represent texture, and are drawn translucent


@dataclass(frozen=True, eq=False)
class MedialAppearance:
    """N disks. Each contains the pixels that are at most its radius from its center."""

    centers: np.ndarray  # (N, 2) int32: x and y, from 0 at the top left
    radii: np.ndarray  # (N,) int32, 1 or more
    colors: np.ndarray  # (N, 3) uint8 RGB
    branches: np.ndarray  # (N,) int32, from 0 for the largest branch
    shape: tuple[int, int]  # the image's height and width

    def __post_init__(self) -> None:
        height, width = _to_int32("shape", self.shape, (2,), 1, MAX_PIXELS).tolist()
        if height * width > MAX_PIXELS:
            raise SeewhyError(f"shape is {height} by {width}; give at most {MAX_PIXELS:,} pixels")
        count = np.size(self.radii)
        vars(self).update(  # the dataclass is frozen
            centers=_to_int32("centers", self.centers, (count, 2), 0, (width - 1, height - 1)),
            radii=_to_int32("radii", self.radii, (count,), 1, 255),
            colors=_to_int32("colors", self.colors, (count, 3), 0, 255).astype(np.uint8),
            branches=_to_int32("branches", self.branches, (count,), 0, MAX_PIXELS),
            shape=(height, width),
        )

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, selection: ArrayLike | slice) -> Self:
        """Return the points that a mask, indices or a slice selects, such as `axis[axis.branches == 0]`."""
        i = np.atleast_1d(np.arange(len(self))[selection])  # type: ignore[index]
        return type(self)(self.centers[i], self.radii[i], self.colors[i], self.branches[i], self.shape)

    @property
    def share(self) -> float:
        """The fraction of the pixels that are medial points."""
        return len(self) / (self.shape[0] * self.shape[1])

    def reconstruct(self, background: tuple[int, int, int] | None = None) -> np.ndarray:
        """Return (H, W, 3) uint8, in which each pixel is the mean color of the disks that contain it.

        Uncovered pixels, as after a selection, get `background`, or else the nearest covered pixel's color.
        """
        image, is_covered = self._render_disks()
        if background is not None:
            image[~is_covered] = _to_int32("background", background, (3,), 0, 255)
        elif len(self) and not is_covered.all():
            rows, columns = distance_transform_edt(~is_covered, return_distances=False, return_indices=True)
            return image[rows, columns]
        return image

    def mask(self) -> np.ndarray:
        """Return the (H, W) mask of the covered pixels. For one branch, this is the region that it represents."""
        return self._render_disks()[1]

    def links(self) -> np.ndarray:
        """Return (M, 2) indices of neighboring points, which connect each branch into a tree."""
        return connect_branches(self.centers, self.radii, self.branches)

    def draw(self, color_by: str = "branch") -> np.ndarray:
        """Return (H, W, 3) uint8: the axis colored by "branch", "radius" or its own "color"."""
        return draw_axis(self, color_by, self.reconstruct((0, 0, 0)))

    def save(self, file: File) -> None:
        """Write a NumPy archive with one array for each attribute. No suffix is added to the path."""
        with open_for_writing(file) as stream:
            np.savez_compressed(stream, format_version=FORMAT_VERSION, **vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` or `seewhy amat` wrote. No code in the file is executed."""
        remedy = "give a .axis.npz file from seewhy amat"
        try:
            with open_for_parsing(path, "a saved axis", remedy) as stream, NpzFile(stream) as archive:
                if (version := int(archive["format_version"])) > FORMAT_VERSION:
                    raise UnreadableError(f"it has format_version {version}; upgrade seewhy to read it")
                arrays: dict[str, Any] = {field.name: archive[field.name] for field in fields(cls)}
                return cls(**arrays)
        except UnreadableError as error:
            raise UnreadableError(f"cannot read {path}: {error}") from error

    def _render_disks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean colors and the mask of the covered pixels. Chunks of rows bound the memory."""
        height, width = self.shape
        image, is_covered = np.empty((height, width, 3), np.uint8), np.empty(self.shape, bool)
        disk_tops, disk_bottoms = self.centers[:, 1] - self.radii, self.centers[:, 1] + self.radii
        row_count = max(_CHUNK_PIXELS // width, 1)
        for top in range(0, height, row_count):
            rows, visible = slice(top, top + row_count), (disk_bottoms >= top) & (disk_tops < top + row_count)
            disks = np.column_stack([self.centers[visible], self.radii[visible]]) - np.array([0, top, 0])
            sums = scatter_colors(disks, self.colors[visible], is_covered[rows].shape)
            is_covered[rows] = sums[3] > 0
            for channel in range(3):
                image[rows, :, channel] = np.rint(sums[channel] / np.maximum(sums[3], 1))
        return image, is_covered


def _to_int32(name: str, values: ArrayLike, shape: tuple[int, ...], low: int, high: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != shape or array.dtype.kind not in "iu" or (array < low).any() or (array > high).any():
        raise SeewhyError(f"{name} must be integers from {low} to {high!s} in an array of shape {shape}")
    return array.astype(np.int32, copy=False)


def check_color_by(color_by: str) -> None:
    if color_by not in ("branch", "radius", "color"):
        raise OptionError(f"cannot color the axis by {color_by!r}; choose from branch, radius, color")


def draw_axis(axis: MedialAppearance, color_by: str, reconstruction: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) uint8: the points of `axis` and their links, over the dimmed `reconstruction`."""
    check_color_by(color_by)
    if color_by == "color":  # a region's own color is visible on a pale negative
        image, colors, alpha = 255 - reconstruction // 4, axis.colors, np.ones((len(axis), 1))
    else:
        radius_hues = 0.6 - 0.6 * np.log(axis.radii) / np.log(axis.radii.max(initial=2))
        hues = (axis.branches * _HUE_STEP if color_by == "branch" else radius_hues) % 1
        colors = 255 * hsv2rgb(np.column_stack([hues, np.full(len(axis), 0.75), np.ones(len(axis))]))
        image, alpha = reconstruction // 3, np.minimum(axis.radii / _MIN_OPAQUE_RADIUS, 1)[:, None] ** 1.5

    def blend_pixels(indices: np.ndarray, positions: np.ndarray) -> None:
        x, y = positions.T
        image[y, x] = (alpha[indices] * colors[indices] + (1 - alpha[indices]) * image[y, x]).round()

    links = axis.links()
    for chunk in np.array_split(links, len(links) // _CHUNK_POINTS + 1):
        starts, vectors = chunk[:, 0], axis.centers[chunk[:, 1]] - axis.centers[chunk[:, 0]]
        lengths = np.abs(vectors).max(1, keepdims=True)
        for step in range(1, lengths.max(initial=0)):
            is_longer = lengths[:, 0] > step
            starts, vectors, lengths = starts[is_longer], vectors[is_longer], lengths[is_longer]
            blend_pixels(starts, axis.centers[starts] + np.rint(vectors * step / lengths).astype(np.int32))
    for chunk in np.array_split(np.arange(len(axis)), len(axis) // _CHUNK_POINTS + 1):
        blend_pixels(chunk, axis.centers[chunk])
    return image
