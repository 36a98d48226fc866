import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from seewhy import pacing


def compute_reference_loss(points, labels, clusters, alpha):
    keys = list(zip(labels.tolist(), clusters.tolist(), strict=True))
    means = {key: points[[other == key for other in keys]].mean(0) for key in keys}
    variance = sum((point - means[key]).square().sum() for point, key in zip(points, keys, strict=True))
    variance = variance / (len(points) - 1)
    losses = []
    for point, key in zip(points, keys, strict=True):
        kernel = {other: (-(point - mean).square().sum() / (2 * variance)) for other, mean in means.items()}
        impostors = sum(value.exp() for other, value in kernel.items() if other[0] != key[0])
        losses.append((-kernel[key] + alpha + impostors.log()).clamp(min=0))
    return torch.stack(losses)


@given(st.integers(0, 1000), st.floats(0, 3), st.sampled_from([1e-3, 1, 1e3]))
def test_loss_and_gradients_match_reference_at_any_scale(seed, alpha, scale):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(18, 4, generator=generator, dtype=torch.double, requires_grad=True)
    labels, clusters = torch.arange(18) % 3, torch.randint(2, [18], generator=generator)
    actual = pacing.MagnetLoss(alpha, reduction="none")(points * scale, labels, clusters)
    expected = compute_reference_loss(points, labels, clusters, alpha)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses.sum(), points)[0] for losses in (actual, expected)))


@pytest.mark.parametrize(("labels", "loss"), [([0, 0, 0, 0], 0), ([0, 0, 1, 1], 1), ([0], 0)])
def test_identical_points_and_single_class_have_finite_gradients(labels, loss):
    points = torch.ones(len(labels), 3, requires_grad=True)
    value = pacing.MagnetLoss()(points, torch.tensor(labels))
    value.backward()
    assert value == loss
    assert points.grad.isfinite().all()


@pytest.fixture
def alternating_blobs():
    """Four tight blobs in a row, of classes 0, 1, 0, 1: no class is one cluster."""
    blob = torch.arange(80) % 4
    points = 0.1 * torch.randn(80, 2, generator=torch.Generator().manual_seed(0))
    points[:, 0] += torch.tensor([0, 3, 10, 13.0])[blob]
    return points, blob % 2, blob


def test_index_recovers_blobs_and_classifies_by_them(alternating_blobs):
    points, labels, blob = alternating_blobs
    index, criterion = pacing.ClusterIndex(points, labels, 2), pacing.MagnetLoss()
    assert len(set(zip(index.clusters.tolist(), blob.tolist(), strict=True))) == len(index.centroids) == 4
    assert torch.equal(index.classes[index.clusters], labels)
    assert criterion(points, labels, index.clusters) == 0
    assert criterion.variance == pytest.approx(0.02, rel=0.3)
    assert torch.equal(index.probabilities(points, criterion.variance).argmax(1), labels)
    kernels = (-torch.cdist(points, index.centroids).square() / 8).exp()
    expected = kernels[:, index.classes == 1].sum(1) / kernels.sum(1)
    torch.testing.assert_close(index.probabilities(points, 4.0)[:, 1], expected, atol=1e-4, rtol=0)


def test_batch_has_hard_cluster_and_nearest_impostor(alternating_blobs):
    points, labels, blob = alternating_blobs
    index = pacing.ClusterIndex(points, labels, 2)
    index.update(range(80), np.array([1, 0, 3, 0])[blob])
    batches = [blob[rows].tolist() for rows in pacing.NeighborhoodSampler(index, 2, 3, batches=400)]
    assert set(map(tuple, batches)) == {(0, 0, 0, 1, 1, 1), (2, 2, 2, 3, 3, 3)}
    assert np.mean([batch[0] == 2 for batch in batches]) == pytest.approx(0.75, abs=0.06)


def test_duplicates_and_tiny_classes_form_one_cluster():
    index = pacing.ClusterIndex(torch.zeros(41, 3), [0] * 40 + [5])
    assert index.classes.tolist() == [0, 5]
    assert len(next(iter(pacing.NeighborhoodSampler(index)))) == 16
