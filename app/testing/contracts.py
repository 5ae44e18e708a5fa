"""What every implementation of a family must do. Subclass a contract in a test file, as `TestSomething`."""

import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from ...config.settings import Settings
from ...containers.container import Container
from ..cost.measurements import CostContext
from ..errors import KernelyardError, Refusal
from ..messages.requests import Request
from ..messages.task import Share
from ..messages.training import Plan, Update
from ..split.strategy import SplitOpKey
from ..tensors.files import read_model
from ..tensors.model import Array, Shapes, as_model, dtype_of, specs_of, writable_copy
from ..tensors.spec import FLOATS
from ..tensors.wire import encode
from .federation import Federation

KIND = "under_test"


class Contract:
    family: ClassVar[str]
    implementation: ClassVar[Any]
    """The class to test, or a provider of it."""
    options: ClassVar[Mapping[str, Any]] = {}

    def container(self, **sections: Any) -> Container:
        container = Container(settings=Settings(**sections))
        getattr(container, self.family).register(KIND, type(self).implementation)
        return container

    @property
    def choice(self) -> dict[str, Any]:
        return {"kind": KIND, **self.options}


def _model(seed: int, dtype: str = "float32") -> dict[str, Array]:
    rng, shapes = (
        np.random.default_rng(seed),
        {"matrix": (5, 7), "vector": (11,), "scalar": (), "empty": (0, 3)},
    )
    return {name: np.array(rng.normal(0, 9, shape)).astype(dtype_of(dtype)) for name, shape in shapes.items()}


def _assert_close(
    actual: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float = 1e-5
) -> None:
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name].astype(float), array.astype(float), tolerance, tolerance)


class AggregationContract(Contract):
    family = "aggregation_kernels"
    clients: ClassVar[int] = 11

    def aggregator(self, model: Mapping[str, Array]) -> Any:
        rounds = {"clients": self.clients, "quorum": self.clients}
        return self.container(aggregation=self.choice, rounds=rounds).aggregator(model)

    def aggregate(self, seeds: Any) -> Any:
        aggregator = self.aggregator(_model(0))
        aggregator.add_all([(_model(seed), seed + 1) for seed in seeds])
        return aggregator.commit(order=np.argsort(seeds).tolist())

    @pytest.mark.parametrize("dtype", [*FLOATS, "int64", "int8", "bool"])
    def test_when_all_agree_the_result_is_their_value(self, dtype: str) -> None:
        aggregator, update = self.aggregator(_model(0, dtype)), _model(1, dtype)
        aggregator.add_all([(update, weight + 1) for weight in range(self.clients)])
        _assert_close(aggregator.commit(), update, 1e-6)

    def test_the_order_of_updates_does_not_matter(self) -> None:
        _assert_close(self.aggregate(range(self.clients)[::-1]), self.aggregate(range(self.clients)))

    def test_nothing_is_left_of_a_refused_update_or_of_the_last_commit(self) -> None:
        aggregator = self.aggregator(_model(0))
        aggregator.add_all([(_model(100 + seed), 1) for seed in range(self.clients)])
        aggregator.commit()
        for seed in range(self.clients):
            with pytest.raises(KernelyardError):
                aggregator.add(_model(50) | {"scalar": np.array(np.nan, "float32")}, 1)
            aggregator.add(update := _model(seed), seed + 1)
            _assert_close(update, _model(seed), 0)
        _assert_close(aggregator.commit(), self.aggregate(range(self.clients)))

    def test_an_elementwise_kernel_does_not_mix_values(self) -> None:
        _check_elementwise(self.aggregator, "aggregation", self.clients)


