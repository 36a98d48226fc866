"""Batches of images at a model's input size, decoded on threads while the model runs."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from seewhy.data.images import DecodedImage, Source, get_source_path, read_model_input
from seewhy.errors import UnreadableError
from seewhy.schemas import Preprocessing
from seewhy.utils.concurrency import map_threaded

# A batch ends early after this many sources that need no forward pass, so that their results are not delayed.
_MAX_SKIPPED_SOURCES = 512

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageBatch:
    """The input of one forward pass. A row is a region of an image; the loader makes one of each full image."""

    pixels: np.ndarray  # (N, H, W, 3) from 0 to 255; uint8, or float32 with images of more than 8 bits
    source_indices: np.ndarray  # (N,) into the sources that were loaded with the batch
    regions: np.ndarray  # (N, 4) xyxy, in the pixels of the upright original
    original_sizes: np.ndarray  # (N, 2) width and height of the upright original

    @classmethod
    def from_images(cls, images: dict[int, DecodedImage]) -> "ImageBatch":
        """Return the batch of `images`, which are keyed by source index."""
        sizes = np.array([(image.width, image.height) for image in images.values()])
        pixels = np.stack([image.pixels for image in images.values()])
        return cls(pixels, np.array(list(images)), np.pad(sizes, ((0, 0), (2, 0))), sizes)


def load_batches[Loaded](
    sources: Iterable[Source],
    load: Callable[[Source], Loaded],
    get_image: Callable[[Loaded], DecodedImage | None],
    *,
    batch_size: int,
    workers: int | None,
) -> Iterator[tuple[list[tuple[Source, Loaded | UnreadableError]], ImageBatch | None]]:
    """Yield consecutive sources, each with the result of `load`, and the batch of up to `batch_size` images.

    An unreadable source has no row in the batch, nor has one for which `get_image` returns None.
    """
    entries: list[tuple[Source, Loaded | UnreadableError]] = []
    images: dict[int, DecodedImage] = {}
    for source, loaded in map_threaded(load, sources, workers=workers, prefetch=2 * batch_size):
        if not isinstance(loaded, UnreadableError) and (image := get_image(loaded)) is not None:
            images[len(entries)] = image
        entries.append((source, loaded))
        if len(images) == batch_size or len(entries) - len(images) == _MAX_SKIPPED_SOURCES:
            yield entries, ImageBatch.from_images(images) if images else None
            entries, images = [], {}
    if entries:
        yield entries, ImageBatch.from_images(images) if images else None


def load_image_batches(
    sources: Iterable[Source], preprocessing: Preprocessing, *, batch_size: int, workers: int | None
) -> Iterator[tuple[Sequence[tuple[Source, DecodedImage | UnreadableError]], ImageBatch | None]]:
    """Like `load_batches`, for sources that are simply decoded."""
    load = partial(read_model_input, preprocessing=preprocessing)
    return load_batches(sources, load, lambda image: image, batch_size=batch_size, workers=workers)


def load_pixels(
    sources: Iterable[Source], preprocessing: Preprocessing, *, batch_size: int, workers: int | None
) -> Iterator[np.ndarray]:
    """Yield (N, H, W, 3) batches of all `sources`. Raises `UnreadableError` rather than skip one."""
    for entries, batch in load_image_batches(sources, preprocessing, batch_size=batch_size, workers=workers):
        for source, loaded in entries:
            if isinstance(loaded, UnreadableError):
                raise UnreadableError(f"cannot read {get_source_path(source) or 'an image'}: {loaded}")
        if batch is not None:
            yield batch.pixels


def record_unreadable(unreadable: dict[str, str], source: Source, index: int, reason: object) -> None:
    """Log that the source at `index` is skipped, and add it to `unreadable`, which sets the exit status."""
    name = get_source_path(source) or f"image {index}"
    unreadable[name] = str(reason)
    logger.warning("cannot read %s: %s", name, reason)
