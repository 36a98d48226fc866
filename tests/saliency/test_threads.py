"""Concurrent calls on one model. Events in the model's `forward` make each interleaving deterministic."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from timm.models import VisionTransformer
from torch import nn

from seewhy import saliency

TIMEOUT = 60
thread_state = threading.local()


class PausableModel(nn.Module):
    """Calls the current thread's `on_forward` callback, if it has one, before each forward pass."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        getattr(thread_state, "on_forward", lambda: None)()
        return self.model(images)


@pytest.fixture(params=["cnn", "vit"])
def model(request, cnn):
    """The ViT also exercises `hold_norms` and the skipping of patch tokens."""
    vit = VisionTransformer((20, 28), 4, num_classes=5, embed_dim=8, depth=2, num_heads=2, drop_rate=0.5)
    return PausableModel(cnn if request.param == "cnn" else vit).eval()


@torch.no_grad()
def compute_logits(model, images):
    return model(images)


def compute_weight_gradients(model, images):
    gradients = torch.autograd.grad(model(images).square().sum(), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def compute_input_gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images).square().sum(), images)[0]


OPERATIONS = {
    "cam": saliency.cam,
    "grad_cam": saliency.grad_cam,
    "rise": partial(saliency.rise, num_masks=4),
    "occlusion": partial(saliency.occlusion, window=14, stride=14),
    "deletion": lambda model, images: saliency.deletion(model, images, images[:, 0], step=280).curves,
    "insertion": lambda model, images: saliency.insertion(model, images, images[:, 0], step=280).curves,
    "forward": compute_logits,
    "weight_gradients": compute_weight_gradients,
    "input_gradient": compute_input_gradient,
}


def get_state(model):
    return (
        [(item.training, len(item._forward_hooks), len(item._forward_pre_hooks)) for item in model.modules()],
        [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()],
        {name: value.tolist() for name, value in model.state_dict().items()},
    )


def run_with_callback(on_forward, operation, *args):
    thread_state.on_forward = on_forward
    return operation(*args)


@contextmanager
def pause_operation(operation, *args):
    """Start `operation` on a thread, and pause it in its first forward pass. Yield a function that finishes it."""
    paused, resumed = threading.Event(), threading.Event()

    def wait_for_resume():
        paused.set()
        assert resumed.wait(TIMEOUT)

    def finish_operation():
        resumed.set()
        return future.result(TIMEOUT)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_with_callback, wait_for_resume, operation, *args)
        try:
            assert paused.wait(TIMEOUT)
            yield finish_operation
        finally:
            resumed.set()


@pytest.mark.parametrize("inner", OPERATIONS)
@pytest.mark.parametrize("outer", ["cam", "grad_cam", "rise"])
def test_operation_inside_every_pass_of_another_gives_serial_results(outer, inner, model, images):
    """The model is new, so the passes of `cam` and `grad_cam` include the layer search."""
    outer_images, inner_images = images[:2], images[2:]
    expected_outer = OPERATIONS[outer](copy.deepcopy(model), outer_images)
    expected_inner = OPERATIONS[inner](copy.deepcopy(model), inner_images)
    state, inner_results = get_state(model), []
    with ThreadPoolExecutor(2) as executor:

        def run_inner():
            inner_results.append(executor.submit(OPERATIONS[inner], model, inner_images).result(TIMEOUT))

        future = executor.submit(run_with_callback, run_inner, OPERATIONS[outer], model, outer_images)
        assert torch.equal(future.result(TIMEOUT), expected_outer)
    assert len(inner_results) >= 2
    assert all(torch.equal(result, expected_inner) for result in inner_results)
    assert get_state(model) == state


@pytest.mark.parametrize("second", ["cam", "grad_cam", "occlusion"])
@pytest.mark.parametrize("first", ["cam", "deletion"])
def test_first_call_may_finish_before_second_on_model_in_training_mode(first, second, model, images):
    operations = [(OPERATIONS[first], model, images[:2]), (OPERATIONS[second], model, images[2:])]
    expected = [operation(*args) for operation, *args in operations]
    state = get_state(model.train())
    with pause_operation(*operations[0]) as finish_first, pause_operation(*operations[1]) as finish_second:
        assert torch.equal(finish_first(), expected[0])
        assert torch.equal(finish_second(), expected[1])
    assert get_state(model) == state


def test_all_operations_at_once_give_serial_results(model, images):
    expected = [operation(copy.deepcopy(model), images) for operation in OPERATIONS.values()]
    state, barrier = get_state(model), threading.Barrier(len(OPERATIONS))

    def repeat_operation(operation):
        barrier.wait(TIMEOUT)
        return [operation(model, images) for _ in range(3)]

    with ThreadPoolExecutor(len(OPERATIONS)) as executor:
        results = list(executor.map(repeat_operation, OPERATIONS.values()))
    for name, repeats, expected_result in zip(OPERATIONS, results, expected, strict=True):
        assert all(torch.equal(result, expected_result) for result in repeats), name
    assert get_state(model) == state
