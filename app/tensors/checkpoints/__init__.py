"""Reads checkpoints as people have them."""
