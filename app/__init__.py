"""The working parts, one folder a subject. None of them knows the container."""
