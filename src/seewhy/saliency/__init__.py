"""Attribution maps for any classifier, and metrics of their faithfulness.

Every method is called as `method(model, images, targets=None)` and returns float32 maps of shape (N, H, W),
or (N, T, H, W) for `targets` of shape (N, T). Threads may share a model. The common arguments are:

    model: A module that returns class scores. All but `cam` and `grad_cam` accept any callable.
    images: Normalized (N, C, H, W) images.
    targets: An int, class indices of shape (N,) or (N, T), or None for each image's top class.
    batch_size: The number of images in one call of the model.
    output: Whether the model returns "logits" or "probabilities". `cam` and `grad_cam` do not need it.
"""

from collections.abc import Callable

from torch import Tensor

from seewhy.saliency.class_maps import cam, grad_cam
from seewhy.saliency.metrics import Curves, Pointing, deletion, insertion, pointing_game
from seewhy.saliency.random_masking import RiseResult, rise, rise_with_noise
from seewhy.saliency.scaling import normalize
from seewhy.saliency.sliding_window import occlusion

METHODS: dict[str, Callable[..., Tensor]] = {"cam": cam, "grad-cam": grad_cam, "occlusion": occlusion, "rise": rise}

__all__ = [
    "METHODS",
    "Curves",
    "Pointing",
    "RiseResult",
    "cam",
    "deletion",
    "grad_cam",
    "insertion",
    "normalize",
    "occlusion",
    "pointing_game",
    "rise",
    "rise_with_noise",
]
