"""Statistics of each layer's inputs, outputs and output gradients, from one pass over calibration images."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import Any, Self

import torch
from torch import Tensor, nn

from seewhy.decomposition.tracing import TargetLayer

# Runs a model on images, and returns a random scalar projection of the outputs that must be preserved.
type Probe = Callable[[nn.Module, Tensor], Tensor]

BATCH_SIZE = 4
# A larger covariance matrix can be neither estimated from a few hundred images nor factorized quickly.
MAX_DIMENSION = 3072
_MOMENT_ROWS, _VALIDATION_ROWS = 5120, 640
_MIN_IMAGES, _MAX_IMAGES = 24, 96


@dataclass
class InputRanges:
    """Each input channel's minimum and maximum in each image, and its first two moments in each batch."""

    minima: list[Tensor] = field(default_factory=list)
    maxima: list[Tensor] = field(default_factory=list)
    moments: list[Tensor] = field(default_factory=list)
    position_count: int = 1

    def update(self, inputs: Tensor) -> None:
        """Add a batch of (N, H, W, C) `inputs`."""
        values = inputs.detach().flatten(1, 2).float()
        self.position_count = values.shape[1]
        self.minima.append(values.amin(1).clamp(max=0).cpu())
        self.maxima.append(values.amax(1).clamp(min=0).cpu())
        self.moments.append(torch.stack([values.mean((0, 1)), values.square().mean((0, 1))]).cpu())


@dataclass(frozen=True)
class Moments:
    """Second moments of a layer's inputs, outputs and output gradients, on the CPU."""

    row_count: int  # the number of samples
    within_column: Tensor  # of the inputs under one kernel column, ordered (kh, in)
    between_columns: Tensor  # (kw, kw)
    output_mean: Tensor
    output_covariance: Tensor
    importance: Tensor  # an output error e at every position has the estimated error e @ importance @ e

    def select_channels(self, inputs: Tensor, outputs: Tensor, kernel_height: int) -> Self:
        """Return the moments of the layer that has only the channels with indices `inputs` and `outputs`."""
        offsets = len(self.within_column) // kernel_height * torch.arange(kernel_height)
        taps = (inputs + offsets[:, None]).flatten()
        return replace(
            self,
            within_column=self.within_column[taps][:, taps],
            output_mean=self.output_mean[outputs],
            output_covariance=self.output_covariance[outputs][:, outputs],
            importance=self.importance[outputs][:, outputs],
        )


@dataclass(frozen=True)
class LayerStatistics:
    target: TargetLayer
    ranges: InputRanges
    channel_importance: Tensor  # (out,) mean squared gradients
    position_weights: Tensor  # a probability distribution over the output positions
    moments: Moments | None = None  # None if they were not requested or the layer is too wide
    validation_samples: tuple[Tensor, ...] = ()  # patches and their weights, from images not in `moments`


def regularize_moment(moment: Tensor, row_count: int) -> Tensor:
    """Return `moment` with a ridge that makes it invertible. The ridge grows as `row_count` falls."""
    diagonal = moment.diagonal().abs()
    shrinkage = min(0.05 * len(moment) / row_count, 0.5) + 1e-3
    return moment + torch.diag(shrinkage * diagonal + 1e-5 * diagonal.mean() + 1e-20)


def is_too_wide(target: TargetLayer) -> bool:
    geometry = target.geometry
    return max(geometry.in_channels * geometry.kernel_size[0], geometry.out_channels) > MAX_DIMENSION


