import json

import numpy as np
import pytest
import torch
from pytorch_ood.detector.scale import scale as reference_scale
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn import metrics
from sklearn.covariance import shrunk_covariance
from sklearn.neighbors import NearestNeighbors
from torch.testing import assert_close

from seewhy import openset
from seewhy.openset.folds import assign_folds, group_near_duplicates
from seewhy.openset.gaussians import SharedGaussians
from seewhy.openset.registry import create_scorer


@pytest.mark.parametrize("name", openset.SCORERS)
def test_every_scorer_satisfies_interface(make_mixture, name):
    mixture = make_mixture(separation=1.5)
    column = 0 if openset.SCORERS[name].input_kind == "logits" else 2
    training, known, unknown = (
        mixture.sample_rows(300),
        mixture.sample_rows(200)[column],
        mixture.sample_rows(200, unknown=True)[column],
    )
    state = torch.get_rng_state()
    with torch.inference_mode():
        scorer = create_scorer(name, mixture.head).fit(training[column].numpy(), training[1].numpy())
    assert torch.equal(torch.get_rng_state(), state)

    scores = scorer.score(unknown)
    assert openset.auroc(scorer.score(known), scores) > 0.75
    row_scores = torch.cat([scorer.score(row[None]) for row in unknown[:20]])
    assert_close(row_scores, scores[:20], rtol=1e-3, atol=1e-3)
    restored = type(scorer)(**json.loads(json.dumps(scorer.options))).load_buffers(scorer.state_dict())
    assert torch.equal(restored.score(unknown), scores)
    assert scorer.score(unknown[:0]).shape == (0,)
    if scorer.is_trainable:
        with pytest.raises(openset.NotFittedError):
            type(scorer)().score(unknown)
        with pytest.raises(ValueError, match="as in fit"):
            scorer.score(unknown[:, 1:])


def test_logit_scorers_match_formulas():
    logits = np.random.default_rng(0).normal(0, 3, (50, 7))
    assert openset.Softmax().score(logits).sigmoid().numpy() == pytest.approx(1 - softmax(logits, 1).max(1))
    assert openset.MaxLogit().score(logits).numpy() == pytest.approx(-logits.max(1))
    assert openset.Energy().score(logits).numpy() == pytest.approx(-logsumexp(logits, 1))


def test_scale_agrees_with_pytorch_ood(make_mixture):
    mixture = make_mixture(feature_dim=40)
    features = mixture.sample_rows(30)[2].relu()
    expected = -mixture.head(reference_scale(features[:, :, None, None].clone(), 0.85).flatten(1)).logsumexp(1)
    assert_close(openset.Scale(mixture.head).score(features), expected, rtol=1e-4, atol=1e-3)


def test_nearest_neighbor_agrees_with_scikit_learn(make_mixture):
    mixture = make_mixture()
    (_, labels, features), queries = mixture.sample_rows(100), mixture.sample_rows(30, unknown=True)[2]
    expected = NearestNeighbors(n_neighbors=3, metric="cosine").fit(features).kneighbors(queries)[0][:, -1]
    assert openset.NearestNeighbor(k=3).fit(features, labels).score(queries).numpy() == pytest.approx(
        expected, abs=1e-5
    )


def test_subsampling_keeps_small_class(make_mixture):
    features, labels = make_mixture().sample_rows(500)[2], (torch.arange(500) < 4).long()
    scorer = openset.NearestNeighbor(max_examples=20).fit(features, labels)
    assert len(scorer.examples) == 20
    assert scorer.score(features[:4]).abs().max() < 1e-6


@pytest.mark.parametrize("feature_dim", [10, 100])
def test_mahalanobis_scorers_match_scipy(make_mixture, feature_dim):
    mixture = make_mixture(feature_dim=feature_dim)
    _, labels, features = mixture.sample_rows(60)
    features, queries = features.double(), mixture.sample_rows(20, unknown=True)[2].double()
    unit, unit_queries = (torch.nn.functional.normalize(values).numpy() for values in (features, queries))

    def compute_distances(groups):
        means = np.stack([unit[groups == k].mean(0) for k in np.unique(groups)])
        residuals, degrees_of_freedom = unit - means[groups], len(unit) - len(means)
        precision = np.linalg.inv(shrunk_covariance(residuals.T @ residuals / degrees_of_freedom, 0.5))
        in_sample = np.mean(np.sum(residuals @ precision * residuals, axis=1)) * len(unit) / degrees_of_freedom
        bias = in_sample / (1 - 0.5 * in_sample / degrees_of_freedom) / np.bincount(groups)
        return cdist(unit_queries, means, "mahalanobis", VI=precision) ** 2, bias, means, precision

    distances, bias, means, precision = compute_distances(labels.numpy())
    whiten = np.linalg.cholesky(precision)
    basis, offsets = (means[1:] - means[0]) @ whiten, (unit_queries - means[0]) @ whiten
    orthogonal = np.linalg.lstsq(basis.T, offsets.T)[1]
    down_weighted = distances - 0.75 * orthogonal[:, None]
    distances, background = distances - bias, compute_distances(np.zeros(60, int))[0][:, 0]
    for scorer, expected in (
        (openset.Mahalanobis(), distances.min(1)),
        (openset.RelativeMahalanobis(), distances.min(1) - background),
        (openset.DistanceRatio(), down_weighted.min(1) / down_weighted.mean(1)),
    ):
        assert scorer.fit(features, labels).score(queries).numpy() == pytest.approx(expected)


