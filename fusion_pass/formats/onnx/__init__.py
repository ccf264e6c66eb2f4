"""ONNX: reading, editing and saving a model, its targets, and ONNX Runtime's sessions."""
