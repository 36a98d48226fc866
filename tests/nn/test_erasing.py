import pytest
import torch
from torch.testing import assert_close

from seewhy import nn


@pytest.mark.parametrize("layer", [nn.ADL(p=1), nn.MaxDrop(p=1), nn.HideAndSeek(p=1, cell=2)])
def test_eraser_is_identity_in_evaluation_mode(layer):
    x = torch.randn(2, 3, 5, 6)
    assert torch.equal(layer.eval()(x), x)


def test_adl_erases_at_and_above_per_image_threshold():
    attention = torch.tensor([[1.0, 4, 5, 10], [0.1, 0.2, 0.3, 0.4], [2, 2, 2, 2]]).view(3, 1, 1, 4)
    x = torch.cat([attention * 2, attention * 0], dim=1)
    keep_mask = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]).view(3, 1, 1, 4)
    assert_close(nn.ADL(p=1, threshold=0.5)(x), x * keep_mask)


def test_adl_importance_map_is_differentiable():
    layer, x = nn.ADL(p=0), torch.randn(2, 3, 2, 3, dtype=torch.float64, requires_grad=True)
    assert_close(layer(x), x / (1 + (-x.mean(1, keepdim=True)).exp()))
    assert torch.autograd.gradcheck(layer, x)


def test_adl_samples_once_per_batch():
    layer, x = nn.ADL(), torch.rand(4, 2, 3, 3) + 0.1
    is_erased = torch.stack([(layer(x) == 0).flatten(1).any(1) for _ in range(400)])
    assert torch.equal(is_erased.all(1), is_erased.any(1))
    assert is_erased.float().mean().item() == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("patch", [1, 3])
def test_feature_maxdrop_zeroes_each_maximum_and_rescales(patch):
    x = torch.randn(2, 3, 5, 7) - 10  # no value is positive
    expected, radius = x / (1 - patch**2 / 35), patch // 2
    for plane, result in zip(x.flatten(0, 1), expected.flatten(0, 1), strict=True):
        row, column = divmod(int(plane.argmax()), 7)
        result[max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1] = 0
    assert_close(nn.MaxDrop(p=1, patch=patch)(x), expected)


def test_channel_maxdrop_zeroes_first_largest_channel():
    x = torch.tensor([[1.0, 5, 2], [3, 5, 1], [2, 0, 4]]).view(1, 3, 1, 3)
    expected = torch.tensor([[1.0, 0, 2], [0, 5, 1], [2, 0, 0]]).view(1, 3, 1, 3)
    assert_close(nn.MaxDrop(p=1, mode="channel")(x), expected)


@pytest.mark.parametrize(("mode", "dims"), [("feature", (2, 3)), ("channel", 1)])
def test_maxdrop_samples_each_maximum_independently(mode, dims):
    drop_counts = (nn.MaxDrop(p=0.3, mode=mode)(torch.rand(20, 64, 8, 8) + 1) == 0).sum(dims).flatten(1)
    assert drop_counts.max() == 1
    assert drop_counts.float().mean().item() == pytest.approx(0.3, abs=0.04)
    assert drop_counts.any(0).all()
    assert drop_counts.any(1).all()


def has_constant_cells(plane, size):
    return all(cell.unique().numel() == 1 for rows in plane.split(size) for cell in rows.split(size, 1))


def test_hide_and_seek_zeroes_full_cells_per_image_without_rescaling():
    output = nn.HideAndSeek(p=0.3, cell=4)(torch.ones(100, 3, 10, 15))
    assert output.unique().tolist() == [0, 1]
    assert torch.equal(output, output[:, :1].expand_as(output))
    assert all(has_constant_cells(image[0], 4) for image in output)
    assert len(output.unique(dim=0)) > 50
    assert (1 - output[:, 0, ::4, ::4]).mean().item() == pytest.approx(0.3, abs=0.04)


def test_hide_and_seek_samples_cell_size_per_image():
    planes = nn.HideAndSeek(cell=(None, 3, 5))(torch.ones(150, 1, 15, 25))[:, 0]
    sizes = [None if plane.all() else next(s for s in (3, 5) if has_constant_cells(plane, s)) for plane in planes]
    assert all(30 < sizes.count(size) < 70 for size in (None, 3, 5))
