"""What requests and commits cost, and who caused it."""
