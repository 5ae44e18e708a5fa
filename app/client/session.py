"""A client's whole time in one job."""

import time
from contextlib import closing

from ..messages.requests import GetModel
from ..tensors.model import Array
from .participant import Attendee
from .transport import Transport
from .turn import Turn

_SITTING_OUT = 1.0


def attend_to_the_end(attendee: Attendee, transport: Transport) -> dict[str, Array]:
    """Takes turns until the job has finished, and returns the final model. It closes the transport."""
    with closing(transport):
        while True:
            turn = Turn(attendee.attend(), transport)
            asked = time.monotonic()
            assignment = turn.run()
            if assignment.state == "finished":
                break
            if not turn.taken:  # it had nothing to send, so the server may answer again at once
                pause = _SITTING_OUT if assignment.state == "train" else 0.01
                time.sleep(max(0.0, asked + pause - time.monotonic()))
        final = transport.call(GetModel())
        Turn(attendee.evaluation(final.tensors, final.iteration, assignment), transport).run()
        return dict(final.tensors)
