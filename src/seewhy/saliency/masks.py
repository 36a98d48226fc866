"""RISE's random masks, stored as small grids and rendered at full size on demand.

A mask is a binary grid, upsampled bilinearly and cropped at a random offset. Upsampling is linear and
separable, so a mask is `rows @ grid @ columns.T`.

Cells of independent grids are correlated by chance, which confounds their effects. Balanced masks follow a
two-level fractional factorial design instead: each cell has a 9-bit code, and its value in run `r` is the
parity of `r & code`. Cells with different codes are exactly uncorrelated over the 512 runs, and over the
first 64, 128 or 256 if their low bits differ. The interaction of three cells is aliased with a fourth only if
the four codes XOR to zero. Networks mainly combine neighboring cells, so the codes avoid that case for those.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from seewhy.saliency.arguments import check_integer

# A fixed chunk size bounds the memory, and makes the order of every sum independent of `batch_size`.
CHUNK_SIZE = 128
_NUM_RUNS = 512
# For larger grids the design has too few runs to separate the cells, and is no better than chance.
_MAX_BALANCED_GRID_SIZE = 11
# The codes of the two leading bits of the vertical crop offset, then of the horizontal one.
_OFFSET_CODES = (1, 4, 2, 8)
# The offset interacts with every cell. These are the main interactions, as products of its bits, and their
# weights. All weights are integers, so that every machine finds the same codes.
_OFFSET_EFFECTS = {1: 32, 2: 32, 4: 8, 8: 8, 1 ^ 2: 6, 1 ^ 4: 6, 2 ^ 8: 6}
_OFFSET_WEIGHT, _TRIPLE_WEIGHT, _SAME_CODE_WEIGHT = 1000, 6000, 5_000_000
# The weight of the aliasing within each prefix of the runs, by its length.
_PREFIX_WEIGHTS = {64: 1, 128: 8, 256: 64, 512: 128}


@dataclass(frozen=True)
class Masks:
    """A sequence of masks, on the CPU."""

    grids: Tensor  # (n, grid_size, grid_size) bool, true where the image is visible
    offsets: Tensor  # (n, 2) vertical and horizontal crop offsets

    def __len__(self) -> int:
        return len(self.grids)

    def __getitem__(self, indices: slice) -> Self:
        return type(self)(self.grids[indices], self.offsets[indices])

    def compute_factors(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return two batches of matrices whose products are `rows[y] @ grid @ columns[x].T` for each mask."""
        y, x = self.offsets.unbind(1)
        return rows[y], self.grids.to(rows.dtype) @ columns[x].mT


@dataclass(frozen=True)
class MaskDistribution:
    """The distribution of masks for one image size."""

    height: int
    width: int
    grid_size: int = 7
    keep_probability: float = 0.5

    def __post_init__(self) -> None:
        check_integer("grid_size", self.grid_size, minimum=2)
        if not 0 < self.keep_probability < 1:
            raise ValueError(f"keep_probability is {self.keep_probability}; pass a number between 0 and 1")

    @cached_property
    def rows(self) -> Tensor:
        return _compute_upsampling_weights(self.height, self.grid_size)

    @cached_property
    def columns(self) -> Tensor:
        return _compute_upsampling_weights(self.width, self.grid_size)

    def sample_masks(self, count: int, *, balanced: bool, seed: int) -> Iterator[Masks]:
        """Yield `count` masks in chunks. For one `seed`, a shorter sequence is a prefix of a longer one.

        Each mask is distributed as in the paper. `balanced` masks follow the factorial design and come in
        complementary pairs (exactly so for a `keep_probability` of 0.5, and as far as possible otherwise).
        """
        rng = np.random.default_rng(seed)
        for start in range(0, count, 2 * _NUM_RUNS):
            if balanced:
                uniform = _sample_balanced_uniforms(self.grid_size, rng).repeat(2, axis=0)
                uniform[1::2, 2:] = 1 - uniform[1::2, 2:]
            else:
                uniform = rng.random((2 * _NUM_RUNS, 2 + self.grid_size**2))
            for chunk in torch.from_numpy(uniform[: count - start]).split(CHUNK_SIZE):
                offsets = chunk[:, :2] * torch.tensor([len(self.rows), len(self.columns)])
                grids = chunk[:, 2:] < self.keep_probability
                yield Masks(grids.view(-1, self.grid_size, self.grid_size), offsets.int())

    def render_masks(self, masks: Masks, device: torch.device) -> Tensor:
        """Return `masks` as float32 (n, H, W), from 0 (masked) to 1 (visible)."""
        left, right = masks.compute_factors(self.rows, self.columns)
        with torch.autocast(device.type, enabled=False):
            return left.float().to(device) @ right.float().to(device)


