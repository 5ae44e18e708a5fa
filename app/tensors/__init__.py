"""Models as named tensors: their descriptions, and their bytes on disk and on the wire."""
