"""Knowledge distillation: briefly training a rewritten model to reproduce the original's outputs."""

from collections.abc import Callable, Sequence
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.decomposition.factored import Factored
from seewhy.nn.checks import check_integer
from seewhy.nn.copying import copy_model

_BATCH_SIZE = 8
_WARMUP_STEPS = 8


@torch.inference_mode(False)
def distill(
    student: nn.Module,
    teacher: nn.Module,
    images: Tensor,
    *,
    epochs: int = 3,
    lr: float = 3e-4,
    get_outputs: Callable[[nn.Module, Tensor], Sequence[Tensor]] = lambda model, images: [model(images)],
    seed: int = 0,
    on_step: Callable[[], None] = lambda: None,
) -> nn.Module:
    """Return a copy of `student` whose rewritten float layers are trained to match `teacher`, without labels.

    Both models stay in evaluation mode. `images` are randomly translated and flipped. An eighth of them is used for
    validation; if the validation loss does not fall, the copy is returned untrained.

    Args:
        lr: Adam's learning rate, relative to each parameter's mean magnitude. Use ten times the default for a model
            that was not refitted.
        get_outputs: Runs a model on images and returns the tensors to match. The last feature map is a far
            stronger training signal than the logits.
    """
    check_integer("epochs", epochs)
    trained, teacher = copy_model(student).eval(), copy_model(teacher).eval().requires_grad_(False)
    layers = nn.ModuleList(module for module in trained.modules() if isinstance(module, Factored))
    if not (weights := list(layers.parameters())) or len(images) < 2:
        return trained
    requires_grad = {parameter: parameter.requires_grad for parameter in trained.parameters()}
    trained.requires_grad_(False)
    layers.requires_grad_(True)
    groups = [{"params": [weight], "lr": lr * float(weight.detach().abs().mean())} for weight in weights]
    validation_images, train_images = images.tensor_split([max(len(images) // 8, 1)])
    step_count = epochs * ceil(len(train_images) / _BATCH_SIZE)
    optimizer = torch.optim.Adam(groups, eps=1e-12, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1) * (1 - step / step_count)
    )
    generator = torch.Generator().manual_seed(seed)

    def compute_loss(batch: Tensor) -> Tensor:
        pairs = zip(get_outputs(trained, batch.clone()), get_outputs(teacher, batch.clone()), strict=True)
        losses = [F.mse_loss(output, target) / (target.var() + 1e-20) for output, target in pairs]
        return torch.stack(losses).sum()

    @torch.no_grad()
    def compute_validation_loss() -> float:
        return float(sum(map(compute_loss, validation_images.split(_BATCH_SIZE))))

    initial_loss = compute_validation_loss()
    with torch.enable_grad():
        for _ in range(epochs):
            for indices in torch.randperm(len(train_images), generator=generator).split(_BATCH_SIZE):
                compute_loss(_augment_batch(train_images[indices], generator)).backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                on_step()
    for parameter, flag in requires_grad.items():
        parameter.requires_grad_(flag)
    return trained if compute_validation_loss() < initial_loss else copy_model(student).eval()


def _augment_batch(images: Tensor, generator: torch.Generator) -> Tensor:
    """Roll `images` by up to an eighth of their size, and flip half of the batches. The teacher gets the same."""
    if images.ndim != 4:
        return images
    dy, dx, flip = (2 * torch.rand(3, generator=generator) - 1).tolist()
    rolled = images.roll((int(dy * images.shape[2] / 8), int(dx * images.shape[3] / 8)), (2, 3))
    return torch.empty_like(images).copy_(rolled.flip(3) if flip > 0 else rolled)  # keeps the memory format
