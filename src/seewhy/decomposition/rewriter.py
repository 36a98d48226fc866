"""Applying a plan: splitting and pruning a model's layers, and refitting each in execution order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, prod
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Generator, Tensor, nn

from seewhy.decomposition.factored import BranchParameters, Factored, copy_with_shared_weights, wrap_layer
from seewhy.decomposition.factorization import Factorizer
from seewhy.decomposition.geometry import Scheme, convolve_patches, get_parameters
from seewhy.decomposition.regression import MAX_REGRESSORS, refit_last_stages
from seewhy.decomposition.statistics import BATCH_SIZE, LayerStatistics, sample_positions

_ROWS_PER_REGRESSOR, _MIN_ROWS, _MAX_ROWS = 10, 4096, 8192
# A refit uses at least _MIN_IMAGES images, unless their feature maps would exceed _MAX_ELEMENTS.
_MIN_IMAGES, _MAX_ELEMENTS = 32, 2**25

# Takes a layer's path and a batch index, and returns that layer's input.
type InputReader = Callable[[str, int], Tensor]


@dataclass(frozen=True)
class Plan:
    """The changes to a model, by layer path. Other layers stay unchanged."""

    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    in_channels: Mapping[str, int] = field(default_factory=dict)  # of each pruned layer

    @property
    def refitted_paths(self) -> set[str]:
        return {path for path, scheme in self.schemes.items() if scheme.ranks} | set(self.in_channels)


class Rewriter:
    """Makes split and pruned copies of `model`, which is in evaluation mode with its batch norms folded."""

    def __init__(self, model: nn.Module, images: Tensor, statistics: dict[str, LayerStatistics], seed: int = 0) -> None:
        self.model, self.images, self.statistics, self._seed = model, images, statistics, seed
        self.targets = {path: layer.target for path, layer in statistics.items()}
        self.factorizers = {
            path: Factorizer(*get_parameters(model.get_submodule(path)), layer.moments)
            for path, layer in statistics.items()
            if layer.moments
        }

    @torch.no_grad()
    def apply_plan(self, plan: Plan) -> nn.Module:
        """Return a copy that is split and pruned but not quantized. It shares the unchanged weights."""
        model = copy_with_shared_weights(self.model)
        pruned_outputs = {
            self.targets[path].producer: self.factorizers[path].pruner.select_channels(count)
            for path, count in plan.in_channels.items()
        }
        paths = [path for path in self.targets if path in plan.refitted_paths or path in pruned_outputs]
        for path in paths:
            wrap_layer(model.get_submodule(path))
        batches, generator = self.images.split(BATCH_SIZE), Generator().manual_seed(self._seed)
        with run_layerwise(self.model, paths, batches) as old, run_layerwise(model, paths, batches) as new:
            for path in paths:
                target, scheme = self.targets[path], plan.schemes.get(path, Scheme())
                outputs = pruned_outputs.get(path, torch.arange(target.geometry.out_channels))
                in_channels = plan.in_channels.get(path, target.geometry.in_channels)
                geometry = replace(target.geometry, in_channels=in_channels, out_channels=len(outputs))
                parameters = self.factorizers[path].prune_layer(in_channels, outputs).compute_parameters(scheme)
                if path in plan.refitted_paths:
                    rows = self._sample_rows(path, parameters, outputs, [old, new], generator)
                    parameters = refit_last_stages(parameters, *rows, feeds_relu=target.feeds_relu)
                layer: Any = model.get_submodule(path)
                factored = Factored.from_parameters(scheme.split_geometry(geometry), parameters)
                layer.branches = factored.to(next(layer.parameters())).eval().branches
        return model

    def _sample_rows(
        self, path: str, parameters: BranchParameters, outputs: Tensor, readers: list[InputReader], generator: Generator
    ) -> Iterator[Tensor]:
        """Return patches of the layer's new input, its original outputs there, and the weight of each row."""
        target, last_weight = self.targets[path], parameters[0][-1][0]
        if (regressor_count := len(parameters) * last_weight[0].numel()) > MAX_REGRESSORS:
            regressor_count = len(last_weight)
        row_count = min(max(_ROWS_PER_REGRESSOR * regressor_count, _MIN_ROWS), _MAX_ROWS)
        min_images = max(min(_MIN_IMAGES, _MAX_ELEMENTS // prod(target.input_shape)), 2 * BATCH_SIZE)
        image_count = min(max(row_count // target.position_count, min_images), len(self.images))
        rows_per_sample = ceil(row_count / (image_count * target.input_shape[0]))
        weight, bias = self.factorizers[path].weight[outputs], self.factorizers[path].bias[outputs]
        geometry, probabilities, samples = target.geometry, self.statistics[path].position_weights, []
        for batch_index in range(ceil(image_count / BATCH_SIZE)):
            old_input, new_input = (read_input(path, batch_index) for read_input in readers)
            if len(probabilities) != (position_count := geometry.count_positions(new_input)):
                probabilities = torch.full([position_count], 1 / position_count)
            positions, weights = sample_positions(probabilities, rows_per_sample, generator)
            expected = convolve_patches(geometry.extract_patches(old_input, positions), weight, bias)
            patches = geometry.extract_patches(new_input, positions)
            samples.append((patches, expected.flatten(1), weights.repeat(len(new_input))))
        return map(torch.cat, zip(*samples, strict=True))


@contextmanager
def run_layerwise(model: nn.Module, paths: Iterable[str], batches: Sequence[Tensor]) -> Iterator[InputReader]:
    """Yield a function that returns the input of one of `paths` for one batch. Call it in execution order.

    Each batch's forward pass is a coroutine that is suspended before the requested layer, which may be modified
    meanwhile. No layer runs twice on an image, and a pass starts only on demand, so the large feature maps of the
    early layers are in memory for few images.
    """
    passes = [greenlet(lambda batch=batch: model(batch.clone())) for batch in batches]
    requested_path = None

    def read_input(path: str, batch_index: int) -> Tensor:
        nonlocal requested_path
        requested_path = path
        x: Tensor = passes[batch_index].switch()
        if passes[batch_index].dead:
            raise ValueError(f"the layer {path!r} does not run on every image; exclude it from layers")
        return x

    def suspend_pass(path: str, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if path == requested_path and (caller := getcurrent().parent) is not None:
            caller.switch(args[0])

    with ExitStack() as stack:
        for path in paths:
            layer = model.get_submodule(path)
            stack.enter_context(layer.register_forward_pre_hook(partial(suspend_pass, path)))
        for forward_pass in passes:
            stack.callback(forward_pass.throw)
        yield read_input
