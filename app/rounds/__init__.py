"""The protocol: iterations, and the round kernels that clients call. It knows no transport."""
