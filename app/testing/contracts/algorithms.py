"""The contracts of round kernels, protocols and stages."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from ....containers.container import Container
from ...errors import Refusal
from ...kernels.aggregation.kernel import Workspace
from ...kernels.aggregation.mean import FedAvg
from ...messages.commit import Commit
from ...messages.requests import Reply, Request, StartJob, UpdateModel
from ...messages.training import Plan, Update
from ...rounds.job import Job
from ...tensors.encoded import encode
from ...tensors.model import Array
from ..federation import Federation
from .contract import KIND, Contract, assert_close

_GOAL = 0.25


def _first_model() -> dict[str, Array]:
    return {"w": np.zeros(3)}


def _train(model: dict[str, Array], plan: Plan) -> Update:
    """Goes straight to the goal, or gives the gradient that leads there."""
    return Update({"w": model["w"] - _GOAL if plan.gradients else np.full(3, _GOAL)}, step_size=1)


def _iterate(federation: Federation) -> Commit:
    clients = dict.fromkeys("abcdefghij", _train)
    return federation.iterate(clients, worker=lambda model, plan: Update(model))


class RoundContract(Contract):
    """Give it a `request` that the kernel answers. With none, the clients of an iteration must call it."""

    family = "round_kernels"
    request: ClassVar[Request | None] = None
    """An example, which is sent to a new job."""
    replaces: ClassVar[str | None] = None
    """The active kernel whose place it takes. By default it is an extra one."""
    settings: ClassVar[Mapping[str, Any]] = {}
    """The job's settings, if it needs any."""

    def exchanges(self) -> list[tuple[Request, Reply]]:
        """Returns each request that reached `handle`, with its reply. The commit must not change."""
        extra = {} if self.replaces else {"extra": [self.choice]}
        rounds = {**self.settings.get("rounds", {}), **extra}
        container = self.container(**{**self.settings, "rounds": rounds})
        if self.replaces:
            container.round_kernels.register(self.replaces, type(self).implementation, replace=True)
        exchanges = []
        with Federation(container, _first_model()) as federation:
            kernel = federation.dispatcher.kernels[self.replaces or KIND]
            handle = kernel.handle

            def watched(job: Job, client: str, request: Request) -> Reply:
                commit = job.commit
                values = b"".join(encode(commit.model))
                reply = handle(job, client, request)
                assert job.commit is commit, "only the coordinator commits"
                assert b"".join(encode(commit.model)) == values, "a commit never changes"
                assert isinstance(request, kernel.request)
                exchanges.append((request, reply))
                return reply

            kernel.handle = watched  # type: ignore[method-assign]
            if self.request is None:
                _iterate(federation)
            else:
                try:
                    federation.call("a", self.request, role=(*kernel.roles, "admin")[0])
                except Refusal as refusal:
                    raise AssertionError(
                        f"the example should be answered, and was refused: {refusal}"
                    ) from None
        assert exchanges, "no request reached `handle`"
        return exchanges

    def test_it_gives_the_reply_that_its_request_names(self) -> None:
        for request, reply in self.exchanges():
            assert isinstance(reply, request.reply)

    def test_its_messages_can_be_described_and_sent(self) -> None:
        for message in (message for exchange in self.exchanges() for message in exchange):
            kind = type(message)
            assert kind.model_json_schema()["type"] == "object"
            tensors = {"tensors": None} if "tensors" in kind.model_fields else {}
            received = kind.model_validate(message.model_dump(mode="json") | tensors)
            assert received.model_dump() == message.model_dump()


class _Doubled(FedAvg):
    """A linear kernel whose work shows in the model."""

    def finish(self, workspace: Workspace, total_weight: float) -> Any:
        return super().finish(workspace, total_weight / 2)


class _AlgorithmContract(Contract):
    client: ClassVar[Any] = None
    """Its client half, if it has one."""

    @abstractmethod
    def sections(self) -> dict[str, Any]:
        """Returns the settings that choose it."""

    def register(self, container: Container) -> None:
        getattr(container, self.family).register(KIND, type(self).implementation, client=type(self).client)

    def federation(self, state_dir: Path | None = None) -> Federation:
        return Federation(self.container(**self.sections()), _first_model(), state_dir)

    def test_a_job_moves_towards_its_clients_and_survives_restarts(self, tmp_path: Path) -> None:
        for iteration in 1, 2:
            with self.federation(tmp_path) as federation:
                commit = _iterate(federation)
            assert commit.iteration == iteration
        assert np.abs(commit.model["w"] - _GOAL).sum() < 0.3

    def test_its_sums_pass_through_the_aggregation_kernel(self) -> None:
        container = self.container(**self.sections())
        container.aggregation_kernels.register("fedavg", _Doubled, replace=True)
        with self.federation() as usual, Federation(container, _first_model()) as doubled:
            assert _iterate(doubled).model["w"].mean() > 1.5 * _iterate(usual).model["w"].mean() > 0

    def test_an_upload_that_does_not_fit_is_refused(self) -> None:
        with self.federation() as federation:
            federation.call("a", StartJob())
            with pytest.raises(Refusal):
                federation.call("a", UpdateModel(iteration=1, tensors={"other": np.zeros(1)}))
            assert _iterate(federation).iteration == 1


class ProtocolContract(_AlgorithmContract):
    family = "protocols"

    def sections(self) -> dict[str, Any]:
        gradients = "gradients" in getattr(self.implementation, "traits", ())
        return {"protocol": self.choice, "optimizer": {"kind": "sgd", "lr": 1} if gradients else None}


class StageContract(_AlgorithmContract):
    """Set `family` to `compressions`, `corrections` or `mechanisms`."""

    def sections(self) -> dict[str, Any]:
        setting = "privacy" if self.family == "mechanisms" else self.family.removesuffix("s")
        return {setting: self.choice}

    def test_all_that_its_server_half_remembers_is_in_its_state(self, tmp_path: Path) -> None:
        def said_after_a_commit(federation: Federation) -> tuple[Any, ...]:
            stages = federation.job.stages
            return stages.terms, stages.plan(), stages.report(), b"".join(encode(stages.package))

        with self.federation(tmp_path) as federation:
            _iterate(federation)
            _iterate(federation)
            unbroken = said_after_a_commit(federation)
        with self.federation(tmp_path) as federation:
            assert said_after_a_commit(federation) == unbroken

    def test_an_update_that_is_refused_leaves_no_trace(self) -> None:
        """A poisoned copy of each upload is sent ahead of it."""
        with self.federation() as calm, self.federation() as troubled:
            if calm.job.stages.withholds:
                pytest.skip("its results are random")
            kernel = troubled.dispatcher.kernels["update_model"]
            handle = kernel.handle

            def after_a_misfit(job: Job, client: str, request: UpdateModel) -> Reply:
                misfit = request.model_copy(update={"tensors": {**request.tensors, "other": np.ones(1)}})
                with pytest.raises(Exception, match="other"):
                    handle(job, client, misfit)
                return handle(job, client, request)

            kernel.handle = after_a_misfit  # type: ignore[method-assign]
            clients = {
                name: lambda model, plan, steps=steps: replace(_train(model, plan), step_size=steps)
                for steps, name in enumerate("abcdefghij", 1)
            }
            for _ in range(2):
                assert_close(troubled.iterate(clients).model, calm.iterate(clients).model, 0)
            assert_close(troubled.job.stages.state, calm.job.stages.state, 0)
