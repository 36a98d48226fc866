"""Curriculum and self-paced samplers for any training loop, and Magnet loss. See docs/pacing.md."""

from seewhy.pacing.magnet import ClusterIndex, MagnetLoss, NeighborhoodSampler, magnet_loss
from seewhy.pacing.samplers import Advise, Curriculum, DiverseSelfPaced, Indexed, Pace, SelfPaced, Uniform, select

__all__ = [
    "Advise",
    "ClusterIndex",
    "Curriculum",
    "DiverseSelfPaced",
    "Indexed",
    "MagnetLoss",
    "NeighborhoodSampler",
    "Pace",
    "SelfPaced",
    "Uniform",
    "magnet_loss",
    "select",
]
