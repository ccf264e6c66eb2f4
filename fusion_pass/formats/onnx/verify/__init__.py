"""Runs and alters ONNX models for verification."""
