"""oneDNN's int8 convolution, the only private PyTorch API in this package.

Its operators exist for `torch.compile`. Some builds lack them and any release may change them, so callers must
check `is_available`.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seewhy.decomposition.geometry import Pair
from seewhy.nn.torch_internals import get_packed_weight

# Without VNNI, a CPU adds two uint8 x int8 products in 16 bits. Weights up to 64 cannot saturate that sum.
MAX_WEIGHT = 64


def convolve_int8(layer: Any, x: Tensor, stride: Pair, padding: Pair | None, dilation: Pair) -> Tensor:
    """Return `conv2d(x, layer.weight) * layer.scale + layer.bias` for uint8 (N, C, H, W) `x` and an int8 weight."""
    weight, scale, bias = layer.weight, layer.scale.float(), layer.bias.float()
    options = stride, padding, dilation, 1
    pack = partial(torch.ops.onednn.qconv_prepack, weight, scale, 1.0, 0, *options, list(x.shape))
    packed, zero_points = get_packed_weight(layer, x, pack), torch.zeros(1, dtype=torch.int64)
    output_options: tuple = 1.0, 0, torch.float32, "none", [], ""  # scale, zero point, dtype, and no fused activation
    return torch.ops.onednn.qconv_pointwise(x, 1.0, 0, packed, scale, zero_points, bias, *options, *output_options)


@cache
def is_available() -> bool:
    """Return whether `convolve_int8` runs, and is exact for the largest inputs and weights."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        layer, weight = nn.Module(), torch.full((16, 32, 3, 3), MAX_WEIGHT, dtype=torch.int8)
        weight[::2].neg_()
        layer.weight, layer.scale, layer.bias = weight, torch.ones(16), torch.zeros(16)
        x = torch.linspace(150, 300, 512).clamp(max=255).byte().view(1, 4, 4, 32).permute(0, 3, 1, 2)
        try:
            output = convolve_int8(layer, x, (1, 1), (1, 1), (1, 1))
        except (AttributeError, RuntimeError, TypeError):
            return False
        return torch.equal(output, F.conv2d(x.float(), weight.float(), padding=1))
