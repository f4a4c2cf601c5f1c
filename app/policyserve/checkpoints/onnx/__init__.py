"""Make a network into an ONNX graph, and check that the graph gives its outputs."""
