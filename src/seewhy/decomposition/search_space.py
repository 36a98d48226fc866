"""The candidate rewrites of each layer with their estimated errors, and the models that plans make of them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from math import prod

from torch import Tensor, nn

from seewhy.decomposition import tracing
from seewhy.decomposition.factored import BranchParameters, Factored, wrap_layer
from seewhy.decomposition.geometry import DECOUPLING_ORDERS, Scheme, Split, convolve_patches, find_rank_for_speedup
from seewhy.decomposition.int8 import Int8
from seewhy.decomposition.planner import Candidates, Planner
from seewhy.decomposition.quantization import Quantizer, quantize_in_place
from seewhy.decomposition.regression import run_branches
from seewhy.decomposition.rewriter import Plan, Rewriter
from seewhy.decomposition.statistics import Probe, collect_statistics
from seewhy.decomposition.timing import LayerTimer
from seewhy.decomposition.tracing import TargetLayer
from seewhy.nn.convolution import PackedConv2d

METHODS = ("decouple", "spatial", "channel", "prune", "int8")

_SPEEDUPS = (1.25, 1.5, 1.8, 2.2, 2.8, 3.6, 5, 8)
_KEEP_FRACTIONS = (0.875, 0.75, 0.625, 0.5, 0.375)
_MAX_DECOUPLING_RANK = 6
_MAX_CANDIDATE_ERROR = 3.0
# Rounding errors are independent across positions and tend to cancel. Truncation errors are correlated.
_TRUNCATION_ERROR_FACTOR = 2.0
# A layer with less than this fraction of both the operations and the weights cannot save measurable time.
_MIN_COST_FRACTION = 0.001


class SearchSpace:
    """The plans for a `model` in evaluation mode with its batch norms folded. `model` is not modified.

    An estimated error is the variance of the change in `probe`. Scale `probe` so that about 1 is acceptable.

    Attributes:
        planner: Finds the plan that is fastest on this machine for an error budget.
        skip_reasons: The reason for each layer that no plan changes, by path.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        *,
        probe: Probe,
        methods: Collection[str],
        timer: LayerTimer,
        exclude: Collection[str] = (),
        seed: int = 0,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        reasons = tracing.find_skip_reasons(model, exclude)
        targets = tracing.trace_layers(model, images[:1], tracing.get_rewritable_paths(reasons))
        sizes = {path: prod(target.geometry.weight_shape) for path, target in targets.items()}
        operations = {path: sizes[path] * target.position_count for path, target in targets.items()}
        large_targets = [
            target
            for path, target in targets.items()
            if any(costs[path] / sum(costs.values()) >= _MIN_COST_FRACTION for costs in (sizes, operations))
        ]
        with_moments = bool(set(methods) - {"int8"})
        statistics = collect_statistics(model, images, large_targets, probe=probe, with_moments=with_moments, seed=seed)
        self._rewriter, self._methods = Rewriter(model, images, statistics, seed), methods
        candidates = {}
        for path, target in self._rewriter.targets.items():
            candidates[path] = self._find_candidates(target)
            on_step()
        self.planner = Planner(targets, candidates, timer)
        self.skip_reasons = {
            path: reason or ("it is too small to matter" if path in targets else tracing.NOT_CALLED_ONCE)
            for path, reason in reasons.items()
            if path not in candidates
        }

    def build_model(self, plan: Plan, fine_tune: Callable[[nn.Module], nn.Module]) -> nn.Module:
        """Return the model of `plan`. `fine_tune` runs after splitting and pruning, and before quantization."""
        model = self._rewriter.apply_plan(plan)
        if plan.refitted_paths:
            model = fine_tune(model)
        importance = {path: layer.channel_importance for path, layer in self._rewriter.statistics.items()}
        int8_paths = [path for path, scheme in plan.schemes.items() if scheme.int8]
        quantize_in_place(model, self._rewriter.images, int8_paths, importance)
        return model

    def describe_plan(self, plan: Plan) -> dict[str, str]:
        """Return a description of each layer's change, by path."""
        descriptions = {}
        for path, target in self._rewriter.targets.items():
            terms = [str(plan.schemes[path])] if path in plan.schemes else []
            if path in plan.in_channels:
                terms.insert(0, f"{plan.in_channels[path]} of {target.geometry.in_channels} inputs")
            if terms:
                descriptions[path] = ", ".join(terms)
        return descriptions

    def _find_candidates(self, target: TargetLayer) -> Candidates:
        candidates = Candidates({Scheme(): 0.0}, {target.geometry.in_channels: 0.0})
        if target.path in self._rewriter.factorizers:
            self._add_truncations(target, candidates)
        if "int8" in self._methods and Int8.is_supported(target.geometry):
            layer = self._rewriter.model.get_submodule(target.path)
            statistics = self._rewriter.statistics[target.path]
            quantizer = Quantizer(layer, statistics.ranges, statistics.channel_importance)
            for scheme, error in list(candidates.schemes.items()):
                stages = scheme.split_geometry(target.geometry)[0]
                if all(map(Int8.is_supported, stages)):
                    rounding_error = quantizer.estimated_error * len(stages)
                    candidates.schemes[replace(scheme, int8=True)] = error + rounding_error
        return candidates

    def _add_truncations(self, target: TargetLayer, candidates: Candidates) -> None:
        """Add the low-rank schemes and pruned channel counts whose error is within `_MAX_CANDIDATE_ERROR`."""
        rewriter, path, in_channels = self._rewriter, target.path, target.geometry.in_channels
        patches, row_weights = rewriter.statistics[path].validation_samples
        factorizer = rewriter.factorizers[path]
        expected = convolve_patches(patches, factorizer.weight, factorizer.bias).flatten(1)

        def estimate_error(parameters: BranchParameters, inputs: Tensor) -> float:
            errors = run_branches(parameters, inputs)[0] - expected
            errors = errors - row_weights @ errors  # refitting the bias removes the mean error
            row_errors = (errors @ factorizer.moments.importance * errors).sum(1)
            return _TRUNCATION_ERROR_FACTOR * float(row_weights @ row_errors)

        for schemes in _iter_scheme_families(target, self._methods):
            for scheme in schemes:
                error = estimate_error(factorizer.compute_parameters(scheme), patches)
                if error > _MAX_CANDIDATE_ERROR:
                    break
                candidates.schemes[scheme] = error
        if "prune" in self._methods and target.producer in rewriter.factorizers:
            counts = [fraction * in_channels for fraction in _KEEP_FRACTIONS]
            for count in _align_counts(counts, in_channels):
                inputs = patches[:, factorizer.pruner.select_channels(count)]
                error = estimate_error([[(factorizer.pruner.compute_weight(count), factorizer.bias)]], inputs)
                if error > _MAX_CANDIDATE_ERROR:
                    break
                candidates.in_channels[count] = error


