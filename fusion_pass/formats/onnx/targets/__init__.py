"""The targets that write ONNX."""
