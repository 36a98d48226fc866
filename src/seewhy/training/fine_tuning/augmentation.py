"""Random affine and photometric augmentation. Hue is never changed, because it may determine the class."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class _Limits:
    log_scale: float
    log_stretch: float  # of each axis separately
    shift: float  # as a fraction of half the image size, beyond the margin that scaling leaves
    rotation: float  # radians
    photometric: float  # the change of contrast and of brightness


_LIMITS = {"light": _Limits(0.25, 0.1, 0.05, 0, 0), "strong": _Limits(0.45, 0.15, 0.15, 0.26, 0.3)}
_PARAMETER_COUNT = 10
# Resampling blurs, and a shift may cut off a defect, so this fraction of the images is not resampled.
_IDENTITY_PROBABILITY = 0.3


def sample_augmentation(image_count: int, rng: np.random.Generator) -> Tensor:
    """Return a row of parameters from -1 to 1 for each image, so that each process can take its own rows."""
    return torch.from_numpy(rng.uniform(-1, 1, (image_count, _PARAMETER_COUNT)).astype(np.float32))


def augment_images(images: Tensor, parameters: Tensor, strength: str, hflip: float) -> Tensor:
    """Return normalized (N, C, H, W) `images` transformed by `parameters`, and mirrored with probability `hflip`."""
    columns = parameters.to(images.device).T
    scale, stretch_x, stretch_y, shift_x, shift_y, rotation, contrast, brightness, flip, skip = columns
    if hflip:
        images = torch.where(_to_mask(flip, hflip), images.flip(3), images)
    if (limits := _LIMITS.get(strength)) is None:
        return images
    width, height = ((limits.log_scale * scale + limits.log_stretch * axis).exp() for axis in (stretch_x, stretch_y))
    x, y = (((1 - size).abs() + limits.shift) * shift for size, shift in ((width, shift_x), (height, shift_y)))
    cos, sin = (limits.rotation * rotation).cos(), (limits.rotation * rotation).sin()
    matrices = torch.stack([width * cos, -height * sin, x, width * sin, height * cos, y], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    # Reflection padding would add a mirrored object. Clamping replicates the border, which MPS has no mode for.
    bound = 1 - 1 / grid.new_tensor([images.shape[3], images.shape[2]])
    augmented = F.grid_sample(images, grid.clamp(-bound, bound), align_corners=False)
    if limits.photometric:
        gain, offset = (limits.photometric * values[:, None, None, None] for values in (contrast, brightness))
        augmented = augmented * (1 + gain) + offset
    return torch.where(_to_mask(skip, _IDENTITY_PROBABILITY), images, augmented)


def _to_mask(samples: Tensor, probability: float) -> Tensor:
    return (samples < 2 * probability - 1)[:, None, None, None]
