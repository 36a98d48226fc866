"""The dataset that `annotate` writes: images without metadata, with their boxes and masks as detectors read them."""

import io
import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from seewhy.data import decoding
from seewhy.data.encoding import encode_jpeg, encode_png, to_pil_image
from seewhy.data.images import Source, compute_content_digest, get_source_id, get_source_path, read_image
from seewhy.data.metadata import strip_metadata
from seewhy.errors import OptionError, OutputError, UnreadableError
from seewhy.inference import detection_formats as formats
from seewhy.inference.dataset_directory import DatasetDirectory, SampleIdentity
from seewhy.inference.detection_formats import YOLO_CONFIG, YOLO_LISTS
from seewhy.inference.overlay import draw_overlay
from seewhy.inference.predictor import Predictor
from seewhy.localization.boxes import Objects
from seewhy.utils.concurrency import map_threaded
from seewhy.utils.distributed import is_main_process
from seewhy.utils.outputs import UNNAMED_STEM, compute_short_digest, truncate_stem
from seewhy.utils.progress import track_progress
from seewhy.utils.text import CONTROL_CHARACTERS, format_names

KINDS = ("coco", "yolo", "masks", "overlays")
_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
_MAX_JPEG_SIZE = 65500

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    source: Source
    split: str  # "train", "val" or "test"; empty if the data is not split
    class_index: int


class Detection(NamedTuple):
    sample_index: int
    class_index: int
    objects: Objects | None  # None for an unreadable or unknown image
    error: str | None


class EncodedSample(NamedTuple):
    files: dict[str, tuple[str, bytes]]  # directory: (suffix, content)
    regions: list[dict[str, Any]]  # for COCO


class _ImageInfo(NamedTuple):
    image_id: str  # see `SampleIdentity`
    file_digest: str | None = None  # of a file that needs no conversion
    suffix: str = ".png"  # in images/


class _YoloImage(NamedTuple):
    file: str
    image_id: str
    class_index: int


def parse_output_kinds(kinds: str | Sequence[str]) -> set[str]:
    """Return the kinds of output in `kinds`. In a string, commas separate them."""
    names = {name.strip().lower() for name in (kinds.split(",") if isinstance(kinds, str) else kinds)}
    if not names or not names.issubset(KINDS):
        raise OptionError(f"cannot save {kinds!r}; choose from {', '.join(KINDS)}")
    return names


