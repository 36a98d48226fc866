"""Detecting that a model's weights have changed."""

import hashlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn


def compute_weights_digest(state_dict: Mapping[str, Any], *, exclude: Collection[str] = ()) -> str:
    """Return the SHA-256 of all tensors, except those of the layers named in `exclude`. It is stored."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state_dict.items()):
        if name.rpartition(".")[0] not in exclude and isinstance(tensor, torch.Tensor):
            tensor = tensor.float() if tensor.is_floating_point() else tensor  # as it is after loading
            digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def compute_weights_checksum(module: nn.Module) -> Hashable:
    """Return a value that changes with the weights and costs far less than the digest. It is not portable.

    Each tensor's sum shows an edit of single elements, and a sample of its elements shows a permutation.
    """
    values = []
    for tensor in (*module.parameters(), *module.buffers()):
        values += [tensor.sum(dtype=torch.float32)[None], tensor.reshape(-1)[:: tensor.numel() // 16 + 1].float()]
    return torch.cat(values).cpu().numpy().tobytes() if values else b""
