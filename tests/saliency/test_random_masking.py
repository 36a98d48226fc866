import itertools

import pytest
import torch
from torch.testing import assert_close

from seewhy.saliency import rise, rise_with_noise
from seewhy.saliency.masks import MaskDistribution, Masks

IMAGE = torch.ones(1, 1, 12, 9)


def compute_nonlinear_logits(batch):
    """Three classes, strongly nonlinear in the image; the second is rarely probable."""
    first, second = batch[:, 0, 1:5, 1:4].mean((1, 2)), batch[:, 0, 7:11, 4:8].mean((1, 2))
    return torch.stack([5 * first + 3 * first * second - 3, 6 * second**2 - 5, 0 * first], dim=1)


def compute_exact_maps(keep_probability):
    """Return the paper's maps of `compute_nonlinear_logits` for a 3 x 3 grid, summed over every possible mask."""
    distribution = MaskDistribution(12, 9, 3, keep_probability)
    grids = torch.tensor(list(itertools.product([False, True], repeat=9))).repeat_interleave(12, dim=0)
    offsets = torch.cartesian_prod(torch.arange(4), torch.arange(3)).repeat(512, 1)
    masks = distribution.render_masks(Masks(grids.view(-1, 3, 3), offsets), IMAGE.device)
    mask_probabilities = torch.where(grids, keep_probability, 1 - keep_probability).prod(1) / 12
    weights = compute_nonlinear_logits(masks[:, None]).softmax(1) * mask_probabilities[:, None]
    return torch.einsum("nk,nhw->khw", weights, masks) / keep_probability


def compute_error(maps, expected):
    """Return one minus the squared correlation of each pair of maps."""
    maps, expected = (values.flatten(-2) - values.mean((-2, -1))[..., None] for values in (maps, expected))
    return 1 - torch.cosine_similarity(maps, expected, dim=-1) ** 2


def run_rise(**options):
    return rise_with_noise(compute_nonlinear_logits, IMAGE, [[0, 1, 2]], grid_size=3, **options)


class RecordingModel:
    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, batch):
        self.batches.append(batch)
        return self.model(batch)


def test_plain_estimator_matches_formula_of_paper():
    model = RecordingModel(compute_nonlinear_logits)
    result = rise_with_noise(model, IMAGE, 1, num_masks=301, estimator="plain", keep_probability=0.3)
    masks = torch.cat(model.batches[1:])
    expected = (compute_nonlinear_logits(masks).softmax(1)[:, 1, None, None, None] * masks).sum(0) / (301 * 0.3)
    assert_close(result.maps + result.mean_probabilities.float(), expected)


@pytest.mark.parametrize("keep_probability", [0.5, 0.2, 0.8])
def test_regression_converges_to_map_of_paper(keep_probability):
    result, expected = (
        run_rise(num_masks=30_000, keep_probability=keep_probability),
        compute_exact_maps(keep_probability),
    )
    assert compute_error(result.maps[0], expected).max() < 1e-3
    difference = result.maps[0] + result.mean_probabilities[0, :, None, None] - expected
    assert (difference.abs().amax((1, 2)) < 0.05 * (expected.amax((1, 2)) - expected.amin((1, 2)))).all()


def test_regression_beats_plain_estimator_with_eight_times_the_masks():
    expected = compute_exact_maps(0.5)
    regression, plain = (
        torch.cat([compute_error(run_rise(seed=seed, **options).maps, expected) for seed in range(6)]).mean(0)
        for options in ({"num_masks": 500}, {"num_masks": 4000, "estimator": "plain"})
    )
    assert (regression / plain).median() < 0.5
    assert (regression / plain).max() < 2  # the rarely probable class gains least


@pytest.mark.parametrize("estimator", ["regression", "plain"])
def test_noise_predicts_error(estimator, cnn, images):
    reference = rise(cnn, images[2:], num_masks=8192, seed=100)
    results = [rise_with_noise(cnn, images[2:], num_masks=256, estimator=estimator, seed=seed) for seed in range(6)]
    estimated = torch.cat([result.noise for result in results]).mean()
    actual = torch.cat([compute_error(result.maps, reference) for result in results]).mean()
    assert 0.6 < estimated / actual < 1.8


