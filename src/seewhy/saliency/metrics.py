"""Metrics of attribution maps: deletion and insertion (Petsiuk et al. 2018), pointing game (Zhang et al. 2016)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seewhy.errors import NonFiniteError
from seewhy.saliency.arguments import Targets, check_images, check_integer, check_targets
from seewhy.saliency.models import BlackBox, Model, Output, open_black_box


@dataclass(frozen=True)
class Curves:
    """One curve per map, on the CPU. For (N, T, H, W) maps, the leading dimensions are (N, T)."""

    curves: Tensor  # (N, steps + 1) probability of the target, before the first step and after each
    areas: Tensor  # (N,) area under each curve, in [0, 1], with equal weight for all steps
    fractions: Tensor  # (steps + 1,) fraction of the pixels that are changed at each point
    targets: Tensor  # (N,) class of each curve


@dataclass(frozen=True)
class Pointing:
    """The result of the pointing game, on the CPU."""

    accuracy: float  # hit rate; with labels, the mean of the per-class hit rates
    hits: Tensor  # (N,) bool
    points: Tensor  # (N, 2) x and y of each map's peak


def deletion(
    model: Model,
    images: Tensor,
    maps: Tensor,
    targets: Targets = None,
    *,
    step: int | None = None,
    output: Output = "auto",
    batch_size: int | None = None,
) -> Curves:
    """Set pixels to 0 in descending order of saliency, and record the probability. A lower area is better.

    `maps` is (N, H, W), or (N, T, H, W) with `targets` of shape (N, T); only the order of its values matters.
    Each forward pass changes `step` more pixels: by default W, which is the paper's 224 at 224 x 224.
    `seewhy.saliency` describes the other arguments.
    """
    images = check_images(images)
    with open_black_box(model, images, targets, output, batch_size) as black_box:
        return _compute_curves(black_box, images, maps, step, is_insertion=False)


def insertion(
    model: Model,
    images: Tensor,
    maps: Tensor,
    targets: Targets = None,
    *,
    step: int | None = None,
    output: Output = "auto",
    batch_size: int | None = None,
) -> Curves:
    """Like `deletion`, but restore the pixels of a blurred image. A higher area is better."""
    images = check_images(images)
    with open_black_box(model, images, targets, output, batch_size) as black_box:
        return _compute_curves(black_box, images, maps, step, is_insertion=True)


def _check_maps(maps: Tensor) -> Tensor:
    maps = torch.as_tensor(maps).detach()
    if maps.ndim not in (3, 4) or maps.numel() == 0:
        raise ValueError(f"maps has shape {tuple(maps.shape)}; pass (N, H, W) or (N, T, H, W)")
    if not maps.isfinite().all():
        raise NonFiniteError("maps contains NaN or infinity; replace those values, as with nan_to_num")
    return maps if maps.is_floating_point() else maps.float()


def _blur_image(image: Tensor) -> Tensor:
    """Blur (C, H, W) as the authors do: sigma 5, reflected into 11 taps (nearly a box), with zero padding."""
    from scipy import ndimage

    kernel = ndimage.gaussian_filter1d([0.0] * 5 + [1.0] + [0.0] * 5, sigma=5)
    blurred = image.cpu().double().numpy()
    for axis in (1, 2):
        blurred = ndimage.correlate1d(blurred, kernel, axis, mode="constant")
    return torch.from_numpy(blurred).to(image)


def _compute_curves(
    black_box: BlackBox, images: Tensor, maps: Tensor, step: int | None, *, is_insertion: bool
) -> Curves:
    maps, targets, (height, width) = _check_maps(maps), black_box.targets, images.shape[2:]
    if maps.shape != (*targets.shape, height, width):
        raise ValueError(
            f"maps has shape {tuple(maps.shape)}; for these images and targets pass "
            f"{(*targets.shape, height, width)}, one map of the image's size for each target"
        )
    step = check_integer("step", width if step is None else step)
    pixel_counts = torch.arange(0, height * width + step, step).clamp(max=height * width)
    limits = pixel_counts.to(black_box.device).view(-1, 1, 1, 1)

    def compute_curve(start: Tensor, end: Tensor, values: Tensor, target: Tensor) -> Tensor:
        # Reversing an ascending sort, as the authors do, breaks ties from the bottom right.
        ranks = values.argsort(stable=True).flip(0).argsort().view(height, width).to(black_box.device)
        return black_box.predict(lambda rows: torch.where(ranks < limits[rows], end, start), len(limits), target)

    results = []
    for image, image_maps, image_targets in zip(images, maps, targets, strict=True):
        image = image.to(black_box.device)
        start, end = (_blur_image(image), image) if is_insertion else (image, torch.zeros_like(image))
        for values, target in zip(image_maps.reshape(-1, height * width), image_targets.flatten(), strict=True):
            results.append(compute_curve(start, end, values, target))
    curves = torch.stack(results).view(*targets.shape, -1)
    areas = torch.trapezoid(curves) / (len(limits) - 1)
    return Curves(curves.float(), areas.float(), pixel_counts / (height * width), targets)


def pointing_game(
    maps: Tensor, regions: Tensor | Sequence[Any], labels: Targets = None, *, tolerance: float = 15
) -> Pointing:
    """Count a hit for each (H, W) map whose peak is within a Euclidean distance of `tolerance` of its region.

    A region is a boolean (H, W) mask, one box, or (K, 4) boxes. Boxes are x0, y0, x1, y1 in the map's pixels;
    right and bottom are exclusive. With (N,) class indices as `labels`, all classes have equal weight.
    Of several equal peaks, the one nearest to their centroid counts. A constant map is a miss.
    """
    maps = _check_maps(maps).cpu()
    if maps.ndim != 3 or len(regions) != len(maps):
        raise ValueError(
            f"got maps of shape {tuple(maps.shape)} and {len(regions)} region(s); pass (N, H, W) maps and N regions"
        )
    if tolerance < 0:
        raise ValueError(f"tolerance is {tolerance}; pass a distance of 0 or more pixels")
    points = torch.stack([_find_peak(values) for values in maps])
    distances = [_compute_distance(*pair, maps.shape[1:]) for pair in zip(points, regions, strict=True)]
    hits = (torch.tensor(distances) <= tolerance) & (maps.amax((1, 2)) > maps.amin((1, 2)))
    classes = check_targets(labels, len(maps))
    groups = [hits] if classes is None else [hits[classes.flatten() == label] for label in classes.unique()]
    return Pointing(sum(float(group.double().mean()) for group in groups) / len(groups), hits, points)


def _find_peak(values: Tensor) -> Tensor:
    # Occlusion maps have plateaus, where argmax would always select the top left corner.
    maxima = (values == values.max()).nonzero().flip(1)
    return maxima[(maxima - maxima.float().mean(0)).square().sum(1).argmin()]


def _compute_distance(point: Tensor, region: Any, map_size: torch.Size) -> float:
    region = torch.as_tensor(region).cpu()
    if region.dtype == torch.bool and region.shape == map_size:
        offsets = region.nonzero().flip(1) - point
    elif region.dtype != torch.bool and region.ndim in (1, 2) and region.shape[-1] == 4:
        boxes = region.reshape(-1, 4).float()
        if (boxes[:, 2:] <= boxes[:, :2]).any():
            raise ValueError(f"a box in {boxes.tolist()} is empty; pass x0, y0, x1, y1 with x0 < x1, y0 < y1")
        offsets = torch.maximum(boxes[:, :2] - point, point - (boxes[:, 2:] - 1)).clamp(min=0)
    else:
        raise ValueError(
            f"a region has shape {tuple(region.shape)} and dtype {region.dtype}; "
            f"pass a boolean mask of shape {tuple(map_size)}, or boxes of shape (K, 4)"
        )
    if len(offsets) == 0:
        raise ValueError("a region is empty; omit the maps of classes that are not in the image")
    return float(offsets.float().norm(dim=1).min())
