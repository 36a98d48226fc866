"""Time and memory, compared with a forward pass, other libraries and the paper's RISE. All in float32."""

import copy
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam
from measuring import measure_median_times
from saliency_inputs import SIZE, load_imagenet_samples, load_model, print_table
from torch import Tensor, nn
from torchcam.methods import GradCAM

from seewhy import saliency


def make_grad_cam_jobs(model: nn.Module, images: Tensor) -> dict[str, Callable[[], object]]:
    forward, targets = torch.no_grad()(model), [0] * len(images)
    jobs = {
        "forward": lambda: forward(images),
        "forward, channels-last": lambda: forward(images.contiguous(memory_format=torch.channels_last)),
        "grad_cam": lambda: saliency.grad_cam(model, images),
        "cam": lambda: saliency.cam(model, images),
    }
    if hasattr(model, "layer4"):  # the other libraries need a layer name, and cannot read tokens
        hooked = copy.deepcopy(model)  # torchcam leaves its hooks in place
        captum, torchcam = LayerGradCam(model, model.layer4), GradCAM(hooked, "layer4")
        jobs["captum"] = lambda: captum.attribute(images, targets, relu_attributions=True)
        jobs["torchcam"] = lambda: torchcam(targets, hooked(images))
    return jobs


def time_grad_cam(data_directory: Path, models: list[str]) -> None:
    for name in models:
        model = load_model(name, **({"img_size": SIZE, "num_classes": 20} if "dinov2" in name else {}))
        images = torch.cat([sample.image for sample in load_imagenet_samples(data_directory, model, 8)])
        for batch, repeats in ((images[:1], 21), (images, 7)):
            seconds = measure_median_times(make_grad_cam_jobs(model, batch), repeats)
            row = {job: f"{value / seconds['forward']:.2f}x" for job, value in seconds.items()}
            print_table(f"{name}, batch of {len(batch)}", [row | {"forward": f"{seconds['forward'] * 1000:.1f} ms"}])


@torch.no_grad()
def run_eager_rise(model: nn.Module, image: Tensor, num_masks: int) -> Tensor:
    """The paper's method in plain PyTorch, at the batch size that suits it best on a CPU."""
    cell_size, total = SIZE // 7, torch.zeros(SIZE, SIZE)
    for _ in range(num_masks // 8):
        upsampled = F.interpolate((torch.rand(8, 1, 7, 7) < 0.5).float(), 8 * cell_size, mode="bilinear")
        offsets = torch.randint(cell_size, (8, 2)).tolist()
        masks = torch.stack(
            [mask[:, y : y + SIZE, x : x + SIZE] for mask, (y, x) in zip(upsampled, offsets, strict=True)]
        )
        total += (model(image * masks).softmax(1)[:, 0, None, None] * masks[:, 0]).sum(0)
    return total / (num_masks * 0.5)


def time_rise(data_directory: Path, models: list[str], plain_masks: int) -> None:
    for name in models:
        model = load_model(name)
        image = load_imagenet_samples(data_directory, model, 1)[0].image
        run_eager_rise(model, image, 16)
        jobs = {
            "plain eager, 8000": lambda model=model, image=image: run_eager_rise(model, image, plain_masks),
            "rise, 1000": lambda model=model, image=image: saliency.rise(model, image),
            "rise, 500": lambda model=model, image=image: saliency.rise(model, image, num_masks=500),
            "occlusion": lambda model=model, image=image: saliency.occlusion(model, image),
        }
        seconds = measure_median_times(jobs, 1)
        baseline = seconds["plain eager, 8000"] = seconds["plain eager, 8000"] * 8000 / plain_masks
        print_table(name, [{job: f"{value:.1f} s ({baseline / value:.1f}x)" for job, value in seconds.items()}])


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_memory() -> None:
    """Use a model that needs no memory of its own, so that all growth of the peak is RISE's."""
    image = torch.randn(1, 3, SIZE, SIZE)
    initial_peak, row = get_peak_megabytes(), {}
    for num_masks in (1000, 8000, 100_000):
        saliency.rise(lambda batch: batch[:, 0, ::50, ::50].flatten(1), image, num_masks=num_masks)
        row[f"{num_masks} masks"] = f"{get_peak_megabytes() - initial_peak:.0f} MB"
    print_table("Peak memory above the model", [row])
