"""The search behind `compress`: first the input size, then the layers."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seewhy.decomposition import distill, fold_batch_norms
from seewhy.decomposition.factored import copy_with_shared_weights
from seewhy.decomposition.search_space import SearchSpace, pack_in_place
from seewhy.decomposition.timing import LayerTimer, measure_min_times
from seewhy.defaults import LATENCY_BATCH_SIZES
from seewhy.deploy.compression.validation import Comparison, Validator, compute_outputs
from seewhy.models.backbone import is_timm
from seewhy.models.classifier import Classifier
from seewhy.nn.copying import copy_model
from seewhy.nn.dataflow import Dataflow
from seewhy.utils.progress import track_progress

MIN_SPEEDUP = 1.04
# Values of `Comparison.budget_used`: the limit for a smaller input, a plan's target, and what ends the search.
# A smaller input loses detail irreversibly, and costs more accuracy than the original's confidence suggests.
_RESIZE_BUDGET, _TARGET_BUDGET, _SUFFICIENT_BUDGET = 0.5, 0.85, 0.7
_ATTEMPTS, _MAX_ATTEMPTS = 3, 6  # the second applies while no plan is acceptable
_INPUT_SCALES, _MIN_INPUT_SIZE = (0.9, 0.8, 0.7, 0.6, 0.5), 32

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A model within the allowed drop."""

    classifier: Classifier
    comparison: Comparison
    changes: dict[str, str] = field(default_factory=dict)
    is_distilled: bool = False


