"""The initial weights of a decoupled, decomposed or pruned layer."""

from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular

from seewhy.decomposition.factored import BranchParameters
from seewhy.decomposition.geometry import DECOUPLING_ORDERS, Scheme
from seewhy.decomposition.statistics import Moments, regularize_moment

_PRUNING_STEPS = 16


class Decoupling:
    """Network decoupling (Guo et al. 2018, arXiv 1808.05517): a convolution as a sum of separable pairs.

    The pairs come from the SVD of each output channel's slice of `weight` if `order` is pointwise-first, and of
    each input channel's if it is depthwise-first.
    """

    def __init__(self, weight: Tensor, order: str) -> None:
        self._is_depthwise_first = order == "depthwise-first"
        self._kernel_size, self._dtype = weight.shape[2:], weight.dtype
        slices = weight.detach().cpu().double().flatten(2)
        slices = slices.transpose(0, 1) if self._is_depthwise_first else slices
        self._u, self._singular_values, self._vh = torch.linalg.svd(slices, full_matrices=False)
        self.full_rank = self._singular_values.shape[1]

    def find_rank(self, energy: float) -> int:
        """Return the lowest rank that retains the fraction `energy` of the squared weights, averaged over slices."""
        if energy >= 1:
            return self.full_rank
        cumulative = self._singular_values.square().cumsum(1)
        cumulative = cumulative[cumulative[:, -1] > 0]
        return int(((cumulative / cumulative[:, -1:]).mean(0) < energy).sum()) + 1

    def compute_parameters(self, rank: int, bias: Tensor | None) -> BranchParameters:
        """Return the `rank` leading pairs. `bias` goes into a last stage, where padding cannot affect it."""
        branches: BranchParameters = []
        for index in range(rank):
            pointwise = (self._u[:, :, index] * self._singular_values[:, index, None]).to(self._dtype)
            depthwise = self._vh[:, index].reshape(-1, 1, *self._kernel_size).to(self._dtype)
            if self._is_depthwise_first:
                first, second = depthwise, pointwise.T[:, :, None, None]
            else:
                first, second = pointwise[:, :, None, None], depthwise
            branches.append([(first, None), (second, bias if index == 0 else None)])
        return branches


