"""The job on the network: an ASGI app over the round kernels."""
