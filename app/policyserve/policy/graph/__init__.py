"""Write ONNX graphs: node by node, or with arithmetic that reads as NumPy does."""
