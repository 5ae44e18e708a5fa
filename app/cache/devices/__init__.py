"""Device memory. A device moves rows, and has no say in which."""
