import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from seewhy.errors import NonFiniteError
from seewhy.saliency import deletion, insertion, occlusion


def compute_reference_curve(model, image, values, step, is_insertion):
    """Return the curve and its area, with one forward pass per step."""
    impulse = np.zeros((11, 11))
    impulse[5, 5] = 1
    kernel = ndimage.gaussian_filter(impulse, 5)
    sharp = image.numpy().copy()
    blurred = np.stack([ndimage.correlate(channel, kernel, mode="constant") for channel in sharp])
    current, end = (blurred, sharp) if is_insertion else (sharp, np.zeros_like(sharp))
    target = model(image[None]).argmax()
    order = np.argsort(values.numpy().ravel(), kind="stable")[::-1]
    curve = []
    for index in range(math.ceil(values.numel() / step) + 1):
        curve.append(model(torch.from_numpy(current)[None]).softmax(1)[0, target].item())
        rows, columns = np.unravel_index(order[index * step : (index + 1) * step], values.shape)
        current[:, rows, columns] = end[:, rows, columns]
    return curve, (sum(curve) - curve[0] / 2 - curve[-1] / 2) / (len(curve) - 1)


@pytest.mark.parametrize("metric", [deletion, insertion])
@pytest.mark.parametrize("step", [None, 45, 10_000])
def test_curves_match_reference_implementation(metric, step, cnn, images):
    maps = torch.randn(3, 20, 28).relu()  # half of the pixels are tied
    result = metric(cnn, images, maps, step=step, batch_size=4)
    for index in range(3):
        curve, area = compute_reference_curve(cnn, images[index], maps[index], step or 28, metric is insertion)
        assert_close(result.curves[index], torch.tensor(curve))
        assert result.areas[index].item() == pytest.approx(area, abs=1e-6)
    assert torch.equal(result.targets, cnn(images).argmax(1))


def test_deletion_matches_known_values():
    image = torch.tensor([0.1, 0.4, 0.2, 0.3]).view(1, 1, 2, 2)
    result = deletion(lambda batch: batch.sum((1, 2, 3)), image, image[0], step=3, output="probabilities")
    assert_close(result.curves, torch.tensor([[1.0, 0.1, 0.0]]))
    assert_close(result.fractions, torch.tensor([0, 0.75, 1]))
    assert_close(result.areas, torch.tensor([0.3]))


def test_deletion_area_is_lowest_for_map_of_target_class(two_region_model):
    image, targets = torch.ones(1, 3, 28, 42), [[0, 1]]
    maps = occlusion(two_region_model, image, targets)
    matched, swapped = (
        deletion(two_region_model, image, maps, targets),
        deletion(two_region_model, image, maps.flip(1), targets),
    )
    assert (matched.areas < swapped.areas / 5).all()
    assert_close(matched.curves[:, 1], deletion(two_region_model, image, maps[:, 1].numpy(), 1).curves)


@pytest.mark.parametrize(
    ("maps", "options", "message"),
    [
        (torch.zeros(3, 5, 7), {}, r"pass \(3, 20, 28\)"),
        (torch.zeros(3, 2, 20, 28), {}, r"\(3, 2, 20, 28\)"),
        (torch.zeros(3, 20, 28), {"step": 0.1}, "step is 0.1"),
    ],
)
def test_invalid_maps_or_step_raise(maps, options, message, cnn, images):
    with pytest.raises(ValueError, match=message):
        insertion(cnn, images, maps, **options)


def test_non_finite_maps_raise(cnn, images):
    with pytest.raises(NonFiniteError):
        insertion(cnn, images, torch.full((3, 20, 28), torch.nan))