class Factorizer:
    """Computes one layer's parameters under any `Scheme`. Each factorization is computed once, for all ranks.

    Spatial (Jaderberg et al. 2014) and channel decomposition (Zhang et al. 2015) truncate the SVD of the weights and
    of the outputs. Unlike in the papers, both are first whitened by the input moments and the output importance.
    """

    def __init__(self, weight: Tensor, bias: Tensor, moments: Moments) -> None:
        self.weight, self.bias, self.moments = weight, bias, moments
        self._decouplings: dict[str, Decoupling] = {}

    def compute_parameters(self, scheme: Scheme) -> BranchParameters:
        weight, bias, mean = self.weight, self.bias, self.moments.output_mean
        if scheme.split in DECOUPLING_ORDERS:
            if scheme.split not in self._decouplings:
                self._decouplings[scheme.split] = Decoupling(weight, scheme.split)
            return self._decouplings[scheme.split].compute_parameters(scheme.ranks[0], bias)
        stages: list[tuple[Tensor, Tensor | None]] = []
        if "spatial" in scheme.split:
            vertical, horizontal = self._spatial_factors
            stages, weight = [(vertical[: scheme.ranks[0]], None)], horizontal[:, : scheme.ranks[0]]
        if "channel" not in scheme.split:
            return [[*stages, (weight, bias)]]
        encoder, decoder = (factor[: scheme.ranks[-1]] for factor in self._channel_factors)
        reduced = (encoder @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        return [[*stages, (reduced, encoder @ (bias - mean)), (decoder.T[:, :, None, None], mean)]]

    def prune_layer(self, in_channels: int, outputs: Tensor) -> "Factorizer":
        """Return the factorizer of the layer that keeps `in_channels` inputs and the output channels `outputs`."""
        weight, inputs = self.weight, torch.arange(in_channels)
        if weight.shape[:2] == (len(outputs), in_channels):
            return self
        if in_channels < weight.shape[1]:
            weight, inputs = self.pruner.compute_weight(in_channels), self.pruner.select_channels(in_channels)
        moments = self.moments.select_channels(inputs, outputs, weight.shape[2])
        return Factorizer(weight[outputs], self.bias[outputs], moments)

    @cached_property
    def pruner(self) -> "Pruner":
        return Pruner(self.weight, self.moments)

    @cached_property
    def _importance_factor(self) -> Tensor:
        return _compute_cholesky(self.moments.importance / self.moments.importance.diagonal().mean())

    @cached_property
    def _channel_factors(self) -> tuple[Tensor, Tensor]:
        """The rows that project the outputs onto their principal components, and those that project back."""
        factor = self._importance_factor
        covariance = regularize_moment(self.moments.output_covariance, self.moments.row_count)
        basis = _compute_principal_axes(factor.T @ covariance @ factor)
        return (factor @ basis).T, solve_triangular(factor.T, basis, upper=True).T

    @cached_property
    def _spatial_factors(self) -> tuple[Tensor, Tensor]:
        """The (rank, in, kh, 1) and (out, rank, 1, kw) weights at full rank."""
        moments, (out_channels, in_channels, height, width) = self.moments, self.weight.shape
        within = _compute_cholesky(regularize_moment(moments.within_column, moments.row_count))
        normalized = moments.between_columns / (moments.between_columns.trace() + 1e-30)
        between = _compute_cholesky(regularize_moment(normalized, 100))
        whitened = within.T @ self.weight.permute(2, 1, 3, 0).reshape(height * in_channels, -1)
        weighted = (between.T @ whitened.unflatten(1, (width, -1)) @ self._importance_factor).flatten(1)
        basis = _compute_principal_axes(weighted @ weighted.T)
        vertical = solve_triangular(within.T, basis, upper=True).T.reshape(-1, height, in_channels, 1)
        horizontal = (basis.T @ whitened).reshape(-1, 1, width, out_channels)
        return vertical.transpose(1, 2), horizontal.permute(3, 0, 1, 2)


def _compute_cholesky(moment: Tensor) -> Tensor:
    return cholesky(moment.double()).float()


def _compute_principal_axes(moment: Tensor) -> Tensor:
    """Return the eigenvectors as columns, by descending eigenvalue."""
    return torch.linalg.eigh(moment / (moment.trace() + 1e-30)).eigenvectors.flip(1)


class Pruner:
    """Channel pruning (He et al. 2017): removes the input channels of one layer that the others predict.

    The paper selects channels with a LASSO and refits the rest. Here they are removed by backward elimination, a few
    at a time by the error that remains after refitting, so one run serves every channel count.
    """

    def __init__(self, weight: Tensor, moments: Moments) -> None:
        _, channels, height, _ = weight.shape
        center = slice(height // 2 * channels, (height // 2 + 1) * channels)
        self._weight = weight
        self._moment = regularize_moment(moments.within_column[center, center], moments.row_count)
        self._sensitivity = moments.importance.diagonal() @ weight.square().sum((2, 3))
        self._ranking, self._unranked_count = torch.arange(channels), channels  # most important first

    def select_channels(self, count: int) -> Tensor:
        """Return the indices of the `count` most important channels, in ascending order."""
        while self._unranked_count > count:
            remaining = self._ranking[: self._unranked_count]
            precision = torch.cholesky_inverse(cholesky(self._moment[remaining][:, remaining]))
            removal_errors = self._sensitivity[remaining] * (1 / precision.diagonal())
            self._ranking[: self._unranked_count] = remaining[removal_errors.argsort(descending=True)]
            self._unranked_count -= max(len(self._ranking) // _PRUNING_STEPS, 1)
        return self._ranking[:count].sort().values

    def compute_weight(self, count: int) -> Tensor:
        """Return the weight for `count` input channels, with the regression of the removed ones folded in."""
        selected = self.select_channels(count)
        removed = torch.ones(len(self._ranking), dtype=torch.bool).index_fill_(0, selected, False)
        rows = self._moment[selected]
        slopes = torch.cholesky_solve(rows[:, removed], cholesky(rows[:, selected]))
        return self._weight[:, selected] + torch.einsum("orhw,sr->oshw", self._weight[:, removed], slopes)
