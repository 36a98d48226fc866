"""Refitting a rewritten layer, so that it maps its new inputs to the original layer's outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import cholesky

from seewhy.decomposition.factored import BranchParameters
from seewhy.decomposition.geometry import convolve_patches, flatten_patches

MAX_REGRESSORS = 2560
_MIN_ROWS_PER_REGRESSOR = 2  # with fewer, the regression fits mostly noise
_RIDGE_STRENGTHS = (0.003, 0.03, 0.3, 3.0)
_RELU_ITERATIONS = 3


def run_branches(parameters: BranchParameters, patches: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the (N, out) outputs for N `patches`, and the input of the last stage of each branch."""
    outputs, last_inputs = torch.zeros(()), []
    for *leading_stages, last_stage in parameters:
        values = patches
        for stage in leading_stages:
            values = convolve_patches(values, *stage)
        last_inputs.append(values)
        outputs = outputs + convolve_patches(values, *last_stage).flatten(1)
    return outputs, last_inputs


def refit_last_stages(
    parameters: BranchParameters, patches: Tensor, targets: Tensor, row_weights: Tensor, *, feeds_relu: bool
) -> BranchParameters:
    """Return `parameters` with the last stage of each branch fitted to `targets`. Rows are ordered by image.

    With too few rows for a stage's weights, a linear map of its outputs is fitted instead, or else only its bias.
    """
    outputs, last_inputs = run_branches(parameters, patches)
    weights, bias = [branch[-1][0] for branch in parameters], parameters[0][-1][1]
    bias = torch.zeros(len(weights[0])) if bias is None else bias
    is_depthwise = weights[0].shape[1] != last_inputs[0].shape[1]
    max_regressors = 0 if is_depthwise else min(len(patches) // _MIN_ROWS_PER_REGRESSOR, MAX_REGRESSORS)
    if sum(weight[0].numel() for weight in weights) <= max_regressors:
        inputs = torch.cat([flatten_patches(values) for values in last_inputs], dim=1)
        slope, intercept = _fit_correction(inputs, outputs, targets, row_weights, feeds_relu)
        weights = [
            weight + update.unflatten(1, (*weight.shape[2:], -1)).permute(0, 3, 1, 2)
            for weight, update in zip(weights, slope.chunk(len(weights), dim=1), strict=True)
        ]
    elif outputs.shape[1] <= max_regressors:
        slope, intercept = _fit_correction(outputs, outputs, targets, row_weights, feeds_relu)
        weights = [weight + torch.einsum("po,oihw->pihw", slope, weight) for weight in weights]
        intercept = intercept + slope @ bias
    else:
        intercept = row_weights @ (targets - outputs) / row_weights.sum()
    return [
        [*branch[:-1], (weights[index], bias + intercept if index == 0 else None)]
        for index, branch in enumerate(parameters)
    ]


def _fit_correction(
    inputs: Tensor, outputs: Tensor, targets: Tensor, row_weights: Tensor, feeds_relu: bool
) -> tuple[Tensor, Tensor]:
    """Return the slope and intercept of the ridge regression on `inputs` that corrects `outputs` to `targets`."""

    def compute_residual(current: Tensor, expected: Tensor) -> Tensor:
        if feeds_relu:  # a ReLU hides any error between two negative values
            expected = torch.where(expected > 0, expected, current.clamp(max=0))
        return expected - current

    row_weights = row_weights / row_weights.sum()
    mean, sqrt_weights = row_weights @ inputs, row_weights.sqrt()[:, None]
    inputs = inputs - mean
    weighted = inputs * sqrt_weights
    # The last fifth of the rows, and so of the images, selects the ridge strength.
    train, validation = slice(4 * len(inputs) // 5), slice(4 * len(inputs) // 5, None)
    train_moment = weighted[train].T @ weighted[train]
    moment = torch.addmm(train_moment, weighted[validation].T, weighted[validation])
    ridge = torch.diag(moment.diagonal() + 1e-3 * moment.diagonal().mean() + 1e-20)
    residual = compute_residual(outputs, targets)
    intercept = row_weights @ residual
    cross_moment = weighted[train].T @ ((residual - intercept) * sqrt_weights)[train]

    def compute_validation_loss(strength: float) -> float:
        slope = torch.cholesky_solve(cross_moment, cholesky(train_moment + strength * ridge)).T
        corrected = outputs[validation] + F.linear(inputs[validation], slope, intercept)
        errors = compute_residual(corrected, targets[validation])
        return float((errors * sqrt_weights[validation]).square().sum())

    factor = cholesky(moment + min(_RIDGE_STRENGTHS, key=compute_validation_loss) * ridge)
    for remaining_iterations in reversed(range(_RELU_ITERATIONS if feeds_relu else 1)):
        intercept = row_weights @ residual
        slope = torch.cholesky_solve(weighted.T @ (residual * sqrt_weights), factor).T
        if remaining_iterations:
            correction = F.linear(inputs, slope, intercept)
            residual = correction + compute_residual(outputs + correction, targets)
    return slope, intercept - slope @ mean
