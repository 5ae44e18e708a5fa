"""Secure aggregation, in which the server learns only the sum."""
