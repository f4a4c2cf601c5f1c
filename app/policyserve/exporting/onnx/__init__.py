"""One ONNX file that goes from a raw observation to the env's greedy action."""
