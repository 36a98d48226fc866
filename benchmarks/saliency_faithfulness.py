"""Deletion, insertion and the pointing game for each method, and for two baselines that ignore the model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from saliency_inputs import (
    SIZE,
    Sample,
    load_bird_samples,
    load_imagenet_samples,
    load_model,
    load_or_compute,
    print_table,
)
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from seewhy import saliency

STEP = 1792  # as in the authors' run over a full dataset


def make_random_map(model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
    """Return smooth noise. Pixel noise would win at deletion only by making the image out-of-distribution."""
    coarse = torch.rand(1, 1, 7, 7, generator=torch.Generator().manual_seed(int(images.abs().sum())))
    return nn.functional.interpolate(coarse, SIZE, mode="bicubic")[0]


def make_centered_blob(model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
    distance = (torch.arange(SIZE) - (SIZE - 1) / 2).square()
    return -(distance[:, None] + distance)[None]


def measure_method(model: nn.Module, sample: Sample, method: Callable[..., Tensor]) -> Tensor:
    """Return deletion and insertion for the top class, and whether the label's map peaks in a box."""
    with torch.no_grad():
        top_class = model(sample.image.to(next(model.parameters()).dtype)).argmax().item()
    maps = method(model, sample.image, torch.tensor([[top_class, sample.label]]))
    top_map, label_map = maps.unbind(1) if maps.ndim == 4 else (maps, maps)
    areas = [
        metric(model, sample.image, top_map, top_class, step=STEP).areas
        for metric in (saliency.deletion, saliency.insertion)
    ]
    return torch.cat([*areas, saliency.pointing_game(label_map, [sample.boxes]).hits])


def add_bird_head(model: nn.Module, data_directory: Path, cache: Path) -> nn.Module:
    """Give a backbone a linear head on its class token, fitted on 200 training images."""
    dtype = next(model.parameters()).dtype

    def fit_head() -> dict[str, Tensor]:
        samples = load_bird_samples(data_directory, "train", model, 200)
        with torch.no_grad():
            features = torch.cat([model(sample.image.to(dtype)) for sample in samples]).float()
        regression = LogisticRegression(C=0.1, max_iter=500).fit(features, [sample.label for sample in samples])
        return {"weight": torch.tensor(regression.coef_), "bias": torch.tensor(regression.intercept_)}

    weights = load_or_compute(cache / "head.pt", fit_head)
    model.reset_classifier(len(weights["bias"]))
    model.get_classifier().to(dtype).load_state_dict(weights)
    return model.eval()


def main(data_directory: Path, models: list[str], count: int, skip: list[str], bfloat16: bool, cache: Path) -> None:
    for name in models:
        directory = cache / f"{name}-{'bfloat16' if bfloat16 else 'float32'}"
        if "dinov2" in name:  # it has no ImageNet head
            model = add_bird_head(load_model(name, bfloat16=bfloat16, img_size=SIZE), data_directory, directory)
            samples = load_bird_samples(data_directory, "test", model, count)
        else:
            model = load_model(name, bfloat16=bfloat16)
            samples = load_imagenet_samples(data_directory, model, count)
        methods = {**saliency.METHODS, "random": make_random_map, "centered blob": make_centered_blob}
        if name.startswith("vit"):
            methods["grad-cam, hold_norms=False"] = partial(saliency.grad_cam, hold_norms=False)
        methods = {key: method for key, method in methods.items() if key not in skip}
        results = [
            [
                load_or_compute(directory / f"{sample.name}-{key}.pt", partial(measure_method, model, sample, method))
                for key, method in methods.items()
            ]
            for sample in samples
        ]
        print_results(f"{name}, {count} images", list(methods), torch.stack([torch.stack(row) for row in results]))


def print_results(title: str, names: list[str], results: Tensor) -> None:
    """Print (images, methods, 3) results. The margin is paired, as images differ more than methods."""
    differences = results[..., 1] - results[..., 0]
    margins = differences - differences[:, names.index("cam"), None]
    rows = [
        {
            "method": name,
            "deletion": f"{scores[:, 0].mean():.3f}",
            "insertion": f"{scores[:, 1].mean():.3f}",
            "insertion - deletion, against cam": f"{margin.mean():+.3f} ± {margin.std() / len(margin) ** 0.5:.3f}",
            "pointing": f"{scores[:, 2].mean():.2f}",
        }
        for name, scores, margin in zip(names, results.unbind(1), margins.T, strict=True)
    ]
    print_table(title, rows)
