import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from seewhy.deploy.onnx.model import make_input_optional, make_output_conditional

GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
gather_column (float[N, 3] x, int64[N] column) => (float[N, 3] doubled, float[N, 1] gathered) {
    doubled = Add(x, x)
    axis = Constant <value_ints = [1]> ()
    indices = Unsqueeze(column, axis)
    gathered = GatherElements <axis = 1> (doubled, indices)
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def session():
    model = onnx.parser.parse_model(GRAPH)
    make_input_optional(model.graph, "column", -1)
    make_output_conditional(model.graph, "gathered", "with_gathered", (1,))
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(("column", "expected"), [(None, [4, 10]), ([0], [0, 6]), ([1, 0], [2, 6])])
def test_optional_input_accepts_no_value_one_value_or_one_per_row(session, column, expected):
    inputs = {} if column is None else {"column": np.array(column)}
    assert session.run(["gathered"], {"x": X} | inputs)[0][:, 0].tolist() == expected


def test_disabled_output_is_not_computed(session):
    inputs = {"x": X, "column": np.array([99])}  # out of range, so computing the output fails
    with pytest.raises(Exception, match="GatherElements"):
        session.run(None, inputs)
    doubled, gathered = session.run(None, inputs | {"with_gathered": np.array(False)})
    assert np.array_equal(doubled, 2 * X)
    assert gathered.tolist() == [[0], [0]]
