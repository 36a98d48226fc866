"""The error of each RISE estimator against the converged map."""

import hashlib
from collections import defaultdict
from pathlib import Path

import torch
from saliency_inputs import SIZE, Sample, load_imagenet_samples, load_model, load_or_compute, print_table
from torch import Tensor, nn

from seewhy import saliency
from seewhy.saliency.masks import CHUNK_SIZE, MaskDistribution, Masks
from seewhy.saliency.models import open_black_box
from seewhy.saliency.random_masking import MaskBasis, PlainEstimator, RegressionEstimator, predict_masked

DISTRIBUTION = MaskDistribution(SIZE, SIZE)
BASELINE = "plain, 8000"
SCORED = (BASELINE, "regression, 500", "regression, 1000")


def predict_under_masks(model: nn.Module, sample: Sample, chunks: list[Masks], cache: Path) -> tuple[Masks, Tensor]:
    """Return all the masks, and the probability of the top class under each."""
    masks = Masks(torch.cat([chunk.grids for chunk in chunks]), torch.cat([chunk.offsets for chunk in chunks]))

    def compute_probabilities() -> Tensor:
        with open_black_box(model, sample.image, None, "logits", None) as black_box:
            image, targets = sample.image[0], black_box.targets
            return torch.cat([predict_masked(black_box, image, targets, DISTRIBUTION, chunk)[:, 0] for chunk in chunks])

    digest = hashlib.sha256(masks.grids.numpy().tobytes() + masks.offsets.numpy().tobytes()).hexdigest()
    return masks, load_or_compute(cache / f"{sample.name}-{digest[:12]}.pt", compute_probabilities)


def estimate_map(
    estimator_class: type[RegressionEstimator | PlainEstimator], masks: Masks, values: Tensor
) -> tuple[Tensor, float]:
    estimator = estimator_class(DISTRIBUTION, 1)
    for start in range(0, len(values), CHUNK_SIZE):
        estimator.update(masks[start : min(start + CHUNK_SIZE, len(values))], values[start : start + CHUNK_SIZE, None])
    maps, noise = estimator.estimate_maps()
    return maps[0].double(), noise.item()


def compute_reference_map(masks: Masks, probabilities: Tensor) -> tuple[Tensor, float]:
    """Return the plain average with a control variate, and the fraction of its variance that is noise.

    The part of the probability that is linear in the mask is integrated exactly and the rest is averaged
    pixel by pixel. Nothing is shrunk or truncated, so the bias of the regression estimator counts as error.
    """
    basis = MaskBasis(DISTRIBUTION)
    features, centered = basis.project_masks(masks), probabilities - probabilities.mean()
    features -= features.mean(0)
    slopes = torch.linalg.lstsq(features, centered[:, None]).solution.T
    residuals = centered - features @ slopes[0]
    reference = basis.render_maps(slopes)[0] + estimate_map(PlainEstimator, masks, residuals)[0]
    left, right = masks.compute_factors(DISTRIBUTION.rows, DISTRIBUTION.columns)
    mask_variances = torch.cat([(a @ b).var((1, 2)) for a, b in zip(left.split(8), right.split(8), strict=True)])
    noise = mask_variances @ residuals**2 / (len(masks) * DISTRIBUTION.keep_probability) ** 2
    return reference, float(noise / reference.var())


def measure_sample(model: nn.Module, sample: Sample, seed: int, cache: Path) -> dict[str, dict[str, float]]:
    independent = predict_under_masks(
        model, sample, list(DISTRIBUTION.sample_masks(8000, balanced=False, seed=1000 + seed)), cache
    )
    masks, probabilities = predict_under_masks(
        model, sample, list(DISTRIBUTION.sample_masks(1000, balanced=True, seed=seed)), cache
    )
    reference, reference_noise = compute_reference_map(*independent)
    estimates = {
        BASELINE: estimate_map(PlainEstimator, *independent),
        "plain, 1000": estimate_map(PlainEstimator, independent[0], independent[1][:1000]),
        **{
            f"regression, {count}": estimate_map(RegressionEstimator, masks, probabilities[:count])
            for count in (500, 750, 1000)
        },
    }
    results = {}
    for name, (values, estimated_noise) in estimates.items():
        r_squared = torch.stack([values.flatten(), reference.flatten()]).corrcoef()[0, 1].item() ** 2
        # The reference has the same noise as the plain average, which biases r^2 up for it and down for the rest.
        corrected = r_squared * (1 - reference_noise) if name.startswith("plain") else r_squared / (1 - reference_noise)
        results[name] = {"error": 1 - corrected, "uncorrected": 1 - r_squared, "estimated_noise": estimated_noise}
        for metric in (saliency.deletion, saliency.insertion) if name in SCORED else ():
            digest = hashlib.sha256(values.float().numpy().tobytes()).hexdigest()
            results[name][metric.__name__] = load_or_compute(
                cache / f"{sample.name}-{metric.__name__}-{digest[:12]}.pt",
                lambda metric=metric, maps=values[None]: metric(model, sample.image, maps, step=1792).areas.item(),
            )
    return results


def print_results(title: str, sample_results: list[dict[str, dict[str, float]]]) -> None:
    columns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for results in sample_results:
        for name, metrics in results.items():
            for column, value in metrics.items():
                columns[name][column].append(value)
    rows = []
    for name, metrics in columns.items():
        values = {column: torch.tensor(numbers) for column, numbers in metrics.items()}
        ratios = values["error"] / torch.tensor(columns[BASELINE]["error"])
        noise_ratios = (values["estimated_noise"] / values["error"]).quantile(torch.tensor([0.1, 0.5, 0.9]))
        rows.append(
            {
                "estimator, passes": name,
                "median error": f"{values['error'].quantile(0.5):.3f}",
                "uncorrected": f"{values['uncorrected'].quantile(0.5):.3f}",
                "median ratio to baseline": f"{ratios.quantile(0.5):.2f}",
                "closer than baseline": f"{(ratios < 1).sum()} of {len(ratios)}",
                "noise / error (10%, 50%, 90%)": ", ".join(f"{value:.2f}" for value in noise_ratios),
                **{key: f"{values[key].mean():.3f}" if key in values else "" for key in ("deletion", "insertion")},
            }
        )
    print_table(title, rows)


def main(data_directory: Path, models: list[str], count: int, bfloat16: bool, cache: Path) -> None:
    all_results = []
    for name in models:
        model = load_model(name, bfloat16=bfloat16)
        directory = cache / f"{name}-{'bfloat16' if bfloat16 else 'float32'}"
        samples = load_imagenet_samples(data_directory, model, count)
        results = [measure_sample(model, sample, seed, directory) for seed, sample in enumerate(samples)]
        print_results(name, results)
        all_results += results
    print_results("All models", all_results)
