"""How the scores of a callable are interpreted, tested through occlusion and deletion."""

import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from seewhy.saliency import deletion, occlusion, rise


@pytest.mark.parametrize("method", [occlusion, rise])
def test_onnx_runtime_session_works_as_callable(method, images):
    weights = torch.randn(3 * 20 * 28, 4) / 40
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, 20, 28])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 4])],
        [onnx.numpy_helper.from_array(weights.numpy(), "w")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    maps = method(lambda batch: session.run(None, {"x": batch.numpy()}), images.requires_grad_())
    assert_close(maps, method(lambda batch: batch.flatten(1) @ weights, images), rtol=0, atol=1e-4)


def test_exported_module_with_fixed_mode_works(cnn, images):
    exported = torch.export.export(cnn, (images,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    assert_close(occlusion(exported, images, batch_size=200), occlusion(cnn, images))


def test_logits_that_sum_to_one_by_chance_are_read_as_logits():
    def compute_scores(batch):
        return torch.stack([2 * batch.mean((1, 2, 3)) - 1, torch.zeros(len(batch))], dim=1)

    result = deletion(compute_scores, torch.ones(1, 1, 4, 4), torch.rand(1, 4, 4), step=16)
    assert_close(result.curves[0], torch.tensor([1.0, -1.0]).sigmoid())


def test_sigmoid_outputs_warn_unless_output_is_given(cnn, images):
    def compute_scores(batch):
        return cnn(batch).sigmoid()

    with pytest.warns(UserWarning, match="output='probabilities'") as records:
        occlusion(compute_scores, images)
    assert records[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        explicit = occlusion(compute_scores, images, 2, output="probabilities")
        assert_close(explicit, occlusion(lambda batch: cnn(batch)[:, 2], images))


def test_explicit_output_is_used_and_validated(cnn, images):
    result = deletion(lambda batch: cnn(batch).softmax(1), images, images[:, 0], output="logits")
    assert_close(result.curves[:, 0], cnn(images).softmax(1).softmax(1).amax(1))
    with pytest.raises(ValueError, match="pass output='logits'"):
        occlusion(cnn, images, output="probabilities")
    with pytest.raises(ValueError, match="choose from auto, logits, probabilities"):
        occlusion(cnn, images, output="softmax")


def test_saturated_model_gives_nonzero_map(two_region_model):
    def compute_confident_logits(batch):  # the float32 softmax is exactly 1 on every occluded image
        return two_region_model(batch) + torch.tensor([25.0, 0, 0])

    maps = occlusion(compute_confident_logits, torch.ones(1, 3, 28, 42))
    assert maps[0, 4:10, 6:12].min() > 0
    assert maps[0, 4:10, 22:].max() == 0
