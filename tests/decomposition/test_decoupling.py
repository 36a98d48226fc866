import copy

import pytest
import timm
import torch
from hypothesis import given, strategies as st
from PIL import Image
from skimage import data
from torch import nn
from torch.testing import assert_close

import seewhy
from seewhy.decomposition import Factored, count_operations, decouple, left_alone
from seewhy.decomposition.geometry import DECOUPLING_ORDERS

# The photographs that scikit-image installs, so they need no download.
PHOTOGRAPHS = "astronaut brick camera chelsea clock coffee coins grass gravel hubble_deep_field moon rocket"


def generate_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    st.sampled_from(DECOUPLING_ORDERS),
    generate_pairs(1, 6),
    generate_pairs(1, 4),
    generate_pairs(1, 3),
    generate_pairs(0, 3) | st.sampled_from(["same", "valid"]),
    generate_pairs(1, 2),
    st.booleans(),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
)
def test_full_rank_preserves_output(order, channels, kernel, stride, padding, dilation, bias, mode):
    torch.manual_seed(0)
    stride = 1 if padding == "same" else stride
    conv = nn.Conv2d(*channels, kernel, stride, padding, dilation, bias=bias, padding_mode=mode).double()
    x = torch.randn(2, channels[0], 9, 11).double()
    for decoupled in (decouple(conv, energy=1, order=order), decouple(conv, rank=99, order=order)):
        assert (type(decoupled) is nn.Conv2d) == (kernel == (1, 1))
        assert_close(decoupled(x), conv(x))


@torch.no_grad()
def compute_top1_agreement(model, images, **options):
    decoupled = decouple(model, **options)
    assert any(isinstance(module, Factored) for module in decoupled.modules())
    return float((decoupled(images).argmax(1) == model(images).argmax(1)).float().mean())


@pytest.mark.parametrize("order", DECOUPLING_ORDERS)
def test_default_energy_preserves_top1_of_random_network(order):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16, 50, bias=False)).eval()
    images = torch.randn(200, 16, 9, 9)
    assert compute_top1_agreement(model, images, order=order) >= 0.98
    assert compute_top1_agreement(model, images, order=order, energy=0.95) < 0.95


@pytest.mark.parametrize("order", DECOUPLING_ORDERS)
def test_default_energy_preserves_top1_of_pretrained_resnet18(order):
    model = seewhy.load("resnet18.a1_in1k", device="cpu").module
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOGRAPHS.split()]
    images = torch.stack([transform(photograph) for photograph in photographs])
    assert compute_top1_agreement(model, torch.cat([images, images.flip(3)]), order=order) >= 0.95


@pytest.mark.parametrize(("order", "axis"), [("pointwise-first", 0), ("depthwise-first", 1)])
def test_truncation_error_equals_discarded_singular_values(order, axis):
    torch.manual_seed(0)
    conv = nn.Conv2d(10, 12, 3, bias=False)
    impulses = torch.eye(90).view(90, 10, 3, 3)
    effective_weight = decouple(conv, rank=4, order=order)(impulses).flatten(1).T
    discarded = torch.linalg.svdvals(conv.weight.movedim(axis, 0).flatten(2))[:, 4:]
    assert_close((effective_weight - conv.weight.flatten(1)).square().sum(), discarded.square().sum())


@pytest.mark.parametrize(("energy", "rank"), [(0.5, 1), (0.7, 2), (0.95, 3), (0.995, 4)])
def test_energy_is_averaged_over_nonzero_slices(energy, rank):
    conv = nn.Conv2d(4, 3, 2)
    # The mean cumulative energies are 0.6, 0.85 and 0.99.
    fractions = torch.tensor([[0.7, 0.2, 0.1, 0], [0.5, 0.3, 0.18, 0.02], [0, 0, 0, 0]])
    conv.weight.data = torch.diag_embed(fractions.sqrt() * torch.tensor([[1], [30], [1]])).view(3, 4, 2, 2)
    assert len(decouple(conv, energy=energy).branches) == rank


@pytest.mark.parametrize(
    ("order", "fraction"), [("depthwise-first", 1 / 9 + 1 / 32), ("pointwise-first", 4 / 9 + 1 / 16)]
)
def test_operation_count_matches_paper(order, fraction):
    conv, x = nn.Conv2d(16, 32, 3, stride=2, padding=1), torch.ones(2, 16, 8, 8)
    assert count_operations(conv, x) == 4 * 4 * 16 * 32 * 9
    expected = round(2 * fraction * count_operations(conv, x))
    assert count_operations(decouple(conv, rank=2, order=order), x) == expected


def test_decouple_returns_trainable_copy_with_batch_norm_folded(model, images):
    original_state = copy.deepcopy(model.train().state_dict())
    decoupled = decouple(model, energy=1)
    assert model.training
    assert_close(model.state_dict(), original_state)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in decoupled.modules())
    assert_close(decoupled(images), model.eval()(images))
    decoupled(images).sum().backward()
    assert all(parameter.grad is not None for parameter in decoupled.parameters())


def test_unsupported_layers_are_skipped_and_reported():
    class StandardizedConv(nn.Conv2d):
        pass

    class WeightReader(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4, 3)

        def forward(self, x):
            return nn.functional.conv2d(x, self.conv.weight)

    model = nn.Sequential(
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 4, 3, groups=2),
        StandardizedConv(4, 4, 3),
        nn.ConvTranspose2d(4, 4, 3),
        WeightReader(),
        nn.Conv2d(4, 4, 3),
    )
    decoupled, x = decouple(model, energy=1), torch.randn(1, 4, 12, 12)
    assert left_alone(decoupled) == {
        "0": "its kernel is 1x1",
        "1": "it has groups",
        "2": "it is a StandardizedConv",
        "3": "it is a ConvTranspose2d",
        "4.conv": "the model's code may read its weights",
    }
    assert_close(decoupled(x), model(x))


def test_only_selected_layers_are_rewritten(model):
    decoupled = decouple(model, rank=2, layers=["inner"])
    assert [name for name, layer in decoupled.named_children() if isinstance(layer, Factored)] == ["inner"]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"rank": 0}, "rank"),
        ({"rank": 2.5}, "rank"),
        ({"energy": 95}, "energy.*95"),
        ({"rank": 2, "energy": 0.9}, "rank.*energy"),
        ({"order": "sideways"}, "sideways.*depthwise-first"),
        ({"layers": ["inn"]}, "'inn'"),
    ],
)
def test_invalid_argument_is_named_in_error(model, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        decouple(model, **options)
