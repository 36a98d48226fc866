from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from seewhy import nn
from seewhy.nn import torch_internals
from seewhy.nn.torch_internals import is_eager_cpu_call, is_tracing


@pytest.fixture(autouse=True)
def _uncached_self_tests():
    self_tests = torch_internals.is_packing_supported, torch_internals._find_hook_table_names
    for self_test in self_tests:
        self_test.cache_clear()
    yield
    for self_test in self_tests:
        self_test.cache_clear()


def test_dispatch_mode_is_detected_on_its_own_thread_only():
    assert not is_tracing()
    with ThreadPoolExecutor(1) as pool, FlopCounterMode(display=False):
        assert is_tracing()
        assert not pool.submit(is_tracing).result()


def test_function_transform_is_detected():
    assert torch.func.vmap(lambda x: x * is_tracing())(torch.ones(2)).all()


def test_missing_mode_query_disables_custom_kernels(monkeypatch):
    x = torch.ones(1)
    assert is_eager_cpu_call(x)
    monkeypatch.delattr(torch._C, "_len_torch_dispatch_stack")
    assert not is_eager_cpu_call(x)


def test_packing_self_test_passes_without_consuming_random_numbers():
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        assert torch_internals.is_packing_supported() == torch.backends.mkldnn.is_available()
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("operator", [lambda x, *_: x.missing_attribute, lambda *_: torch.zeros(())])
def test_broken_packing_operator_falls_back_to_conv2d(operator, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", operator, raising=False)
    conv, x = torch.nn.Conv2d(64, 64, 3), torch.randn(1, 64, 5, 5)
    assert_close(nn.for_inference(conv)(x), conv(x))
    assert not torch_internals.is_packing_supported()


def test_unknown_hook_storage_raises(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "register_forward_hook", lambda *_, **__: None)
    with pytest.raises(RuntimeError, match="forward hooks"):
        torch_internals.get_hook_tables(torch.nn.Identity())
