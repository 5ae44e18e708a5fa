"""Models and clients that were written for other libraries."""
