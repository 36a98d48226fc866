"""Post-training quantization: choosing the scales and integer weights of `Int8` layers from their inputs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import product
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seewhy.decomposition.factored import Factored, wrap_layer
from seewhy.decomposition.geometry import Geometry, get_parameters
from seewhy.decomposition.int8 import MAX_INPUT, Int8
from seewhy.decomposition.onednn import MAX_WEIGHT
from seewhy.decomposition.statistics import BATCH_SIZE, MAX_DIMENSION, InputRanges, regularize_moment

# SmoothQuant's migration strength: 1 gives each channel its own step size, which favors the inputs, and 0 gives
# all channels the same, which favors the weights.
_ALPHAS = (1.0, 0.75, 0.5, 0.25, 0.0)
_HEADROOMS = (1.0, 1.25, 1.6)
# A sum below 2**20 times a scale with a 4-bit mantissa is exact, whether or not a kernel fuses it with the bias.
_SCALE_RESOLUTION = 2**4
# Weight errors relative to input errors. GPTQ removes most of them, but the rest recur at every position.
_WEIGHT_ERROR_FACTOR = 0.3
_CALIBRATION_IMAGES, _GPTQ_ROWS, _GPTQ_BLOCK_SIZE = 64, 2048, 32


@torch.no_grad()
def quantize_in_place(
    model: nn.Module, images: Tensor, paths: Iterable[str], importance: Mapping[str, Tensor] | None = None
) -> None:
    """Turn the layers at `paths`, or their stages, into `Int8`. `importance` weights an unsplit layer's outputs."""
    stages: dict[nn.Module, tuple[Any, int, Tensor | None]] = {}
    for path in paths:
        layer: Any = model.get_submodule(path)
        channel_importance = None
        if not isinstance(layer, Factored):
            wrap_layer(layer)
            channel_importance = (importance or {}).get(path)
        for branch in layer.branches:
            for index, stage in enumerate(branch):
                if Int8.is_supported(Geometry.from_layer(stage)):
                    stages[stage] = branch, index, channel_importance
    images, generator = images[:_CALIBRATION_IMAGES], torch.Generator().manual_seed(0)
    ranges, patches = {stage: InputRanges() for stage in stages}, defaultdict(list)

    def record_input(stage: nn.Module, args: tuple[Tensor, ...]) -> None:
        geometry, x = Geometry.from_layer(stage), args[0]
        ranges[stage].update(geometry.to_nhwc(x))
        positions = torch.randperm(geometry.count_positions(x), generator=generator)
        patches[stage].append(geometry.extract_patches(x, positions[: ceil(_GPTQ_ROWS / len(images))]))

    with ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(stage.register_forward_pre_hook(record_input))
        for batch in images.split(BATCH_SIZE) if stages else ():
            model(batch.clone())
    for stage, (branch, index, channel_importance) in stages.items():
        quantizer = Quantizer(stage, ranges[stage], channel_importance)
        branch[index] = quantizer.build_layer(torch.cat(patches[stage])).to(images.device).eval()


