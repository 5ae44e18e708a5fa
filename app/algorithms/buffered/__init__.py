"""The buffered protocol, in which nobody waits for a slow client."""
