"""The command `annotate`: a detector's training set, from images that have only a class label."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from seewhy.data.datasets import Data, Dataset, Split, read_splits
from seewhy.data.images import Source, compute_content_digest, get_source_id, get_source_path, materialize_source
from seewhy.data.loader import record_unreadable
from seewhy.data.sources import Sources, expand_sources, list_directory
from seewhy.errors import DatasetError, OutputError, UnreadableError
from seewhy.inference.backend import match_classes
from seewhy.inference.dataset_directory import DatasetDirectory
from seewhy.inference.detection_dataset import DatasetWriter, Detection, Sample, parse_output_kinds
from seewhy.inference.predictor import AnyModel, ImageResult, Predictor
from seewhy.models.output import PREDICTED_CLASS
from seewhy.utils.concurrency import map_threaded
from seewhy.utils.distributed import run_on_main
from seewhy.utils.progress import track_progress
from seewhy.utils.text import format_names


@dataclass
class Annotation:
    """What `annotate` wrote."""

    pictures: int = 0  # the number of images
    boxes: int = 0
    unknown: int = 0  # the number of images that were skipped because they are of none of the model's classes
    files: tuple[Path, ...] = ()  # COCO's JSON files and YOLO's data.yaml
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason, by file


def annotate(
    model: AnyModel,
    data: Data | Sources,
    output: str | os.PathLike[str],
    *,
    guess: bool = False,
    save: str | Sequence[str] = ("coco", "yolo", "masks"),
    **options: Any,
) -> Annotation:
    """Find the objects of each image's own class, and write them to the directory `output`.

    Args:
        model: A model directory, an exported file, a timm name, a classifier, a predictor or any module.
        data: A directory of class directories, a CSV of path and label, or (image, label) pairs. Splits are kept.
        guess: `data` is images without labels, as `seewhy.predict` takes them. Each gets its predicted class,
            and unknowns are skipped.
        save: Any of "coco", "yolo", "masks" and "overlays". Files of the other kinds are left as they are.
        options: See `RuntimeOptions`.
    """
    kinds = parse_output_kinds(save)
    splits, dataset_id = _read_unlabeled_data(data) if guess else _read_labeled_data(data, output)
    if "yolo" in kinds and splits.keys().isdisjoint(("all", "train")):
        raise DatasetError(
            f"yolo needs a train split, and the data has only {format_names(list(splits))}; omit yolo, as in "
            "--save coco,masks, or give a split's own directory to train on its images"
        )
    directory = DatasetDirectory(output, kinds, dataset_id)
    predictor = Predictor(model, **options)
    samples, unknown_count = _list_samples(predictor, splits, directory, guess)
    writer, annotation = DatasetWriter(directory, kinds, samples, predictor), Annotation(unknown=unknown_count)
    run_on_main(writer.identify_samples)

    def create_detection(result: ImageResult) -> Detection:
        objects = None if guess and result.prediction.label is None else result.prediction.objects
        class_index = result.class_index if guess else samples[result.index].class_index
        return Detection(result.index, class_index, objects, result.prediction.error)

    sources, classes = [sample.source for sample in samples], [sample.class_index for sample in samples]
    results = map_threaded(
        writer.encode_sample,
        predictor.map_results(create_detection, sources, boxes=True, classes=classes),
        workers=predictor.options.workers,
        prefetch=0,
        is_serial=lambda detection: not isinstance(sources[detection.sample_index], str | os.PathLike | bytes),
    )
    with track_progress("Annotating", len(samples), predictor.options.progress) as advance:
        for index, (detection, encoded) in enumerate(results):
            if error := run_on_main(partial(writer.write_sample, detection, encoded)):
                record_unreadable(annotation.unreadable, sources[index], index, error)
            elif detection.objects is None:
                annotation.unknown += 1
            else:
                annotation.pictures += 1
                annotation.boxes += len(detection.objects.boxes)
            advance()
    annotation.files = run_on_main(writer.close)
    return annotation


def _read_labeled_data(data: Any, output: str | os.PathLike[str]) -> tuple[dict[Split, Dataset], bytes]:
    """Return the splits of `data`, and the ID that tells it from other datasets."""
    if not isinstance(data, str | os.PathLike):
        splits = read_splits(data)
        return splits, _compute_dataset_id(splits["all"].sources)
    root = Path(data).resolve()
    if Path(output).resolve().is_relative_to(root):
        raise OutputError(f"{output} would be read as a class of {data}; choose a directory outside of it")
    images, subdirectories = list_directory(root) if root.is_dir() else ([], [])
    if images and not subdirectories:
        raise DatasetError(f"{data} has images but no class directories; add --guess to let the model label them")
    return read_splits(data), bytes(root)


def _read_unlabeled_data(data: Any) -> tuple[dict[Split, Dataset], bytes]:
    if isinstance(data, Iterator | list | tuple):
        data = list(map(materialize_source, data))
    sources = list(expand_sources(data))
    splits: dict[Split, Dataset] = {"all": Dataset(sources, [""] * len(sources))}
    if isinstance(data, str | os.PathLike):
        return splits, bytes(Path(data).resolve())
    # A directory in a list counts by its path, because it may grow, or come to contain the output.
    return splits, _compute_dataset_id(data if isinstance(data, list) else sources)


def _compute_dataset_id(sources: Iterable[Source]) -> bytes:
    """Return a digest of `sources` that does not depend on their order."""
    ids = []
    for source in sources:
        with suppress(UnreadableError):  # the model's pass reports it
            ids.append(compute_content_digest(source) if get_source_path(source) is None else get_source_id(source))
    return hashlib.sha256(b"\0".join(sorted(ids))).digest()


def _list_samples(
    predictor: Predictor, splits: dict[Split, Dataset], directory: DatasetDirectory, guess: bool
) -> tuple[list[Sample], int]:
    """Return the samples to annotate, and the number of images whose class the model lacks."""
    rows: dict[object, tuple[Source, str, str]] = {}
    for split, dataset in splits.items():
        for source, label in zip(dataset.sources, dataset.labels, strict=True):
            # The output may be inside a directory of unlabeled images, and a list may name a file twice.
            if not directory.is_previous_output(source, allow_modified=True):
                path = get_source_path(source)
                key = len(rows) if path is None else (os.path.abspath(path), label)
                rows[key] = source, "" if split == "all" else split, label
    if not rows:
        raise DatasetError("there are no images to annotate, other than previous results; give some")
    if guess:
        return [Sample(source, split, PREDICTED_CLASS) for source, split, _ in rows.values()], 0
    targets = match_classes([label for _, _, label in rows.values()], predictor.backend, "are skipped")
    samples = [Sample(*row[:2], int(target)) for row, target in zip(rows.values(), targets, strict=True) if target >= 0]
    return samples, len(rows) - len(samples)