class Search:
    """Finds faster versions of the validator's original, which share its unchanged weights."""

    def __init__(self, validator: Validator, *, methods: Collection[str], epochs: int, seed: int) -> None:
        self._validator, self._methods, self._epochs, self._seed = validator, set(methods), epochs, seed
        folded = fold_batch_norms(validator.original.module, share_weights=True)
        self._base = validator.original.with_module(folded)  # unpacked, at the smallest accepted input size
        self._channels_last = not Dataflow(folded).depends_on_layout
        self.skip_reasons: dict[str, str] = {}

    def find_candidates(self) -> list[Candidate]:
        """Return the acceptable models, from the lossless one to the most compressed."""
        candidates = [Candidate(self._pack_module(self._base), self._validator.baseline)]
        if self._validator.max_drop == 0:
            return candidates
        if "size" in self._methods and (resized := self._reduce_input_size()):
            candidates.append(resized)
        if self._methods - {"size"} and (rewritten := self._rewrite_layers(candidates[-1].comparison.budget_used)):
            candidates.append(rewritten)
        return candidates

    def _reduce_input_size(self) -> Candidate | None:
        best = None
        for resized in _iter_resized(self._base):
            packed, (height, width) = self._pack_module(resized), resized.preprocessing.size
            comparison = self._validator.compare_model(packed, budget=_RESIZE_BUDGET)
            is_accepted = comparison.is_acceptable and comparison.budget_used <= _RESIZE_BUDGET
            _log_attempt(f"an input of {width} x {height}", comparison, is_accepted)
            if is_accepted:
                self._base, best = resized, Candidate(packed, comparison)
            if not is_accepted or comparison.budget_used > 0.75 * _RESIZE_BUDGET:  # the next would exceed it
                break
        return best

    def _pack_module(self, base: Classifier, module: nn.Module | None = None) -> Classifier:
        module = copy_with_shared_weights(base.module) if module is None else module
        pack_in_place(module, channels_last=self._channels_last, exclude=base.backbone.output_layers.names)
        return base.with_module(module)

    def _rewrite_layers(self, budget_used: float) -> Candidate | None:
        """Try plans, and rescale the planner's error budget by the measured error of each."""
        base, samples, options = self._base, self._validator.samples, self._validator.options
        images = torch.cat([*map(base.normalize, samples.load_pixels(base, samples.fitting_rows, options))])
        # Between one image and a full batch, so that a plan suits both.
        batch_size = options.batch_size or max(options.get_batch_size(base.device.type, base.preprocessing) // 2, 1)
        probe = self._validator.create_probe(base, self._seed)
        with base.inference_mode(), track_progress("Analyzing the layers", None, options.progress) as advance:
            space = SearchSpace(
                base.module,
                images,
                probe=probe,
                methods=self._methods - {"size"},
                timer=LayerTimer(images, batch_size, channels_last=self._channels_last),
                exclude=base.backbone.output_layers.names,
                seed=self._seed,
                on_step=advance,
            )
        self.skip_reasons = space.skip_reasons
        best, max_error, rejected_error, best_seconds = None, _TARGET_BUDGET - budget_used, math.inf, math.inf
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            with base.inference_mode(), track_progress("Refitting the layers", None, options.progress) as advance:
                estimate = space.planner.find_plan(max_error)
                changes = space.describe_plan(estimate.plan)
                if not changes or estimate.seconds * MIN_SPEEDUP > best_seconds:
                    break
                module = space.build_model(estimate.plan, partial(self._distill_module, images, advance))
            packed = self._pack_module(base, module)
            comparison = self._validator.compare_model(packed)
            _log_attempt(f"a plan for {len(changes)} layers", comparison, comparison.is_acceptable)
            logger.debug("Estimate: %s", estimate)
            ratio = (_TARGET_BUDGET - budget_used) / max(comparison.budget_used - budget_used, 1e-6)
            if comparison.is_acceptable:
                is_distilled = bool(self._epochs and estimate.plan.refitted_paths)
                best, best_seconds = Candidate(packed, comparison, changes, is_distilled), estimate.seconds
                upper_bound = math.sqrt(max_error * rejected_error)
                max_error = min(max(max_error, estimate.error * min(ratio, 4)), upper_bound)
            else:
                rejected_error, max_error = estimate.error, estimate.error * min(max(0.9 * ratio, 0.1), 0.7)
            if best and (best.comparison.budget_used >= _SUFFICIENT_BUDGET or attempt >= _ATTEMPTS):
                break
        return best

    def _distill_module(self, images: Tensor, on_step: Callable[[], None], module: nn.Module) -> nn.Module:
        if not self._epochs:
            return module
        student, teacher = self._base.with_module(module).network, self._base.network
        train_student = partial(distill, epochs=self._epochs, get_outputs=compute_outputs, seed=self._seed)
        return train_student(student, teacher, images, on_step=on_step).get_submodule("backbone.module")


def _iter_resized(classifier: Classifier) -> Iterator[Classifier]:
    """Yield `classifier` at the sizes down to half that it accepts, in multiples of its patch size or stride."""
    size = classifier.preprocessing.size
    stride = 32 if min(size) >= 192 else 16 if min(size) >= 96 else 8
    patch_size = getattr(getattr(classifier.module, "patch_embed", None), "patch_size", None)
    rows, columns = patch_size if isinstance(patch_size, tuple) and min(patch_size) >= 8 else (stride, stride)
    sizes = {(round(s * size[0] / rows) * rows, round(s * size[1] / columns) * columns) for s in _INPUT_SCALES}
    for new_size in sorted(sizes, reverse=True):
        if not all(max(old / 2, _MIN_INPUT_SIZE) <= new < old for new, old in zip(new_size, size, strict=True)):
            continue
        module: Any = classifier.module
        try:
            if is_timm(module) and hasattr(module, "set_input_size"):
                module = copy_model(module)
                module.set_input_size(img_size=new_size)
            resized = classifier.with_module(module, new_size)
        except (AssertionError, RuntimeError, ValueError):  # the module's own code rejects the size
            continue
        if resized.backbone.output_layers.names == classifier.backbone.output_layers.names:
            yield resized


def _log_attempt(description: str, comparison: Comparison, is_accepted: bool) -> None:
    percentages = (100 * value for value in (comparison.expected_drop, comparison.drop, comparison.drift))
    message = "Tried %s: expected drop %.2f points, counted %.2f, drift %.1f%%: %s."
    logger.info(message, description, *percentages, "accepted" if is_accepted else "rejected")


def measure_latencies(classifiers: Sequence[Classifier], seconds: float = 1.0) -> list[dict[int, float]]:
    """Return each model's seconds for a batch, by batch size. The models run interleaved, as in `predict`."""

    def run_network(classifier: Classifier, images: Tensor) -> None:
        with classifier.inference_mode():
            classifier.network(images)

    generator, columns = torch.Generator().manual_seed(0), []
    for batch_size in LATENCY_BATCH_SIZES:
        calls = []
        for classifier in classifiers:
            pixels = torch.randint(256, (batch_size, *classifier.preprocessing.size, 3), generator=generator)
            calls.append(partial(run_network, classifier, classifier.normalize(pixels)))
        columns.append(measure_min_times(calls, classifiers[0].device, seconds))
    return [dict(zip(LATENCY_BATCH_SIZES, times, strict=True)) for times in zip(*columns, strict=True)]
