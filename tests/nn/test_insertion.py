import copy
import json
import pickle

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from seewhy import nn
from seewhy.nn.insertion import NoInsertionPointError

TRAINABLE_LAYERS = ["se", "cbam", "bam", "residual_attention", "sk", "boundary"]
ERASING_LAYERS = ["adl", "maxdrop", "spatial_dropout", "hide_and_seek"]


@pytest.fixture
def x():
    return torch.randn(2, 3, 64, 96)


def get_insertion_paths(model):
    return [path for step in nn.recipe(model) for path in step["at"]]


@pytest.mark.parametrize("name", TRAINABLE_LAYERS + ERASING_LAYERS)
@pytest.mark.parametrize("architecture", ["timm_resnet", "torchvision_resnet", "timm_vgg", "densenet"])
def test_insert_preserves_weights_and_outputs_and_replays(architecture, name, build_model, randomize_weights, x):
    model = build_model(architecture)
    is_slow = (architecture, name) == ("torchvision_resnet", "residual_attention")  # its later stages are wide
    inserted = nn.insert(model, name, at="layer1" if is_slow else None, example=x)
    assert nn.recipe(model) == []
    state = inserted.state_dict()
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert_close(inserted(x), model(x), atol=1e-5, rtol=0)

    replayed = nn.replay(model, json.loads(json.dumps(nn.recipe(inserted), sort_keys=True)))
    replayed.load_state_dict(randomize_weights(inserted).state_dict())
    assert nn.recipe(replayed) == nn.recipe(inserted)
    outputs = []
    for variant in (inserted, replayed, model):
        torch.manual_seed(3)
        outputs.append(variant.train()(x))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize("name", TRAINABLE_LAYERS)
def test_all_inserted_parameters_receive_gradients(name, build_model):
    model = build_model("timm_resnet")
    options = {"reduction": 4} if name == "bam" else {}  # the next norm cancels the scale of a single channel
    inserted, x = nn.insert(model, name, **options).train(), torch.randn(4, 3, 65, 65)
    new_parameters = {key: p for key, p in inserted.named_parameters() if key not in model.state_dict()}
    optimizer = torch.optim.SGD(new_parameters.values(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(inserted(x), torch.arange(4)).backward()
        optimizer.step()
    assert new_parameters
    assert [key for key, parameter in new_parameters.items() if not parameter.grad.any()] == []


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [
        ("timm_bottleneck", "adl", "layer3.0 layer4.0 layer4.2"),
        ("timm_bottleneck", "bam", "layer1 layer2 layer3"),
        ("timm_bottleneck", "maxdrop", "layer4"),
        ("timm_bottleneck", "hide_and_seek", "conv1"),
        ("timm_resnet", "se", "layer1.0.se layer2.0.se layer3.0.se layer3.1.se layer4.0.se layer4.1.se"),
        ("torchvision_resnet", "cbam", "layer1.0.bn3 layer2.0.bn3 layer3.0.bn3 layer4.0.bn3"),
        ("torchvision_resnet", "sk", "layer1.0.conv2 layer2.0.conv2 layer3.0.conv2 layer4.0.conv2"),
        ("timm_vgg", "adl", "features.10 features.15 features.19"),  # pool3, pool4, the last ReLU
        ("timm_vgg", "bam", "features.4 features.9 features.14"),
        ("torchvision_vgg", "se", "0.2 0.6 0.10 0.14 0.18"),
        ("convnext_atto", "bam", "stages.0 stages.1 stages.2"),
        ("regnetx_002", "bam", "s1 s2 s3"),
        ("test_vit", "hide_and_seek", "patch_embed"),
    ],
)
def test_default_insertion_points_match_papers(architecture, name, expected, build_model):
    assert get_insertion_paths(nn.insert(build_model(architecture), name)) == expected.split()


def test_default_options_depend_on_model_unless_overridden(build_model):
    def get_option_values(model, name, option, **options):
        return [step["options"][option] for step in nn.recipe(nn.insert(model, name, **options))]

    resnet = build_model("timm_resnet", output_stride=16)
    assert get_insertion_paths(nn.insert(resnet, "adl")) == ["layer3.0", "layer4.0", "layer4.1"]
    assert get_option_values(resnet, "adl", "threshold") == [0.9]
    assert get_option_values(build_model("timm_vgg"), "adl", "threshold") == [0.8]
    assert get_option_values(build_model("timm_vgg"), "adl", "threshold", threshold=0.5) == [0.5]
    assert get_option_values(build_model("timm_resnet"), "residual_attention", "depth") == [3, 2, 1]


def test_se_gates_branch_before_shortcut_is_added(build_model, randomize_weights):
    block = randomize_weights(nn.insert(build_model("torchvision_resnet"), "se")).layer1[0]
    conv_outputs, x = [], torch.randn(2, 64, 5, 5)
    block.conv3.register_forward_hook(lambda _module, _args, output: conv_outputs.append(output))
    output = block(x)
    branch = block.bn3.inserted.se(block.bn3.forward(conv_outputs[0]))
    assert_close(output, (branch + block.downsample(x)).relu())


@pytest.mark.parametrize(("architecture", "stage"), [("regnetx_002", "s2"), ("densenet", "features.denseblock2")])
def test_host_that_iterates_over_children_runs_layer_once(architecture, stage, build_model, x):
    model, calls = nn.insert(build_model(architecture), "se", at=stage), []
    (layer,) = (module for module in model.modules() if isinstance(module, nn.SqueezeExcite))
    layer.register_forward_hook(lambda *_: calls.append(1))
    model(x)
    assert calls == [1]


def test_replaced_module_keeps_hooks_with_keyword_arguments():
    model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1)), torch.randn(1, 3, 5, 5)
    model[0].register_forward_pre_hook(lambda _module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True)
    model[0].register_forward_hook(lambda _module, _args, _kwargs, output: output + 1, with_kwargs=True)
    inserted = nn.insert(model, "boundary")
    assert isinstance(inserted[0], nn.BoundaryConv2d)
    assert_close(inserted(x), model(x))


