"""The output directory of `annotate` across reruns: which name belongs to which image, and which files must stay.

The files of one image share a sample name, such as train/a for images/train/a.jpg and labels/train/a.txt. The
owner of each in the manifest is "dataset ID:image ID:source ID". Release 0.1 recorded only the dataset ID.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from seewhy.errors import OutputError
from seewhy.inference.detection_formats import YOLO_LISTS, read_coco_images, read_yolo_list
from seewhy.utils.outputs import OutputDirectory, compute_short_digest

_KINDS_BY_DIRECTORY = {"images": {"coco", "yolo"}, "labels": {"yolo"}, "masks": {"masks"}, "overlays": {"overlays"}}
_NUMBER_SUFFIX = re.compile(r"-\d+$")


@dataclass(frozen=True)
class SampleIdentity:
    """What identifies a source in a later run."""

    default_name: str  # the split and the source's stem
    image_id: str  # digest of the image without its metadata; it stays when the source is moved
    source_id: str  # digest of the path; it stays when the source is edited
    legacy_digest: str  # of the file that release 0.1 wrote to images/


class DatasetDirectory(OutputDirectory):
    """Holds the results for one dataset, which `dataset_id` identifies. This run writes the given `kinds`."""

    def __init__(self, path: str | os.PathLike[str], kinds: Set[str], dataset_id: bytes) -> None:
        super().__init__(path)
        self._kinds, self._dataset_id = kinds, compute_short_digest(dataset_id)
        self._previous_files = [name for name in self.manifest.entries if os.path.lexists(self.path / name)]
        if any(self._get_last_owner(name)[0] != self._dataset_id for name in self._previous_files):
            raise OutputError(f"{path} holds the results for other images; choose a new directory")
        self.is_new = not self._previous_files
        self.has_legacy_files = any(
            name.startswith("images/") and len(self._get_last_owner(name)) == 1 for name in self._previous_files
        )
        self.modified_files: set[str] = set()  # of this run's kinds
        self._pinned_files: set[str] = set()
        self._reserved_names: set[str] = set()  # casefolded
        self._collision_counts: Counter[str] = Counter()

    def match_names(self, identities: Mapping[int, SampleIdentity]) -> dict[int, str]:
        """Return the sample names that previous runs gave to some of `identities`. Call this before writing.

        An image whose stem or split has changed gets a new name, unless a file that must stay needs the old one.
        """
        self._pinned_files = self._find_pinned_files()
        pinned_names = set(map(_get_sample_name, self._pinned_files))
        self._reserved_names = {
            _get_sample_name(path.relative_to(self.path).as_posix()).casefold()
            for directory in _KINDS_BY_DIRECTORY
            for path in (self.path / directory).rglob("*.*")
        }
        candidates, names, matched_names = self._index_samples(), dict[int, str](), set[str]()
        for field in ("ids", "image_id", "legacy_digest", "source_id", "default_name"):
            for allow_pinned in (False, True):
                for index, identity in identities.items():
                    key = identity.image_id + identity.source_id if field == "ids" else getattr(identity, field)
                    for name in () if index in names else candidates.get((field, key), ()):
                        is_default = identity.default_name in (name, _NUMBER_SUFFIX.sub("", name))
                        if name not in matched_names and (is_default or (allow_pinned and name in pinned_names)):
                            names[index] = name
                            matched_names.add(name)
                            break
        return names

    def allocate_name(self, default_name: str) -> str:
        """Return `default_name`, with a number if a file of any kind has that name."""
        name = default_name
        while name.casefold() in self._reserved_names:
            self._collision_counts[default_name] += 1
            name = f"{default_name}-{self._collision_counts[default_name] + 1}"
        self._reserved_names.add(name.casefold())
        return name

    def write_file(self, name: str, content: bytes, identity: SampleIdentity | None = None) -> None:
        """Write the file `name`, unless the user has modified it."""
        self.written_names.add(name.casefold())
        if self.manifest.is_modified(name):
            self.modified_files.add(name)
        else:
            ids = [] if identity is None else [identity.image_id, identity.source_id]
            self.manifest.write_file(name, content, ":".join([self._dataset_id, *ids]))

    def remove_stale_files(self) -> None:
        """Delete the previous files of this run's kinds that it did not write, and that no other file needs."""
        for name in self._previous_files:
            if self._is_replaceable(name) and name.casefold() not in self.written_names:
                self.manifest.remove_file(name)
        self.manifest.compact_log()

    def _is_saved_kind(self, name: str) -> bool:
        default = {"coco" if name.endswith(".json") else "yolo"}
        return not self._kinds.isdisjoint(_KINDS_BY_DIRECTORY.get(name.partition("/")[0], default))

    def _is_replaceable(self, name: str) -> bool:
        return self._is_saved_kind(name) and name not in self._pinned_files

    def _get_last_owner(self, name: str) -> list[str]:
        return next(reversed(self.manifest.entries[name].values())).split(":")

    def _find_pinned_files(self) -> set[str]:
        """Return the files of images with a modified file, and those that a file which is not rewritten refers to."""
        modified = set(filter(self.manifest.is_modified, {*self._previous_files, *YOLO_LISTS.values()}))
        self.modified_files |= set(filter(self._is_saved_kind, modified))
        pinned_names, images = set(map(_get_sample_name, modified)) - {""}, set()
        for name in {*self._previous_files, *modified}:
            if name in modified or not self._is_saved_kind(name):
                if name in YOLO_LISTS.values():
                    pinned_names |= set(map(_get_sample_name, read_yolo_list(self.path / name))) - {""}
                elif name.startswith("labels/"):
                    pinned_names.add(_get_sample_name(name))
                elif name.endswith(".json"):
                    coco_images = read_coco_images(self.path / name)
                    images |= set(self._previous_files) if coco_images is None else coco_images
        images = {name for name in images if name.startswith("images/")}
        return {name for name in self._previous_files if name in images or _get_sample_name(name) in pinned_names}

    def _index_samples(self) -> dict[tuple[str, str], list[str]]:
        """Return the previous sample names by each (field of `SampleIdentity`, value) that may claim them."""
        files_by_name, index = defaultdict(list), defaultdict(list)
        for file in filter(_get_sample_name, self._previous_files):
            files_by_name[_get_sample_name(file)].append(file)
        for name, files in files_by_name.items():
            for key in self._iter_keys(name, sorted(files)):
                index[key].append(name)
        return index

    def _iter_keys(self, name: str, files: list[str]) -> Iterator[tuple[str, str]]:
        # Other pixels may take over a name only if all of its files are rewritten.
        is_replaceable, has_image = all(map(self._is_replaceable, files)), files[0].startswith("images/")
        if owner := next((owner for owner in map(self._get_last_owner, files) if len(owner) == 3), None):
            _, image_id, source_id = owner
            yield from [("ids", image_id + source_id), ("image_id", image_id)]
            yield from [("source_id", source_id)] if is_replaceable else []
            return
        if has_image:
            yield "legacy_digest", next(reversed(self.manifest.entries[files[0]]))
        if is_replaceable or not has_image:  # then only the order of equal names identifies the source
            yield from {("default_name", name), ("default_name", _NUMBER_SUFFIX.sub("", name))}


def _get_sample_name(file: str) -> str:
    """Return the sample name in the relative path `file`; empty for a file about the entire dataset."""
    return posixpath.splitext(file.partition("/")[2])[0]
