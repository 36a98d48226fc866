import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import seewhy
from seewhy.deploy.compression.samples import Samples
from seewhy.deploy.compression.validation import FeatureAdapter, Validator
from seewhy.models.features import Features, FeatureSet
from seewhy.options import RuntimeOptions


def test_held_out_features_match_adapter_fitted_without_them():
    torch.manual_seed(0)
    old, weight, bias = torch.randn(40, 6), torch.randn(3, 6), torch.randn(3)
    new = old @ (torch.eye(6) + 0.2 * torch.randn(6, 6)) + 1 + 0.05 * torch.randn(40, 6)
    adapter = FeatureAdapter(new, old, weight)
    assert (adapter.held_out - old).norm() < 0.1 * (new - old).norm()
    for row in (0, 17):
        parameters = adapter.adapt_head(weight, bias, torch.arange(40) != row)
        assert_close(F.linear(new[row], *parameters), F.linear(adapter.held_out[row], weight, bias))


@pytest.mark.parametrize("topk", [1, 2])
def test_expected_drop_estimates_true_drop_with_less_variance(topk, monkeypatch):
    """Labels are drawn from the logits, so the model is calibrated and the true drop is known."""
    generator, count = torch.Generator().manual_seed(1), 20_000
    logits = 2 * torch.randn(count, 6, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    noisy = logits + 0.5 * torch.randn(count, 6, generator=generator)
    rows, mask = torch.arange(count), torch.zeros(count, dtype=torch.bool)
    feature_set = FeatureSet(Features(logits), labels, rows, torch.zeros(count, 16), mask, rows)
    samples = Samples([], feature_set, mask, rows[:0], rows, {})
    headless = seewhy.Classifier(nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()), img_size=8)
    monkeypatch.setattr(Validator, "extract_features", lambda _, __, rows: noisy[rows])
    result = Validator(headless, samples, RuntimeOptions(), max_drop=0.1, topk=topk).compare_model(headless)
    before, after = (logits.softmax(1).gather(1, x.topk(topk).indices).sum(1).mean() for x in (logits, noisy))
    assert result.expected_drop == pytest.approx(float(before - after), rel=0.12)
    low, high = result.drop_interval
    assert low < before - after < high
    assert np.ptp(result.expected_drop_interval) < (high - low) / 3
