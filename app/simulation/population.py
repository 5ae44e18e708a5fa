"""The clients of one run: who drops out, who is slow, and what each remembers."""

import random
from pathlib import Path

from ..client.participant import Participant
from ..errors import UnknownKindError, suggest
from ..messages.task import Task, trainer
from ..messages.training import Train
from ..rounds.job import Job
from ..state.commit import Commit
from .clients import SimulatedClient
from .federation import Cohort
from .memories import Memories


class Population:
    def __init__(self, job: Job, task: Task, cohort: Cohort, folder: Path) -> None:
        self._job, self._task, self._cohort, self._settings = job, task, cohort, job.settings
        self._indices = {client: index for index, client in enumerate(job.roster)}
        self._memories = Memories(folder, job.commit.iteration, job.settings.job.keep)
        self._participants: dict[str, Participant] = {}
        job.before_commit = self._memories.save

    def iterate(self) -> Commit:
        commit = self._cohort.iterate(self._participant, self._worker(), self._seconds)
        self._memories.committed(commit.iteration, busy=self._cohort.turns)
        self._participants.clear()
        return commit

    def _worker(self) -> Train:
        state = self._memories.lend("worker", "task")
        return trainer(self._task, 0, len(self._indices), self._settings.job.seed, state, refine=True)

    def _participant(self, client: str) -> Participant | None:
        if client not in self._indices:
            raise UnknownKindError(f"the selection chose {client!r}. {suggest(client, self._indices, 3)}")
        if self._drops_out(client):
            return None
        state = self._memories.lend(client, "task")
        train = SimulatedClient(self._task, self._settings, self._indices[client], state)
        if not (self._job.stages.terms() or self._job.protocol.attempt.masked):
            return Participant(train)
        # These must send the same update if the iteration is tried again, so they keep it until the commit.
        participant = Participant(train, memory=self._memories.lend(client, "stages"))
        return self._participants.setdefault(client, participant)

    def _drops_out(self, client: str) -> bool:
        if not (dropout := self._settings.simulation.dropout):
            return False
        draw = f"{self._settings.job.seed}/{self._job.commit.iteration}/{self._job.failures}/{client}"
        return random.Random(draw).random() < dropout

    def _seconds(self, client: str) -> float:
        slow, seconds = self._settings.simulation.slow, self._settings.simulation.slow_seconds
        return slow and (seconds if self._indices.get(client, 0) < slow else 1)