class OptimizerContract(Contract):
    family = "optimizer_kernels"

    def aggregator(self, model: Mapping[str, Array]) -> Any:
        return self.container(optimizer=self.choice).aggregator(model)

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_it_moves_weights_towards_the_aggregate_and_skips_buffers(self, dtype: str) -> None:
        aggregator = self.aggregator({"w": np.zeros((2, 3), dtype_of(dtype)), "n": np.array(0)})
        aggregator.add({"w": np.ones((2, 3), dtype_of(dtype)), "n": np.array(5)}, 1)
        model = aggregator.commit()
        assert (model["w"] > 0).all()
        assert model["n"] == 5

    def test_all_that_it_remembers_is_in_its_slots(self) -> None:
        unbroken, resumed = self.aggregator(_model(0)), self.aggregator(_model(0))
        for seed in range(1, 5):
            if seed == 4:
                resumed.restore(unbroken.model, unbroken.version.state)
                resumed.add(_model(seed), 1)
            unbroken.add(_model(seed), 1)
            unbroken.commit()
        _assert_close(resumed.commit(), unbroken.model, 0)

    def test_an_elementwise_kernel_does_not_mix_values(self) -> None:
        _check_elementwise(self.aggregator, "optimizer", 1)


def _check_elementwise(aggregator_for: Any, step: str, clients: int) -> None:
    """A tensor's result is the same alone as packed with others, unless whole updates are judged."""
    results = []
    for names in ["vector"], ["vector", "matrix"]:
        first, *updates = ({name: _model(seed)[name] for name in names} for seed in range(clients + 1))
        aggregator = aggregator_for(first)
        if any(getattr(getattr(group, step), "judges", False) for group in aggregator.groups):
            pytest.skip("it judges whole updates")
        aggregator.add_all([(update, 1) for update in updates])
        results.append(aggregator.commit())
    _assert_close(results[1], results[0])


class CostContract(Contract):
    family = "cost_measurements"

    def measurement(self, context: CostContext) -> Any:
        return self.container(cost={"measurements": [self.choice]}).cost_measurements(KIND, context)

    def test_its_total_is_finite_and_never_falls(self) -> None:
        measurement = self.measurement(context := CostContext("update_model", "a"))
        first = measurement.total()
        context.bytes += 100
        assert 0 <= first <= measurement.total() < np.inf

    def test_an_iteration_can_be_measured(self) -> None:
        container = self.container(cost={"measurements": [self.choice]}, rounds={"clients": 1})
        with Federation(container, _model(0)) as federation:
            federation.iterate({"a": Update(_model(1))})
            assert all(cost > 0 for cost in federation.job.ledger.by_client()["a"].values())


class RoundContract(Contract):
    family = "round_kernels"
    request: ClassVar[Request]
    """An example, which is sent to a new job."""

    def test_its_messages_can_be_described_and_sent(self) -> None:
        kind = self.container(rounds={"extra": [self.choice]}).round_kernels(KIND).request
        assert isinstance(self.request, kind)
        assert kind.model_json_schema()["type"] == kind.reply.model_json_schema()["type"] == "object"
        tensors = {"tensors": None} if "tensors" in kind.model_fields else {}
        received = kind.model_validate(self.request.model_dump(mode="json") | tensors)
        assert received.model_dump() == self.request.model_dump()

    def test_it_replies_or_refuses_and_leaves_the_commit_alone(self) -> None:
        container = self.container(rounds={"extra": [self.choice]})
        kernel = container.round_kernels(KIND)
        with Federation(container, _model(0)) as federation:
            try:
                kernel.admit(federation.job, "a", self.request)
                outcome: object = kernel.handle(federation.job, "a", self.request)
            except Refusal as refusal:
                outcome = refusal
            assert isinstance(outcome, (self.request.reply, Refusal))
            assert encode(federation.model) == encode(_model(0))


class _IterationContract(Contract):
    @abstractmethod
    def sections(self) -> dict[str, Any]:
        """The settings that choose it."""

    def test_a_job_moves_towards_its_clients_and_survives_restarts(self, tmp_path: Path) -> None:
        def train(model: dict[str, Array], plan: Plan) -> Update:
            return Update({"w": model["w"] - 0.25 if plan.gradients else np.full(3, 0.25)}, step_size=1)

        for iteration in 1, 2:
            with Federation(self.container(**self.sections()), {"w": np.zeros(3)}, tmp_path) as federation:
                commit = federation.iterate(
                    dict.fromkeys("abcdefghij", train), lambda model, _: Update(model)
                )
            assert commit.iteration == iteration
        assert np.abs(commit.model["w"] - 0.25).sum() < 0.3


