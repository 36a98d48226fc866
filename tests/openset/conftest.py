import pytest
import torch

from seewhy.openset.examples import make_linear


class GaussianMixture:
    """Gaussian classes, with a linear head for the first `num_classes`. Four more are out-of-distribution."""

    def __init__(self, seed=0, num_classes=6, feature_dim=16, separation=1.0):
        self.rng = torch.Generator().manual_seed(seed)
        self.means = torch.randn(num_classes + 4, feature_dim, generator=self.rng) * separation + 1
        self.num_classes = num_classes
        known_means = self.means[:num_classes]
        centered = known_means - known_means.mean(0)
        self.head = make_linear(centered, -(centered * (known_means - centered / 2)).sum(1))

    def sample_rows(self, count, *, unknown=False):
        """Return logits, labels and features."""
        labels = self.num_classes + torch.arange(count) % 4 if unknown else torch.arange(count) % self.num_classes
        features = self.means[labels] + torch.randn(count, self.means.shape[1], generator=self.rng)
        return self.head(features), labels, features


@pytest.fixture(scope="session")
def make_mixture():
    return GaussianMixture
