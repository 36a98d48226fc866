"""Confidence intervals."""

import math


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `rate` that was measured on `count` independent samples."""
    weight = 1.96**2 / count
    center = (rate + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return max(center - radius, 0.0), min(center + radius, 1.0)