def _iter_scheme_families(target: TargetLayer, methods: Collection[str]) -> Iterator[list[Scheme]]:
    """Yield the schemes of each split, by descending rank."""
    geometry, size = target.geometry, target.input_size

    def list_ranks(split: Split) -> list[int]:
        ranks = [find_rank_for_speedup(geometry, size, split, speedup) for speedup in _SPEEDUPS]
        return _align_counts(ranks, geometry.compute_full_rank(split))

    if "decouple" in methods and geometry.kernel_area > 1:
        for order in DECOUPLING_ORDERS:
            max_rank = min(find_rank_for_speedup(geometry, size, order, 1.1), _MAX_DECOUPLING_RANK)
            yield [Scheme(order, (rank,)) for rank in range(max_rank, 0, -1)]
    spatial = list_ranks("spatial") if "spatial" in methods and min(geometry.kernel_size) > 1 else []
    channel = list_ranks("channel") if "channel" in methods else []
    yield [Scheme("spatial", (rank,)) for rank in spatial]
    yield [Scheme("channel", (rank,)) for rank in channel]
    yield [Scheme("spatial+channel", ranks) for ranks in zip(spatial[2:], channel[1:], strict=False)]


def _align_counts(counts: Iterable[float], limit: int) -> list[int]:
    """Round channel `counts` to multiples of the SIMD width. Return the distinct ones below `limit`, descending."""
    multiple = 16 if limit >= 48 else 4
    aligned = {round(count / multiple) * multiple for count in counts}
    return sorted((count for count in aligned if 0 < count < limit), reverse=True)


def pack_in_place(model: nn.Module, *, channels_last: bool, exclude: Collection[str] = ()) -> None:
    """Make the large float convolutions cache their weights in oneDNN's layout.

    With `channels_last`, feature maps stay in that memory format even if the input is in another.
    """
    for path in tracing.get_rewritable_paths(tracing.find_skip_reasons(model, exclude)):
        if PackedConv2d.is_supported(layer := model.get_submodule(path)):
            wrap_layer(layer)
    for module in model.modules():
        if isinstance(module, Factored):
            module.channels_last = channels_last
