import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vgg import VGG
from torch import nn


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@torch.no_grad()
def _randomize_weights(model):
    """Randomize the norms and the all-zero parameters, whose initial values would mask bugs."""
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.1)
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.7, 1.4)
            if module.weight is not None:
                module.weight.uniform_(0.4, 0.9)
    return model


@pytest.fixture
def randomize_weights():
    return _randomize_weights


def _build_timm_vgg():
    model = VGG([8, "M", 8, "M", 16, 16, "M", 16, 16, "M", 16, 16, "M"], num_classes=5, mlp_ratio=0.001)
    model.pretrained_cfg = {"input_size": (3, 64, 64)}
    return model


def _build_torchvision_vgg():
    config = [8, "M", 8, "M", 16, "M", 16, "M", 16, "M"]
    features = torchvision.models.vgg.make_layers(config, batch_norm=True)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))


_NARROW = {"channels": (8, 16, 24, 32), "num_classes": 5}
_MODELS = {
    "timm_resnet": lambda **options: ResNet(BasicBlock, (1, 1, 2, 2), **_NARROW, **options),
    "timm_bottleneck": lambda **options: ResNet(Bottleneck, (1, 1, 2, 3), **_NARROW, **options),
    "torchvision_resnet": lambda: torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck, [1, 1, 1, 1], num_classes=5, width_per_group=4
    ),
    "timm_vgg": _build_timm_vgg,
    "torchvision_vgg": _build_torchvision_vgg,
    "densenet": lambda: torchvision.models.DenseNet(4, (2, 2, 2, 2), 8, num_classes=5),
}


def _build_model(name, **options):
    """Return a model with randomized weights in evaluation mode. `name` is a key of `_MODELS` or a timm name."""
    model = _MODELS[name](**options) if name in _MODELS else timm.create_model(name, **options)
    return _randomize_weights(model).eval()


@pytest.fixture
def build_model():
    return _build_model


def _map_concurrently(function, inputs, barrier_module):
    """Call `function` on one thread per input. All threads wait for each other before and after `barrier_module`."""
    barrier = threading.Barrier(len(inputs), timeout=60)

    def wait_for_threads(*_args):
        barrier.wait()

    with (
        barrier_module.register_forward_pre_hook(wait_for_threads),
        barrier_module.register_forward_hook(wait_for_threads),
        ThreadPoolExecutor(len(inputs)) as pool,
    ):
        return list(pool.map(function, inputs))


@pytest.fixture
def map_concurrently():
    return _map_concurrently
