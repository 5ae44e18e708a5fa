"""Settings: their models, and how files, variables and flags become one value."""
