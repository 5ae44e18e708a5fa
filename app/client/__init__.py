"""The client's side of the protocol. It loads no Numba and no server code."""
