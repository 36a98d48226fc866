import numpy as np
import pytest
import torch
from skimage.transform import resize
from torch.testing import assert_close

from seewhy.saliency.masks import MaskDistribution, Masks, optimize_cell_codes


def collect_masks(distribution, count, *, balanced, seed=0):
    chunks = list(distribution.sample_masks(count, balanced=balanced, seed=seed))
    return Masks(torch.cat([chunk.grids for chunk in chunks]), torch.cat([chunk.offsets for chunk in chunks]))


@pytest.mark.parametrize(("height", "width", "grid_size"), [(224, 224, 7), (37, 61, 5), (5, 9, 8), (16, 16, 2)])
def test_masks_match_authors_resized_and_cropped_grids(height, width, grid_size):
    distribution = MaskDistribution(height, width, grid_size)
    masks = collect_masks(distribution, 6, balanced=False)
    upsampled_size = (grid_size + 1) * np.ceil(np.array([height, width]) / grid_size)
    for mask, grid, (y, x) in zip(
        distribution.render_masks(masks, torch.device("cpu")), masks.grids, masks.offsets, strict=True
    ):
        upsampled = resize(grid.float().numpy(), upsampled_size, order=1, mode="reflect", anti_aliasing=False)
        assert_close(mask.numpy(), upsampled[y : y + height, x : x + width])


@pytest.mark.parametrize("balanced", [False, True])
def test_shorter_sequence_is_prefix_of_longer(balanced):
    short, long = (collect_masks(MaskDistribution(30, 40), count, balanced=balanced) for count in (1100, 2500))
    assert (len(short), len(long)) == (1100, 2500)
    assert torch.equal(long.grids[:1100], short.grids)
    assert torch.equal(long.offsets[:1100], short.offsets)


def test_single_balanced_mask_has_distribution_of_paper():
    distribution = MaskDistribution(15, 9, grid_size=3, keep_probability=0.3)
    samples = [collect_masks(distribution, 4, balanced=True, seed=seed)[3:] for seed in range(1500)]
    cells = torch.cat([masks.grids for masks in samples]).flatten(1).float()
    offsets = torch.cat([masks.offsets for masks in samples])
    assert_close(cells.mean(0), torch.full((9,), 0.3), rtol=0, atol=0.04)
    assert_close(torch.cat([cells, offsets], dim=1).T.corrcoef(), torch.eye(11), rtol=0, atol=0.1)
    assert_close(offsets[:, 0].bincount() / 1500, torch.full((5,), 1 / 5), rtol=0, atol=0.04)
    assert_close(offsets[:, 1].bincount() / 1500, torch.full((3,), 1 / 3), rtol=0, atol=0.04)


@pytest.mark.parametrize(("grid_size", "count"), [(7, 128), (7, 512), (7, 1024), (11, 256), (2, 128)])
def test_balanced_cells_are_exactly_uncorrelated(grid_size, count):
    masks = collect_masks(MaskDistribution(44, 44, grid_size), count, balanced=True)
    assert torch.equal(masks.grids[1::2], ~masks.grids[::2])
    assert torch.equal(masks.offsets[1::2], masks.offsets[::2])
    signs = masks.grids.flatten(1) * 2.0 - 1
    assert torch.equal(signs.T @ signs, count * torch.eye(grid_size**2))


def test_adjacent_triples_are_rarely_aliased_with_another_cell():
    codes = optimize_cell_codes(7).reshape(7, 7)
    corners = np.stack([codes[:-1, :-1], codes[:-1, 1:], codes[1:, :-1], codes[1:, 1:]])
    triples = np.bitwise_xor.reduce(corners) ^ corners
    chance_rate = 49 / 512
    assert np.isin(triples, codes).mean() < chance_rate / 4
