import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from seewhy.deploy.onnx.decompositions import DECOMPOSITIONS, aten

input_sizes = st.tuples(st.integers(6, 11), st.integers(6, 11))
small_pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


class DecompositionMode(TorchDispatchMode):
    decomposed_backward = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.decomposed_backward |= operator in DECOMPOSITIONS and "backward" in str(operator)
        result = DECOMPOSITIONS.get(operator, operator)(*args, **kwargs or {})
        return operator(*args, **kwargs or {}) if result is NotImplemented else result


def assert_same_gradient(layer, size):
    torch.manual_seed(0)
    x = torch.randn(2, 4, *size, requires_grad=True)
    output = layer(x)
    output_gradient = torch.randn_like(output)
    expected = torch.autograd.grad(output, x, output_gradient, retain_graph=True)
    with DecompositionMode() as mode:
        assert_close(layer(x), output)
        assert_close(torch.autograd.grad(output, x, output_gradient), expected, atol=1e-4, rtol=1e-4)
    assert mode.decomposed_backward


@given(input_sizes, small_pairs, small_pairs, st.integers(0, 2), st.integers(1, 2), st.sampled_from([1, 2, 4]))
def test_convolution_gradients_match_autograd(size, kernel, stride, padding, dilation, groups):
    weight = torch.linspace(-1, 1, 16 // groups * kernel[0] * kernel[1]).reshape(4, -1, *kernel)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    assert_same_gradient(lambda x: F.conv2d(x, weight, **options), size)
    assert_same_gradient(lambda x: F.conv_transpose2d(x, weight, **options), size)


@given(input_sizes, st.integers(2, 4), small_pairs, st.integers(0, 1), st.booleans(), st.booleans())
def test_pooling_gradients_match_autograd(size, kernel, stride, padding, ceil_mode, count_include_pad):
    assert_same_gradient(lambda x: F.avg_pool2d(x, kernel, stride, padding, ceil_mode, count_include_pad), size)
    assert_same_gradient(lambda x: F.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil_mode), size)
    assert_same_gradient(lambda x: F.adaptive_avg_pool2d(x, (kernel, 7)), size)
    assert_same_gradient(lambda x: F.adaptive_max_pool2d(x, (kernel, 7)), size)


@given(
    input_sizes, input_sizes, st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]), st.integers(1, 3)
)
def test_upsample_pad_and_unfold_gradients_match_autograd(size, output_size, mode, step):
    assert_same_gradient(lambda x: F.interpolate(x, output_size, mode=mode), size)
    assert_same_gradient(lambda x: F.pad(x, (0, 1, 2, step), mode="replicate"), size)
    assert_same_gradient(lambda x: x.unfold(-2, 3, step), size)


@pytest.mark.parametrize("operator", [aten.expm1.default, aten.log1p.default])
def test_small_values_keep_relative_precision(operator):
    x = torch.cat([torch.logspace(-30, 1.5, 400), -torch.logspace(-30, 0, 400)])
    assert_close(DECOMPOSITIONS[operator](x), operator(x), rtol=2e-5, atol=0)


def test_searchsorted_decomposition_handles_ties():
    sequence, values = torch.tensor([0.0, 1, 1, 3]), torch.tensor([-1, 0, 1, 2, 3, torch.inf])
    assert_close(DECOMPOSITIONS[aten.searchsorted.Tensor](sequence, values), torch.searchsorted(sequence, values))
