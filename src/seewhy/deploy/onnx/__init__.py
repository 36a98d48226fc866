"""Converting a classifier to an ONNX model, and verifying the result."""
