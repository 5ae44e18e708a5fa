import logging

from ..errors import escaped
from ..messages import events
from ..rounds.observer import Observer, Watched

logger = logging.getLogger("kernelyard")

_TROUBLE = events.AttemptFailed, events.Paused, events.Missed, events.Twinned
_STEERING = events.Steered, events.Resumed
_ROUTINE_REFUSALS = ("late", "unselected", "repeated", "finished", "busy", "unavailable", "bad_update")
"""A bad update is logged when it costs its client a place."""


class Log(Observer):
    """Writes to the logger `kernelyard`: trouble as warnings, and all else at DEBUG."""

    in_step = True
    _expects_dropouts = False

    def open(self, job: Watched) -> None:
        self._expects_dropouts = job.settings.simulation.dropout > 0 and job.simulated

    def wants(self, event: events.Event) -> bool:
        return logger.isEnabledFor(self._level_of(event))

    def __call__(self, event: events.Event) -> None:
        logger.log(self._level_of(event), "%s", escaped(_line_for(event)))

    def _level_of(self, event: events.Event) -> int:
        """The dropouts that a simulation was asked for are no trouble."""
        if self._expects_dropouts and isinstance(event, events.Missed) and "update" not in event.reason:
            return logging.DEBUG
        return _level_of(event)


def _level_of(event: events.Event) -> int:
    if isinstance(event, _TROUBLE):
        return logging.WARNING
    if isinstance(event, _STEERING):
        return logging.INFO
    if isinstance(event, events.Refused) and event.code not in _ROUTINE_REFUSALS:
        return logging.WARNING
    return logging.DEBUG


def _line_for(event: events.Event) -> str:
    match event:
        case events.Started(commit):
            return f"the job is open at iteration {commit.iteration}"
        case events.Joined(client):
            return f"{client} has joined"
        case events.Selected(client, iteration):
            return f"{client} is selected for iteration {iteration}"
        case events.Reported(client, iteration):
            return f"{client} has reported for iteration {iteration}"
        case events.Refused(client, kernel, _, message):
            return f"{client} was refused at {kernel}: {message}"
        case events.Missed(client, iteration, reason):
            return f"iteration {iteration} goes on without {client}: {reason}"
        case events.Twinned(client):
            return f"two processes are taking part as {client}. Give each a token of its own"
        case events.Steered(by, action, client):
            return f"{by} has asked to {action} {client or 'the job'}"
        case events.Left(client, reason):
            return f"{client} has left: {reason}"
        case events.AttemptFailed(iteration, attempt, reason):
            return f"iteration {iteration}, attempt {attempt}, failed: {reason}"
        case events.Committed(commit):
            return f"iteration {commit.iteration} is committed, with {len(commit.record.clients)} updates"
        case events.Evaluated(iteration, clients, metrics, held_out):
            who = "the task has" if held_out else f"{clients} clients have"
            return f"{who} evaluated iteration {iteration}: {dict(metrics)}"
        case events.Paused(reason):
            return f"the job is paused: {reason}"
        case events.Resumed():
            return "the job has resumed"
        case events.Finished(iteration, reason):
            return f"the job has finished at iteration {iteration}" + (f": {reason}" if reason else "")
    return repr(event)