@pytest.mark.parametrize("architecture", ["torchvision_vgg", "test_efficientnet", "test_efficientnet_gn"])
def test_lcn_keeps_affine_parameters_and_activation_of_each_norm(architecture, build_model, x):
    model = build_model(architecture)
    inserted = nn.insert(model, "lcn", window=5)
    norm_types = torch.nn.BatchNorm2d, torch.nn.GroupNorm
    norms = {path: module for path, module in model.named_modules() if isinstance(module, norm_types)}
    assert get_insertion_paths(inserted) == list(norms)
    for path, norm in norms.items():
        lcn, features = (nn.LocalContextNorm(len(norm.weight), window=5), torch.randn(1, len(norm.weight), 6, 7))
        lcn.load_state_dict({"weight": norm.weight, "bias": norm.bias})
        assert_close(inserted.get_submodule(path)(features), getattr(norm, "act", torch.clone)(lcn(features)))
    replayed = nn.replay(build_model(architecture), nn.recipe(inserted))
    replayed.load_state_dict(inserted.state_dict())
    assert torch.equal(replayed(x), inserted(x))


def test_repeated_insertions_preserve_timm_api_and_copying(build_model, randomize_weights, x):
    model, paths = (build_model("test_resnet"), {"se": "layer3.0.bn3", "cbam": "layer4", "sk": "layer4.0.conv1"})
    for name in ("hide_and_seek", "cbam", "se", "adl", "sk", "boundary"):
        model = nn.insert(model, name, at=paths.get(name))
    model = randomize_weights(nn.insert(model, "lcn", at="layer3.0.bn3", window=3))
    assert isinstance(model.layer3[0].bn3.inserted.se, nn.SqueezeExcite)
    replayed = nn.replay(build_model("test_resnet"), nn.recipe(model))
    replayed.load_state_dict(model.state_dict())
    for duplicate in (replayed, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(duplicate.forward_head(duplicate.forward_features(x)), model(x))
        duplicate.layer3[0].bn3.inserted.se.gain = 0.0
        assert not torch.equal(duplicate(x), model(x))
    model.reset_classifier(3)
    assert model(x).shape[1] == model.get_classifier().out_features == 3
    assert model.pretrained_cfg["architecture"] == "test_resnet"


def test_model_with_inserted_layers_compiles_and_exports(randomize_weights, x):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    for name, at in (("hide_and_seek", "0"), ("boundary", "0"), ("se", "1"), ("lcn", "1")):
        model = nn.insert(model.eval(), name, at=at, **({"window": 5} if name == "lcn" else {}))
    expected = randomize_weights(model)(x)
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected, atol=1e-4, rtol=1e-4)
    program = torch.onnx.export(model, (x,), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(output), expected, atol=1e-4, rtol=1e-4)


