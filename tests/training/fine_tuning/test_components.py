import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import seewhy
from seewhy.schemas import EpochMetrics
from seewhy.training.fine_tuning.augmentation import augment_images, sample_augmentation
from seewhy.training.fine_tuning.batch_norms import recenter_batch_norms
from seewhy.training.fine_tuning.dataset import sample_validation_mask
from seewhy.training.fine_tuning.trainer import is_better, split_batches


@given(st.integers(2, 700), st.integers(1, 40))
def test_batches_cover_every_image_once_and_have_at_least_two(image_count, batch_size):
    remaining, batches = torch.arange(image_count), []
    while len(remaining):
        next_batches = split_batches(remaining, batch_size)
        batches += next_batches
        remaining = remaining[sum(map(len, next_batches)) :]
    assert torch.cat(batches).tolist() == list(range(image_count))
    assert all(2 <= len(batch) <= max(batch_size, 3) for batch in batches)


@given(st.lists(st.integers(2, 60), min_size=2, max_size=6), st.integers(1, 3), st.integers(0, 9))
def test_validation_mask_keeps_groups_together_and_leaves_two_per_class(class_sizes, group_size, seed):
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes) * group_size)
    groups = torch.arange(len(labels)) // group_size * group_size
    mask = sample_validation_mask(labels, groups, torch.ones(len(labels), dtype=torch.bool), 0.05, seed)
    assert not set(groups[mask].tolist()) & set(groups[~mask].tolist())
    assert (labels[~mask].bincount() >= 2 * group_size).all()
    assert mask.float().mean() <= 0.4
    if sum(class_sizes) >= 60:
        assert mask.sum() >= 20 * group_size


@pytest.mark.parametrize("strength", ["light", "strong"])
def test_augmentation_preserves_orientation_and_hue(strength):
    images = torch.zeros(300, 3, 32, 32)
    images[:, 0, 12:20, 6:12] = images[:, 2, 12:20, 20:26] = 1
    augmented = augment_images(images, sample_augmentation(300, np.random.default_rng(0)), strength, hflip=0)
    augmented = augmented - augmented[:, 1:2]  # a brightness change is the same in every channel
    mass = augmented.sum((2, 3))
    centers = (augmented.sum(2) * torch.arange(32)).sum(2) / mass
    has_both = (mass[:, [0, 2]] > 1).all(1)
    assert has_both.float().mean() > (0.999 if strength == "light" else 0.8)
    assert (centers[has_both, 0] < centers[has_both, 2]).all()
    assert centers[has_both, 0].std() > 1


def test_images_are_mirrored_with_probability_hflip():
    images = torch.tensor([0.0, 1]).expand(2000, 1, 1, 2)
    mirrored = augment_images(images, sample_augmentation(2000, np.random.default_rng(0)), "none", hflip=0.3)
    assert mirrored[..., 0].mean() == pytest.approx(0.3, abs=0.03)


def test_better_epoch_needs_lower_loss_and_at_least_initial_accuracy():
    def create_metrics(loss, accuracy):
        return EpochMetrics(0, 0, 0, 0, None, loss, accuracy)

    initial = create_metrics(0.5, 0.8)
    assert is_better(create_metrics(0.4, 0.8), initial, initial)
    assert not is_better(create_metrics(0.4, 0.79), initial, initial)
    assert not is_better(create_metrics(0.45, 0.9), create_metrics(0.4, 0.8), initial)


def test_recentered_batch_norms_preserve_output_in_both_modes(tiny_cnn):
    classifier = seewhy.load(tiny_cnn)
    torch.manual_seed(0)
    for weight in classifier.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    images = 3 + 0.2 * torch.randn(12, 3, 48, 48)
    expected = classifier.module(images)
    recenter_batch_norms(classifier, images.split(5))
    for training in (False, True):
        torch.testing.assert_close(classifier.module.train(training)(images), expected, atol=1e-2, rtol=1e-3)
