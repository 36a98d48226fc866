import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from seewhy import pacing

EXAMPLE_LOSSES = [[0.05, 0.12, 0.12, 0.12, 0.15, 0.40], [0.17, 0.18, 0.35], [0.15, 0.16, 0.20, 0.50], [0.28]]


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("pace", "diversity", "counts"), [(0.15, 0, [4, 0, 0, 0]), (0.05, 0.2, [2, 1, 1, 0]), (0, 0.285, [1, 1, 1, 1])]
)
def test_select_matches_spld_worked_example(convert, pace, diversity, counts):
    losses, groups = zip(
        *((loss, group) for group, values in enumerate(EXAMPLE_LOSSES) for loss in values), strict=True
    )
    mask = pacing.select(convert(losses), convert(groups), pace=pace, diversity=diversity)
    assert mask.dtype == torch.bool
    assert torch.tensor(groups)[mask].bincount(minlength=4).tolist() == counts


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([-7, 0, 1, 70_000])), max_size=60),
    st.floats(0, 1),
    st.floats(0, 3),
)
def test_select_matches_per_group_reference(pairs, pace, diversity):
    losses, groups = np.array([loss / 20 for loss, _ in pairs]), np.array([group for _, group in pairs], int)
    mask = pacing.select(losses, groups, pace, diversity).numpy()
    for group in set(groups):
        ordered = enumerate(sorted(losses[groups == group]), 1)
        expected = [loss for i, loss in ordered if loss < pace + diversity * (1 / (math.sqrt(i) + math.sqrt(i - 1)))]
        assert sorted(losses[mask & (groups == group)]) == expected


def test_select_accepts_group_names_and_excludes_nan():
    losses = torch.tensor([0.3, torch.nan, 0.31, 0.3], requires_grad=True)
    assert pacing.select(losses, ["a", "b", "a", "b"], 0, 0.5).tolist() == [True, False, False, True]


def test_wrong_shape_raises_with_remedy():
    with pytest.raises(ValueError, match='reduction="none"'):
        pacing.select(torch.tensor(0.3))
    with pytest.raises(ValueError, match="2 values"):
        pacing.select([0.1, 0.2], [0])
