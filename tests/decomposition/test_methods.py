"""Spatial and channel decomposition, pruning, refitting and distillation."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

from seewhy.decomposition import (
    decompose_channels,
    decompose_spatial,
    decouple,
    distill,
    fold_batch_norms,
    left_alone,
    prune_channels,
    rewriter,
)
from seewhy.decomposition.geometry import Geometry, convolve_patches
from seewhy.decomposition.tracing import find_skip_reasons, trace_layers


def reset_with_seed(conv):
    torch.manual_seed(0)
    conv.reset_parameters()
    return conv


convolutions = st.builds(
    nn.Conv2d,
    st.just(3),
    st.integers(2, 7),
    st.tuples(st.integers(2, 4), st.integers(2, 4)),
    stride=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    dilation=st.integers(1, 2),
    bias=st.booleans(),
    padding_mode=st.sampled_from(["zeros", "reflect"]),
).map(reset_with_seed)


@given(convolutions)
def test_convolving_extracted_patches_equals_layer_output(images, conv):
    geometry = Geometry.from_layer(conv)
    patches = geometry.extract_patches(images[:2], torch.arange(geometry.count_positions(images)))
    expected = conv(images[:2]).movedim(1, 3).flatten(0, 2)
    assert_close(convolve_patches(patches, conv.weight, conv.bias)[..., 0, 0], expected)


@settings(max_examples=12)
@given(convolutions, st.sampled_from([decompose_spatial, decompose_channels]))
def test_full_rank_preserves_output_for_any_input(images, conv, method):
    decomposed, x = method(conv, images[:8], rank=999), torch.randn(2, 3, 9, 13)
    assert len(decomposed.branches[0]) == 2
    assert_close(decomposed(x), conv(x), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("method", "rank"), [(decompose_spatial, 21), (decompose_channels, 26)])
def test_default_ranks_match_papers(method, rank):
    decomposed = method(nn.Conv2d(32, 64, 3, padding=1), torch.randn(4, 32, 6, 6))
    assert decomposed.branches[0][0].out_channels == rank


def test_channel_decomposition_error_matches_pca(images, relative_error):
    conv = reset_with_seed(nn.Conv2d(3, 12, 3))
    outputs = conv(images).detach().movedim(1, 3).flatten(0, 2)
    pca_error = float(torch.linalg.eigvalsh(outputs.T.cov())[:-4].sum() / outputs.var(0).sum())
    decomposed = decompose_channels(conv, images, rank=4)
    assert relative_error(decomposed, conv, images) == pytest.approx(pca_error, rel=0.1)


def test_spatial_decomposition_has_lower_error_than_weight_svd(images, relative_error):
    conv = reset_with_seed(nn.Conv2d(3, 12, 3))
    u, s, vh = torch.linalg.svd(conv.weight.permute(1, 2, 0, 3).reshape(9, 36), full_matrices=False)
    truncated = (u[:, :4] * s[:4] @ vh[:4]).view(3, 3, 12, 3).permute(2, 0, 1, 3)
    svd_error = relative_error(lambda x: F.conv2d(x, truncated, conv.bias), conv, images[32:])
    assert relative_error(decompose_spatial(conv, images[:32], rank=4), conv, images[32:]) < svd_error / 3


def test_channel_decomposition_recovers_low_rank_linear_layer_and_skips_head(relative_error):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 30), nn.GELU(), nn.Flatten(), nn.Linear(210, 3))
    tokens = torch.randn(60, 7, 20)
    model[0].weight.data = torch.randn(30, 4) @ torch.randn(4, 20)
    decomposed = decompose_channels(model, tokens[:40], rank=4)
    assert left_alone(decomposed) == {"3": "it makes the class scores"}
    assert relative_error(decomposed, model, tokens[40:]) < 1e-4


def test_pruning_removes_redundant_channels(model, images, relative_error):
    model.inner.weight.data[8:] = 2 * model.inner.weight[:8]
    model.inner.bias.data[8:] = 2 * model.inner.bias[:8]
    pruned = prune_channels(model, images[:32], keep=0.5)
    assert pruned.inner.branches[0][0].out_channels == pruned.outer.branches[0][0].in_channels == 8
    assert left_alone(pruned).keys() == {"stem", "inner", "pointwise", "head"}
    assert relative_error(pruned, model, images[32:]) < 1e-4


def test_tracing_links_layers_only_through_single_consumer(model, images):
    folded = fold_batch_norms(model)
    targets = trace_layers(folded, images[:1], find_skip_reasons(folded)).values()
    assert {target.path: target.producer for target in targets if target.producer} == {"outer": "inner"}
    assert [target.path for target in targets if target.feeds_relu] == ["stem", "inner"]


def test_refitting_reduces_accumulated_error(images, relative_error, monkeypatch):
    torch.manual_seed(0)
    blocks = [[nn.Conv2d(in_channels, 16, 3, padding=1), nn.ReLU()] for in_channels in (3, 16, 16, 16)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    refitted = decompose_spatial(model, images[:32], rank=6)
    monkeypatch.setattr(rewriter, "refit_last_stages", lambda parameters, *_, **__: parameters)
    unfitted = decompose_spatial(model, images[:32], rank=6)
    assert relative_error(refitted, model, images[32:]) < 0.85 * relative_error(unfitted, model, images[32:])


def test_run_layerwise_runs_each_batch_once_up_to_requested_layer(images):
    model, calls = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)), []
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda *_, name=name: calls.append(name))
    with torch.no_grad(), rewriter.run_layerwise(model, ["1", "2"], images.split(4)) as read_input:
        read_input("1", 0)
        model[1].weight.zero_()
        assert_close(read_input("2", 0)[0, :, 0, 0], model[1].bias)
        read_input("2", 1)
    assert calls == ["0", "1", "0", "1"]
    assert not model[1]._forward_pre_hooks


def test_run_layerwise_rejects_layer_that_does_not_run(images):
    model = nn.Conv2d(3, 3, 1)
    model.unused = nn.Conv2d(3, 3, 1)
    with rewriter.run_layerwise(model, ["unused"], [images]) as read_input, pytest.raises(ValueError, match="'unused'"):
        read_input("unused", 0)


def test_distillation_reduces_error_without_modifying_student(model, images, relative_error):
    student = decouple(model, rank=2)
    initial_error = relative_error(student, model, images[32:])
    trained = distill(student, model, images[:32], epochs=10, lr=3e-3)
    assert relative_error(trained, model, images[32:]) < 0.7 * initial_error
    assert relative_error(student, model, images[32:]) == initial_error


def test_distillation_is_reverted_if_validation_loss_does_not_fall(model, images):
    student = decouple(model, energy=1)
    trained = distill(student, model, images[:16], epochs=1)
    assert_close(trained.state_dict(), student.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("images", [torch.empty(0, 3, 8, 8), torch.full((2, 3, 8, 8), torch.nan), [1, 2]])
def test_invalid_images_are_rejected(model, images):
    with pytest.raises(ValueError, match="images must be"):
        decompose_spatial(model, images)
