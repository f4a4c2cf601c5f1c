"""C99 for a controller with no runtime, generated from the one ONNX file."""
