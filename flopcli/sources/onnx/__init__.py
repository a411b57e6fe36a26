"""ONNX files: reading them without their weights, and binding their inputs."""
