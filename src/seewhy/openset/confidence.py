"""Scorers of the classifier's confidence. They need no fitting."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.openset.scorer import Scorer


class Softmax(Scorer):
    """The maximum softmax probability (Hendrycks & Gimpel 2017), as the log-odds against the top class.

    This ranks like one minus the top probability, but does not round to a tie for confident predictions.
    """

    is_trainable = False

    def forward(self, logits: Tensor) -> Tensor:
        top_logit, top_class = logits.max(1, keepdim=True)
        return logits.scatter(1, top_class, -torch.inf).logsumexp(1) - top_logit[:, 0]


class MaxLogit(Scorer):
    """The negative of the largest logit (Vaze et al. 2022)."""

    is_trainable = False

    def forward(self, logits: Tensor) -> Tensor:
        return -logits.amax(1)


class Energy(Scorer):
    """The negative log-sum-exp of the logits (Liu et al. 2020)."""

    is_trainable = False

    def forward(self, logits: Tensor) -> Tensor:
        return -logits.logsumexp(1)


class Scale(Scorer):
    """SCALE (Xu et al. 2024): the energy after scaling the features by exp(their sum / the sum of the largest).

    `head`, which is copied, maps the features to logits. The largest features are those above the quantile
    `percentile`. The paper's features come from a ReLU; of signed features, the positive part sets the factor.
    """

    input_kind = "features"
    is_trainable = False
    weight: Tensor
    bias: Tensor

    def __init__(self, head: nn.Linear | None = None, *, percentile: float = 0.85) -> None:
        if not 0 <= percentile < 1:
            raise ValueError(f"percentile is {percentile}; pass a fraction from 0 to below 1")
        super().__init__(percentile=percentile)
        if head is not None:
            weight = head.weight.detach().float().clone()
            bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach().float().clone()
            self.load_buffers({"weight": weight, "bias": bias, "width": torch.tensor(weight.shape[1])})

    def forward(self, features: Tensor) -> Tensor:
        if not hasattr(self, "weight"):
            raise ValueError("SCALE needs the classifier's last linear layer; pass it as Scale(head)")
        feature_dim, positive = features.shape[1], features.relu()
        largest = positive.topk(max(feature_dim - round(feature_dim * self.options["percentile"]), 1)).values
        factor = (positive.sum(1) / largest.sum(1).clamp(min=1e-12)).exp()
        return -F.linear(features * factor[:, None], self.weight, self.bias).logsumexp(1)
