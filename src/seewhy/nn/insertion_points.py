"""The insertion points that the papers use, found in the call tree of any staged CNN.

Each function returns calls in execution order, or an empty list if the model has no such point.
"""

from itertools import groupby

from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn

from .acol import ACoL
from .attention import BAM, CBAM, ResidualAttention, SqueezeExcite
from .call_tree import Call, Shape
from .convolution import ExtendedConv2d, get_zero_padding
from .norms import get_norm_channels
from .selective_kernel import SelectiveKernel

# These are not searched, so that a second insertion goes into the model and not into the layers of the first.
_INSERTED_TYPES = (SqueezeExcite, CBAM, BAM, ResidualAttention, ExtendedConv2d, ACoL)


def _get_spatial_size(shape: Shape | None) -> Shape | None:
    """Return (H, W), or None for pooled vectors."""
    return shape[2:] if shape and shape[2:] != (1, 1) else None


def _filter_hosts(calls: list[Call]) -> list[Call]:
    """Return the calls that a layer can follow, without duplicates."""
    return [call for call in dict.fromkeys(calls) if call.is_unique and call.output and call.path]


def find_residual_blocks(root: Call) -> list[Call]:
    """Return the modules that add a convolutional branch to a shortcut."""
    return [call for call in root.iter_calls(_INSERTED_TYPES) if call.branch_ends and call.has_spatial_conv]


def _split_into_units(call: Call) -> list[Call]:
    """Return the outermost descendants of `call` that change the spatial size at most once."""
    units = []
    for child in call.children:
        calls = child.iter_calls(_INSERTED_TYPES)
        sizes = {_get_spatial_size(shape) for inner in calls for shape in (inner.input, inner.output)}
        units += _split_into_units(child) if len(sizes - {None}) > 2 else [child]
    return units


def _find_stages(root: Call) -> list[list[Call]]:
    """Return the sequences of units with one output size. The stem of a residual network is not a stage."""
    while len(root.children) == 1 and root.children[0].children:
        root = root.children[0]
    units = [unit for unit in _split_into_units(root) if _get_spatial_size(unit.output)]
    stages = [list(stage) for _, stage in groupby(units, key=lambda unit: _get_spatial_size(unit.output))]
    stages = [stage for stage in stages if any(unit.has_spatial_conv for unit in stage)]
    if len(stages) > 1 and find_residual_blocks(root) and not any(map(find_residual_blocks, stages[0])):
        stages = stages[1:]
    return [hosts for stage in stages if (hosts := _filter_hosts(stage))]


def find_stage_ends(root: Call) -> list[Call]:
    return [stage[-1] for stage in _find_stages(root)]


def find_last_stage_end(root: Call) -> list[Call]:
    return find_stage_ends(root)[-1:]


def find_classifier_input(root: Call) -> list[Call]:
    """ACoL: the end of the last stage, if the classifier is the only later module with parameters."""
    ends, calls = find_last_stage_end(root), list(root.iter_calls())
    later_calls = calls[calls.index(ends[0]) + len(list(ends[0].iter_calls())) :] if ends else []
    parametrized = [call for call in later_calls if list(call.module.parameters(recurse=False))]
    return ends if len(parametrized) == 1 and not any(isinstance(call.module, ACoL) for call in calls) else []


def find_stage_transitions(root: Call) -> list[Call]:
    """BAM and Residual Attention: the end of each of the three stages before the last."""
    ends = find_stage_ends(root)
    return ends[-4:-1] or ends


def find_branch_ends(root: Call) -> list[Call]:
    """SE and CBAM: the end of every residual branch, or of every stage if there are no shortcuts."""
    ends = []
    for block in find_residual_blocks(root):
        if type(block.module) in (BasicBlock, Bottleneck):
            # These blocks have an `se` slot, which is missing from the call tree if it is empty.
            ends.append(Call(f"{block.path}.se".lstrip("."), block.module, block.output, block.output))
        else:
            ends += block.branch_ends
    return _filter_hosts(ends) or find_stage_ends(root)


def find_adl_points(root: Call) -> list[Call]:
    """ADL: the start of the last two stages and the end of the last; in VGG, pool3, pool4 and conv5_3."""
    # Blocks are grouped by shape and not by spatial size, because localization models remove the last stride.
    groups = groupby(_filter_hosts(find_residual_blocks(root)), key=lambda block: block.output)
    stages = ([list(blocks) for _, blocks in groups] or _find_stages(root))[-2:]
    return _filter_hosts([stage[0] for stage in stages] + [stage[-1] for stage in stages[-1:]])


def find_input_layer(root: Call) -> list[Call]:
    """Hide-and-Seek: the first layer that takes the image. `forward_features` would bypass a hook on the root."""
    for call in root.children:
        if call.input:
            is_network = hasattr(call.module, "forward_features") or isinstance(call.module, nn.Sequential)
            return find_input_layer(call) if is_network else [call] * call.is_unique
    return []


def find_padded_convs(root: Call) -> list[Call]:
    """Boundary convolution: every plain convolution whose kernel can overhang the input."""
    calls = root.iter_calls(_INSERTED_TYPES)
    return [call for call in calls if any(get_zero_padding(call.module) or ()) and call.has_spatial_conv]


def _find_odd_convs(root: Call) -> list[Call]:
    """Return the padded convolutions with an odd kernel size, except those inside a Selective Kernel."""
    allowed = set(root.iter_calls((SelectiveKernel,)))
    calls = [call for call in find_padded_convs(root) if call in allowed]
    return [call for call in calls if all(size % 2 for size in call.module.kernel_size)]


def find_sk_points(root: Call) -> list[Call]:
    """Selective Kernel: the first spatial convolution of every block; without blocks, all but the first."""
    if blocks := find_residual_blocks(root):
        return [call for block in blocks for call in _find_odd_convs(block)[:1]]
    return _find_odd_convs(root)[1:] or _find_odd_convs(root)


def find_spatial_norms(root: Call) -> list[Call]:
    """LCN: every norm on feature maps. Pooled vectors have no local context."""
    calls = root.iter_calls(_INSERTED_TYPES)
    return [call for call in calls if get_norm_channels(call.module) and _get_spatial_size(call.input)]
