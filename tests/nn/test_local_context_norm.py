import multiprocessing
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from seewhy import nn
from seewhy.nn import local_context_norm


@pytest.fixture(params=["kernels", "tensor_operations"])
def _implementation(request, monkeypatch):
    min_elements = 0 if request.param == "kernels" else float("inf")
    monkeypatch.setattr(local_context_norm, "_MIN_KERNEL_ELEMENTS", min_elements)


each_implementation = pytest.mark.usefixtures("_implementation")


def build_random_lcn(channels, **options):
    layer = nn.LocalContextNorm(channels, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def compute_reference_pixel(layer, x, row, column):
    """Return the (N, C) output at one pixel, computed from the definition."""
    window = x
    for dim, center, size in zip((2, 3), (row, column), layer.window, strict=True):
        size = min(size, x.shape[dim])
        window = window.narrow(dim, min(max(center - size // 2, 0), x.shape[dim] - size), size)
    values = window.reshape(len(x), layer.channels // layer.channels_per_group, -1)
    mean = values.mean(2).repeat_interleave(layer.channels_per_group, 1)
    variance = values.var(2, correction=0).repeat_interleave(layer.channels_per_group, 1)
    return (x[:, :, row, column] - mean) / (variance + layer.eps).sqrt() * layer.weight + layer.bias


@each_implementation
@pytest.mark.parametrize("seed", range(25))
def test_outputs_and_gradients_match_definition(seed):
    randint = random.Random(seed).randint
    group_size, height, width = randint(1, 3), randint(1, 7), randint(1, 8)
    window = randint(1, 7), randint(1, 7)
    layer = build_random_lcn(2 * group_size, channels_per_group=group_size, window=window).double()
    x = torch.randn(2, 2 * group_size, height, width, dtype=torch.float64, requires_grad=True)
    pixels = [compute_reference_pixel(layer, x, row, column) for row in range(height) for column in range(width)]
    outputs, grad = (layer(x), torch.stack(pixels, 2).view_as(x)), torch.randn_like(x)
    assert_close(*outputs)
    gradients = (torch.autograd.grad(output, [x, *layer.parameters()], grad) for output in outputs)
    assert_close(*gradients, atol=1e-5, rtol=1e-5)


@each_implementation
def test_first_and_second_derivatives_match_finite_differences():
    layer = build_random_lcn(4, window=(3, 2)).double()
    x = torch.randn(1, 4, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


@each_implementation
def test_float32_is_accurate_on_large_input_with_large_mean():
    def average_windows(values):
        means = values.mean(1, keepdim=True).unfold(2, 7, 1).mean(-1).unfold(3, 7, 1).mean(-1)
        return F.pad(means, [3] * 4, mode="replicate")

    x = torch.randn(1, 2, 1024, 2048) + 100
    mean, square = average_windows(x.double()), average_windows(x.double().square())
    expected = (x - mean) / (square - mean.square() + 1e-5).sqrt()
    assert (nn.LocalContextNorm(2, window=7)(x) - expected).abs().max() < 1e-3


@each_implementation
def test_constant_regions_and_half_precision_stay_finite():
    layer, x = nn.LocalContextNorm(2, window=3), torch.full((1, 2, 20, 30), 1000.1)
    assert layer(x).abs().max() < 0.05
    x[..., 15:] = -3000.3
    assert layer(x).isfinite().all()
    x = (torch.randn(1, 2, 20, 30) * 300).half()
    assert_close(layer(x), layer(x.float()).half())


@each_implementation
def test_layout_and_inplace_activation_do_not_change_results():
    layer, x = build_random_lcn(4, window=3), torch.randn(2, 4, 6, 7, requires_grad=True)
    expected = layer(x).relu()
    for output in (layer(x.to(memory_format=torch.channels_last)).relu_(), layer(x).relu_()):
        assert_close(output, expected)
        assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (output, expected)))
    assert layer(x[:0]).shape == (0, 4, 6, 7)


def test_window_that_covers_input_equals_group_norm():
    x = torch.randn(2, 6, 5, 9)
    assert_close(nn.LocalContextNorm(6, channels_per_group=3)(x), F.group_norm(x, 2))


def test_large_input_supports_function_transforms():
    layer, x = build_random_lcn(4, window=5), torch.randn(1, 4, 70, 70, requires_grad=True)
    expected = torch.autograd.grad(layer(x).square().sum(), x)[0]
    assert_close(torch.func.grad(lambda x: layer(x).square().sum())(x), expected, atol=1e-3, rtol=1e-3)


def test_thread_count_and_concurrent_callers_do_not_change_results(monkeypatch, map_concurrently):
    layer, inputs = (build_random_lcn(6, window=9), [torch.randn(3, 6, 150, 160).requires_grad_() for _ in range(3)])

    def compute_output_and_gradients(x):
        output = layer(x)
        return output, torch.autograd.grad(output, [x, layer.weight], x.detach())

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = list(map(compute_output_and_gradients, inputs))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_close(map_concurrently(compute_output_and_gradients, inputs, layer), expected, atol=0, rtol=0)


@pytest.fixture
def run_two_shards(monkeypatch):
    """Return a function that runs `callback(shard_index)` as a kernel. It fails unless the shards overlap in time."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(local_context_norm, "_MIN_SHARD_ELEMENTS", 1)

    def run_shards(callback):
        barrier = threading.Barrier(2, timeout=30)

        def run_kernel(_size, _window, _eps, shard):
            barrier.wait()
            callback(shard.item())

        local_context_norm._run_kernel(run_kernel, (1, 1), 1e-5, torch.arange(2).view(2, 1, 1, 1, 1))

    return run_shards


@pytest.mark.parametrize("failing_index", [0, 1])
def test_exception_in_any_shard_propagates(failing_index, run_two_shards):
    with pytest.raises(ZeroDivisionError):
        run_two_shards(lambda index: 1 / (index - failing_index))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_shards_run_in_parallel_after_fork(run_two_shards):
    run_two_shards(int)
    child = multiprocessing.get_context("fork").Process(target=run_two_shards, args=(int,), daemon=True)
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0
