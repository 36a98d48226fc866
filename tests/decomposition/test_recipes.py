import json
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from seewhy.decomposition import (
    decompose_channels,
    decompose_spatial,
    decouple,
    is_quantized,
    prune_channels,
    quantize,
    recipe,
    replay,
)

RELEASED_CONFIG = Path(__file__).parents[1] / "model/saved/format-1/compressed/config.json"


def test_released_recipe_round_trips_unchanged():
    config = json.loads(RELEASED_CONFIG.read_text(encoding="utf-8"))
    model = replay(timm.create_model(config["architecture"], **config["model_args"]).eval(), config["decomposition"])
    assert json.dumps(recipe(model)) == json.dumps(config["decomposition"])
    vertical = model.layer2[0].conv1.branches[0][0]
    assert (vertical.in_channels, vertical.out_channels, vertical.bias) == (8, 4, None)
    assert (vertical.kernel_size, vertical.stride, vertical.padding) == ((3, 1), (2, 1), (1, 0))


@pytest.mark.parametrize(
    ("layer", "stored"),
    [
        (nn.Linear(2, 3), {"linear": True}),
        (
            nn.Conv2d(2, 3, 2, padding="same", dilation=(1, 2), padding_mode="reflect"),
            {"kernel": [2, 2], "padding": None, "dilation": [1, 2], "padding_mode": "reflect"},
        ),
    ],
)
def test_keys_absent_from_released_recipe_keep_their_spelling(layer, stored):
    stage = {"inputs": 2, "outputs": 3, **stored, "bias": True}
    expected = {"folded": {}, "layers": {"0": {"branches": [[stage]], "channels_last": False}}}
    rebuilt = replay(nn.Sequential(layer), expected)
    assert repr(rebuilt[0].branches[0][0]) == repr(layer)
    assert recipe(rebuilt) == expected


def test_replay_rebuilds_model_after_combined_methods(model, images, relative_error):
    combined = prune_channels(model, images, keep=0.9)
    combined = decouple(decompose_spatial(combined, images, rank=24), energy=1)
    combined = decompose_channels(combined, images, rank=12, layers=["pointwise"])
    combined = quantize(combined, images, layers=["pointwise"])
    assert is_quantized(combined)
    assert relative_error(combined, model, images) < 0.05
    rebuilt = replay(model, json.loads(json.dumps(recipe(combined))))
    rebuilt.load_state_dict(combined.state_dict())
    assert torch.equal(rebuilt(images), combined(images))
    assert recipe(model) == {}
    with pytest.raises(ValueError, match="recipe"):
        replay(nn.Linear(2, 2), recipe(combined))


def test_replay_rebuilds_single_layer_that_was_rewritten_twice(images):
    conv = nn.Conv2d(3, 4, 3)
    nested = quantize(decouple(conv, rank=2), images)
    rebuilt = replay(conv, recipe(nested))
    rebuilt.load_state_dict(nested.state_dict())
    assert torch.equal(rebuilt(images), nested(images))
