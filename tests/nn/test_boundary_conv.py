import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from seewhy import nn


def unpack_filters(layer):
    """Return the full weight and bias of each (row case, column case), from the stored differences."""
    height, width = layer.kernel_size
    axes = zip(layer.padding, layer.dilation, layer.kernel_size, strict=True)
    overhangs = [min(-(-padding // dilation), size - 1) for padding, dilation, size in axes]
    all_cases = list(product(*(range(-overhang, overhang + 1) for overhang in overhangs)))
    edges, corners = ([case for case in all_cases if case.count(0) == zeros] for zeros in (1, 0))
    filters = {(0, 0): (layer.weight, layer.bias)}
    for cases, stored in zip((edges, corners), layer.borders, strict=False):
        weights = stored.weight.unflatten(0, (len(cases), layer.groups))
        weights = weights.unflatten(2, (-1, layer.weight.shape[1]))
        for (u, v), weight, bias in zip(cases, weights, stored.bias.view(len(cases), -1), strict=True):
            rows, columns = height - abs(u), width - abs(v)
            valid_taps = weight[:, : rows * columns].permute(0, 3, 2, 1)
            valid_taps = valid_taps.reshape(*layer.weight.shape[:2], rows, columns)
            difference = F.pad(valid_taps, (max(-v, 0), max(v, 0), max(-u, 0), max(u, 0)))
            filters[u, v] = layer.weight + difference, layer.bias + bias
    return filters


def compute_reference(layer, x):
    """Run a full convolution for every case, and select each pixel from the output of its case."""
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    outputs = {case: F.conv2d(x, *parameters, *geometry) for case, parameters in unpack_filters(layer).items()}

    def get_case(axis, index):
        start = index * layer.stride[axis] - layer.padding[axis]
        taps = [start + tap * layer.dilation[axis] for tap in range(layer.kernel_size[axis])]
        return sum(tap >= x.shape[2 + axis] for tap in taps) - sum(tap < 0 for tap in taps)

    expected = torch.zeros_like(outputs[0, 0])
    for row, column in product(*map(range, expected.shape[2:])):
        expected[:, :, row, column] = outputs[get_case(0, row), get_case(1, column)][:, :, row, column]
    return expected


def sample_geometry(seed):
    """Return random convolution options and a random input size."""
    rng = random.Random(seed)
    choices = {"kernel_size": (1, 3, 3, 5), "stride": (1, 1, 2, 3), "dilation": (1, 1, 2)}
    options = {name: tuple(rng.choices(values, k=2)) for name, values in choices.items()}
    return options | {"groups": rng.choice((1, 2, 4))}, (rng.choice((1, 2, 3, 8)), rng.choice((1, 2, 7, 8)))


@pytest.mark.parametrize("seed", range(40))
def test_outputs_and_gradients_match_per_case_convolutions(seed, randomize_weights):
    options, size = sample_geometry(seed)
    layer = randomize_weights(nn.BoundaryConv2d(4, 8, **options)).double()
    x = torch.randn(2, 4, *size, dtype=torch.float64, requires_grad=True)
    outputs, inputs = (layer(x), compute_reference(layer, x)), [x, *layer.parameters()]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True) for y in outputs))


def test_3x3_kernel_has_nine_cases_with_49_valid_taps():
    layer = nn.BoundaryConv2d(1, 1)
    assert sum(parameter.numel() for parameter in layer.parameters()) == 49 + 9
    with torch.no_grad():
        layer.bias.zero_()
        layer.borders[0].bias.copy_(torch.tensor([1.0, 2, 3, 4]))
        layer.borders[1].bias.copy_(torch.tensor([5.0, 6, 7, 8]))
    assert layer(torch.zeros(1, 1, 3, 4))[0, 0].tolist() == [[5, 1, 1, 6], [2, 0, 0, 3], [7, 4, 4, 8]]


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": "same", "dilation": 2},
        {"kernel_size": 7, "padding": 3, "stride": 2, "bias": False},
        {"kernel_size": 4, "padding": 1, "stride": 2, "groups": 2},
        {"kernel_size": 3, "padding": 4},
        {"kernel_size": 3, "padding": "valid"},
    ],
)
def test_from_conv_preserves_output(options):
    conv, x = torch.nn.Conv2d(4, 6, **options), torch.randn(2, 4, 9, 12)
    layer = nn.BoundaryConv2d.from_conv(conv)
    assert torch.equal(layer(x), conv(x))
    assert layer.weight.data_ptr() != conv.weight.data_ptr()
    assert layer(x[:0]).shape == conv(x[:0]).shape


def test_from_conv_rejects_reflection_padding():
    with pytest.raises(ValueError, match="padding_mode=reflect"):
        nn.BoundaryConv2d.from_conv(torch.nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"))


def test_layer_trains_after_call_in_inference_mode():
    layer, x = nn.BoundaryConv2d(2, 2), torch.randn(1, 2, 13, 17)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert all(parameter.grad.all() for parameter in layer.parameters())
