"""Embedding tables: hot rows on a device, over a backing store."""
