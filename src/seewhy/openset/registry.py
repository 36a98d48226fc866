"""The scorers by name. The names are part of the saved model's format."""

from torch import nn

from seewhy.errors import OptionError
from seewhy.openset.adversarial import Adversarial
from seewhy.openset.confidence import Energy, MaxLogit, Scale, Softmax
from seewhy.openset.distances import DistanceRatio, Mahalanobis, NearestNeighbor, RelativeMahalanobis
from seewhy.openset.openmax import OpenMax
from seewhy.openset.scorer import Scorer

SCORERS: dict[str, type[Scorer]] = {
    "softmax": Softmax,
    "max-logit": MaxLogit,
    "energy": Energy,
    "scale": Scale,
    "openmax": OpenMax,
    "knn": NearestNeighbor,
    "mahalanobis": Mahalanobis,
    "relative-mahalanobis": RelativeMahalanobis,
    "distance-ratio": DistanceRatio,
    "adversarial": Adversarial,
}


def parse_method(method: str) -> list[str]:
    """Return the scorer names in a `method` such as "knn" or "knn+energy", and none for "auto"."""
    names = [] if method == "auto" else method.lower().replace("_", "-").split("+")
    for name in names:
        if name not in SCORERS:
            raise OptionError(f"there is no method {name!r}; choose auto, or from {', '.join(SCORERS)}")
    return list(dict.fromkeys(names))


def create_scorer(name: str, head: nn.Linear | None) -> Scorer:
    """Return a scorer with its default options, for a model whose last layer is `head`."""
    return Scale(head) if SCORERS[name] is Scale else SCORERS[name]()
