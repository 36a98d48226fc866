"""Occlusion: mask one window of the image at a time (Zeiler and Fergus 2014)."""

import math
from functools import partial

import torch
from torch import Tensor

from seewhy.saliency.arguments import Targets, check_images, check_integer
from seewhy.saliency.models import Model, Output, open_black_box


def occlusion(
    model: Model,
    images: Tensor,
    targets: Targets = None,
    *,
    window: int | tuple[int, int] | None = None,
    stride: int | tuple[int, int] | None = None,
    output: Output = "auto",
    batch_size: int | None = None,
) -> Tensor:
    """Return, for each pixel, the mean drop in probability over the windows that occlude it.

    Values are in [-1, 1], and negative where occlusion raises the probability. Occluded pixels are set to 0,
    the mean color of a normalized image. `seewhy.saliency` describes the common arguments.

    Args:
        window: The size, or the height and width, in pixels. By default 2/7 of the image: 64 of 224.
        stride: The step between windows. By default a quarter of `window`, which takes 121 forward passes.
    """
    images = check_images(images)
    rows, columns = map(_make_windows, images.shape[2:], _to_pair("window", window), _to_pair("stride", stride))
    with open_black_box(model, images, targets, output, batch_size) as black_box:
        row_masks = rows.to(black_box.device).bool().repeat_interleave(len(columns), dim=0)[:, None, :, None]
        column_masks = columns.to(black_box.device).bool().repeat(len(rows), 1)[:, None, None, :]

        def occlude_image(image: Tensor, indices: slice) -> Tensor:
            return torch.where(row_masks[indices] & column_masks[indices], 0, image)

        maps = images.new_empty(*black_box.targets.shape, *images.shape[2:], dtype=torch.float32)
        for index, (image, classes) in enumerate(zip(images, black_box.targets, strict=True)):
            occluded = black_box.predict(partial(occlude_image, image.to(black_box.device)), len(row_masks), classes)
            drops = black_box.unperturbed_probabilities[index, classes] - occluded
            drops = drops.T.reshape(-1, len(rows), len(columns))
            maps[index] = ((rows / rows.sum(0)).T @ drops @ (columns / columns.sum(0))).view_as(maps[index])
    return maps


def _to_pair(name: str, value: int | tuple[int, int] | None) -> tuple[int | None, int | None]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass one number, or a height and a width")
    return value


def _make_windows(length: int, window: int | None, stride: int | None) -> Tensor:
    """Return (num_windows, length), 1 where a window covers a pixel. The last window may cross the border."""
    window = check_integer("window", max(round(length * 2 / 7), 1) if window is None else window)
    stride = check_integer("stride", math.ceil(window / 4) if stride is None else stride)
    if window > length:
        raise ValueError(f"window is {window} on an axis of {length} pixels; pass at most {length}")
    if stride > window:
        raise ValueError(f"stride is {stride}, so some pixels would never be occluded; pass at most {window}")
    offsets = torch.arange(length) - torch.arange(0, length - window + stride, stride)[:, None]
    return ((offsets >= 0) & (offsets < window)).double()