def sample_positions(probabilities: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return up to `count` distinct positions, and weights that make the sample represent `probabilities`."""
    count = min(count, len(probabilities))
    positions = torch.multinomial(probabilities, count, generator=generator)
    weights = (probabilities[positions] * count).clamp(min=0 if count == len(probabilities) else 1)
    return positions, weights / weights.mean()


def collect_statistics(
    model: nn.Module,
    images: Tensor,
    targets: Sequence[TargetLayer],
    *,
    probe: Probe | None = None,
    with_moments: bool = True,
    seed: int = 0,
) -> dict[str, LayerStatistics]:
    """Return the statistics of each of `targets`, from as many `images` as the smallest feature map needs.

    With a `probe`, an output error is weighted by its first-order effect on the probe; without, uniformly.
    """
    if not targets:
        return {}
    min_positions = min((count for target in targets if (count := target.position_count) >= 16), default=1)
    image_count = min(max(_MOMENT_ROWS // min_positions, _MIN_IMAGES), _MAX_IMAGES)
    images = images[: image_count if with_moments else _MIN_IMAGES]
    generator = torch.Generator().manual_seed(seed)
    observers = {
        target.path: _Observer(target, len(images), generator, with_moments and not is_too_wide(target))
        for target in targets
    }
    with ExitStack() as hooks, torch.set_grad_enabled(probe is not None):
        for path, observer in observers.items():
            hooks.enter_context(model.get_submodule(path).register_forward_hook(observer, prepend=True))
        for batch in images.split(BATCH_SIZE):
            if probe is None:
                model(batch.clone())
            else:
                batch = batch.detach().requires_grad_()
                torch.autograd.grad(probe(model, batch.clone()), batch, allow_unused=True)
    return {path: observer.get_statistics() for path, observer in observers.items() if observer.batch_count}


@dataclass(eq=False)
class _Observer:
    """A forward hook that accumulates the statistics of one layer."""

    target: TargetLayer
    image_count: int
    generator: torch.Generator
    with_moments: bool
    batch_count: int = 0
    ranges: InputRanges = field(default_factory=InputRanges)
    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(int))
    validation_samples: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def __call__(self, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        x = args[0].detach()
        self.ranges.update(self.target.geometry.to_nhwc(x))
        if output.requires_grad:
            output.register_hook(partial(self._add_batch, x, output.detach()))
            return output.clone()  # an in-place ReLU may follow
        self._add_batch(x, output, None)
        return output

    def _add_batch(self, x: Tensor, output: Tensor, gradient: Tensor | None) -> None:
        geometry = self.target.geometry
        self.batch_count += 1
        output = geometry.to_nhwc(output).flatten(1, 2)
        probabilities = torch.full([output.shape[1]], 1 / output.shape[1])
        if gradient is not None:
            gradient = geometry.to_nhwc(gradient).flatten(1, 2).float()
            squares = gradient.square()
            self.sums["squared_gradients"] += squares.sum((0, 1)).cpu()
            saliency = squares.sum((0, 2)).cpu() + 1e-30  # a class token outweighs a patch token
            probabilities = (probabilities + saliency / saliency.sum()) / 2
        if len(probabilities) == len(self.sums.get("position_weights", probabilities)):
            self.sums["position_weights"] += probabilities
        if not self.with_moments:
            return
        count = ceil(_MOMENT_ROWS / (self.image_count * self.target.input_shape[0]))
        positions, weights = sample_positions(probabilities, count, self.generator)
        patches, weights = geometry.extract_patches(x, positions), weights.repeat(len(x))
        is_validation, period = self.batch_count % 4 == 0, 4 * BATCH_SIZE
        if is_validation or self.image_count < period:
            rows_per_sample = max(period * _VALIDATION_ROWS // max(self.image_count, period) // len(x), 1)
            selected = torch.arange(len(patches)) % len(positions) < rows_per_sample
            self.validation_samples.append((patches[selected], weights[selected]))
        if not is_validation:
            outputs, sqrt_weights = output[:, positions].flatten(0, 1).float().cpu(), weights.sqrt()[:, None]
            self.sums["row_count"] += len(patches)
            self.sums["output_mean"] += weights @ outputs
            self._add_gram("outputs", outputs * sqrt_weights)
            self._add_gram("within_column", patches[..., patches.shape[3] // 2].mT.flatten(1) * sqrt_weights)
            self._add_gram("between_columns", patches[:64].flatten(0, 2))
        if gradient is not None:
            self._add_gram("gradients", gradient[:, positions[: len(positions) // 2 + 1]].flatten(0, 1).cpu())

    def _add_gram(self, name: str, rows: Tensor) -> None:
        if name not in self.sums:
            self.sums[name] = rows.new_zeros(rows.shape[1], rows.shape[1])
        self.sums[name].addmm_(rows.T, rows)

    def get_statistics(self) -> LayerStatistics:
        sums, diagonal = self.sums, torch.ones(self.target.geometry.out_channels)
        if "squared_gradients" in sums:
            diagonal = sums["squared_gradients"] / self.image_count
        diagonal = diagonal + 0.02 * diagonal.mean() + 1e-30  # other images may need a channel unused here
        position_weights = sums["position_weights"] / sums["position_weights"].sum()
        if not self.with_moments:
            return LayerStatistics(self.target, self.ranges, diagonal, position_weights)
        importance = torch.diag(diagonal)
        if "gradients" in sums:  # the correlations come from few samples, so they are shrunk by half
            scale = (diagonal / (sums["gradients"].diagonal() + 1e-30)).sqrt()
            importance = (importance + sums["gradients"] * scale[:, None] * scale) / 2
        row_count, mean = sums["row_count"], sums["output_mean"] / sums["row_count"]
        covariance = sums["outputs"] / row_count - mean[:, None] * mean
        input_moments = sums["within_column"] / row_count, sums["between_columns"]
        moments = Moments(row_count, *input_moments, mean, covariance, importance)
        patches, weights = map(torch.cat, zip(*self.validation_samples, strict=True))
        samples = patches, weights / weights.sum()
        return LayerStatistics(self.target, self.ranges, diagonal, position_weights, moments, samples)
