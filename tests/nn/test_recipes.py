import pytest

from seewhy import nn

STEP = {"layer": "se", "at": {"layer1.0.se": 8, "layer2.0": 16}, "options": {"reduction": 4}}


def test_recipe_format_and_state_dict_keys_are_stable(build_model):
    model = build_model("timm_resnet")
    assert nn.recipe(nn.insert(model, "se", at=list(STEP["at"]), reduction=4)) == [STEP]
    new_keys = nn.replay(model, [STEP]).state_dict().keys() - model.state_dict().keys()
    suffixes = ("0.weight", "0.bias", "2.weight", "2.bias")
    assert new_keys == {f"{path}.inserted.se.mlp.{suffix}" for path in STEP["at"] for suffix in suffixes}


def test_model_does_not_alias_replayed_or_returned_recipe(build_model):
    step = STEP | {"at": dict(STEP["at"])}
    model = nn.replay(build_model("timm_resnet"), [step])
    step["at"].clear()
    nn.recipe(model)[0]["at"].clear()
    assert nn.recipe(model) == [STEP]


def test_recipe_replays_on_model_without_drop_path(build_model):
    inserted = nn.insert(build_model("test_efficientnet", drop_path_rate=0.2, depth_multiplier=2), "se")
    replayed = nn.replay(build_model("test_efficientnet", depth_multiplier=2), nn.recipe(inserted))
    assert replayed.state_dict().keys() == inserted.state_dict().keys()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (STEP, "list of steps"),
        ([STEP, "se"], "step 2 .*`str`"),
        ([STEP | {"import": "os"}], "`import`"),
        ([{"layer": "se", "at": STEP["at"]}], "`options`"),
        ([STEP | {"layer": "torch.nn.ReLU"}], "'torch.nn.ReLU'"),
        ([STEP | {"at": ["layer1"]}], r"\$\.at"),
        ([STEP | {"at": {}}], r"\$\.at"),
        ([STEP | {"at": {"layer1": "8"}}], r"`str`.*\$\.at"),
        ([STEP | {"at": {"layer1": 0}}], r"\$\.at"),
        ([STEP | {"at": {"stage1": 8}}], "'stage1'"),
        ([STEP | {"options": None}], r"\$\.options"),
        ([STEP | {"options": {"reduction": "4"}}], "reduction.* '4'"),
        ([{"layer": "boundary", "at": {"conv1": 1}, "options": {}}], "'conv1'.* 3 .* 1"),
    ],
)
def test_replay_error_names_invalid_field(recipe, message, build_model):
    with pytest.raises(ValueError, match=message):
        nn.replay(build_model("timm_resnet"), recipe)
