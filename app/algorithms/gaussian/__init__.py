"""Differential privacy for whole clients: each change is clipped, and Gaussian noise is added."""
