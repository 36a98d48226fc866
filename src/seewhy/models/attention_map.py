"""Attribution and localization maps of a timm ViT, read from the class token's attention in its last blocks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.localization.maps import localize_from_attention
from seewhy.saliency.layouts import infer_layout

# A single block attends to a few empty patches; the last few blocks together find the object.
BLOCK_COUNT = 4


@torch.no_grad()
def compute_attention_maps(
    module: Any, projections: Sequence[Tensor], weight: Tensor, logits: Tensor, classes: Tensor, images: Tensor
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the (N, h, w) localization and attribution maps of (N,) `classes`; None if the tokens form no grid.

    A patch's attribution is what it adds to the class's logit through the class token's attention.

    Args:
        projections: The (N, tokens, 3C) qkv outputs of the last `BLOCK_COUNT` blocks.
        weight: The (K, C) weight that computed `logits` from the class token.
    """
    patches, image_size = projections[-1][:, module.num_prefix_tokens :], (images.shape[2], images.shape[3])
    if (layout := infer_layout(module, patches.shape, image_size, latest=None, incoming=None)) is None:
        return None, None
    with torch.autocast(images.device.type, enabled=False):
        directions = _get_class_directions(module, weight, logits, classes)
        blocks = zip(list(module.blocks)[-BLOCK_COUNT:], projections, strict=True)
        contributions = torch.stack([_compute_contributions(block, qkv, directions) for block, qkv in blocks])
        attribution, runner_up, attention = layout.to_grid(contributions.sum(0)).unbind(1)
        keys = layout.to_grid(patches.chunk(3, dim=2)[1])
        return localize_from_attention(attribution, runner_up, attention, keys), attribution


def _get_class_directions(module: Any, weight: Tensor, logits: Tensor, classes: Tensor) -> Tensor:
    """Return the (N, 2, C) directions in which the class token raises the class's logit and the runner-up's."""
    is_target = torch.arange(len(weight), device=logits.device) == classes[:, None]
    runners_up = logits.masked_fill(is_target, -torch.inf).argmax(1)
    # The component that all classes have in common does not discriminate between them.
    directions = weight[torch.stack([classes, runners_up], 1)] - weight.mean(0)
    for norm in (module.norm, module.fc_norm):
        if getattr(norm, "weight", None) is not None:
            directions = directions * norm.weight.float()
    return directions


def _compute_contributions(block: Any, qkv: Tensor, directions: Tensor) -> Tensor:
    """Return (N, tokens, 3): what each token adds to the class token along both directions, and its attention."""
    attention, dtype = block.attn, block.norm1.weight.dtype
    queries, keys, values = qkv.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    query, keys = attention.q_norm(queries[:, :1].to(dtype)), attention.k_norm(keys.to(dtype))
    weights = (_dot_by_head(keys, query) * attention.scale).softmax(1)
    directions = block.ls1(directions.clone()).float() @ _get_matrix(attention.proj, qkv.shape[2] // 3, query)
    projected = _dot_by_head(values, directions.unflatten(2, values.shape[2:]))
    return torch.cat([projected * weights, weights], 2).sum(3)


def _dot_by_head(tokens: Tensor, vectors: Tensor) -> Tensor:
    """Return the (N, T, V, heads) dot products of (N, T, heads, D) `tokens` and (N, V, heads, D) `vectors`.

    Padding the few vectors with zeros costs less than transposing the many tokens.
    """
    head_count = tokens.shape[2]
    padded = vectors.float()[:, :, None] * torch.eye(head_count, device=tokens.device)[:, :, None]
    return (tokens.float().flatten(2) @ padded.flatten(3).flatten(1, 2).mT).unflatten(2, (-1, head_count))


def _get_matrix(layer: nn.Module, in_features: int, like: Tensor) -> Tensor:
    """Return a linear layer's weight. A compressed layer has none, so it is applied to the basis vectors."""
    if type(layer) is nn.Linear:
        return layer.weight.float()
    outputs = layer(F.pad(torch.eye(in_features).to(like), (0, 0, 0, 1))[None])[0].float()
    return (outputs[:-1] - outputs[-1]).T
