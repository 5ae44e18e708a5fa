"""Puts the numeric kernels together for one model."""
