"""Gives sites their tokens, certificates and keys."""
