"""Kernels that combine many updates into one aggregate."""
