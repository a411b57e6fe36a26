"""The `onnx` backend: walks a graph node by node and translates each."""
