"""Validation of the arguments that all methods have in common."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from seewhy import defaults

type Targets = int | Sequence[int] | Sequence[Sequence[int]] | Tensor | np.ndarray | None


def check_integer(name: str, value: int, *, minimum: int = 1) -> int:
    """Return `value` if it is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} is {value!r}; pass an integer of at least {minimum}")
    return value


def check_images(images: Tensor) -> Tensor:
    """Return floating-point (N, C, H, W) `images` as a detached tensor."""
    if not isinstance(images, Tensor | np.ndarray):
        raise TypeError(f"images is a {type(images).__name__}; pass a tensor of shape (N, C, H, W)")
    images = torch.as_tensor(images).detach()
    if images.ndim != 4 or images.numel() == 0:
        raise ValueError(
            f"images has shape {tuple(images.shape)}; pass at least one image as (N, C, H, W), "
            "or images[None] for a single image"
        )
    if not images.is_floating_point():
        raise TypeError(f"images has dtype {images.dtype}; pass floats, normalized as the model expects")
    return images


def check_targets(targets: Targets, num_images: int) -> Tensor | None:
    """Return `targets` as (N,) or (N, T) class indices on the CPU, or None if they are None."""
    if targets is None:
        return None
    try:
        indices = torch.as_tensor(targets).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"targets is {targets!r}; pass the same number of class indices per image") from error
    if indices.ndim == 0:
        indices = indices.repeat(num_images)
    if indices.ndim > 2 or len(indices) != num_images or indices.numel() == 0:
        raise ValueError(
            f"targets has shape {tuple(indices.shape)} for {num_images} image(s); pass one int, "
            f"shape ({num_images},) for one class per image, or ({num_images}, T) for T classes per image"
        )
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise TypeError(f"targets has dtype {indices.dtype}; pass integer class indices")
    return indices.long()


def resolve_targets(targets: Tensor | None, scores: Tensor) -> Tensor:
    """Return `targets` if they are valid indices into (N, K) `scores`, or the top classes for None."""
    if targets is None:
        return scores.argmax(1).cpu()
    num_classes = scores.shape[1]
    invalid = targets[(targets < 0) | (targets >= num_classes)].tolist()
    if invalid and num_classes == 1:
        raise ValueError(
            f"target {invalid[0]} does not exist: the model has one output, whose index is 0. "
            "To distinguish two classes, return torch.cat([-logit, logit], dim=1) / 2 from the model"
        )
    if invalid:
        raise ValueError(f"target {invalid[0]} does not exist; pass a class from 0 to {num_classes - 1}")
    return targets


def resolve_batch_size(batch_size: int | None, images: Tensor) -> int:
    """Return `batch_size` if it is valid, or the default for the size and device of `images` for None."""
    if batch_size is None:
        return defaults.choose_batch_size(images.device.type, images.shape[2:].numel(), cpu_batch_size=8)
    return check_integer("batch_size", batch_size)
