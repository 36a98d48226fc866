"""Localization maps, which cover the full object, from the attributions and features of one forward pass.

Attributions mark the most discriminative region. They are propagated: each position takes the mean score of
the positions with similar features. Between such steps a soft threshold pushes the scores toward foreground
or background, so that they converge on the object's boundary. Similarity is class-agnostic, so regions with
little attribution are attenuated at the end.

Maps are (N, h, w) in [0, 1]. All operations export to ONNX. The constants are the same for every model and
dataset; docs/localization.md says how they were chosen.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seewhy.saliency.scaling import normalize


class _SoftThreshold(NamedTuple):
    midpoint: float  # the score at which foreground and background are equally probable
    slope: float
    border_penalty: float  # subtracted at the image border, except where there is a seed
    mean_weight: float = 0  # this multiple of the mean score raises the midpoint, to exclude noisy texture


class _ClassGate(NamedTuple):
    num_steps: int  # of diffusing the attribution within a region
    purity_weight: float  # of the balance of positive and negative attribution, relative to the best region
    strength_weight: float  # of the attribution itself, as a fraction of the best region's
    bias: float


_ATTENTION_THRESHOLDS = _SoftThreshold(0.06, 6, 0.5, 0.6), _SoftThreshold(0.45, 25, 0.5, 0.4)
_ATTENTION_GATE = _ClassGate(num_steps=6, purity_weight=5.3, strength_weight=9, bias=0.9)
_GRADIENT_THRESHOLDS = _SoftThreshold(0.37, 12, 0.45), _SoftThreshold(0.22, 30, 0.16)
_GRADIENT_GATE = _ClassGate(num_steps=3, purity_weight=4, strength_weight=7, bias=-0.4)
_MIN_GATE = 0.1  # the factor for a region of another class
# All pairs of positions are compared, so a larger grid would cost more than the network.
_MIN_GRID_SIZE, _MAX_GRID_SIZE = 14, 32
_EPSILON = 1e-12


def localize_from_attention(attribution: Tensor, runner_up: Tensor, attention: Tensor, keys: Tensor) -> Tensor:
    """Return localization maps for a transformer that classifies from its class token.

    Args:
        attribution: (N, h, w), each patch's contribution to the class's logit through the class token.
        runner_up: The same for the most probable other class.
        attention: (N, h, w), the attention of the class token to each patch.
        keys: (N, C, h, w), the keys of the last attention.
    """
    seeds = normalize(normalize(attribution.relu()) + 0.3 * normalize(attention))
    # An isolated patch is more often noise than an object.
    seeds = normalize(seeds + 1.4 * F.avg_pool2d(seeds[:, None], 3, 1, 1)[:, 0])
    affinity = _compute_affinity([(_standardize_features(keys), 5.8)], self_penalty=1.5)
    scores = _propagate_scores(seeds, affinity)
    for threshold in _ATTENTION_THRESHOLDS:
        scores = _propagate_scores(_apply_threshold(scores, seeds, threshold), affinity)
    scores = scores * _compute_gate(scores, attribution - runner_up / 2, _ATTENTION_GATE)
    # A partial closing fills gaps of a cell or two, as behind a twig, without merging neighboring objects.
    closed = -F.max_pool2d(-F.max_pool2d(scores[:, None], 3, 1, 1), 3, 1, 1)
    return normalize(0.6 * scores + 0.4 * closed[:, 0])


def localize_from_gradient(attribution: Tensor, gradient: Tensor, middle: Tensor, fine: Tensor) -> Tensor:
    """Return localization maps for a staged network, whose last feature maps are too coarse to show an edge.

    Args:
        attribution: (N, h, w), the signed class activation map of the last stage.
        gradient: The gradient of the class's logit with respect to `middle`.
        middle: (N, C, H, W), the output of the second-to-last stage.
        fine: The output of the third-to-last stage.
    """
    size = [min(max(length, _MIN_GRID_SIZE), _MAX_GRID_SIZE) for length in middle.shape[2:]]
    fine_size = [min(max(length, low), 2 * low) for length, low in zip(fine.shape[2:], size, strict=True)]
    gradient, middle, fine = gradient.float(), middle.float(), _resize_features(fine.float(), fine_size)
    cues = attribution.relu(), (gradient * middle).abs().sum(1), gradient.square().sum(1).sqrt()
    class_map, contribution, sensitivity = (normalize(_resize_maps(cue, size, "bicubic")) for cue in cues)
    seeds = normalize(0.33 * class_map + 0.78 * contribution + 0.42 * sensitivity)
    # Unsharp masking removes some of the blur of the wide receptive fields.
    seeds = normalize((seeds - _make_blur(seeds, 0.14)(seeds) / 2).relu())

    middle_vectors = _standardize_features(_resize_features(middle, size))
    fine_vectors = _standardize_features(_resize_features(fine, size))
    affinity = _compute_affinity([(middle_vectors, 2.8), (fine_vectors, 4.5)], self_penalty=3)
    scores = foreground = normalize(_propagate_scores(seeds, affinity) + 0.6 * seeds)
    for threshold in _GRADIENT_THRESHOLDS:
        foreground = _apply_threshold(scores, seeds, threshold)
        scores = _propagate_scores(foreground, affinity)
    gate = _compute_gate(scores, _resize_maps(attribution, size), _GRADIENT_GATE)

    # Joint bilateral upsampling: each fine position averages the coarse ones that are similar and near.
    rows, columns = (_compute_log_kernel(fine_size[axis], size[axis], 0.29, fine.device) for axis in (0, 1))
    proximity = (rows[:, None, :, None] + columns[:, None]).flatten(2).flatten(0, 1)
    affinity = (_standardize_features(fine) @ (8 * fine_vectors).mT + proximity).softmax(2)
    upsampled = _propagate_scores(foreground, affinity, fine_size)
    return normalize((_resize_maps(scores, fine_size) + 3 * upsampled) * _resize_maps(gate, fine_size)) ** 1.5


def _standardize_features(features: Tensor) -> Tensor:
    """Return (N, C, h, w) `features` as (N, h * w, C) unit vectors, centered and scaled within each image."""
    vectors = features.float().flatten(2).mT
    vectors = vectors - vectors.mean(1, keepdim=True)
    # Neither a few high-variance channels nor the noise of a low-variance channel may dominate.
    squares = vectors.square()
    deviations = squares.mean(1, keepdim=True).sqrt()
    scales = 1 / (deviations + deviations.mean(2, keepdim=True) / 2 + _EPSILON)
    return vectors * scales * (squares @ scales.square().mT + _EPSILON).rsqrt()


def _compute_affinity(embeddings: Sequence[tuple[Tensor, float]], self_penalty: float) -> Tensor:
    """Return a row-stochastic (N, P, P) matrix from pairs of (N, P, C) unit vectors and their weight."""
    similarity = -self_penalty * torch.eye(embeddings[0][0].shape[1], device=embeddings[0][0].device)
    for vectors, weight in embeddings:
        similarity = torch.baddbmm(similarity, vectors, vectors.mT, alpha=weight)
    return similarity.softmax(2)


def _propagate_scores(scores: Tensor, affinity: Tensor, size: Sequence[int] | None = None) -> Tensor:
    """Return the normalized `affinity`-weighted means of `scores`, on the same grid or on one of `size`."""
    return normalize((scores.flatten(1)[:, None] @ affinity.mT).reshape(-1, *(size or scores.shape[1:])))


def _apply_threshold(scores: Tensor, seeds: Tensor, threshold: _SoftThreshold) -> Tensor:
    """Return the probability that each position is foreground."""
    border = F.max_pool2d(F.pad(seeds.new_zeros(1, *seeds.shape[1:]), (1, 1, 1, 1), value=1), 3, 1)
    midpoint = threshold.midpoint + threshold.mean_weight * scores.mean((1, 2), keepdim=True)
    return torch.sigmoid(threshold.slope * (scores - midpoint - threshold.border_penalty * border * (1 - seeds)))


def _compute_gate(scores: Tensor, attribution: Tensor, gate: _ClassGate) -> Tensor:
    """Return a factor for each position, which is low in regions of small or negative `attribution`."""
    weights = scores.square()[:, None] + 1e-3
    blur = _make_blur(scores, 0.11)
    weight_sums = blur(weights)
    means = torch.stack([attribution, attribution.abs()], 1) / (_get_peak(attribution.abs())[:, None] + _EPSILON)
    for _ in range(gate.num_steps):  # attribution diffuses within the object, and hardly across the background
        means = blur(means * weights) / weight_sums
    signed, magnitude = means[:, 0], means[:, 1]
    purity = signed / (magnitude + 1e-4)
    purity = purity - _get_peak(purity - 2 * (1 - scores))
    strength = signed / _get_peak(signed * scores).clamp(min=1e-3)
    return _MIN_GATE + torch.sigmoid(gate.purity_weight * purity + gate.strength_weight * strength + gate.bias)


def _get_peak(maps: Tensor) -> Tensor:
    return maps.amax((1, 2), keepdim=True)


def _make_blur(maps: Tensor, sigma: float) -> Callable[[Tensor], Tensor]:
    """Return a Gaussian blur for the grid of `maps`. `sigma` is a fraction of the image size."""
    rows, columns = (_compute_log_kernel(size, size, sigma, maps.device).softmax(1) for size in maps.shape[-2:])
    return lambda values: rows @ values @ columns.T


def _compute_log_kernel(output_size: int, input_size: int, sigma: float, device: torch.device) -> Tensor:
    """Return the (output_size, input_size) logarithm of a Gaussian kernel between two grids along one axis."""
    outputs, inputs = ((torch.arange(size, device=device) + 0.5) / size for size in (output_size, input_size))
    return (outputs[:, None] - inputs).square() / (-2 * sigma**2)


def _resize_features(features: Tensor, size: list[int], mode: str = "bilinear") -> Tensor:
    while all(length >= 4 * target for length, target in zip(features.shape[2:], size, strict=True)):
        features = F.avg_pool2d(features, 2)  # interpolation alone would skip positions
    return features if list(features.shape[2:]) == size else F.interpolate(features, size, mode=mode)


def _resize_maps(maps: Tensor, size: list[int], mode: str = "bilinear") -> Tensor:
    return _resize_features(maps[:, None].float(), size, mode)[:, 0]
