"""Smaller uploads and downloads. Only parameters are compressed: buffers travel as they are."""
