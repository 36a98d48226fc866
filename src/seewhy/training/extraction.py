"""The features of a dataset. Each image passes through the backbone at most once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike

from seewhy import __version__
from seewhy.data.images import (
    DecodedImage,
    Source,
    compute_content_digest,
    get_source_path,
    measure_value_range,
    read_model_input,
)
from seewhy.data.intensity import ValueRange, fit_intensity_range
from seewhy.data.loader import load_batches, record_unreadable
from seewhy.errors import UnreadableError
from seewhy.models.backbone import is_timm
from seewhy.models.classifier import Classifier
from seewhy.models.digests import compute_weights_digest
from seewhy.models.features import Features, FeatureSet
from seewhy.options import RuntimeOptions
from seewhy.training.cache import FeatureCache
from seewhy.utils.concurrency import map_threaded
from seewhy.utils.distributed import map_distributed
from seewhy.utils.modules import has_hooks
from seewhy.utils.progress import track_progress

_LIBRARY_PREFIXES = ("torch.", "timm.", "torchvision.", "seewhy.")


@dataclass(frozen=True)
class _Row:
    digest: bytes
    arrays: Sequence[np.ndarray]  # the pooled features and the patch grids; empty before the forward pass
    image: DecodedImage | None  # None if nothing needs the pixels
    is_cached: bool


def fit_preprocessing(classifier: Classifier, sources: Sequence[Source], options: RuntimeOptions) -> Classifier:
    """Return `classifier` with one intensity range for all the `sources` that have more than 8 bits."""

    def measure_shard(shard: Iterable[Source]) -> Iterator[object]:
        results = map_threaded(measure_value_range, shard, workers=options.workers, prefetch=16)
        return (result for _, result in results)

    value_ranges = []
    with track_progress("Checking images", len(sources), options.progress) as advance:
        for result in map_distributed(measure_shard, sources):
            advance()
            if isinstance(result, ValueRange):
                value_ranges.append(result)
    preprocessing = msgspec.structs.replace(classifier.preprocessing, intensity_range=fit_intensity_range(value_ranges))
    return classifier.replace(preprocessing=preprocessing)


def extract_features(
    classifier: Classifier,
    sources: Sequence[Source],
    labels: ArrayLike,
    options: RuntimeOptions,
    *,
    cache: bool,
    unreadable: dict[str, str] | None = None,
    on_pixels: Callable[[np.ndarray], None] | None = None,
) -> FeatureSet:
    """Return the features of the readable `sources`, not yet grouped.

    The others are added to `unreadable`, by default the classifier's own.
    `labels` has a class index for each source. `on_pixels` receives the pixels of each row, in order.
    """
    unreadable = classifier.unreadable if unreadable is None else unreadable
    columns = [np.empty((len(sources), classifier.backbone.feature_size), np.float32)]
    indices: list[int] = []
    digests, is_cached = bytearray(), []
    with (
        closing(FeatureCache(_create_model_key(classifier, options) if cache and sources else None)) as store,
        track_progress("Reading images", len(sources), options.progress if sources else False) as advance,
    ):
        extract_shard = partial(_extract_rows, classifier, options, store, on_pixels is not None)
        for index, row in enumerate(map_distributed(extract_shard, sources)):
            advance()
            if isinstance(row, UnreadableError):
                record_unreadable(unreadable, sources[index], index, row)
                continue
            if on_pixels is not None and row.image is not None:
                on_pixels(row.image.pixels)
            columns += [np.empty((len(sources), *grid.shape), np.float32) for grid in row.arrays[len(columns) :]]
            for column, array in zip(columns, row.arrays, strict=True):
                column[len(indices)] = array
            indices.append(index)
            digests += row.digest
            is_cached.append(row.is_cached)
    pooled, *patch_grids = (torch.from_numpy(column[: len(indices)]) for column in columns)
    source_indices = torch.tensor(indices, dtype=torch.long)
    return FeatureSet(
        Features(pooled, tuple(patch_grids)),
        labels=torch.tensor(np.asarray(labels, np.int64))[source_indices],
        indices=source_indices,
        digests=torch.from_numpy(np.frombuffer(digests, np.uint8).reshape(-1, 16)),
        is_cached=torch.tensor(is_cached, dtype=torch.bool),
        groups=torch.arange(len(indices)),
    )


def _extract_rows(
    classifier: Classifier, options: RuntimeOptions, store: FeatureCache, with_pixels: bool, sources: Iterable[Source]
) -> Iterator[_Row | UnreadableError]:
    def load_row(source: Source) -> _Row:
        digest, image = compute_content_digest(source), None
        if (vector := store.get_vector(digest)) is None or with_pixels:
            image = read_model_input(source, classifier.preprocessing)
            if get_source_path(source) is not None and compute_content_digest(source) != digest:
                raise UnreadableError("it changed while it was being read; try again")
        return _Row(digest, () if vector is None else [vector], image, vector is not None)

    def get_uncached_image(row: _Row) -> DecodedImage | None:
        return None if row.is_cached else row.image

    size = options.get_batch_size(classifier.device.type, classifier.preprocessing)
    for entries, batch in load_batches(sources, load_row, get_uncached_image, batch_size=size, workers=options.workers):
        if batch is not None:
            features = classifier.extract_features(batch.pixels, amp=options.amp)
            computed = zip(*(tensor.numpy() for tensor in (features.pooled, *features.patch_grids)), strict=True)
        for _, row in entries:
            if isinstance(row, _Row) and not row.is_cached:
                row = replace(row, arrays=next(computed), image=row.image if with_pixels else None)
                store.put_vector(row.digest, row.arrays[0])
            yield row


def _create_model_key(classifier: Classifier, options: RuntimeOptions) -> str | None:
    """Describe all that an image's pooled features depend on; None for code whose changes we could not detect."""
    module, output_names = classifier.module, classifier.backbone.output_layers.names
    has_custom_code = not is_timm(module) or any(map(_has_custom_code, module.modules()))
    if has_custom_code or not output_names or classifier.head.layers:
        return None
    # Only the output layer may differ.
    layers = [(name, layer) for name, layer in module.named_modules() if name not in output_names]
    settings = [(name, type(layer).__name__, _get_settings(layer)) for name, layer in layers]
    versions = [__version__, *map(version, ("timm", "torch", "pillow", "imagecodecs"))]
    weights_digest = compute_weights_digest(module.state_dict(), exclude=output_names)
    return repr((weights_digest, settings, classifier.preprocessing, classifier.device.type, options.amp, versions))


def _has_custom_code(layer: torch.nn.Module) -> bool:
    """Return whether `layer` is of the user's class, has its `forward` replaced, or holds a hook."""
    return has_hooks(layer) or "forward" in vars(layer) or not type(layer).__module__.startswith(_LIBRARY_PREFIXES)


def _get_settings(layer: torch.nn.Module) -> dict[str, object]:
    """Return the layer's plain attributes, such as a pooling type or a window size."""
    return {name: value for name, value in sorted(vars(layer).items()) if _is_setting(name, value)}


def _is_setting(name: str, value: object) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    is_plain = all(isinstance(element, bool | int | float | str | None) for element in values)
    return is_plain and not name.startswith("_") and name not in ("training", "num_classes")
