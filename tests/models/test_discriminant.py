import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import binomtest
from torch.nn.functional import cross_entropy

from seewhy.models.heads.discriminant import cross_validate, fit_inverse_temperature
from seewhy.openset.folds import assign_folds
from seewhy.utils.statistics import wilson_interval


def create_sampler(counts, feature_size, separation, seed):
    """Return a function that draws features and labels around fixed class means."""
    generator = torch.Generator().manual_seed(seed)
    means = torch.randn(len(counts), feature_size, generator=generator) * separation / feature_size**0.5 + 3

    def draw_samples(counts=counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        return means[labels] + torch.randn(len(labels), feature_size, generator=generator), labels

    return draw_samples


def fit_head(features, labels):
    """Return the final layer and the cross-validated predictions."""
    fold_heads, predictions = cross_validate(features, labels, assign_folds(labels))
    return fold_heads.config.fit_layer(features, labels), predictions


def test_accuracy_estimate_and_confidence_hold_on_new_samples():
    draw_samples = create_sampler([60] * 8, 40, 2.2, seed=0)
    features, labels = draw_samples()
    layer, held_out_predictions = fit_head(features, labels)
    new_features, new_labels = draw_samples([2000] * 8)
    confidence, predictions = layer(new_features).softmax(1).max(1)
    is_correct = (predictions == new_labels).float()
    assert 0.5 < is_correct.mean() < 0.9
    assert (held_out_predictions == labels).float().mean().item() == pytest.approx(is_correct.mean().item(), abs=0.05)
    for rows in confidence.argsort().chunk(5):
        assert confidence[rows].mean().item() == pytest.approx(is_correct[rows].mean().item(), abs=0.06)


def test_accuracy_estimate_is_at_chance_on_noise():
    estimates = []
    for seed in range(30):
        features, labels = create_sampler([10, 10], 50, 0, seed)()
        estimates.append((fit_head(features, labels)[1] == labels).float().mean())
    assert np.mean(estimates) == pytest.approx(0.5, abs=0.07)


def test_class_of_five_samples_has_high_recall_beside_large_class():
    draw_samples = create_sampler([3000, 5], 200, 4, seed=0)
    layer, _ = fit_head(*draw_samples())
    features, labels = draw_samples([500, 500])
    recalls = (layer(features).argmax(1) == labels).float().view(2, 500).mean(1)
    assert recalls.min() > 0.85


def test_thousand_classes_of_five_samples_are_separated():
    draw_samples = create_sampler([5] * 1000, 32, 12, seed=0)
    layer, _ = fit_head(*draw_samples())
    features, labels = draw_samples([1] * 1000)
    assert (layer(features).argmax(1) == labels).float().mean() > 0.99


def test_classes_of_identical_samples_get_moderate_confidence():
    labels = torch.tensor([0, 0, 1, 1])
    features = torch.eye(6)[labels]
    confidence, predictions = fit_head(features, labels)[0](features).softmax(1).max(1)
    assert torch.equal(predictions, labels)
    assert confidence.tolist() == pytest.approx([5 / 6] * 4, abs=0.03)


def test_inverse_temperature_minimizes_cross_entropy():
    torch.manual_seed(0)
    logits = torch.randn(5000, 6) * 7
    labels = torch.multinomial((logits / 3).softmax(1), 1)[:, 0]
    expected = minimize_scalar(lambda factor: float(cross_entropy(logits * factor, labels)), bounds=(0.01, 5)).x
    assert float(fit_inverse_temperature(logits, labels)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("correct_count", "count"), [(0, 5), (9, 10), (561, 600), (24, 24)])
def test_wilson_interval_agrees_with_scipy(correct_count, count):
    expected = binomtest(correct_count, count).proportion_ci(method="wilson")
    assert wilson_interval(correct_count / count, count) == pytest.approx(tuple(expected), abs=1e-4)


def test_one_wrong_label_among_separable_classes_keeps_confidence_high():
    targets = torch.arange(42) % 2
    features = 1e-2 * torch.randn(42, 8, generator=torch.Generator().manual_seed(0)) + targets[:, None]
    labels = torch.cat([1 - targets[:1], targets[1:]])
    layer, _ = fit_head(features, labels)
    assert 0.8 < layer(features).softmax(1).gather(1, targets[:, None]).median() < 0.99
