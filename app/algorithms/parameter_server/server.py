from ...rounds.protocol import Protocol


class ParameterServer(Protocol):
    """Workers push gradients, which are averaged and applied by the optimizer."""

    traits = ("gradients",)
