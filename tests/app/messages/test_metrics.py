import enum
import json
from decimal import Decimal
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, strategies as st

import kernelyard as ky
from kernelyard.app.cli.output import figures
from kernelyard.app.messages.metrics import MAX_METRICS_BYTES, finite_metrics, forget_warnings
from kernelyard.app.messages.requests import UpdateModel
from kernelyard.app.messages.training import as_request
from kernelyard.app.rounds.metrics import MAX_NAMES, WeightedMetrics
from kernelyard.app.testing import Federation

MODEL = {"0": np.zeros(2)}

TASK = """
import numpy as np, kernelyard as ky

class Odd(ky.Task):
    def first_model(self, rng):
        return {"w": np.zeros(1)}

    def train(self, model, plan, share):
        metrics = {"recall": np.array([share.index, 1]), "lazy": (n for n in "ab"), 7: 1}
        return ky.Update({"w": model["w"] + 1}, 1, metrics)

    def evaluate(self, model):
        return {"held": (model["w"][0], 0), "note": "text"}
"""


@pytest.fixture(autouse=True)
def warnings(caplog):
    forget_warnings()
    return lambda: [message for message in caplog.messages if message.startswith("the metric")]


@pytest.fixture
def iterate(build):
    """Returns the record after two iterations of one client."""

    def iterate(train):
        with Federation(build(rounds={"clients": 1}), MODEL) as federation:
            federation.iterate({"a": train})
            return federation.iterate({"a": train}).record

    return iterate


@pytest.mark.parametrize(
    ("value", "counted"),
    [
        (np.array(0.25), 0.25),
        (np.float32(0.5), 0.5),
        (np.array(0.5, "bfloat16"), 0.5),
        (True, 1.0),
        (Decimal("1.5"), 1.5),
        ([1, 2.5], [1.0, 2.5]),
        ((np.float16(1), np.array(2)), [1.0, 2.0]),
        (np.array([3]), [3.0]),
        (np.eye(2, dtype=int), [1.0, 0.0, 0.0, 1.0]),
    ],
)
def test_numbers_lists_and_arrays_are_counted(iterate, warnings, value, counted):
    assert (iterate(ky.Update(MODEL, 3, {"m": value})).metrics, warnings()) == ({"m": counted}, [])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("m", "0.5", "not a number"),
        ("m", b"1", "not a number"),
        ("m", None, "not a number"),
        ("m", {"inner": 1}, "not a number"),
        ("m", [1, "2"], "not a number"),
        ("m", np.array(["1"]), "not a number"),
        ("m", np.complex64(1j), "not a number"),
        ("m", np.nan, "NaN"),
        ("m", [1, np.inf], "infinity"),
        pytest.param("m", 10**400, "too large", id="huge"),
        ("m", [], "empty"),
        ("m", [0] * 1001, "more than 1,000"),
        ("m", np.broadcast_to(0.0, 10**12), "more than 1,000"),
        ("m" * 101, 1.0, "1 to 100"),
        ("", 1.0, "1 to 100"),
        pytest.param("\ud800", 1.0, "Unicode", id="surrogate"),
        (7, 1.0, "not text"),
    ],
)
def test_a_bad_metric_is_named_once_and_costs_nothing_else(iterate, warnings, name, value, reason):
    record = iterate(ky.Update(MODEL, 3, {name: value, "loss": 0.5}))
    assert (record.iteration, record.clients, record.metrics) == (2, ["a"], {"loss": 0.5})
    [warning] = warnings()
    assert repr(name) in warning
    assert reason in warning


def test_metrics_past_the_64th_are_named(iterate, warnings):
    record = iterate(ky.Update(MODEL, 1, {"note": "text"} | {f"m{n}": n for n in range(66)}))
    assert list(record.metrics) == [f"m{n}" for n in range(64)]
    assert [warning.split()[2] for warning in warnings()] == ["'note'", "'m64'", "'m65'"]


@pytest.mark.parametrize(("metrics", "count"), [(None, 0), (0.5, 1), ([1, 2], 1)])
def test_metrics_that_have_no_names_cost_no_update(iterate, warnings, metrics, count):
    assert (iterate(ky.Update(MODEL, 1, metrics)).clients, len(warnings())) == (["a"], count)


def test_an_enum_names_a_metric_by_its_value():
    name = enum.Enum("Name", {"LOSS": "loss"}, type=str).LOSS
    assert [(type(key), key) for key in finite_metrics({name: 1})] == [(str, "loss")]


def test_names_that_are_always_new_do_not_fill_the_log(warnings, caplog):
    finite_metrics({f"m{n}": None for n in range(2000)})
    assert len(warnings()) == 1000
    assert "no more will be logged" in caplog.messages[-1]


VALUES = st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists)


@given(st.dictionaries(st.text(st.characters(), max_size=110) | st.integers(), VALUES))
def test_any_metrics_make_a_request(metrics):
    request = as_request(UpdateModel, ky.Update(MODEL, 1, metrics), iteration=1, tensors=None)
    assert set(request.metrics) <= set(metrics)


@pytest.mark.parametrize("letter", ["\0", "a", "\N{GRINNING FACE}"])
@pytest.mark.parametrize("count", [12, 13, 64])
def test_the_longest_names_stay_within_the_limit(letter, count):
    kept = finite_metrics({letter * 99 + chr(n % 128): -1.2345678901234567e-100 for n in range(count)})
    assert 0 < len(json.dumps(kept)) <= MAX_METRICS_BYTES


