"""Layers that erase the most discriminative regions in training, so that a network learns the full object.

All are the identity in evaluation mode, and draw from PyTorch's global generator, as `Dropout` does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .checks import check_fraction, check_input_shape, check_integer, check_odd


class Eraser(nn.Module):
    """A layer without parameters that acts in training mode only."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = check_fraction("p", p)

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x)
        return self.erase_regions(x) if self.training else x

    def erase_regions(self, x: Tensor) -> Tensor:
        """Return an erased copy of the (N, C, H, W) tensor `x`."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if k[0] != "_" and k != "training")

    def _sample_bernoulli(self, x: Tensor, *shape: int) -> Tensor:
        return torch.rand(shape, device=x.device) < self.p


class ADL(Eraser):
    """Attention-based Dropout Layer (arXiv 1908.10028). Insert it after a ReLU.

    The attention is the mean over channels. With probability `p`, drawn once per batch, the layer erases the
    pixels whose attention is at least `threshold` times their image's maximum. Otherwise, it weights every pixel
    by the sigmoid of its attention. The output is not rescaled.
    """

    def __init__(self, *, p: float = 0.75, threshold: float = 0.9) -> None:
        super().__init__(p)
        self.threshold = check_fraction("threshold", threshold)

    def erase_regions(self, x: Tensor) -> Tensor:
        attention = x.mean(1, keepdim=True)
        keep_mask = attention < self.threshold * attention.amax((2, 3), keepdim=True)
        return x * torch.where(self._sample_bernoulli(x), keep_mask.to(x.dtype), attention.sigmoid())


class MaxDrop(Eraser):
    """Max-drop (Park and Kwak, 2016): zero each maximum activation with probability `p`. Ties go to the first.

    The true maximum is dropped even when no value is positive; the authors' code then drops index 0.

    Args:
        mode: "feature" drops the spatial maximum of each channel, and scales the output by
            `1 / (1 - p * patch**2 / (H * W))`. "channel" drops the largest channel at each pixel, unscaled.
        patch: The size of the square that is zeroed around a maximum, in "feature" mode.
    """

    def __init__(self, *, p: float = 0.1, mode: str = "feature", patch: int = 1) -> None:
        super().__init__(p)
        if mode not in ("feature", "channel"):
            raise ValueError(f"mode must be 'feature' or 'channel', not {mode!r}")
        if mode == "channel" and patch != 1:
            raise ValueError(f"patch={patch!r} needs mode='feature'; channels have no neighborhood")
        self.mode = mode
        self.patch = check_odd("patch", patch)

    def erase_regions(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        if self.mode == "channel":
            is_max = torch.arange(channels, device=x.device)[:, None, None] == x.argmax(1, keepdim=True)
            return x * ~(is_max & self._sample_bernoulli(x, batch_size, 1, height, width))
        argmax = x.flatten(2).argmax(2)[:, :, None, None]
        rows = (torch.arange(height, device=x.device)[:, None] - argmax // width).abs() <= self.patch // 2
        columns = (torch.arange(width, device=x.device) - argmax % width).abs() <= self.patch // 2
        keep_rate = 1 - self.p * min(self.patch, height) * min(self.patch, width) / (height * width)
        x = x * ~(rows & self._sample_bernoulli(x, batch_size, channels, 1, 1) & columns)
        return x / keep_rate if keep_rate > 0 else x


class HideAndSeek(Eraser):
    """Hide-and-Seek (arXiv 1704.04232): tile each image from the top left, and zero each cell with probability `p`.

    The input should be normalized, so that zero is the mean color. The output is not rescaled.

    Args:
        cell: The cell size in pixels, or several sizes, of which each image draws one; None leaves the image
            unchanged. The default is the paper's mixed setting for 224-pixel images.
    """

    def __init__(self, *, p: float = 0.5, cell: int | Sequence[int | None] = (None, 16, 32, 44, 56)) -> None:
        super().__init__(p)
        sizes = cell if isinstance(cell, Sequence) else [cell]
        self.cell = tuple(None if size is None else check_integer("cell", size) for size in sizes)
        if not any(self.cell):
            raise ValueError(f"cell must contain at least one size in pixels, not {cell!r}")

    def erase_regions(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        choices = torch.tensor([size or 0 for size in self.cell], device=x.device)
        sizes = choices[torch.randint(len(self.cell), (batch_size, 1, 1), device=x.device)]
        min_size = min([size for size in self.cell if size])
        is_hidden = self._sample_bernoulli(x, batch_size, -(-height // min_size), -(-width // min_size))
        is_hidden, sizes = is_hidden & (sizes > 0), sizes.clamp(min=min_size)
        image_indices = torch.arange(batch_size, device=x.device)[:, None, None]
        rows = torch.arange(height, device=x.device)[:, None] // sizes
        columns = torch.arange(width, device=x.device) // sizes
        return x * ~is_hidden[image_indices, rows, columns][:, None]
