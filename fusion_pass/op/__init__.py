"""Our op as it is stored in ONNX and in IR, and its definition in ordinary ops. See docs/op.md."""
