import pytest
import torch
from torch import nn

from seewhy import saliency


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def cnn(_seed):
    """Two convolutions with in-place ReLU, average pooling and a linear head for five classes."""
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3, stride=2, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, 10, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(10, 5),
    )
    nn.init.normal_(model[-1].weight, std=3)
    return model.eval()


@pytest.fixture
def images(_seed):
    return torch.randn(3, 3, 20, 28) * torch.tensor([0.5, 1, 3]).view(3, 1, 1, 1)


@pytest.fixture
def two_region_model():
    """A callable whose class 0 depends on one square of a 28 x 42 image, and class 1 on another."""

    def compute_logits(batch):
        left, right = batch[:, :, 4:10, 6:12].mean((1, 2, 3)), batch[:, :, 18:24, 30:36].mean((1, 2, 3))
        return torch.stack([6 * left, 6 * right, torch.full_like(left, 4.0)], dim=1)

    return compute_logits


@pytest.fixture(params=list(saliency.METHODS))
def method(request):
    return saliency.METHODS[request.param]
