import pytest
import torch
import torch.nn.functional as F
from timm.layers import SEModule
from torch.testing import assert_close

from seewhy import nn


def apply_mlp(layer, vector):
    first, _, second = layer.mlp
    return second.weight @ (first.weight @ vector + first.bias).relu() + second.bias


def apply_batch_norm(norm, x):
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    mean, variance, scale, shift = (tensor[:, None, None] for tensor in tensors)
    return (x - mean) / (variance + norm.eps).sqrt() * scale + shift


def test_squeeze_excite_matches_timm():
    layer, reference = nn.SqueezeExcite(32, reduction=4), SEModule(32, rd_channels=8)
    for source, target in zip(layer.parameters(), reference.parameters(), strict=True):
        target.data = source.data.view_as(target)
    x = torch.randn(2, 32, 5, 7)
    assert_close(layer(x), reference(x))


def test_pooling_in_half_precision_does_not_overflow():
    layer, x = nn.SqueezeExcite(4), torch.rand(1, 4, 300, 300) + 2
    expected = layer(x)
    assert_close(layer.half()(x.half().requires_grad_()).float(), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("training", [False, True])
def test_cbam_matches_paper_formulas(training):
    layer, x = nn.CBAM(6, reduction=2, kernel_size=3).train(training), torch.randn(2, 6, 4, 5)
    for features, output in zip(x, layer(x), strict=True):
        logits = apply_mlp(layer, features.mean((1, 2))) + apply_mlp(layer, features.amax((1, 2)))
        refined = features * logits.sigmoid()[:, None, None]
        pooled = F.pad(torch.stack([refined.mean(0), refined.amax(0)]), (1, 1, 1, 1))
        for row in range(4):
            for column in range(5):
                gate = (pooled[:, row : row + 3, column : column + 3] * layer.conv.weight[0]).sum().sigmoid()
                assert_close(output[:, row, column], refined[:, row, column] * gate)


def test_bam_matches_paper_formulas(randomize_weights):
    layer, x = randomize_weights(nn.BAM(8, reduction=2)).eval(), torch.randn(2, 8, 9, 11)
    reduce, expand, final_norm = layer.channel
    hidden = apply_batch_norm(reduce.bn, F.conv2d(x.mean((2, 3), keepdim=True), reduce.conv.weight)).relu()
    channel = apply_batch_norm(final_norm, F.conv2d(hidden, expand.weight))
    spatial = x
    for block, padding in zip(layer.spatial[:3], (0, 4, 4), strict=True):
        spatial = F.conv2d(spatial, block.conv.weight, padding=padding, dilation=4)
        spatial = apply_batch_norm(block.bn, spatial).relu()
    spatial = apply_batch_norm(layer.spatial[4], F.conv2d(spatial, layer.spatial[3].weight))
    assert_close(layer(x), x + x * (channel + spatial).sigmoid())


def test_residual_attention_matches_paper_architecture(randomize_weights):
    layer, x = randomize_weights(nn.ResidualAttention(8, depth=3)).eval(), torch.randn(2, 8, 19, 26)

    def apply_convs(layers, x):
        for norm, conv in zip(layers[0::3], layers[2::3], strict=True):
            x = F.conv2d(apply_batch_norm(norm, x).relu(), conv.weight, padding="same")
        return x

    def apply_block(block, x):
        return x + apply_convs(block.branch, x)

    def resize_like(x, target):
        return F.interpolate(x, target.shape[2:], mode="bilinear")

    hourglasses = [layer.hourglass, layer.hourglass.deeper, layer.hourglass.deeper.deeper]
    pyramid = [apply_block(layer.first, x)]
    for hourglass in hourglasses:
        pyramid.append(apply_block(hourglass.down, F.max_pool2d(pyramid[-1], 3, 2, 1)))
    decoded = apply_block(hourglasses[2].up, pyramid[3])
    for index in (1, 0):
        skip = apply_block(hourglasses[index].skip, pyramid[index + 1])
        decoded = apply_block(hourglasses[index].up, resize_like(decoded, skip) + skip)
    mask = apply_convs(layer.mask, resize_like(decoded, x)).sigmoid()
    trunk = apply_block(layer.trunk[1], apply_block(layer.trunk[0], pyramid[0]))
    assert_close(layer(x), apply_block(layer.last, (1 + mask) * trunk))


def test_gate_with_one_hidden_unit_receives_gradients():
    x = torch.randn(4, 16, 5, 5).relu()
    for _ in range(20):
        layer = nn.SqueezeExcite(16, identity=True)
        layer(x).square().sum().backward()
        assert layer.mlp[-1].weight.grad.any()


def test_batch_size_one_does_not_update_pooled_statistics():
    layer = nn.BAM(8, reduction=2).train()
    layer(torch.randn(1, 8, 5, 5))
    assert not layer.channel[-1].running_mean.any()
    layer(torch.randn(2, 8, 5, 5))
    assert layer.channel[-1].running_mean.any()