def test_hide_and_seek_applies_in_forward_features(build_model, x):
    model = nn.insert(build_model("timm_vgg"), "hide_and_seek", p=1, cell=8).train()
    assert torch.equal(model.forward_features(x), model.forward_features(x * 0))


def test_insert_preserves_dtype_modes_and_running_statistics(build_model):
    model = build_model("timm_resnet").double().train()
    model.bn1.eval()
    inserted = nn.insert(model, "bam")
    assert {parameter.dtype for parameter in inserted.parameters()} == {torch.float64}
    assert [path for path, module in inserted.named_modules() if not module.training] == ["bn1"]
    assert torch.equal(inserted.layer1[0].bn1.running_mean, model.layer1[0].bn1.running_mean)


def test_fixed_size_model_is_traced_at_common_or_example_size():
    def build_fixed_size_model(size):
        layers = torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.ReLU(), torch.nn.Flatten()
        return torch.nn.Sequential(*layers, torch.nn.Linear(4 * size * size, 2))

    assert get_insertion_paths(nn.insert(build_fixed_size_model(28), "se")) == ["1"]
    with pytest.raises(ValueError, match="example="):
        nn.insert(build_fixed_size_model(13), "se")
    inserted = nn.insert(build_fixed_size_model(13), "Squeeze-Excite", example=torch.zeros(1, 1, 13, 13))
    assert get_insertion_paths(inserted) == ["1"]


@pytest.mark.parametrize(
    ("architecture", "name", "options", "message"),
    [
        ("timm_resnet", "sea", {}, "'sea'.* se, cbam"),
        ("timm_resnet", "se", {"ratio": 4}, "'ratio'.* reduction"),
        ("timm_resnet", "se", {"reduction": object()}, "options.*'reduction': <object"),
        ("timm_resnet", "se", {"at": "layer5"}, "'layer5'.* 'layer4'"),
        ("timm_resnet", "se", {"at": []}, r"at .* \[\]"),
        ("timm_resnet", "se", {"at": "fc"}, r"'fc'.* \(N, C, H, W\)"),
        ("timm_resnet", "boundary", {"at": "bn1"}, "'bn1'.* BatchNorm2d"),
        ("timm_resnet", "lcn", {"at": "conv1"}, "'conv1'.* Conv2d"),
        ("timm_resnet", "lcn", {"channels_per_group": 16}, "'layer1.0.bn1'.* 8.* 16"),
        ("torchvision_resnet", "adl", {"at": "layer1.0.relu"}, "'layer1.0.relu'.* once"),
    ],
)
def test_insert_error_names_invalid_argument(architecture, name, options, message, build_model):
    with pytest.raises(ValueError, match=message) as raised:
        nn.insert(build_model(architecture), name, **options)
    assert not isinstance(raised.value, NoInsertionPointError)


@pytest.mark.parametrize(
    ("architecture", "name"), [("timm_vgg", "lcn"), *(("test_vit", name) for name in [*TRAINABLE_LAYERS, "adl"])]
)
def test_model_without_insertion_point_raises_dedicated_error(architecture, name, build_model):
    model = build_model(architecture)
    with pytest.raises(NoInsertionPointError) as raised:
        nn.insert(model, name)
    first_sentence = str(raised.value).partition(". ")[0]
    assert all(text in first_sentence for text in (type(model).__name__, name, nn.LAYERS[name].requirement))
    assert "at=" not in first_sentence
