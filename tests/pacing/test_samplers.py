import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils.data import DataLoader

from seewhy import pacing

FACTORIES = {
    "curriculum": lambda labels, losses, **options: pacing.Curriculum(labels, losses, 3, **options),
    "spl": lambda labels, losses, **options: pacing.SelfPaced(labels, 3, losses=losses, **options),
    "spld": lambda labels, losses, **options: pacing.DiverseSelfPaced(
        labels, np.arange(len(labels)) % 3, 3, losses=losses, **options
    ),
    "advise": lambda labels, losses, **options: pacing.Advise(labels, 3, losses=losses, **options),
}


@pytest.mark.parametrize("create_sampler", FACTORIES.values(), ids=FACTORIES)
@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=5), scale=st.sampled_from([2.0**-20, 2.0**20]))
def test_every_class_gets_same_fraction_at_any_loss_scale(create_sampler, sizes, scale):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    losses = np.random.default_rng(0).random(len(labels)) + 10 * labels  # later classes are far harder
    sampler, scaled = (create_sampler(labels, losses * factor, pace=pacing.Pace(0.25, 0.75)) for factor in (1, scale))
    for fraction in (0.25, 0.5, 0.75, 0.75):
        length, order = len(sampler), list(sampler)
        assert length == len(order) == len(set(order))
        assert np.bincount(labels[order]).tolist() == np.ceil(fraction * np.array(sizes)).tolist()
        assert list(scaled) == order


def test_spl_uses_latest_losses_and_curriculum_does_not():
    options = {"pace": pacing.Pace(0.5, 0.5)}
    spl, curriculum = (FACTORIES[name]([0] * 4, [1, 2, 3, 4], **options) for name in ("spl", "curriculum"))
    for sampler in (spl, curriculum):
        assert sorted(sampler) == [0, 1]
        sampler.update([0], [9.0])
    assert (sorted(spl), sorted(curriculum)) == ([1, 2], [0, 1])


def test_spld_matches_select_at_some_pace():
    rng = np.random.default_rng(0)
    groups = rng.integers(5, size=200)
    losses = (rng.random(200) + groups / 4).astype(np.float32)
    options = {"losses": losses, "pace": pacing.Pace(0.4, 0.4)}
    selected = sorted(pacing.DiverseSelfPaced([0] * 200, groups, 1, diversity=1, **options))
    weight = np.quantile(losses, 0.4) * (21**0.5 + 20**0.5)
    selections = (
        pacing.select(losses, groups, pace, weight).nonzero()[:, 0].tolist() for pace in np.arange(-1, 1, 1e-3)
    )
    assert selected in selections
    assert set(groups[selected]) > set(groups[list(pacing.SelfPaced([0] * 200, 1, **options))])


def test_overdue_cycles_through_unselected_examples():
    sampler = pacing.SelfPaced([0] * 40, 9, losses=np.arange(40.0), pace=pacing.Pace(0.5, 0.5))
    measured = []
    for _ in range(5):
        order = list(sampler)
        sampler.update(order, order)
        measured += (overdue := sampler.overdue()).tolist()
        sampler.update(overdue, overdue)
    assert measured == list(range(20, 40))


def test_missing_losses_or_features_raise():
    sampler = pacing.SelfPaced([0, 1] * 5, 3)
    assert sorted(sampler) == list(range(10))
    with pytest.raises(ValueError, match="update"):
        list(sampler)
    with pytest.raises(ValueError, match="features"):
        pacing.Advise([0, 1], 3).update([0], [1.0])


def make_blobs():
    """Each of two classes has a common mode and a rare, harder one. The features are wide enough to be projected."""
    generator = torch.Generator().manual_seed(0)
    modes = torch.tensor([0] * 48 + [1] * 12 + [2] * 48 + [3] * 12)
    features = torch.randn(4, 200, generator=generator)[modes] + 0.2 * torch.randn(120, 200, generator=generator)
    return features, modes // 2, modes % 2 + torch.rand(120, generator=generator), modes


def test_advise_selects_rare_modes_that_spl_drops():
    features, labels, losses, modes = make_blobs()
    options = {"losses": losses, "pace": pacing.Pace(0.5, 0.5)}
    advise = pacing.Advise(labels, 3, clusters_per_class=2, diversity=1, **options)
    advise.update(range(120), losses, features)
    assert set(modes[list(advise)].tolist()) == {0, 1, 2, 3}
    assert set(modes[list(pacing.SelfPaced(labels, 3, **options))].tolist()) == {0, 2}


def test_embedding_learns_to_separate_noisy_classes():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 2
    features = torch.randn(400, 12, generator=generator)
    features[:, 0] = 0.2 * features[:, 0] + 2 * labels
    advise, means = pacing.Advise(labels, 9, clusters_per_class=2, losses=torch.ones(400)), []
    advise.update(range(400), torch.ones(400), features)
    for _ in range(8):
        list(advise)
        means.append(np.nanmean(advise.magnet_losses))
    assert means[-1] < means[0] / 2


@pytest.mark.parametrize("create_sampler", FACTORIES.values(), ids=FACTORIES)
def test_restored_sampler_continues_identically_without_global_rng(create_sampler):
    features, labels, losses, _ = make_blobs()
    sampler, state = create_sampler(labels, losses), torch.get_rng_state()
    for _ in range(2):
        order = list(sampler)
        sampler.update(order, losses[order].flip(0), features[order])
    restored = create_sampler(labels, losses)
    restored.load_state_dict(sampler.state_dict())
    assert list(restored) == list(sampler)
    assert torch.equal(state, torch.get_rng_state())
    assert list(create_sampler(labels, losses, seed=1)) != list(create_sampler(labels, losses))


def test_spl_in_data_loader_excludes_mislabeled_examples():
    torch.manual_seed(0)
    true_labels = torch.arange(200) % 2
    points, labels = (
        torch.randn(200, 2) + 4 * true_labels[:, None] - 2,
        torch.where(torch.arange(200) < 20, 1 - true_labels, true_labels),
    )
    model, sampler = torch.nn.Linear(2, 2), pacing.SelfPaced(labels, 4, pace=pacing.Pace(0.8, 0.8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(pacing.Indexed(list(zip(points, labels, strict=True))), 10, sampler=sampler)
    for _ in range(4):
        for (batch, targets), indices in loader:
            losses = torch.nn.functional.cross_entropy(model(batch), targets, reduction="none")
            sampler.update(indices, losses)
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
    assert min(sampler) >= 20