class DatasetWriter:
    """Call `identify_samples`, then `encode_sample` on any thread and `write_sample` in order, then `close`."""

    def __init__(
        self, directory: DatasetDirectory, kinds: set[str], samples: Sequence[Sample], predictor: Predictor
    ) -> None:
        self._directory, self._kinds, self._samples = directory, kinds, samples
        self._labels, self._options = predictor.labels, predictor.options
        self._intensity_range = predictor.backend.preprocessing.intensity_range
        self._infos: dict[int, _ImageInfo] = {}
        self._identities: dict[int, SampleIdentity] = {}
        self._names: dict[int, str] = {}
        self._coco_files: dict[str, formats.CocoFile] = {}
        self._yolo_images: defaultdict[str, list[_YoloImage]] = defaultdict(list)
        self._misplaced_names: list[str] = []

    def identify_samples(self) -> None:
        """Match the samples to the names of previous runs, and refuse what cannot be written consistently."""
        self._check_directory()
        sources = [sample.source for sample in self._samples]
        results = map_threaded(self._inspect_source, sources, workers=self._options.workers, prefetch=0)
        with track_progress("Reading", len(sources), self._options.progress) as advance:
            for index, (source, result) in enumerate(results):
                if not isinstance(result, UnreadableError):  # the model's pass reports it
                    self._infos[index], legacy_digest = result
                    # A line break would split the name in YOLO's lists.
                    stem = CONTROL_CHARACTERS.sub("_", Path(get_source_path(source) or UNNAMED_STEM).stem)
                    name = posixpath.join(self._samples[index].split, truncate_stem(stem))
                    source_id = compute_short_digest(get_source_id(source))
                    self._identities[index] = SampleIdentity(name, result[0].image_id, source_id, legacy_digest)
                advance()
        self._names = self._directory.match_names(self._identities)
        if self._kinds & {"coco", "yolo"} == {"coco"} and len(self._names) < len(self._infos):
            config, train_list = (self._directory.path / name for name in (YOLO_CONFIG, YOLO_LISTS["train"]))
            if config.exists() and not train_list.exists():
                raise OutputError(
                    f"{config} includes all of images/, where the new images would have no labels; save yolo too"
                )

    def encode_sample(self, detection: Detection) -> EncodedSample | None:
        """Return the files of a sample with objects. Raises `UnreadableError` if its source has changed."""
        index, class_index, objects, _ = detection
        if objects is None or not is_main_process():
            return None
        source, files = self._samples[index].source, {}
        if (info := self._infos.get(index)) is None:
            raise UnreadableError("it changed while it was read; run annotate again")
        if self._kinds & {"coco", "yolo"}:
            files["images"] = info.suffix, self._encode_image(source, info)
        if "yolo" in self._kinds:
            files["labels"] = ".txt", formats.encode_yolo_labels(objects, class_index)
        mask = objects.mask() if self._kinds & {"coco", "masks"} else None
        if mask is not None and "masks" in self._kinds:
            files["masks"] = ".png", encode_png(mask * np.uint8(255))
        if "overlays" in self._kinds:
            pixels = read_image(source, intensity_range=self._intensity_range).pixels
            files["overlays"] = ".jpg", encode_jpeg(draw_overlay(pixels, objects.map, objects.boxes, floor=0))
        regions = formats.encode_coco_regions(objects, mask) if mask is not None and "coco" in self._kinds else []
        return EncodedSample(files, regions)

    def write_sample(self, detection: Detection, encoded: EncodedSample | UnreadableError | None) -> str | None:
        """Write the files, or return the reason if the image is unreadable."""
        index, class_index, objects, error = detection
        if objects is None or not isinstance(encoded, EncodedSample):
            return error if encoded is None else str(encoded)
        identity, split = self._identities[index], self._samples[index].split
        name = self._names.get(index) or self._directory.allocate_name(identity.default_name)
        if posixpath.dirname(name) != split:
            self._misplaced_names.append(name)
        for directory, (suffix, content) in encoded.files.items():
            self._directory.write_file(f"{directory}/{name}{suffix}", content, identity)
        image_file = f"images/{name}{self._infos[index].suffix}"
        coco_file = self._coco_files.setdefault(split, formats.CocoFile(self._labels, split))
        coco_file.add_image(image_file, objects, class_index, encoded.regions)
        self._yolo_images[split or "train"].append(_YoloImage(image_file, identity.image_id, class_index))
        return None

    def close(self) -> tuple[Path, ...]:
        """Write the files about the entire dataset, and delete stale ones. Return the COCO files and data.yaml."""
        if not self._coco_files:  # a run without any result leaves the previous results
            return ()
        files = self._encode_yolo_files() if "yolo" in self._kinds else {}
        if "coco" in self._kinds:
            files = {formats.get_coco_name(split): coco.to_bytes() for split, coco in self._coco_files.items()} | files
        for name, content in files.items():
            self._directory.write_file(name, content)
        self._directory.remove_stale_files()
        if modified := sorted(self._directory.modified_files):
            message = "kept %s in %s, which you have modified; delete a file to have it written again"
            logger.warning(message, format_names(modified, 20), self._directory.path)
        if self._misplaced_names:
            message = "%s changed splits, but stayed in the previous directory, which modified or other files need"
            logger.warning(message, format_names(self._misplaced_names, 20))
        return tuple(self._directory.path / name for name in files if name not in YOLO_LISTS.values())

    def _check_directory(self) -> None:
        root = self._directory.path
        # New label files beside the previous ones would mix two numberings of the classes.
        classes = {str(index): label for index, label in enumerate(self._labels)}
        if formats.read_yolo_classes(root / YOLO_CONFIG) not in (None, classes):
            raise OutputError(f"{root / YOLO_CONFIG} lists other classes than the model's; choose a new directory")
        names = {formats.get_coco_name(sample.split) for sample in self._samples if "coco" in self._kinds}
        for name in sorted(names | {YOLO_CONFIG, *YOLO_LISTS.values()} if "yolo" in self._kinds else names):
            if self._directory.is_new and os.path.lexists(root / name):
                raise OutputError(f"{root / name} is not from a previous run; choose a new directory")

    def _inspect_source(self, source: Source) -> tuple[_ImageInfo, str]:
        """Return how the image is written, and its `SampleIdentity.legacy_digest` if the directory needs that."""
        info = _inspect_image(source)
        if info.file_digest is None and self._directory.has_legacy_files:
            return info, compute_short_digest(self._encode_image(source, info))
        return info, info.file_digest or ""

    def _encode_image(self, source: Source, info: _ImageInfo) -> bytes:
        """Return the image upright, in 8 bits and without metadata. Detectors' readers differ on anything else."""
        if info.file_digest is None:
            image = to_pil_image(read_image(source, intensity_range=self._intensity_range).pixels)
            return encode_jpeg(image) if info.suffix == ".jpg" else encode_png(image)
        content = _read_encoded(source) or b""
        if compute_short_digest(content) != info.file_digest or not (stripped := strip_metadata(content)):
            raise UnreadableError("it changed while it was read; run annotate again")
        return stripped

    def _encode_yolo_files(self) -> dict[str, bytes]:
        """Return the lists and data.yaml. Unlike a directory, a list excludes the images that only COCO uses."""
        images, root = self._yolo_images, self._directory.path
        image_ids = {image.file: image.image_id for split in images.values() for image in split}
        listed = {
            split: {image_ids[file] for file in formats.read_yolo_list(root / name) if file in image_ids}
            for split, name in YOLO_LISTS.items()
        }
        modified = {split: ids for split, ids in listed.items() if YOLO_LISTS[split] in self._directory.modified_files}
        if not images["val"]:
            val_ids = modified.get("val") or formats.select_validation_images(
                {image.image_id: image.class_index for image in sorted(images["train"])},
                previous_val=listed["val"],
                previous_train=listed["train"],
                excluded=modified.get("train", set()) | {image.image_id for image in images["test"]},
            )
            images["val"] = [image for image in images["train"] if image.image_id in val_ids]
            images["train"] = [image for image in images["train"] if image.image_id not in val_ids]
        # An image in a list that the user has modified is in no other list.
        assigned_ids = set[str]().union(*modified.values())
        lists = {
            split: files
            for split in YOLO_LISTS
            if (files := [image.file for image in images[split] if image.image_id not in assigned_ids])
            or split in modified
        }
        if not {"train", "val"}.issubset(lists):
            logger.warning("wrote no %s: it takes one image to train on and another to validate on", YOLO_CONFIG)
            return {}
        contents = {YOLO_LISTS[split]: formats.encode_yolo_list(files) for split, files in lists.items()}
        return contents | {YOLO_CONFIG: formats.encode_yolo_config(self._labels, list(lists))}


