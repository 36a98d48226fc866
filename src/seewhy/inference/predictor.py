"""`Predictor`: a model that is ready to predict. PyTorch is imported only for a model that needs it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from seewhy.data.images import Source, get_source_path
from seewhy.data.loader import load_image_batches
from seewhy.data.sources import Sources, expand_sources
from seewhy.errors import OptionError
from seewhy.inference.backend import Backend
from seewhy.inference.onnx_backend import ExportedModel
from seewhy.inference.postprocessing import Prediction, create_prediction
from seewhy.models.names import is_onnx_path
from seewhy.models.output import ModelOutput
from seewhy.options import RuntimeOptions
from seewhy.utils.distributed import map_distributed

if TYPE_CHECKING:
    from seewhy.models.classifier import Classifier
    from seewhy.models.factory import Model

type AnyModel = Model | ExportedModel | Predictor


@dataclass(frozen=True)
class ImageResult:
    """A prediction, with what other commands need from the same pass. An unreadable image has no `output`."""

    index: int  # of the source
    source: Source
    prediction: Prediction
    output: ModelOutput | None = None  # the image's own row
    pixels: np.ndarray | None = None  # (H, W, 3) from 0 to 255, at the model's input size
    size: tuple[int, int] = (0, 0)  # width and height of the upright original

    @property
    def class_index(self) -> int:
        """The most probable class; -1 for an unreadable image."""
        return -1 if self.output is None else int(self.output.probabilities.argmax())


class Predictor:
    """A model that is opened and checked once, for any number of calls from any number of threads.

    Args:
        model: A model directory, an exported file, a timm name, a `Classifier` or any module.
        options: `device`, `batch_size`, `workers`, `img_size`, `amp` and `progress`; see `RuntimeOptions`.
    """

    backend: Backend
    options: RuntimeOptions
    classifier: "Classifier | None"  # None for an exported file
    origin: str | None  # the path or name that the model was opened from

    def __init__(self, model: AnyModel, **options: Any) -> None:
        source: Any = model
        if isinstance(model, Predictor):
            source, self.origin = model.classifier or model.backend, model.origin
            options = vars(model.options) | options
        else:
            self.origin = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self.options = RuntimeOptions(**options)
        if is_onnx_path(source) or isinstance(source, ExportedModel):
            self.backend, self.classifier = _open_exported(source, self.options), None
        else:
            from seewhy.inference.torch_backend import TorchBackend
            from seewhy.models.factory import load

            self.classifier = load(source, img_size=self.options.img_size, device=self.options.device)
            self.backend = TorchBackend(self.classifier, amp=self.options.amp)
        self.labels = self.backend.labels
        self.has_threshold = self.backend.threshold is not None
        self.batch_size = self.options.get_batch_size(self.backend.device_type, self.backend.preprocessing)

    def predict(self, sources: Sources, *, boxes: bool = False, topk: int = 1) -> list[Prediction]:
        """Return a prediction for each image, in input order.

        Args:
            sources: A file, directory, glob, encoded bytes, binary file object, PIL image or (H, W, 3) RGB array,
                or any iterable of those.
            boxes: Also find the boxes around the objects of the most probable class.
            topk: The number of classes to list in `top`.
        """
        return list(self.map_results(lambda result: result.prediction, expand_sources(sources), boxes=boxes, topk=topk))

    def map_results[T](
        self,
        function: Callable[[ImageResult], T],
        sources: Iterable[Source],
        *,
        boxes: bool = False,
        topk: int = 1,
        classes: Sequence[int] | np.ndarray | None = None,
    ) -> Iterator[T]:
        """Yield `function(result)` for each of the single images in `sources`, in order, as soon as it is ready.

        Within `seewhy.together()` the processes divide the images and exchange the values, which must then be
        picklable. `classes` gives each source's class for the score map and the boxes, or `PREDICTED_CLASS`.
        """
        if topk < 1:
            raise OptionError(f"topk is {topk}; pass at least 1")
        iter_results = partial(self._iter_results, boxes=boxes, topk=topk, classes=classes)
        return map_distributed(lambda shard: map(function, iter_results(shard)), enumerate(sources))

    def _iter_results(
        self, items: Iterable[tuple[int, Source]], boxes: bool, topk: int, classes: Sequence[int] | np.ndarray | None
    ) -> Iterator[ImageResult]:
        pending_indices: deque[int] = deque()

        def iter_sources() -> Iterator[Source]:
            for index, source in items:
                pending_indices.append(index)
                yield source

        preprocessing, size, workers = self.backend.preprocessing, self.batch_size, self.options.workers
        for entries, batch in load_image_batches(iter_sources(), preprocessing, batch_size=size, workers=workers):
            indices, rows = [pending_indices.popleft() for _ in entries], {}
            if batch is not None:
                rows = {position: row for row, position in enumerate(batch.source_indices.tolist())}
                targets = None if classes is None else np.array([classes[indices[position]] for position in rows])
                output = self.backend.run(batch.pixels, with_map=boxes, classes=targets)
            for position, (source, loaded) in enumerate(entries):
                path, index = get_source_path(source), indices[position]
                if batch is None or (row := rows.get(position)) is None:
                    yield ImageResult(index, source, Prediction(path, error=str(loaded)))
                    continue
                row_output, (width, height) = output[row], batch.original_sizes[row].tolist()
                prediction = create_prediction(self.backend, path, row_output, batch.regions[row], topk)
                yield ImageResult(index, source, prediction, row_output, batch.pixels[row], (width, height))


def _open_exported(model: Any, options: RuntimeOptions) -> ExportedModel:
    exported = model if isinstance(model, ExportedModel) else ExportedModel(model, device=options.device)
    height, width = exported.preprocessing.size
    if options.img_size is not None and not options.img_size == height == width:
        raise OptionError(f"{exported.path} was exported for {width} x {height} pixels; omit the image size")
    if options.amp:
        raise OptionError(f"{exported.path} runs at the precision that it was exported in; omit amp")
    return exported
