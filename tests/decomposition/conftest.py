import pytest
import torch
import torch.nn.functional as F
from torch import nn


class ResidualNet(nn.Module):
    """`inner` feeds only `outer`; `stem` and `outer` also feed the residual sum."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.inner = nn.Conv2d(width, width, 3, padding=1)
        self.outer = nn.Conv2d(width, width, 3, padding=1)
        self.pointwise = nn.Conv2d(width, width, 1)
        self.head = nn.Linear(width, 5)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)
        nn.init.normal_(self.norm.running_mean, std=0.3)

    def forward(self, x):
        x = F.relu(self.norm(self.stem(x)))
        x = F.relu(x + self.outer(F.relu(self.inner(x), inplace=True)))
        x = self.pointwise(x)
        return self.head(x.view(x.shape[0], x.shape[1], -1).mean(2))  # fails for some memory formats


@pytest.fixture
def model():
    torch.manual_seed(0)
    return ResidualNet().eval()


@pytest.fixture(scope="session")
def images():
    """Spatially correlated, like natural images, so that the input statistics matter."""
    generator = torch.Generator().manual_seed(0)
    smooth = F.interpolate(torch.randn(48, 3, 4, 4, generator=generator), (12, 10), mode="bicubic")
    return smooth + 0.1 * torch.randn(smooth.shape, generator=generator)


@pytest.fixture(scope="session")
def relative_error():
    """The mean squared error of a rewritten model, divided by the variance of the original's outputs."""

    @torch.no_grad()
    def compute_relative_error(rewritten, original, images):
        expected = original(images)
        return float((rewritten(images) - expected).square().mean() / expected.var(0).mean())

    return compute_relative_error