@pytest.mark.parametrize("estimator", ["regression", "plain"])
def test_stops_at_first_chunk_within_tolerance(estimator):
    tolerance = run_rise(num_masks=1000, estimator=estimator).noise.max().item()
    stopped = run_rise(num_masks=10**9, tolerance=tolerance, estimator=estimator)
    mask_count = stopped.num_masks.item()
    assert 256 < mask_count < 2000
    assert stopped.noise.max() <= tolerance < run_rise(num_masks=mask_count - 128, estimator=estimator).noise.max()
    assert torch.equal(stopped.maps, run_rise(num_masks=mask_count, estimator=estimator).maps)
    assert run_rise(num_masks=300, tolerance=1e-9, estimator=estimator).num_masks.item() == 300


@pytest.mark.parametrize("estimator", ["regression", "plain"])
def test_maps_depend_on_seed_but_not_on_batch_size(estimator):
    maps = run_rise(seed=5, estimator=estimator).maps
    assert torch.equal(run_rise(seed=5, estimator=estimator).maps, maps)
    assert_close(run_rise(seed=5, estimator=estimator, batch_size=7).maps, maps, rtol=0, atol=1e-7)
    assert not torch.allclose(run_rise(seed=6, estimator=estimator).maps, maps, atol=1e-4)


def test_generator_is_reproducible_and_advances():
    generator = torch.Generator().manual_seed(1)
    first, second = run_rise(seed=generator).maps, run_rise(seed=generator).maps
    assert torch.equal(run_rise(seed=generator.manual_seed(1)).maps, first)
    assert not torch.equal(first, second)


def test_targets_use_same_batched_passes(two_region_model):
    model = RecordingModel(two_region_model)
    maps = rise(model, torch.ones(1, 3, 28, 42), [[0, 1]], num_masks=501, batch_size=16)[0]
    assert sum(map(len, model.batches)) == 1 + 500
    assert max(map(len, model.batches)) == 16
    assert maps[0, 4:10, 6:12].max() == maps[0].max()
    assert maps[1, 18:24, 30:36].max() == maps[1].max()
    assert maps[0, 18:24, 30:36].mean() < 0


@pytest.mark.parametrize("bias", [-40.0, 25.0])
def test_probabilities_near_0_or_1_give_a_map(bias, two_region_model):
    maps = rise(lambda batch: two_region_model(batch)[:, 0] + bias, torch.ones(1, 3, 28, 42))[0]
    assert maps[4:10, 6:12].max() == maps.max() > 10 * maps[:, 24:].abs().max()


@pytest.mark.parametrize("probability", [0.0, 0.3, 1.0])
def test_constant_probability_gives_zero_map_and_zero_noise(probability):
    result = rise_with_noise(lambda batch: torch.full((len(batch),), probability), IMAGE, output="probabilities")
    assert not result.maps.any()
    assert result.noise.item() == 0


@pytest.mark.parametrize("seed", range(12))
def test_arbitrary_sizes_and_counts_give_bounded_maps(seed):
    torch.manual_seed(seed)
    height, width, grid_size = torch.randint(1, 30, (2,)).tolist() + torch.randint(2, 14, (1,)).tolist()
    weights = torch.randn(height * width, 3)
    result = rise_with_noise(
        lambda batch: batch.flatten(1) @ weights,
        torch.randn(2, 1, height, width),
        num_masks=[2, 3, 17, 130][seed % 4],
        grid_size=grid_size,
    )
    assert result.maps.shape == (2, height, width)
    assert 0 < result.maps.abs().max() <= 1
    assert ((result.noise >= 0) & (result.noise <= 1)).all()


def test_autocast_does_not_affect_estimator():
    with torch.autocast("cpu", torch.bfloat16):
        inside = run_rise().maps
    assert torch.equal(inside, run_rise().maps)


@pytest.mark.parametrize(
    "options",
    [
        {"num_masks": 1},
        {"estimator": "fast"},
        {"grid_size": 1},
        {"keep_probability": 1},
        {"tolerance": 5},
        {"seed": -1},
    ],
)
def test_invalid_option_raises(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} is {value!r}"):
        rise(compute_nonlinear_logits, IMAGE, **options)
