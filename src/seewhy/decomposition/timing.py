"""Measuring the operation count and the latency of a model or a layer on this machine."""

from collections.abc import Callable, Sequence
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from seewhy.decomposition.factored import Factored
from seewhy.decomposition.geometry import Geometry, Scheme
from seewhy.decomposition.int8 import Int8
from seewhy.decomposition.tracing import TargetLayer
from seewhy.utils.modules import eval_mode

_MIN_REPEATS, _MAX_REPEATS = 3, 30
_SECONDS_PER_LAYER = 0.004


def measure_min_times(calls: Sequence[Callable], device: torch.device, seconds: float) -> list[float]:
    """Return each call's minimum time within about `seconds`. Calls are interleaved, so load affects all alike."""

    def read_clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return perf_counter()

    def time_call(call: Callable) -> float:
        start = read_clock()
        call()
        return read_clock() - start

    for call in calls:  # warm-up
        call()
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_REPEATS or (sum(map(sum, rounds)) < seconds and len(rounds) < _MAX_REPEATS):
        rounds.append([time_call(call) for call in calls])
    return [min(times) for times in zip(*rounds, strict=True)]


def count_operations(model: nn.Module, images: Tensor) -> int:
    """Return the multiply-adds of convolutions, linear layers and attention for one of `images`."""
    counter = FlopCounterMode(display=False)
    with eval_mode(model), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        model(images.clone())
    return counter.get_total_flops() // (2 * len(images))


class LayerTimer:
    """Times layers with the device and dtype of `example`. Each distinct configuration is timed once."""

    def __init__(self, example: Tensor, batch_size: int, *, channels_last: bool) -> None:
        self._example, self._batch_size, self._channels_last = example, batch_size, channels_last
        self._cache: dict[tuple, float] = {}

    def measure_seconds(self, target: TargetLayer, geometry: Geometry, scheme: Scheme) -> float:
        """Return the time per image of `target`, pruned to `geometry` and rewritten by `scheme`."""

        def build_stage(index: int, stage: Geometry) -> nn.Module:
            if scheme.int8:
                return Int8(stage, signed=index > 0 or stage.is_linear)
            return stage.build_layer(bias=torch.zeros(stage.out_channels))

        key = target.input_shape[0], target.input_size, target.channels_last, geometry, scheme
        if key not in self._cache:
            shape = [self._batch_size * target.input_shape[0], *target.input_shape[1:]]
            shape[-1 if geometry.is_linear else 1] = geometry.in_channels
            x = self._example.new_ones(shape)
            if not geometry.is_linear and (target.channels_last or self._channels_last):
                x = x.contiguous(memory_format=torch.channels_last)
            branches = scheme.split_geometry(geometry)
            layer = Factored([build_stage(*item) for item in enumerate(branch)] for branch in branches).to(x)
            with torch.no_grad():
                self._cache[key] = measure_min_times([lambda: layer(x)], x.device, _SECONDS_PER_LAYER)[0]
        return self._cache[key] / self._batch_size
