"""The ONNX model of a classifier: the pass that `predict` runs, starting from pixels. See docs/export.md."""

import json
import logging
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from msgspec import UNSET, UnsetType
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, fx

from seewhy import __version__, schemas
from seewhy.deploy.onnx.capture import (
    TRACE_BATCH_SIZES,
    CaptureError,
    capture_graph,
    convert_exporter_errors,
    is_data_dependent,
)
from seewhy.inference.torch_backend import TorchBackend
from seewhy.localization.boxes import THRESHOLD
from seewhy.models.names import ONNX_SUFFIX
from seewhy.models.output import PREDICTED_CLASS
from seewhy.schemas import ONNX_CLASSES, ONNX_MAP, ONNX_PIXELS, ONNX_WITH_MAP
from seewhy.utils.files import FileType
from seewhy.utils.modules import eval_mode

OPSET_VERSION = 20

_PRODUCER = "seewhy"
_DESCRIPTIONS = {
    ONNX_PIXELS: "Upright RGB from 0 to 255, the full image resized to this size. The graph normalizes it.",
    ONNX_CLASSES: "Optional: the class to map, for each image or for all; -1, the default, is the predicted class.",
    ONNX_WITH_MAP: "Optional: false skips the map's computation, and leaves it zeros.",
    "probabilities": "One for each of the labels in the metadata.",
    "unknown": "True if the image resembles none of the classes.",
    "unknown_score": "The fraction of in-distribution images that have a lower raw_score.",
    "raw_score": "Ranks like unknown_score, but does not saturate at 1.",
    ONNX_MAP: "Where the object is, from 0 to 1, on a grid that spans the full image.",
}
# Tracing changes process-wide flags of PyTorch, which overlapping exports would restore in the wrong order.
_export_lock = threading.Lock()


def build_onnx_model(
    backend: TorchBackend, pixels: np.ndarray, with_map: bool, on_step: Callable[[], None]
) -> onnx.ModelProto:
    """Trace a float32 classifier on the CPU, with three or more (N, H, W, 3) float32 `pixels` as examples."""
    classifier, inputs = backend.classifier, {ONNX_PIXELS: torch.from_numpy(pixels)}
    if with_map:
        inputs[ONNX_CLASSES] = torch.full((len(pixels),), PREDICTED_CLASS)

    def compute_outputs(batch: Tensor, classes: Tensor | None = None) -> dict[str, Tensor]:
        output = vars(classifier(classifier.normalize(batch), with_map=with_map, classes=classes))
        names = [name for name in schemas.ONNX_OUTPUTS if with_map or name != ONNX_MAP]
        return {name: value for name in names if (value := output[schemas.ONNX_OUTPUTS[name]]) is not None}

    with _export_lock, eval_mode(classifier), torch.no_grad():
        # This first run also fills the model's caches, whose computation would otherwise be traced.
        outputs = compute_outputs(*(example[:1] for example in inputs.values()))
        if is_data_dependent(classifier.network, [classifier.normalize(pixels[:1])]):
            raise CaptureError("its control flow depends on pixel values, as in `if x.max() > 1`; use torch.where")
        graph = capture_graph(lambda *args: tuple(compute_outputs(*args).values()), list(inputs.values()))
        on_step()
        model = _convert_to_onnx(graph, inputs, list(outputs))
    for value in model.graph.output:
        for axis, length in zip(value.type.tensor_type.shape.dim[1:], outputs[value.name].shape[1:], strict=True):
            axis.dim_value = length
    if with_map:
        make_input_optional(model.graph, ONNX_CLASSES, PREDICTED_CLASS)
        make_output_conditional(model.graph, ONNX_MAP, ONNX_WITH_MAP, tuple(outputs[ONNX_MAP].shape[1:]))
    for value in (*model.graph.input, *model.graph.output):
        value.doc_string = _DESCRIPTIONS.get(value.name, "")
    model.producer_name, model.producer_version = _PRODUCER, __version__
    helper.set_model_props(model, _encode_metadata(backend))
    on_step()
    return model


def _encode_metadata(backend: TorchBackend) -> dict[str, str]:
    config: schemas.ThresholdConfig | UnsetType = UNSET
    if threshold := backend.threshold:
        config = schemas.ThresholdConfig(threshold.method, threshold.reject_rate, threshold.reference.tolist())
    metadata = schemas.OnnxMetadata(
        format_version=schemas.ONNX_FORMAT_VERSION,
        seewhy_version=__version__,
        labels=list(backend.labels),
        label_aliases={label: list(names) for label, names in backend.aliases.items()},
        preprocessing=backend.preprocessing,
        box_threshold=THRESHOLD if backend.box_threshold is None else backend.box_threshold,
        unknown_threshold=config,
    )
    return {key: json.dumps(value) for key, value in schemas.to_dict(metadata).items()}


