import copy

import numpy as np
import pytest
from dependency_injector import containers, providers

import kernelyard as ky
from kernelyard.app.kernels.aggregation.median import Median
from kernelyard.app.testing import override
from kernelyard.containers.family import families_of

FLOAT = ky.TensorSpec(dtype="float32", shape=(3,))


class Constant(ky.CostMeasurement):
    def read(self):
        return 7


class Largest(ky.CollectingKernel):
    def reduce(self, updates, weights):
        return np.max(updates, axis=0)


def aggregate(container, *values):
    aggregator = container.aggregator({"w": np.zeros(1)})
    aggregator.add_all([({"w": np.array([value], float)}, 1) for value in values])
    return aggregator.commit()["w"][0]


def test_the_container_and_its_families_are_the_librarys_own_kinds(ky_container):
    assert issubclass(ky.Container, containers.DeclarativeContainer)
    assert isinstance(ky_container.aggregation_kernels, providers.Selector)
    assert isinstance(ky_container.round_kernels, providers.Aggregate)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("aggregation_kernels", ("fedavg", FLOAT)),
        ("optimizer_kernels", ("adam", FLOAT)),
        ("round_kernels", ("start_job",)),
        ("cost_measurements", ("wall", ky.CostContext())),
    ],
)
class TestEveryFamily:
    def test_each_call_builds_a_fresh_product(self, ky_container, family, arguments):
        family = getattr(ky_container, family)
        assert family(*arguments) is not family(*arguments)

    def test_a_miss_names_the_closest_key(self, ky_container, family, arguments):
        family, (key, *rest) = getattr(ky_container, family), arguments
        with pytest.raises(ky.KernelyardError, match=f"Did you mean '{key}'. Known: .*{key}"):
            family(key + "x", *rest)
        assert family.or_none(key + "x", *rest) is None
        assert family.or_none(*arguments) is not None

    def test_it_and_each_member_can_be_overridden(self, ky_container, family, arguments):
        family = getattr(ky_container, family)
        for provider in family, getattr(family, arguments[0]):
            with provider.override("fake"):
                assert family(*arguments) == "fake"
            assert family(*arguments) != "fake"

    def test_a_wrong_interface_is_refused_at_once_or_at_first_build(self, ky_container, family, arguments):
        family = getattr(ky_container, family)
        with pytest.raises(ky.KernelyardError, match=r"builtins\.dict should give a"):
            family.register("eager", dict)
        family.register("lazy", "collections:Counter")
        family.register("function", lambda *_: 3)
        for key in "lazy", "function":
            with pytest.raises(ky.KernelyardError, match="should give a"):
                family(key, *arguments[1:])


def test_a_duplicate_names_both_sources_unless_it_replaces(ky_container):
    with pytest.raises(ky.KernelyardError, match=r"'wall' from .*WallTime, so .*Constant"):
        ky_container.cost_measurements.register("wall", Constant)
    ky_container.cost_measurements.register("wall", Constant, replace=True)
    assert ky_container.cost_measurements("wall", None).read() == 7


@pytest.mark.parametrize("name", families_of(ky.Container))
def test_register_is_a_decorator_on_every_family(ky_container, name):
    def create():
        pass

    family = getattr(ky_container, name)
    assert family.register("mine")(create) is create
    assert family.entries("mine")[0].implementation is create


def test_the_decorator_takes_the_same_keywords(ky_container):
    family = ky_container.aggregation_kernels
    doubles = ky.ParamsInfo({"update": "float64"})
    with pytest.raises(ky.KernelyardError, match="already has"):
        family.register("fedavg")(Largest)
    assert family.register("fedavg", doubles, first=True)(Largest) is Largest
    assert aggregate(ky_container, 1, 2, 9) == 9
    family.register("fedavg", params_info=doubles, replace=True)(Median)
    assert aggregate(ky_container, 1, 2, 9) == 2
    family.register(key="fedavg", creator=Largest, replace=True)
    assert aggregate(ky_container, 1, 2, 9) == 9


def test_the_decorator_needs_a_key_which_may_be_a_class(ky_container):
    for creator in Largest, aggregate:
        with pytest.raises(ky.KernelyardError, match="needs a key"):
            ky_container.aggregation_kernels.register(creator)
    family = ky.Family()
    family.register(int)(list)
    assert family(int) == []


