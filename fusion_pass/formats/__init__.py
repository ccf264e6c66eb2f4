"""The file formats and their runtimes. No other package imports onnx or openvino."""
