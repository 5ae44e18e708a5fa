"""The hybrid protocol, in which a trusted worker trains on each aggregate before it is committed."""