def test_registrations_belong_to_one_container(ky_container):
    ky_container.aggregation_kernels.register("largest", Largest)
    assert ky.Container().aggregation_kernels.or_none("largest", FLOAT) is None
    twin = copy.deepcopy(ky_container)
    twin.aggregation_kernels.register("other", Largest)
    assert "largest" in twin.aggregation_kernels
    assert "other" not in ky_container.aggregation_kernels


def test_the_matcher_sends_each_dtype_and_role_to_its_own_candidate(ky_container):
    specs = [
        FLOAT,
        ky.TensorSpec("bfloat16"),
        ky.TensorSpec("int64"),
        ky.TensorSpec("float32", role="buffer"),
    ]
    optimizers = [ky_container.optimizer_kernels("adam", spec) for spec in specs]
    assert [type(kernel).__name__ for kernel in optimizers] == ["Adam", "WithMaster", "Skip", "Skip"]
    assert optimizers[1].workspaces == dict.fromkeys(["exp_avg", "exp_avg_sq", "master"], "float32")
    assert len({ky_container.aggregation_kernels("fedavg", spec).params_info for spec in specs}) == 3


def test_a_mismatch_shows_how_each_candidate_differs(ky_container):
    spec = ky.TensorSpec("complex64")
    with pytest.raises(ky.KernelyardError, match=r"(?s)not float32 or float64.*not float16 or bfloat16"):
        ky_container.aggregation_kernels("fedavg", spec)
    assert ky_container.aggregation_kernels.or_none("fedavg", spec) is None


def test_the_matcher_can_be_overridden_and_none_matches_all(ky_container):
    with ky_container.aggregation_matcher.override(lambda params_info, spec: "int8" in params_info.dtypes):
        assert "int8" in ky_container.aggregation_kernels("fedavg", FLOAT).params_info.dtypes
    with ky_container.aggregation_matcher.override(None):
        assert (
            "float32" in ky_container.aggregation_kernels("fedavg", ky.TensorSpec("int8")).params_info.dtypes
        )


def test_a_candidate_can_go_first_or_replace_another(ky_container):
    family, doubles = ky_container.aggregation_kernels, ky.ParamsInfo({"update": "float64"})
    family.register("fedavg", Largest, doubles)
    assert aggregate(ky_container, 1, 2, 9) == 4
    with pytest.raises(ky.KernelyardError, match="already has"):
        family.register("fedavg", Median, doubles)
    family.register("fedavg", Median, doubles, replace=True, first=True)
    assert aggregate(ky_container, 1, 2, 9) == 2


def test_options_come_from_the_settings_and_then_from_keywords(build):
    family = build(optimizer={"kind": "SGD", "lr": 0.5, "momentum": 0.9}).optimizer_kernels
    assert family("sgd", FLOAT).options.lr == 0.5
    assert family("sgd", FLOAT, lr=2).options.model_dump(include={"lr", "momentum"}) == {
        "lr": 2,
        "momentum": 0.9,
    }
    assert family("adam", FLOAT).options.lr == 1e-3


def test_an_override_reaches_what_is_built_from_it_and_then_ends(ky_container):
    results = [aggregate(ky_container, 1, 2, 9)]
    with ky_container.aggregation_kernels.fedavg.override(providers.Factory(Largest)):
        results.append(aggregate(ky_container, 1, 2, 9))
    with override(ky_container, settings=ky.Settings(aggregation="median")):
        results.append(aggregate(ky_container, 1, 2, 9))
    assert [*results, aggregate(ky_container, 1, 2, 9)] == [4, 9, 2, 4]


@pytest.mark.kernelyard(aggregation="median")
def test_resetting_overrides_keeps_the_settings(ky_container):
    ky_container.aggregation_kernels.median.override(providers.Factory(Largest))
    ky_container.reset_override()
    assert aggregate(ky_container, 1, 2, 9) == 2


def test_checking_settings_loads_no_heavy_library(shell):
    code = "import sys, kernelyard as ky; ky.build_container(ky.load_settings('digits')); print(*sys.modules)"
    assert not {"numba", "sklearn", "torch", "ml_dtypes"} & set(shell("python", "-c", code).stdout.split())
