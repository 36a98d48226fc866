"""Tiles, which bound the working memory, and sums over disks, in time linear in the radius.

A disk is an int64 row of x, y and radius. It contains the pixels at most its radius from its center.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seewhy.contours.compilation import compile_kernel

TILE_SIZE = 400
# The maximum is a quarter of `TILE_SIZE`, so that the disks of nonadjacent tiles have no pixel in common.
MIN_RADIUS, MAX_RADIUS = 2, 100


class Tile(NamedTuple):
    """A rectangle of pixels, which may extend past the image. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def add_margin(self, margin: int, shape: tuple[int, ...], overhang: int = 0) -> "Tile":
        """Return the tile with `margin` added, clipped to at most `overhang` outside an image of `shape`."""
        top, left = max(self.top - margin, -overhang), max(self.left - margin, -overhang)
        bottom, right = self.bottom + margin, self.right + margin
        return Tile(top, left, min(bottom, shape[0] + overhang), min(right, shape[1] + overhang))

    def to_slices(self, parent: "Tile | None" = None) -> tuple[slice, slice]:
        """Return the tile's slices in the image, or in an array that spans `parent`."""
        top, left = (0, 0) if parent is None else parent[:2]
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)

    def get_offset(self, parent: "Tile") -> np.ndarray:
        """Return the row that converts disks from this tile's coordinates to those of `parent`."""
        return np.array([self.left - parent.left, self.top - parent.top, 0])


def split_into_tiles(shape: tuple[int, ...]) -> list[list[Tile]]:
    """Return rows of tiles of similar size. A dimension that is split gives at least `TILE_SIZE` / 2 to each."""
    rows, columns = (np.linspace(0, n, math.ceil(n / TILE_SIZE) + 1).astype(int).tolist() for n in shape[:2])
    return [[Tile(top, left, bottom, right) for left, right in pairwise(columns)] for top, bottom in pairwise(rows)]


def list_disks(radius_map: np.ndarray) -> np.ndarray:
    """Return the (N, 3) disks of an (H, W) map that holds each radius at its center, in row-major order."""
    y, x = np.nonzero(radius_map)
    return np.column_stack([x, y, radius_map[y, x]]).astype(np.int64)


def scatter_disks(disks: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (C, H, W): at each pixel, the sum of the (N, C) `values` of the disks that contain it."""
    table = np.zeros((values.shape[1], shape[0], shape[1] + 1))
    _visit_chords(np.ascontiguousarray(disks), np.ascontiguousarray(values, np.float64), table, True)
    return np.cumsum(table, axis=2, out=table)[..., :-1]


def gather_disks(disks: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Return (N, C): the sum of the (C, H, W) `planes` over each disk. It is the transpose of `scatter_disks`."""
    channels, height, width = planes.shape
    table, values = np.zeros((channels, height, width + 1)), np.zeros((len(disks), channels))
    np.cumsum(planes, axis=2, dtype=np.float64, out=table[..., 1:])
    _visit_chords(np.ascontiguousarray(disks), values, table, False)
    return values


def scatter_colors(disks: np.ndarray, colors: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (4, H, W): the sums of red, green and blue at each pixel, and the number of disks."""
    return scatter_disks(disks, np.column_stack([colors, np.ones(len(disks))]), shape)


def compute_disk_means(disks: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Return the (N, C) means over those pixels of each disk that are inside the (C, H, W) `planes`."""
    return gather_disks(disks, planes) / gather_disks(disks, np.ones_like(planes[:1]))


@compile_kernel
def _visit_chords(disks: np.ndarray, values: np.ndarray, table: np.ndarray, is_scatter: bool) -> None:
    """At both ends of each row of each disk, write differences to `table` or read prefix sums from it."""
    channels, height, table_width = table.shape
    for i in range(len(disks)):
        x, y, radius = disks[i, 0], disks[i, 1], disks[i, 2]
        for row in range(max(y - radius, 0), min(y + radius + 1, height)):
            half_width = int(math.sqrt(radius * radius - (row - y) * (row - y)))
            start, stop = max(x - half_width, 0), min(x + half_width + 1, table_width - 1)
            for channel in range(channels if start < stop else 0):
                if is_scatter:
                    table[channel, row, start] += values[i, channel]
                    table[channel, row, stop] -= values[i, channel]
                else:
                    values[i, channel] += table[channel, row, stop] - table[channel, row, start]
