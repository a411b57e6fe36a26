"""The records that every part shares, and the cost formulas. Nothing here imports torch or onnx."""
