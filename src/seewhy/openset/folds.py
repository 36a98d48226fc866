"""Stratified cross-validation folds that keep near-duplicates together."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The distance between near-duplicates, relative to that to the next image, and to any image of another class.
_MAX_DISTANCE_RATIO = 0.55
_MAX_GROUP_SIZE = 500
_MAX_OTHER_CLASS_ROWS = 20_000
_CHUNK_SIZE = 512


def group_near_duplicates(features: Tensor, labels: Tensor) -> Tensor:
    """Return for each row of (N, D) `features` the index of the first row of its group of near-duplicates.

    Re-saved files and photo bursts would otherwise leak across folds. A group is a cluster within one class with a
    clear gap around it. Images that only share a background are not grouped, since other classes share it too.
    """
    tolerance = 1e-3 * features.norm(dim=1).mean()
    features = features - features.mean(0)
    stride = len(labels) // _MAX_OTHER_CLASS_ROWS + 1
    groups = torch.arange(len(labels))
    for members in labels.argsort(stable=True).split(labels.bincount().tolist()):
        centered = features[members] - features[members].mean(0)
        # More than half of a class is not a group: it is the class, and the other rows are its outliers.
        max_size = min((len(members) + 1) // 2, _MAX_GROUP_SIZE)
        first_member = np.arange(len(members))
        for start in range(0, len(members), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            distances = torch.cdist(centered[chunk], centered)
            distances[distances < tolerance] = 0
            nearest = distances.topk(min(len(members), max_size + 1), largest=False).values
            radii = nearest * (nearest <= _MAX_DISTANCE_RATIO * F.pad(nearest[:, 1:], (0, 1)))
            if (has_gap := radii.any(1)).any():
                other_distances = torch.cdist(features[members[chunk][has_gap]], features[::stride])
                other_distances[:, labels[::stride] == labels[members[0]]] = torch.inf
                radii[has_gap] *= radii[has_gap] <= _MAX_DISTANCE_RATIO * other_distances.amin(1, keepdim=True)
            is_close = (distances <= radii.amax(1, keepdim=True)).numpy()
            for row in np.flatnonzero(is_close.sum(1) > 1):
                first_member[start + row] = first_member[is_close[row].argmax()]
        groups[members] = members[first_member]
    return groups


def count_groups(labels: Tensor, groups: Tensor) -> Tensor:
    """Return the (K,) number of groups in each class."""
    return labels[groups.unique()].bincount(minlength=int(labels.max()) + 1)


def assign_folds(labels: Tensor, groups: Tensor | None = None, *, seed: int = 0) -> Tensor:
    """Return the (N,) fold indices. A group stays in one fold, and each class is distributed evenly.

    There are ten folds, so that each fold's model is close to the final one, or five for a large dataset.
    """
    rows = torch.arange(len(labels))
    groups = rows if groups is None else groups
    is_single_group = count_groups(labels, groups) < 2  # such a class could not be cross-validated at all
    _, groups = torch.where(is_single_group[labels], rows, groups).unique(return_inverse=True)
    group_count = int(groups.max()) + 1
    group_labels = labels.new_zeros(group_count).scatter_(0, groups, labels)
    shuffled = torch.randperm(group_count, generator=torch.Generator().manual_seed(seed))
    order = shuffled[group_labels[shuffled].argsort(stable=True)]
    fold_count = 5 if group_count >= max(2000, 20 * len(labels.unique())) else 10
    return (order.argsort() % fold_count)[groups]