def _compute_upsampling_weights(length: int, grid_size: int) -> Tensor:
    """Return (num_offsets, length, grid_size): the weight of each cell in each pixel, for every crop offset.

    The grid is reflected beyond the centers of its outer cells, as in the authors' code, whereas
    `torch.nn.functional.interpolate` would replicate them.
    """
    cell_size, last_cell = math.ceil(length / grid_size), grid_size - 1
    upsampled_size = (grid_size + 1) * cell_size
    positions = (torch.arange(upsampled_size, dtype=torch.float64) + 0.5) * grid_size / upsampled_size - 0.5
    positions = last_cell - (last_cell - positions.abs()).abs()
    weights = (1 - (positions[:, None] - torch.arange(grid_size)).abs()).clamp(min=0)
    return weights.unfold(0, length, 1)[:cell_size].mT


def _sample_balanced_uniforms(grid_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return (512, 2 + grid_size**2) numbers in [0, 1), for the two offsets and then the cells.

    The design sets their leading bits, and each column is flipped at random. So the numbers within one row
    are independent and uniform, and an average over rows is unbiased.
    """
    uniform = rng.random((_NUM_RUNS, 2 + grid_size**2))
    if grid_size <= _MAX_BALANCED_GRID_SIZE:
        codes = np.concatenate([_OFFSET_CODES, optimize_cell_codes(grid_size)])
        bits = (np.bitwise_count(np.arange(_NUM_RUNS)[:, None] & codes) + rng.integers(0, 2, len(codes))) % 2
        uniform[:, :2] = (2 * bits[:, [0, 2]] + bits[:, [1, 3]] + uniform[:, :2]) / 4
        uniform[:, 2:] = (bits[:, 4:] + uniform[:, 2:]) / 2
    return uniform


@cache
def optimize_cell_codes(grid_size: int) -> np.ndarray:
    """Return a code for each cell, by coordinate descent on the aliasing cost from a fixed start."""
    cells, candidates = np.arange(grid_size**2), np.arange(_NUM_RUNS)
    # Only triples of nearby cells count, with weights that fall with their squared distances (at least 4).
    triples = np.array(list(itertools.combinations(range(grid_size**2), 3)))
    positions = np.stack(np.divmod(triples, grid_size), axis=2)
    distances = np.square(positions - np.roll(positions, 1, axis=1)).sum((1, 2))
    triples, weights = triples[distances <= 36], _TRIPLE_WEIGHT * 25 // (distances[distances <= 36] + 1) ** 2
    codes = cells * 37 % _NUM_RUNS
    for cell in np.tile(cells, 4):
        costs = _compute_aliasing_costs(cell, codes, triples, weights)
        total_costs = sum(
            weight * np.bincount(candidates % num_runs, costs)[candidates % num_runs]
            for num_runs, weight in _PREFIX_WEIGHTS.items()
        )
        codes[cell] = np.argmin(total_costs)
    return codes


def _compute_aliasing_costs(cell: int, codes: np.ndarray, triples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each possible code of `cell`, the total weight of the effects that would be aliased."""
    triple_codes = np.bitwise_xor.reduce(codes[triples], axis=1)
    has_cell = (triples == cell).any(1)
    # Interactions of other cells that would be aliased with this cell.
    costs = np.bincount(triple_codes[~has_cell], weights[~has_cell], _NUM_RUNS)
    # Interactions of this cell, indexed by the XOR of their other factors, that would be aliased with another.
    interactions = np.bincount(triple_codes[has_cell] ^ codes[cell], weights[has_cell], _NUM_RUNS)
    interactions[list(_OFFSET_EFFECTS)] += _OFFSET_WEIGHT * np.array(list(_OFFSET_EFFECTS.values()))
    interactions[0] += _SAME_CODE_WEIGHT
    return costs + interactions[np.arange(_NUM_RUNS)[:, None] ^ np.delete(codes, cell)].sum(1)