def test_the_largest_message_gets_through_http(served, listen, warnings):
    largest = {f"{'准确率' * 30}{number}": 0.5 for number in range(50)} | {"a": [0.123456789012345] * 1000}
    service = served(MODEL, rounds={"clients": 1}, job={"iterations": 1}, server={"auth": "none"})
    lines = []

    async def measured(scope, receive, send):
        lines.extend(len(name) + len(value) + 4 for name, value in scope["headers"])
        await service(scope, receive, send)

    ky.Client(listen(measured, lifespan="off", http="h11"), "\N{GRINNING FACE}" * 128).run(
        lambda model, plan: ky.Update(model, 1 / 3, largest | {"c": [1 / 3] * 1000}),
        lambda model, plan: ky.Evaluation({"recall": np.ones(2), "note": "text"}),
    )
    assert service.status()["metrics"] == largest
    assert service.status()["evaluation"]["metrics"] == {"recall": [1, 1]}
    assert max(lines) < 4096
    assert [warning.split()[2] for warning in warnings()] == ["'note'", "'c'"]


def test_a_flower_client_may_give_arrays_and_text(iterate, warnings):
    class Site:
        def fit(self, parameters, config):
            return parameters, 3, {"loss": np.array(0.5), "recall": [1, 0], "note": "text"}

        def evaluate(self, parameters, config):
            return np.array(0.25), 3, None

    flower = ky.FlowerClient(Site())
    assert iterate(flower.train).metrics == {"loss": 0.5, "recall": [1, 0]}
    assert finite_metrics(flower.evaluate(MODEL, {}).metrics) == {"loss": 0.25}
    assert ["'note'" in warning for warning in warnings()] == [True]


def test_a_pytorch_client_may_give_tensors(build, warnings):
    torch = pytest.importorskip("torch")
    adapter = ky.TorchModel(torch.nn.Linear(1, 2))

    def fit(module, plan):
        ones = module.bias * 0 + 1
        return 3, {"loss": ones.sum(), "each": ones.bfloat16(), "ghost": torch.ones(2, device="meta")}

    with Federation(build(rounds={"clients": 1}), adapter.model()) as federation:
        assert federation.iterate({"a": adapter.trainer(fit)}).record.metrics == {"loss": 2, "each": [1, 1]}
    assert ["'ghost'" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("executor", ["local", pytest.param("dask", marks=pytest.mark.slow)])
def test_a_simulation_counts_lists_and_warns_in_its_own_process(request, write, tmp_path, warnings, executor):
    write("odd.py", TASK)
    job = write("job.yaml", "job: {task: odd:Odd, iterations: 2}\nrounds: {clients: 3}")
    choice = [request.getfixturevalue("cluster").setting] if executor == "dask" else []
    simulation = ky.build_container(ky.load_settings(job, set=choice)).simulation()
    assert simulation.run(state_dir=tmp_path / "state").metrics == {"held": [2, 0]}
    last = json.loads((tmp_path / "state/history.jsonl").read_text().splitlines()[-1])
    assert last["metrics"] == {"recall": pytest.approx([1, 1])}
    assert [warning.split()[2] for warning in warnings()] == ["'note'", "'lazy'", "'7'"]
    assert simulation.run(state_dir=tmp_path / "state").metrics == {"held": [2, 0]}


def combined(reports):
    metrics = WeightedMetrics()
    for client, (value, weight) in enumerate(reports):
        metrics.add(str(client), {"m": value}, weight)
    return metrics.means["m"]


def test_lists_are_combined_element_by_element_and_by_weight(warnings):
    assert (combined([([0.0, 4.0], 1), ([4.0, 0.0], 3), ([9.0], 0)]), warnings()) == ([3, 1], [])


def test_lists_of_different_lengths_give_the_same_means_in_any_order(warnings):
    for reports in permutations([(8.0, 1), ([0.0, 3.0], 1), ([2.0, 6.0, 7.0], 2)]):
        assert combined(reports) == pytest.approx([3, 5, 7])
    assert ["different lengths" in warning for warning in warnings()] == [True]


def test_a_mean_that_was_handed_out_never_changes():
    metrics = WeightedMetrics()
    metrics.add("a", {"m": [1.0]}, 1)
    earlier = dict(metrics.means)
    metrics.add("b", {"m": [3.0]}, 1)
    assert (earlier, metrics.means, metrics.by_client["a"]) == ({"m": [1]}, {"m": [2]}, {"m": [1]})


def test_a_name_too_many_for_the_means_is_named(warnings):
    metrics = WeightedMetrics()
    for n in range(MAX_NAMES + 1):
        metrics.add(str(n), {f"m{n}": 1.0}, 1)
    assert len(metrics.means) == MAX_NAMES
    assert [warning.split()[2] for warning in warnings()] == [f"'m{MAX_NAMES}'"]


def test_a_list_is_shown_briefly():
    shown = figures({"loss": 1 / 3, "few": [1 / 3, 2.0], "many": list(range(100))})
    assert shown == "loss 0.3333  few [0.3333, 2]  many [0, 1, 2, ... 100 in all]"
