"""Kernels that move the model along a gradient."""