class Quantizer:
    """Balances the rounding error between a layer's inputs and its weights, as SmoothQuant does.

    Attributes:
        estimated_error: The expected squared error at one position, with the outputs weighted by `importance`.
    """

    def __init__(self, layer: nn.Module, ranges: InputRanges, importance: Tensor | None = None) -> None:
        self._geometry, self._position_count = Geometry.from_layer(layer), ranges.position_count
        self._weight, self._bias = get_parameters(layer)
        self._minima, self._maxima = torch.cat(ranges.minima), torch.cat(ranges.maxima)
        self._signed = bool(self._minima.any())
        self._mean, mean_square = torch.stack(ranges.moments).mean(0)
        self._variance = (mean_square - self._mean.square()).clamp(min=0)
        self._importance = torch.ones(len(self._weight)) if importance is None else importance
        self._max_weights = torch.linalg.vector_norm(self._weight, torch.inf, (2, 3))
        self._sensitivity = self._importance @ torch.linalg.vector_norm(self._weight, 2, (2, 3)).square()
        errors = {options: self._estimate_error(*options) for options in product(_ALPHAS, _HEADROOMS)}
        self._best_options = min(errors, key=errors.__getitem__)
        self.estimated_error = errors[self._best_options]

    def build_layer(self, patches: Tensor) -> Int8:
        """Return the quantized layer. The (N, in, kh, kw) input `patches` guide the rounding of its weights."""
        step, zero_point = self._compute_input_scales(len(self._minima), *self._best_options)
        mantissa, exponent = torch.frexp(self._compute_weight_steps(step).clamp(min=1e-30))
        scale = torch.ldexp((mantissa * _SCALE_RESOLUTION).ceil() / _SCALE_RESOLUTION, exponent)
        weight = self._weight * (step / scale[:, None])[:, :, None, None]
        if self._geometry.fan_in <= 3 * MAX_DIMENSION and self._geometry.in_channels <= MAX_DIMENSION:
            scaled = ((patches - self._mean[:, None, None]) / step[:, None, None]).flatten(2)
            samples = scaled[:, :, scaled.shape[2] // 2], scaled[:512].flatten(0, 1)  # of channels; of taps
            channels, taps = (regularize_moment(rows.T @ rows, len(rows) // 4 + 1) for rows in samples)
            weight = round_with_gptq(weight, channels, taps, MAX_WEIGHT)
        layer = Int8(self._geometry, signed=self._signed)
        layer.weight.copy_(weight.round_())
        layer.gain, layer.zero, layer.scale = 1 / step, zero_point, scale
        # Bias correction: the mean input gives the original output, however the weights were rounded.
        expected = self._weight.sum((2, 3)).double() @ self._mean.double() + self._bias
        actual = scale * (weight.sum((2, 3)).double() @ (self._mean / step + zero_point).double())
        layer.bias = (expected - actual).float()
        return layer

    def _compute_input_scales(self, row_count: int, alpha: float, headroom: float) -> tuple[Tensor, Tensor]:
        """Return each channel's step size and zero point, from the first `row_count` observed ranges."""
        minimum = self._minima[:row_count].amin(0)
        observed = self._maxima[:row_count].amax(0) - minimum
        # A channel that has been zero so far may be active on other images.
        widths = torch.where(observed > 0, observed, observed[observed > 0].median().nan_to_num(1.0))
        widths = headroom * widths.max() * (widths / widths.max()).clamp(min=1e-6) ** alpha
        step = widths / MAX_INPUT
        zero_point = (((widths - observed) / 2 - minimum) / step).round()
        return step, zero_point if self._signed else torch.zeros_like(step)

    def _compute_weight_steps(self, input_step: Tensor) -> Tensor:
        return (self._max_weights * input_step).amax(1) / MAX_WEIGHT

    def _estimate_error(self, alpha: float, headroom: float) -> float:
        """Calibrate on three quarters of the images, and measure the clipping on the rest."""
        train_count = max(3 * len(self._minima) // 4, 1)
        step, zero_point = self._compute_input_scales(train_count, alpha, headroom)
        lower, upper = -zero_point * step, (MAX_INPUT - zero_point) * step
        excess = torch.maximum(self._maxima - upper, lower - self._minima).relu()
        clipping = excess.square().sum(0) / (max(len(self._minima) - train_count, 1) * self._position_count)
        input_error = self._sensitivity @ (step.square() / 12 + clipping)
        gain = _WEIGHT_ERROR_FACTOR * self._geometry.kernel_area * (self._variance / step.square()).sum()
        return float(input_error + gain * (self._importance @ self._compute_weight_steps(step).square()) / 12)


def round_with_gptq(weight: Tensor, channel_moment: Tensor, tap_moment: Tensor, limit: int) -> Tensor:
    """Round the (out, in, kh, kw) `weight` to integers within ±`limit` by GPTQ (Frantar et al. 2022).

    The weights that are not yet rounded compensate for each rounding error. The input covariance is approximated by
    the Kronecker product of `channel_moment` and `tap_moment`.
    """
    order = channel_moment.diagonal().argsort(descending=True)  # nothing compensates for the last channels
    feedback = _compute_feedback(channel_moment[order][:, order])
    channel_feedback, tap_feedback = feedback.numpy(), _compute_feedback(tap_moment).numpy()
    result = weight[:, order].flatten(2).permute(1, 2, 0).contiguous()  # (in, taps, out)
    for start in range(0, len(result), _GPTQ_BLOCK_SIZE):
        stop = min(start + _GPTQ_BLOCK_SIZE, len(result))
        block = result[start:stop].numpy()
        errors = np.empty_like(block)
        for index, taps in enumerate(block):
            channel = start + index
            taps -= np.einsum("c,cto->to", channel_feedback[start:channel, channel], errors[:index])
            errors[index] = taps
            for tap in range(len(taps)):
                rounded = taps[tap].round().clip(-limit, limit)
                taps[tap + 1 :] -= tap_feedback[tap, tap + 1 :, None] * (taps[tap] - rounded)
                taps[tap] = rounded
            errors[index] -= taps
        block_errors = torch.from_numpy(errors).flatten(1)
        result[stop:].flatten(1).addmm_(feedback[start:stop, stop:].T, block_errors, alpha=-1)
    return result[order.argsort()].permute(2, 0, 1).reshape(weight.shape)


def _compute_feedback(covariance: Tensor) -> Tensor:
    """Return the matrix whose row i, times the rounding error of value i, is subtracted from the later values."""
    upper_factor = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
    inverse = torch.linalg.solve_triangular(upper_factor, torch.eye(len(covariance)), upper=True)
    return inverse / inverse.diagonal()[:, None]
