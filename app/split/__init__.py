"""Shares an ONNX model's operators among devices, with the same answers."""