def _read_encoded(source: Source) -> bytes | None:
    """Return the content of a file or an encoded image, and None for pixels in memory."""
    if (path := get_source_path(source)) is None:
        return source if isinstance(source, bytes) else None
    with decoding.convert_decoder_errors():
        return Path(path).read_bytes()


def _inspect_image(source: Source) -> _ImageInfo:
    # This parses the header first, so that a file that is too large, or no image, is never read into memory.
    content_id = compute_content_digest(source).hex()[:16]
    if (content := _read_encoded(source)) is None:
        return _ImageInfo(content_id)
    with decoding.convert_decoder_errors():
        if not isinstance(image := decoding.open_image(io.BytesIO(content)), Image.Image):
            return _ImageInfo(content_id)
        suffix = ".jpg" if image.format in _LOSSY_FORMATS and max(image.size) <= _MAX_JPEG_SIZE else ".png"
        if (stripped := strip_metadata(content)) is None:
            return _ImageInfo(content_id, suffix=suffix)
        is_8_bit = image.mode in ("RGB", "L") and decoding.read_high_depth_samples(image) is None
        # Pillow decodes a PNG to find its orientation, which a file without metadata cannot have.
        orientation = 1 if stripped == content else decoding.get_orientation(image)
        is_plain = is_8_bit and orientation == 1 and not image.has_transparency_data
    image_id = compute_short_digest(b"%d%b" % (orientation, stripped))
    return _ImageInfo(image_id, compute_short_digest(content) if is_plain else None, suffix)
