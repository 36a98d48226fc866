"""Interpreting a layer's output as a grid of feature vectors, whatever the order of its dimensions."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

type _Shape = tuple[int, ...]
type _ImageSize = tuple[int, int]

# Class, distillation and register tokens together; no published classifier has more.
_MAX_PREFIX_TOKENS = 16


@dataclass(frozen=True)
class Layout:
    """The spatial dimensions of a tensor: (N, C, h, w), (N, h, w, C) or (N, prefix + h * w, C)."""

    kind: Literal["channels-first", "channels-last", "tokens"]
    height: int
    width: int

    @property
    def positions(self) -> int:
        return self.height * self.width

    def to_grid(self, features: Tensor) -> Tensor:
        """Return `features` as (N, C, h, w), without class and register tokens."""
        if self.kind == "tokens":
            features = features[:, -self.positions :].unflatten(1, (self.height, self.width))
        return features if self.kind == "channels-first" else features.permute(0, 3, 1, 2)


def infer_layout(
    module: nn.Module, shape: _Shape, image_size: _ImageSize, *, latest: Layout | None, incoming: Layout | None
) -> Layout | None:
    """Return the layout of an output of `module` with this `shape`, or None if it is not a grid over the image.

    `latest` is the most recent layout in the forward pass. Tokens inherit its grid size, so the patch
    embedding determines the number of prefix tokens. `incoming` is the layout of the module's input, which
    resolves the ambiguity when C, h and w are equal.
    """
    layout = None
    if len(shape) == 4:
        layout = _infer_image_layout(module, shape, image_size, incoming or latest)
    elif len(shape) == 3:
        layout = _infer_token_layout(shape, image_size, latest)
    return layout if layout is not None and layout.positions > 1 else None


def _matches_aspect_ratio(layout: Layout, height: int, width: int) -> bool:
    """Return whether one stride could give this grid, allowing for rounding and for unpadded borders."""
    tolerance = 0 if height == width else 2 * max(height, width)
    return abs(layout.height * width - layout.width * height) <= tolerance


def _infer_image_layout(
    module: nn.Module, shape: _Shape, image_size: _ImageSize, previous: Layout | None
) -> Layout | None:
    nchw, nhwc = Layout("channels-first", *shape[2:]), Layout("channels-last", *shape[1:3])
    if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.MaxPool2d | nn.AvgPool2d) or nchw.positions == 1:
        return nchw
    class_name = type(module).__name__
    if isinstance(module, nn.Linear | nn.LayerNorm):
        prefers_nhwc = "2d" not in class_name  # LayerNorm2d permutes its input, and permutes the result back
    else:
        prefers_nhwc = (previous is not None and previous.kind == nhwc.kind) != (class_name == "Permute")
    candidates = [nhwc, nchw] if prefers_nhwc else [nchw, nhwc]
    for layout in candidates:
        if previous and (layout.height, layout.width) == (previous.height, previous.width):
            return layout
    return next((layout for layout in candidates if _matches_aspect_ratio(layout, *image_size)), None)


def _infer_token_layout(shape: _Shape, image_size: _ImageSize, latest: Layout | None) -> Layout | None:
    _, num_tokens, channels = shape
    if latest is not None and 0 <= num_tokens - latest.positions <= _MAX_PREFIX_TOKENS:
        return Layout("tokens", latest.height, latest.width)
    if latest is not None and channels == latest.positions and latest.kind == "channels-first":
        return None  # a feature map flattened to (N, C, h * w)
    image_height, image_width = image_size
    for num_patches in range(num_tokens, max(num_tokens - _MAX_PREFIX_TOKENS, 4) - 1, -1):
        exact_height = math.sqrt(num_patches * image_height / image_width)
        for height in (max(math.floor(exact_height), 1), math.ceil(exact_height)):
            width, remainder = divmod(num_patches, height)
            if remainder == 0 and abs(height * image_width - width * image_height) < max(image_size):
                return Layout("tokens", height, width)
    return None
