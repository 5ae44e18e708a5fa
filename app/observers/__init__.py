"""The built-in observers of a job."""
