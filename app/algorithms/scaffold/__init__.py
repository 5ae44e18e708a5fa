"""SCAFFOLD, whose control variates keep clients with unlike data from drifting apart."""

CONTROL = "scaffold:control"
"""Names the server's variate in a download, and the shift of the client's own in an upload."""
LOST = "scaffold:lost"
"""Names a bool in an upload, which is true if the client has lost its variate."""
