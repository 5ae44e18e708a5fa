"""Optional steps between a client's training and the aggregator. Each has a half on either side."""
