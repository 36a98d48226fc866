import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.optimize import brentq
from scipy.spatial.distance import cosine, euclidean
from scipy.special import softmax
from scipy.stats import weibull_min
from torch.testing import assert_close

from seewhy.errors import DatasetError
from seewhy.openset import OpenMax, auroc, fit_weibull


def fit_reference_w_score(distances, tail_size):
    tail = np.sort(distances)[-tail_size:]
    shifted_max = tail[-1] - tail[0] + 10_000
    x = (tail - tail[0] + 10_000) / shifted_max
    shape = brentq(lambda k: (x**k @ np.log(x)) / (x**k).sum() - 1 / k - np.log(x).mean(), 1, 1e9)
    scale = shifted_max * np.mean(x**shape) ** (1 / shape)
    return lambda distance: -np.expm1(-np.exp(min(shape * np.log((distance - tail[0] + 10_000) / scale), 50)))


def compute_reference_openmax(logits, labels, queries, tail_size, alpha, distance):
    metrics = {"euclidean": euclidean, "cosine": cosine, "eucos": lambda a, b: euclidean(a, b) / 200 + cosine(a, b)}
    metric, models = metrics[distance], []
    for k in range(logits.shape[1]):
        rows = logits[(labels == k) & (logits.argmax(1) == k)]
        models.append((rows.mean(0), fit_reference_w_score([metric(row, rows.mean(0)) for row in rows], tail_size)))
    results = []
    for query in queries:
        recalibrated = query.copy()
        for rank, k in enumerate(np.argsort(-query)[:alpha]):
            recalibrated[k] *= 1 - (alpha - rank) / alpha * models[k][1](metric(query, models[k][0]))
        results.append(softmax([*recalibrated, (query - recalibrated).sum()]))
    return np.array(results)


@pytest.mark.parametrize("distance", ["eucos", "euclidean", "cosine"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-3)])
def test_published_form_matches_reference(make_mixture, distance, dtype, tolerance):
    mixture = make_mixture(separation=0.6)
    logits, labels, _ = mixture.sample_rows(300)
    queries = torch.cat([mixture.sample_rows(20)[0], mixture.sample_rows(20, unknown=True)[0]])
    expected = compute_reference_openmax(
        logits.double().numpy(), labels.numpy(), queries.double().numpy(), 15, 4, distance
    )
    scorer = OpenMax(tail_size=15, alpha=4, distance=distance, published=True).fit(logits.to(dtype), labels)
    assert scorer.probabilities(queries).numpy() == pytest.approx(expected, abs=tolerance)


def test_weibull_fit_matches_recorded_libmr_values():
    distances = np.sqrt(np.arange(1, 41.0)) * 1.5 + np.sin(np.arange(40.0))
    fitted = fit_weibull(torch.tensor(np.sort(distances)[None, -20:]), translation=1)
    assert fitted.cdf(torch.tensor([5.0, 7, 8, 9, 10, 11])).tolist() == pytest.approx(
        [0, 0.08477, 0.38471, 0.75102, 0.94936, 0.99563], abs=1e-4
    )


@pytest.mark.parametrize("scale", [0.05, 1, 300])
def test_weibull_fit_matches_libmr(scale):
    libmr = pytest.importorskip("libmr", reason="make peers builds it")
    distances = np.random.default_rng(0).gamma(3, scale, (30, 100))
    queries = np.linspace(0, 15 * scale, 50)
    actual = fit_weibull(torch.tensor(np.sort(distances)[:, -20:]), translation=1).cdf(torch.tensor(queries)[:, None]).T
    for row, result in zip(distances, actual, strict=True):
        reference = libmr.MR()
        reference.fit_high(row, 20)
        assert result.numpy() == pytest.approx(reference.w_score_vector(queries), abs=1e-4)


@given(st.integers(0, 10**6), st.integers(2, 30))
def test_ragged_tails_match_scipy_maximum_likelihood(seed, count):
    tail = np.random.default_rng(seed).weibull(1.5, count) * 3
    padded = torch.full((2, 30), torch.nan, dtype=torch.float64)
    padded[0, :count], padded[1] = torch.tensor(tail), 7.0
    fitted, shifted = fit_weibull(padded, translation=1), tail - tail.min() + 1
    actual = weibull_min.logpdf(shifted, float(fitted.shape[0]), 0, float(fitted.scale[0])).sum()
    assert actual >= weibull_min.logpdf(shifted, *weibull_min.fit(shifted, floc=0)).sum() - 1e-8
    assert fitted.cdf(torch.tensor([[7.0], [7.01]]))[:, 1].tolist() == pytest.approx([0, 1], abs=1e-6)


def test_only_default_form_is_shift_invariant(make_mixture):
    mixture = make_mixture()
    logits, labels, _ = mixture.sample_rows(300)
    queries = mixture.sample_rows(50, unknown=True)[0]
    for published in (False, True):
        original = OpenMax(published=published).fit(logits, labels).probabilities(queries)
        shifted = OpenMax(published=published).fit(logits - 40, labels).probabilities(queries - 40)
        assert ((original - shifted).abs().max() > 0.01) == published


@pytest.mark.parametrize("num_classes", [2, 6])
def test_default_form_accepts_known_rows_when_alpha_covers_all_classes(make_mixture, num_classes):
    mixture = make_mixture(num_classes=num_classes, separation=1.5)
    scorer = OpenMax(alpha=10).fit(*mixture.sample_rows(200 * num_classes)[:2])
    logits, labels, _ = mixture.sample_rows(600)
    probabilities = scorer.probabilities(logits)
    assert_close(probabilities.sum(1), torch.ones(600))
    assert (probabilities.argmax(1) == labels).float().mean() > 0.9
    assert auroc(scorer.score(logits), scorer.score(mixture.sample_rows(600, unknown=True)[0])) > 0.85
    assert_close(scorer.score(logits).sigmoid(), probabilities[:, -1])


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("case", ["one image", "three images", "never correct", "constant"])
def test_degenerate_class_gives_finite_scores(make_mixture, case, published):
    mixture = make_mixture(separation=1.5)
    logits, labels, _ = mixture.sample_rows(300)
    if case == "never correct":
        logits[labels == 0, 1] = logits[labels == 0, 0] + 1
    elif case == "constant":
        logits[labels == 0] = logits[0].clone()
    else:
        mask = (labels != 0) | (torch.arange(300) < (1 if case == "one image" else 18))
        logits, labels = logits[mask], labels[mask]
    scorer = OpenMax(published=published).fit(logits, labels)
    assert_close(scorer.probabilities(mixture.sample_rows(50, unknown=True)[0] * 100).sum(1), torch.ones(50))
    center = logits[labels == 0].mean(0, keepdim=True)
    far = center.amax() - (center.amax() - center) * torch.tensor([0, 0.02, 9, 0.02, 9, 0.02])
    assert scorer.score(center).isfinite().all()
    assert published or scorer.score(center) < scorer.score(far)


def test_class_without_examples_raises(make_mixture):
    logits, labels, _ = make_mixture().sample_rows(60)
    with pytest.raises(DatasetError, match="class 2"):
        OpenMax().fit(logits[labels != 2], labels[labels != 2])