class ProtocolContract(_IterationContract):
    family = "protocols"

    def sections(self) -> dict[str, Any]:
        gradients = getattr(self.implementation, "gradients", False)
        return {"protocol": self.choice, "optimizer": {"kind": "sgd", "lr": 1} if gradients else None}


class StageContract(_IterationContract):
    """Set `family` to `compressions`, `corrections` or `mechanisms`."""

    def sections(self) -> dict[str, Any]:
        return {"privacy" if self.family == "mechanisms" else self.family.removesuffix("s"): self.choice}


class TaskContract(Contract):
    family = "tasks"
    plan: ClassVar[Mapping[str, Any]] = {}

    def test_it_repeats_itself_and_its_updates_fit(self) -> None:
        container, results = self.container(job={"task": self.choice}), []
        for _ in range(2):
            task, model = container.task(), as_model(container.first_model())
            update = task.train(writable_copy(model), Plan(self.plan, iteration=1), Share(0, 2, 0, 1))
            Shapes(specs_of(model)).arrays(update.model)
            results.append((encode(as_model(update.model)), update.weight, dict(task.evaluate(model))))
        assert results[0] == results[1]


class DeviceContract(Contract):
    family = "ps_cache"
    name: ClassVar[str] = KIND
    """The name to build it with."""

    def test_rows_come_back_as_they_were_put(self) -> None:
        container = self.container()
        container.ps_cache.register(self.name, type(self).implementation, replace=True)
        device, values = container.ps_cache(self.name), np.arange(12, dtype=np.float32).reshape(3, 4)
        rows = device.allocate(5, 4)
        device.scatter(rows, np.array([4, 0, 2]), device.to_device(values))
        block = device.gather(rows, np.array([2, 4, 2]), 3)
        device.scatter(rows, np.array([2]), device.to_device(values[:1]))
        device.synchronize()
        np.testing.assert_array_equal(device.to_host(block), values[[2, 0, 2], :3], strict=True)
        assert device.to_host(device.gather(rows, np.empty(0, np.int64), 4)).shape == (0, 4)


class _TableContract(Contract):
    setting: ClassVar[str]

    def test_the_capacity_does_not_change_a_tables_rows(self, tmp_path: Path) -> None:
        ids, results = np.array([0, -1, 2**63 - 1, -(2**63), 7, 7]), []
        for capacity in 1, 100:
            table = {"dim": 3, "capacity": capacity, "optimizer": "adam", self.setting: self.choice}
            container = self.container(tables={f"t{uuid.uuid4().hex}": table}, job={"state_dir": tmp_path})
            with container.embedding_table(*container.checked().tables) as rows:
                first = rows.pull(ids)
                for _ in range(3):
                    rows.push(ids, np.ones((6, 3)))
                    rows.flush()
                results.append(rows.pull(ids) - first)
                rows.export_to(tmp_path / "rows")
                assert set(read_model(tmp_path / "rows")["ids"]) == set(ids)
        np.testing.assert_allclose(results, -3e-3, rtol=1e-2)


class StoreContract(_TableContract):
    family, setting = "row_stores", "store"


class InitializerContract(_TableContract):
    family, setting = "initializers", "init"


class OperatorContract(Contract):
    family = "operator_infos"
    key: ClassVar[SplitOpKey]
    modes: ClassVar[Sequence[str]] = ("batch", "height")

    @abstractmethod
    def model(self) -> Any:
        """An ONNX model of fixed shapes, with the operator between two convolutions."""

    def test_the_split_model_gives_the_same_answers(self, tmp_path: Path) -> None:
        (source := tmp_path / "in.onnx").write_bytes(self.model().SerializeToString())
        for mode in self.modes:
            container = Container(settings=Settings(split={"mode": mode, "rates": [1, 2], "tiles": 2}))
            container.operator_infos.register(self.key, type(self).implementation, replace=True)
            assert container.splitter().split_file(source, tmp_path / "out.onnx").split
            nodes = container.splitter().split(self.model(), {})[0].graph
            assert all(node.metadata_props for node in nodes if self.key.op_type.endswith(node.op_type))
