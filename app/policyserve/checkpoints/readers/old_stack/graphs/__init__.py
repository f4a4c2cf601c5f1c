"""The old stack's built-in models and algorithms as ONNX graphs."""