def _is_export(path: Path) -> bool:
    """Return whether seewhy wrote the file. One that another tool derived from an export does not count."""
    try:
        return onnx.load(path, "protobuf", load_external_data=False).producer_name == _PRODUCER
    except DecodeError:
        return False


def _convert_to_onnx(
    graph: fx.GraphModule, inputs: Mapping[str, Tensor], output_names: Sequence[str]
) -> onnx.ModelProto:
    """Return `graph` as an ONNX model. The first axis of each input and output is named "batch"."""
    examples = tuple(example[: TRACE_BATCH_SIZES[0]].clone() for example in inputs.values())
    # The exporter warns about its own deprecations, and logs the errors that it then raises.
    with warnings.catch_warnings(action="ignore"), convert_exporter_errors(), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        dynamic_shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in examples)
        program = torch.export.export(graph, examples, dynamic_shapes=dynamic_shapes)
        if any(bounds.upper.is_Integer for bounds in program.range_constraints.values()):
            raise CaptureError("its operations are valid only up to a fixed batch size")
        converted = torch.onnx.export(
            program, input_names=[*inputs], output_names=output_names, opset_version=OPSET_VERSION, verbose=False
        )
    if converted is None:
        raise CaptureError("torch.onnx.export returned no model")
    model = converted.model_proto
    _strip_metadata(model.graph)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _strip_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's annotations, whose stack traces contain local paths."""
    del graph.value_info[:]  # runtimes infer the shapes
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _strip_metadata(attribute.g)


def make_input_optional(graph: onnx.GraphProto, name: str, default: int) -> None:
    """Give the (N,) input `name` a `default`, and broadcast a single value to the first input's batch size."""
    expanded, batch_size = f"{name}.expanded", f"{name}.rows"
    for node in graph.node:
        node.input[:] = [expanded if input_name == name else input_name for input_name in node.input]
    graph.node.insert(0, helper.make_node("Shape", [graph.input[0].name], [batch_size], end=1))
    graph.node.insert(1, helper.make_node("Expand", [name, batch_size], [expanded]))
    graph.initializer.append(numpy_helper.from_array(np.array([default], np.int64), name))
    (value,) = (value for value in graph.input if value.name == name)
    value.type.tensor_type.shape.dim[0].dim_param = f"{name}_count"


def make_output_conditional(graph: onnx.GraphProto, name: str, flag: str, shape: tuple[int, ...]) -> None:
    """Add the boolean input `flag`, true by default. If it is false, the (N, *shape) output `name` is zeros.

    A runtime computes every node, whichever outputs are requested. So the nodes that only this output needs move
    into an `If` branch.
    """
    required_values = {output.name for output in graph.output} - {name}
    main_nodes, then_nodes = [], []
    for node in reversed(graph.node):
        if required_values.isdisjoint(node.output):
            node.output[:] = [f"{name}.computed" if output == name else output for output in node.output]
            then_nodes.append(node)
        else:
            required_values.update(filter(None, node.input))
            main_nodes.append(node)
    else_nodes = [
        helper.make_node("Shape", [graph.input[0].name], [f"{name}.rows"], end=1),
        helper.make_node("Constant", [], [f"{name}.row_shape"], value_ints=shape),
        helper.make_node("Concat", [f"{name}.rows", f"{name}.row_shape"], [f"{name}.shape"], axis=0),
        helper.make_node("ConstantOfShape", [f"{name}.shape"], [f"{name}.zeros"]),
    ]
    then_branch, else_branch = (
        helper.make_graph(nodes, output, [], [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)])
        for nodes, output in ((then_nodes[::-1], f"{name}.computed"), (else_nodes, f"{name}.zeros"))
    )
    if_node = helper.make_node("If", [flag], [name], then_branch=then_branch, else_branch=else_branch)
    del graph.node[:]
    graph.node.extend([*main_nodes[::-1], if_node])
    graph.input.append(helper.make_tensor_value_info(flag, TensorProto.BOOL, []))
    graph.initializer.append(numpy_helper.from_array(np.array(True), flag))


ONNX_FILE = FileType("export", f"model{ONNX_SUFFIX}", (ONNX_SUFFIX,), _is_export)
