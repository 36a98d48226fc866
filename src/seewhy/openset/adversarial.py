"""Learning an unknown class from generated hard negatives, after G-OpenMax (Ge et al. 2017) and OpenGAN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seewhy.openset.scorer import Scorer

_BATCH_SIZE, _NOISE_DIM, _HIDDEN_DIM = 128, 32, 128


class Adversarial(Scorer):
    """The log-odds of an extra class, which a small discriminator learns from a generator's samples.

    As in OpenGAN (Kong & Ramanan 2021), both work on features, so they train in seconds on a CPU. As in
    G-OpenMax, the generator is conditioned on mixtures of two classes. It is trained to have its samples accepted
    as those classes, while the discriminator learns the K classes, and the samples as class K + 1.
    Neither paper's model selection on real unknowns is used: training stops after `steps` updates.
    `seed` determines the result, and PyTorch's global random state is not used.
    """

    input_kind = "features"
    center: Tensor
    spread: Tensor  # the standard deviation of the normalized features
    hidden: Tensor  # this and `output` are the discriminator's layers
    output: Tensor

    def __init__(self, *, steps: int = 300, seed: int = 0) -> None:
        if steps < 1:
            raise ValueError(f"steps is {steps}; pass at least 1")
        super().__init__(steps=steps, seed=seed)

    def forward(self, features: Tensor) -> Tensor:
        logits = _run_mlp((F.normalize(features) - self.center) / self.spread, self.hidden, self.output)
        return logits[:, -1] - logits[:, :-1].logsumexp(1)

    def _fit_buffers(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = F.normalize(features)
        center, std = features.mean(0), features.var(0, correction=0).mean().sqrt().clamp(min=1e-6)
        with torch.inference_mode(False), torch.enable_grad():
            inputs = ((features - center) / std).float().cpu().clone()
            hidden, output = self._train_gan(inputs, labels.cpu().unique(return_inverse=True)[1].clone())
        return {"center": center, "spread": std, "hidden": hidden.to(center), "output": output.to(center)}

    def _train_gan(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        """Return a moving average of the discriminator's layers, because the last iterate does not converge."""
        rng = torch.Generator().manual_seed(self.options["seed"])
        feature_dim, num_classes = inputs.shape[1], int(labels.max()) + 1
        discriminator = _create_mlp(feature_dim, num_classes + 1, rng)
        generator = _create_mlp(feature_dim + _NOISE_DIM, feature_dim, rng)
        d_optimizer = torch.optim.AdamW(discriminator, lr=2e-3, betas=(0.5, 0.999), weight_decay=0.1)
        g_optimizer = torch.optim.AdamW(generator, lr=1e-3, betas=(0.5, 0.999))
        unknown_targets = torch.full((_BATCH_SIZE,), num_classes)
        averages = [layer.detach().clone() for layer in discriminator]
        class_balanced_cdf = (1 / labels.bincount()[labels]).cumsum(0) / num_classes

        for step in range(self.options["steps"]):
            rows = torch.searchsorted(class_balanced_cdf, torch.rand(2, _BATCH_SIZE, generator=rng))
            first, second = rows.clamp(max=len(labels) - 1)
            weight = 0.3 + 0.4 * torch.rand(_BATCH_SIZE, 1, generator=rng)
            mixture = weight * inputs[first] + (1 - weight) * inputs[second]
            noise = torch.randn(_BATCH_SIZE, _NOISE_DIM, generator=rng)
            samples = mixture + 0.5 * _run_mlp(torch.cat([mixture, noise], 1), *generator).tanh()

            log_probs = _run_mlp(samples, *(layer.detach() for layer in discriminator)).log_softmax(1)
            log_probs = log_probs.gather(1, torch.stack([labels[first], labels[second]], 1))
            _step_optimizer(g_optimizer, -(log_probs * torch.cat([weight, 1 - weight], 1)).sum(1).mean())

            # Input noise prevents the discriminator from memorizing the few real samples.
            batch = torch.cat([inputs[first], samples.detach()])
            logits = _run_mlp(batch + 0.5 * torch.randn(batch.shape, generator=rng), *discriminator)
            _step_optimizer(d_optimizer, F.cross_entropy(logits, torch.cat([labels[first], unknown_targets])))
            for average, layer in zip(averages, discriminator, strict=True):
                average.lerp_(layer.detach(), max(1 / (step + 1), 0.02))
        return averages


def _create_mlp(in_features: int, out_features: int, rng: torch.Generator) -> list[Tensor]:
    """Return two weight matrices, each with its bias as the last row."""
    shapes = ((in_features + 1, _HIDDEN_DIM), (_HIDDEN_DIM + 1, out_features))
    return [(torch.randn(shape, generator=rng) * 0.3 / shape[0] ** 0.5).requires_grad_() for shape in shapes]


def _run_mlp(inputs: Tensor, hidden: Tensor, output: Tensor) -> Tensor:
    return F.leaky_relu(inputs @ hidden[:-1] + hidden[-1], 0.2) @ output[:-1] + output[-1]


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
