import logging

from ..messages import events
from ..rounds.observer import Observer

logger = logging.getLogger("kernelyard")

_ROUTINE_REFUSALS = ("late", "unselected", "repeated", "finished", "busy")


class Log(Observer):
    """Writes to the logger `kernelyard`: trouble as warnings, and all else at DEBUG."""

    in_step = True

    def wants(self, event: events.Event) -> bool:
        return logger.isEnabledFor(_level_of(event))

    def __call__(self, event: events.Event) -> None:
        logger.log(_level_of(event), "%s", _line_for(event))


def _level_of(event: events.Event) -> int:
    if isinstance(event, events.AttemptFailed | events.Paused):
        return logging.WARNING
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
        case events.Left(client, reason):
            return f"{client} has left: {reason}"
        case events.AttemptFailed(iteration, attempt, reason):
            return f"iteration {iteration}, attempt {attempt}, failed: {reason}"
        case events.Committed(commit):
            return f"iteration {commit.iteration} is committed, with {len(commit.record.clients)} updates"
        case events.Evaluated(iteration, clients, metrics):
            return f"{clients} have evaluated iteration {iteration}: {dict(metrics)}"
        case events.Paused(reason):
            return f"the job is paused: {reason}"
        case events.Resumed():
            return "the job has resumed"
        case events.Finished(iteration, reason):
            return f"the job has finished at iteration {iteration}" + (f": {reason}" if reason else "")
    return repr(event)
