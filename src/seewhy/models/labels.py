"""Class names for models that seewhy did not train."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from timm.data import ImageNetInfo, infer_imagenet_subset

from seewhy.models.backbone import Backbone
from seewhy.models.hub import find_cached_file
from seewhy.schemas import WEIGHTS_FILE

# Pairs of ImageNet-1k classes that are visually similar, such as laptop and notebook, or Eskimo dog and husky.
_SIMILAR_CLASSES = torch.tensor(
    [(248, 250), (265, 266), (435, 876), (620, 681), (638, 639), (657, 744), (664, 782), (836, 837)]
)
# timm publishes CLIP-style image towers with a projection of such a size in place of a classifier.
_PROJECTION_SIZES = set(range(128, 2049, 64))


def get_numbered_labels(num_classes: int) -> list[str]:
    return [str(index) for index in range(num_classes)]


def get_default_labels(backbone: Backbone) -> tuple[list[str], dict[str, list[str]]]:
    """Return a distinct label for each class, and for each label its aliases."""
    config, count = getattr(backbone.module, "pretrained_cfg", {}), backbone.num_classes
    identifiers = get_numbered_labels(count)
    descriptions: Mapping[str, str] = {}
    subset = config.get("num_classes") == count and infer_imagenet_subset({"num_classes": count})
    if (names := config.get("label_names")) and (isinstance(names, Mapping) or len(names) == count):
        by_index = names if isinstance(names, Mapping) else dict(enumerate(names))
        identifiers = [str(by_index.get(index, by_index.get(str(index), index))) for index in range(count)]
        descriptions = config.get("label_descriptions") or {}
    elif subset and (count != 1000 or _has_imagenet_weights(backbone)):  # the other subsets' sizes are unique
        info = ImageNetInfo(subset)
        identifiers = info.label_names()
        descriptions = {identifier: info.label_name_to_description(identifier) for identifier in identifiers}
    return _create_labels(identifiers, descriptions)


def is_embedding_model(module: Any) -> bool:
    """Return whether a timm model outputs an embedding: it has no classifier, or is a CLIP image tower."""
    num_classes, published = getattr(module, "num_classes", None), _get_published_config(module)
    return num_classes == 0 or (num_classes in _PROJECTION_SIZES and published.get("num_classes") == num_classes)


def _get_published_config(module: Any) -> dict[str, Any]:
    config = getattr(module, "pretrained_cfg", {})
    name = f"{config.get('architecture')}.{config.get('tag')}"
    published = timm.models.get_pretrained_cfg(name) if name in timm.list_pretrained(name) else None
    return {} if published is None else published.to_dict()


@torch.no_grad()
def _has_imagenet_weights(backbone: Backbone) -> bool:
    """timm labels every 1,000-class model as ImageNet's, whatever it was trained on, so the weights decide."""
    published, output_layers = _get_published_config(backbone.module), backbone.output_layers
    if not output_layers:
        return False
    repository = published.get("hf_hub_id") if "in1k" in published.get("tag", "") else None
    if repository and (path := find_cached_file(repository, WEIGHTS_FILE)):
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            actual = output_layers.layers[0].weight.cpu()
            expected = file.get_tensor(f"{output_layers.names[0]}.weight")
            return torch.equal(actual.flatten(), expected.to(actual.dtype).flatten())
    # Without the published weights to compare with: in ImageNet's order, similar classes have similar weights.
    weight = output_layers.get_parameters()[0].cpu()
    directions = F.normalize(weight - weight.mean(0))
    neighbors = (directions[_SIMILAR_CLASSES[:, 0]] @ directions.T).topk(10).indices
    return bool((neighbors == _SIMILAR_CLASSES[:, 1:]).any(1).float().mean() > 0.5)


def _create_labels(
    identifiers: Sequence[str], descriptions: Mapping[str, str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Label each class by its first synonym. ImageNet has two kinds of crane, so duplicates get their ID too."""
    synonyms = [descriptions[name].split(", ") if name in descriptions else [name] for name in identifiers]
    counts = Counter(names[0] for names in synonyms)
    aliases = {}
    for index, (identifier, names) in enumerate(zip(identifiers, synonyms, strict=True)):
        is_described = identifier in descriptions
        label = names[0] if counts[names[0]] == 1 else f"{names[0]} ({identifier if is_described else index})"
        aliases[label] = list(dict.fromkeys([identifier, ", ".join(names), *names])) if is_described else []
    return list(aliases), {label: names for label, names in aliases.items() if names}
