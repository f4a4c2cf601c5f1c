"""Bundles: a policy as ONNX graphs and a JSON manifest, with no pickle and no need of Ray."""
