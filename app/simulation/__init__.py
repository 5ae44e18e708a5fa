"""Tasks, and a whole federation in one process."""
