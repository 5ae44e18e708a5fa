from pydantic import Field

from ...messages.requests import Accepted, Assignment, Request, Tensors


class Aggregate(Assignment):
    """A worker's assignment. It has tensors when its state is `train`."""

    attempt: str = ""
    """Names this aggregate. An iteration that is tried again has another."""
    tensors: Tensors = None


class PullWeights(Request):
    kernel = "pull_weights"
    reply = Aggregate


class PushWeights(Request):
    kernel = "push_weights"
    reply = Accepted

    attempt: str = Field(max_length=64)
    tensors: Tensors
