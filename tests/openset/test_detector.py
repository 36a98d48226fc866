import numpy as np
import pytest
import torch

from seewhy.errors import DatasetError, OptionError
from seewhy.openset import Detector, auroc, fit_detector
from seewhy.openset.scorer import combine_scores


def compute_reject_rate(detector, rows):
    return float(detector(rows[0], rows[2]).unknown.float().mean())


@pytest.mark.parametrize(
    ("method", "count", "rate", "unknown_count"),
    [
        ("energy", 39, 0.05, 0),
        ("knn", 99, 0.2, 0),
        ("openmax", 199, 0.05, 0),
        ("auto", 99, 0.1, 0),
        ("auto", 99, 0.1, 30),
    ],
)
def test_mean_false_rejection_rate_matches_reject_rate(make_mixture, method, count, rate, unknown_count):
    rates = []
    for seed in range(60):
        mixture = make_mixture(seed, num_classes=4, feature_dim=8)
        logits, _, features = mixture.sample_rows(unknown_count, unknown=True)
        detector = fit_detector(
            *mixture.sample_rows(count),
            method=method,
            reject_rate=rate,
            head=mixture.head,
            unknown_logits=logits,
            unknown_features=features,
        )
        rates.append(compute_reject_rate(detector, mixture.sample_rows(1000)))
    tolerance = 3 * np.std(rates) / len(rates) ** 0.5
    # The final scorer has 10% more rows than those that set its threshold, so it rejects slightly fewer.
    assert 0.9 * rate - tolerance < np.mean(rates) < rate + tolerance


def test_threshold_and_unknown_score_match_worked_example():
    logits = -torch.arange(1.0, 40)[:, None].expand(39, 2)  # max-logit scores of 1 to 39
    detector = fit_detector(logits, torch.arange(39) % 2, method="max-logit", reject_rate=0.1)
    verdict = detector(-torch.tensor([0.5, 10.5, 35.5, 36, 36.5, 99, torch.nan])[:, None].expand(7, 2))
    assert (verdict.unknown_score * 39).round().tolist() == [0, 10, 35, 35, 36, 39, 39]
    assert verdict.unknown.tolist() == [False] * 4 + [True] * 3  # above the ceil(40 * 0.9) = 36th score
    assert detector.expected_reject_rate == pytest.approx(0.1)


def test_too_few_rows_raise_expected_reject_rate(make_mixture):
    detector = fit_detector(*make_mixture(num_classes=2).sample_rows(9))
    assert (detector.required_sample_count, detector.expected_reject_rate) == (19, pytest.approx(0.1))


@pytest.mark.parametrize("num_classes", [2, 3, 8])
def test_auto_detects_outliers_with_in_distribution_logits(make_mixture, num_classes):
    mixture = make_mixture(num_classes=num_classes, feature_dim=32)
    detector = fit_detector(*mixture.sample_rows(40 * num_classes), head=mixture.head)
    logits, _, features = mixture.sample_rows(200)
    assert (
        compute_reject_rate(detector, (logits, None, features + 3 * torch.randn(200, 32, generator=mixture.rng))) > 0.9
    )


def test_unknown_examples_guide_selection(make_mixture):
    mixture = make_mixture(feature_dim=32)
    training, (logits, _, features) = mixture.sample_rows(300), mixture.sample_rows(240)
    shifted = logits - 30  # only the offset of the logits distinguishes these
    scores = []
    for examples in ({}, {"unknown_logits": shifted[:40], "unknown_features": features[:40]}):
        detector = fit_detector(*training, **examples)
        scores.append(auroc(detector(logits[40:], features[40:]).score, detector(shifted[40:], features[40:]).score))
    assert scores[0] < 0.6 < 0.95 < scores[1]


def test_detector_without_features_round_trips_through_config(make_mixture):
    mixture = make_mixture(separation=1.5)
    detector = fit_detector(*mixture.sample_rows(300)[:2])
    known, unknown = mixture.sample_rows(200)[0], mixture.sample_rows(200, unknown=True)[0]
    assert auroc(detector(known).score, detector(unknown).score) > 0.9
    restored = Detector.from_config(detector.get_config(), detector.state_dict())
    assert torch.equal(restored(unknown).score, detector(unknown).score)
    with pytest.raises(OptionError, match=r"knn.*features"):
        fit_detector(*mixture.sample_rows(60)[:2], method="knn")


def test_autocast_does_not_change_scores(make_mixture):
    logits, labels, features = make_mixture().sample_rows(120)
    features = 1 + features * 1e-3  # as from a fixed camera, which makes the precision matrix huge
    detector = fit_detector(logits, labels, features, method="mahalanobis")
    with torch.autocast("cpu", torch.float16):
        scores = detector(logits, features).score
    assert torch.equal(scores, detector(logits, features).score)


def test_near_duplicates_give_one_reference_score(make_mixture):
    logits, labels, features = (values.repeat_interleave(5, 0) for values in make_mixture(num_classes=2).sample_rows(8))
    assert len(fit_detector(logits, labels, features).reference) == 8


def test_low_score_does_not_cancel_high_score():
    scale = torch.tensor([[0.0, 10], [1, 2]])
    scores = combine_scores(torch.tensor([[-9.0, 18], [0, 10], [4, 18]]), scale)
    assert scores.tolist() == pytest.approx([4, np.log(3) / 2, 8], abs=1e-3)
    single_scores = torch.linspace(-20, 20, 9)[:, None]
    torch.testing.assert_close(combine_scores(single_scores, scale[:, :1]), single_scores[:, 0])


@pytest.mark.parametrize(
    ("options", "value"),
    [({"method": "magic"}, "magic"), ({"reject_rate": 1.5}, r"1\.5"), ({"method": "scale"}, "scale")],
)
def test_invalid_option_raises_option_error(make_mixture, options, value):
    with pytest.raises(OptionError, match=value):
        fit_detector(*make_mixture().sample_rows(60), **options)


def test_unusable_rows_raise_dataset_error(make_mixture):
    logits, labels, features = make_mixture().sample_rows(60)
    for overrides in (
        {"features": features * torch.nan},
        {"features": features[1:]},
        {"labels": labels + 1},
        {"labels": ["cat"] * 60},
        {"seen": torch.arange(60) > 0},
        {"unknown_logits": logits},
        {"logits": logits[:0], "labels": labels[:0], "features": features[:0]},
    ):
        with pytest.raises(DatasetError):
            fit_detector(**{"logits": logits, "labels": labels, "features": features} | overrides)


def test_refit_may_return_trainable_layer():
    labels = torch.arange(120) % 6
    features = torch.randn(120, 8, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(8)[labels]

    def fit_with(requires_grad):
        def refit(features, labels):
            torch.manual_seed(0)
            return torch.nn.Linear(8, int(labels.max()) + 1).requires_grad_(requires_grad)

        return fit_detector(features[:, :6], labels, features, refit=refit)

    assert fit_with(True).reference.equal(fit_with(False).reference)
