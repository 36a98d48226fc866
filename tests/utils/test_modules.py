import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from seewhy.utils.modules import eval_mode, has_hooks, thread_local_hook


class ModeRecorder(nn.Module):
    """Records each mode that `train` sets, however briefly it lasts."""

    def __init__(self):
        super().__init__()
        self.modes = []

    def train(self, mode=True):
        self.modes.append(mode)
        return super().train(mode)


def get_modes(model):
    return [module.training for module in model.modules()]


def create_mixed_model():
    return nn.Sequential(nn.Dropout(), nn.Sequential(nn.BatchNorm2d(1), nn.Dropout()).eval(), nn.Dropout())


def test_eval_mode_restores_each_mode_after_exception():
    model = create_mixed_model()
    model[1][1].train()
    expected, modes_within = get_modes(model), []

    def fail_within_block():
        with eval_mode(model):
            modes_within.extend(get_modes(model))
            raise KeyError

    with pytest.raises(KeyError):
        fail_within_block()
    assert modes_within == [False] * len(expected)
    assert get_modes(model) == expected


@pytest.mark.parametrize("exit_order", list(itertools.permutations(range(3))))
def test_last_overlapping_block_restores_modes(exit_order):
    model = create_mixed_model()
    expected, models = get_modes(model), [model, model[0], model]
    blocks = [eval_mode(target) for target in models]
    for block in blocks:
        block.__enter__()
    for index in exit_order:
        assert not any(get_modes(models[index]))
        blocks[index].__exit__(None, None, None)
    assert get_modes(model) == expected


@pytest.mark.parametrize("is_training", [False, True])
def test_exit_of_parent_block_never_switches_running_submodule(is_training):
    child = ModeRecorder()
    parent_block = eval_mode(nn.Sequential(child.train(is_training)))
    parent_block.__enter__()
    child.modes.clear()
    with eval_mode(child):
        parent_block.__exit__(None, None, None)
        assert True not in child.modes
    assert child.training == is_training


def test_eval_mode_calls_overridden_train():
    with eval_mode(model := ModeRecorder()):
        pass
    assert model.modes == [False, True]


def test_thread_local_hook_applies_only_to_its_thread():
    layer, one = nn.Identity(), torch.ones(())

    def call_with_hook():
        with thread_local_hook(layer, lambda _module, _inputs, output: output * 3):
            return layer(one)

    with thread_local_hook(layer, lambda _module, _inputs, output: output * 2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(layer, one).result() == 1
        assert pool.submit(call_with_hook).result() == 3
        assert layer(one) == 2
    assert layer(one) == 1


@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copy_made_during_block_is_unaffected_by_hook(copy_module):
    layer = nn.Identity()
    with thread_local_hook(layer, lambda _module, _inputs, output: output * 2):
        copied = copy_module(layer)
    assert copied(torch.ones(())) == 1


def test_has_hooks_ignores_thread_local_hooks():
    layer = nn.Linear(1, 1)
    with thread_local_hook(layer, print):
        assert not has_hooks(layer)
    for register_hook in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register_hook(print):
            assert has_hooks(layer)
    assert not has_hooks(layer)
