import pytest
import torch
from captum.attr import Occlusion
from torch.testing import assert_close

from seewhy.saliency import occlusion


@pytest.mark.parametrize(("window", "stride"), [((8, 8), (4, 4)), ((7, 12), (5, 3)), ((20, 9), (20, 9))])
def test_occlusion_matches_captum(window, stride, cnn, images):
    targets = cnn(images).argmax(1)
    expected = Occlusion(lambda batch: cnn(batch).softmax(1)).attribute(
        images, sliding_window_shapes=(3, *window), strides=(3, *stride), target=targets
    )
    assert_close(occlusion(cnn, images, window=window, stride=stride), expected[:, 0], rtol=0, atol=1e-6)


def test_occlusion_matches_known_values():
    def compute_probability(batch):
        return batch.flatten(1) @ torch.tensor([0.1, 0.2, 0.4])

    maps = occlusion(compute_probability, torch.ones(1, 1, 1, 3), window=(1, 2), stride=1, output="probabilities")
    assert_close(maps, torch.tensor([[[0.3, 0.45, 0.6]]]))


def test_targets_use_same_forward_passes(two_region_model):
    batch_sizes = []

    def record_batch_size(batch):
        batch_sizes.append(len(batch))
        return two_region_model(batch)

    occlusion(record_batch_size, torch.ones(1, 3, 224, 224), [[0, 1, 2]])
    assert sum(batch_sizes) == 1 + 121


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 21}, "window is 21"),
        ({"window": 4, "stride": 5}, "stride is 5"),
        ({"window": 0}, "window is 0"),
        ({"stride": (1, 2, 3)}, r"stride is \(1, 2, 3\)"),
    ],
)
def test_invalid_window_or_stride_raises(options, message, cnn, images):
    with pytest.raises(ValueError, match=message):
        occlusion(cnn, images, **options)
