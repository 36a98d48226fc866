"""Adversarial Complementary Learning (arXiv 1804.06962)."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.saliency.scaling import normalize

from .checks import check_fraction, check_input_shape, check_integer


class ACoL(nn.Module):
    """Two heads on the last (N, channels, H, W) feature maps, directly before the classifier's average pooling.

    `forward` runs the first head, which alone makes the prediction. In training, add `extra_loss` to the loss
    after each pass. Unlike in the paper, the heads are residual, start as the identity and share the classifier.

    Args:
        width: The hidden channels of a head; the paper has 1024.
        threshold: The second head's input is erased where the first's class map, in [0, 1], is at least this.
    """

    def __init__(self, channels: int, *, width: int = 128, threshold: float = 0.7) -> None:
        super().__init__()
        self.channels = check_integer("channels", channels)
        self.threshold = check_fraction("threshold", threshold)
        self.first, self.second = (_build_head(channels, check_integer("width", width)) for _ in range(2))
        self._state = threading.local()  # not a subclass, because torch.compile loses writes to those

    def forward(self, x: Tensor) -> Tensor:
        check_input_shape(self, x, self.channels)
        output = x + self.first(x)
        if self.training and not torch.compiler.is_exporting():
            self._state.activations = x, output.detach()
        return output

    def extra_loss(self, labels: Tensor, head: nn.Linear) -> Tensor:
        """Return the second head's (N,) cross-entropy on this thread's last pass. `head` is the classifier."""
        if getattr(self._state, "activations", None) is None:
            raise RuntimeError("each extra_loss call needs a forward pass in training mode, on its thread")
        (x, output), self._state.activations = self._state.activations, None
        weight = head.weight.flatten(1)
        features = self._run_second_head(x, _compute_class_maps(output, weight[labels].detach()))
        return F.cross_entropy(F.linear(features.mean((2, 3)), weight, head.bias), labels, reduction="none")

    def fused_maps(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the maximum of the two heads' (N, H, W) class maps, each in [0, 1], for the layer's input `x`.

        `weights` is (N, C): the row of the classifier's weight for each image's class.
        """
        first_maps = _compute_class_maps(x + self.first(x), weights)
        return torch.maximum(first_maps, _compute_class_maps(self._run_second_head(x, first_maps), weights))

    def _run_second_head(self, x: Tensor, first_maps: Tensor) -> Tensor:
        erased = x * (first_maps < self.threshold)[:, None]
        return erased + self.second(erased)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_state": None}  # thread-local storage and graphs cannot be copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_state": threading.local()})

    def extra_repr(self) -> str:
        return f"{self.channels}, threshold={self.threshold}"


def _build_head(channels: int, width: int) -> nn.Sequential:
    projection = nn.Conv2d(width, channels, 1, bias=False)
    nn.init.zeros_(projection.weight)
    conv1, conv2 = nn.Conv2d(channels, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
    return nn.Sequential(conv1, nn.ReLU(), conv2, nn.ReLU(), projection)


def _compute_class_maps(features: Tensor, weights: Tensor) -> Tensor:
    if weights.shape[1] != features.shape[1]:
        raise ValueError(
            f"the classifier takes {weights.shape[1]} features, but ACoL has {features.shape[1]} channels; "
            "insert ACoL after the last feature maps, in a model that averages those into one linear layer"
        )
    return normalize((features.float() * weights[:, :, None, None]).sum(1))