def test_discriminant_is_unbiased_for_small_classes():
    torch.manual_seed(0)
    labels = torch.cat([torch.zeros(100), torch.arange(1, 21).repeat(3)]).long()
    directions, offsets = SharedGaussians(torch.randn(160, 300), labels).fit_discriminant(0.5)
    relative = offsets - 2 * (torch.randn(2000, 300) @ directions.T).mean(0)  # all classes have the same true mean
    assert abs(relative[1:].mean() - relative[0]) < 15  # without the correction, about 130


def test_metrics_match_scikit_learn_and_threshold_sweep():
    rng = np.random.default_rng(0)
    known, unknown, correct = rng.integers(0, 20, 200), rng.integers(8, 30, 90), rng.random(200) < 0.8
    is_known, scores = np.arange(290) < 200, -np.concatenate([known, unknown])
    assert openset.auroc(known, unknown) == pytest.approx(metrics.roc_auc_score(is_known, scores))
    fpr, tpr, _ = metrics.roc_curve(is_known, scores, drop_intermediate=False)
    assert openset.fpr95(known, unknown) == pytest.approx(fpr[tpr >= 0.95][0])
    curve = np.array([((unknown <= t).mean(), ((known <= t) & correct).mean()) for t in range(-1, 31)])
    assert openset.oscr(known, unknown, correct) == pytest.approx(metrics.auc(*curve.T))
    labels, predictions = rng.integers(-1, 4, 100), rng.integers(-1, 5, 100)
    assert openset.macro_f1(labels, predictions) == pytest.approx(
        metrics.f1_score(labels, predictions, average="macro")
    )


def test_folds_are_grouped_and_stratified(make_mixture):
    _, labels, features = make_mixture(feature_dim=64).sample_rows(120)
    features, labels = torch.cat([features, features[:30] + 0.1]), torch.cat([labels, labels[:30]])
    groups = group_near_duplicates(features, labels)
    assert groups.tolist() == [*range(120), *range(30)]
    folds = assign_folds(labels, groups)
    assert torch.equal(folds[120:], folds[:30])
    assert all(folds[:120][labels[:120] == k].bincount().tolist() == [2] * 10 for k in range(6))


@pytest.mark.parametrize(("scene_count", "frame_count"), [(2, 3), (3, 6), (8, 60)])
def test_bursts_are_grouped_but_shared_backgrounds_are_not(scene_count, frame_count):
    torch.manual_seed(0)
    labels = torch.arange(2).repeat_interleave(scene_count * frame_count)
    jitter = 0.2 * torch.randn(len(labels), 64)
    bursts = torch.randn(2 * scene_count, 64).repeat_interleave(frame_count, 0)
    assert torch.equal(
        group_near_duplicates(bursts + jitter, labels), torch.arange(len(labels)) // frame_count * frame_count
    )
    backgrounds = bursts[: scene_count * frame_count].repeat(2, 1) + 0.2 * labels[:, None]
    assert torch.equal(group_near_duplicates(backgrounds + jitter, labels), torch.arange(len(labels)))


def test_tight_class_with_outlier_is_not_grouped():
    torch.manual_seed(0)
    labels = torch.arange(2).repeat_interleave(30)
    features = torch.randn(2, 64)[labels] + 0.1 * torch.randn(60, 64)
    features[0] = torch.randn(64)
    assert torch.equal(group_near_duplicates(features, labels), torch.arange(60))


@pytest.mark.parametrize("row_count", [6, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_solve_raises_on_non_finite_features(row_count, value):
    features = torch.randn(row_count, 10, generator=torch.Generator().manual_seed(0))
    features[0, 0] = value
    with pytest.raises(ValueError, match="NaN"):
        SharedGaussians(features, torch.arange(row_count) % 2).solve(torch.eye(10), 0.01)


def test_solve_increases_shrinkage_for_singular_covariance():
    rng = torch.Generator().manual_seed(0)
    features = torch.randn(200, 2, generator=rng) @ torch.randn(2, 50, generator=rng)
    assert SharedGaussians(features, torch.arange(200) % 2).solve(torch.eye(50), 1e-12).isfinite().all()
