"""What works together follows from what is declared, and every sum passes through the kernels."""

import numpy as np
import pytest
from dependency_injector import providers

import kernelyard as ky
from kernelyard.app.algorithms.buffered.server import Buffered
from kernelyard.app.algorithms.compression.server import TopK
from kernelyard.app.algorithms.secure.server import Secure
from kernelyard.app.kernels.aggregation.mean import FedAvg
from kernelyard.app.kernels.aggregation.median import Median
from kernelyard.app.testing import Federation

PRIVACY = {"privacy": {"clip": 1000, "noise_multiplier": 0}}
CLIENTS = {
    name: ky.Update({"w": np.array([value])}) for name, value in zip("abc", (1.0, 2.0, 90.0), strict=True)
}


class Undeclared(ky.Stage):
    pass


class Shuffled(ky.Protocol):
    traits = ("shuffled",)


class WithTerms(ky.Stage):
    def terms(self):
        return {"shift": 10}


class Shifting(ky.ClientStage):
    def send(self, update, base, terms):
        return ky.Update({"w": update.model["w"] + terms["shift"]})


class Doubling(ky.ClientStage):
    def send(self, update, base, terms):
        return ky.Update({"w": update.model["w"] * 2})


class Negated(FedAvg):
    def finish(self, workspace, total_weight):
        return super().finish(workspace, -total_weight)


def register(container):
    container.protocols.register("eager", Buffered)
    container.protocols.register("hidden", Secure)
    container.protocols.register("shuffled", Shuffled)
    container.compressions.register("sparse", TopK)
    container.corrections.register("undeclared", Undeclared)
    container.corrections.register("terms", WithTerms)
    container.corrections.register("shift", WithTerms, client=Shifting)
    container.corrections.register("double", client=Doubling)(Undeclared)
    container.aggregation_kernels.register("average", FedAvg)


@pytest.fixture
def container(build):
    return lambda **sections: build(plugins=[__name__], rounds={"clients": 3}, **sections)


def result(container, clients=CLIENTS):
    with Federation(container, {"w": np.zeros(1)}) as federation:
        return federation.iterate(clients).model["w"][0]


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"protocol": {"kind": "eager", "size": 2}, **PRIVACY}, "all changes start from one model"),
        ({"protocol": "hidden", "compression": "sparse"}, "can't be compressed"),
        ({"protocol": "shuffled", **PRIVACY}, "doesn't list the trait 'shuffled'"),
        ({"protocol": "secure", "correction": "undeclared"}, "doesn't list the trait 'masked'"),
        ({"correction": "undeclared", **PRIVACY}, "with gaussian.*'noised'"),
        ({"compression": ["top_k", "int8"]}, "int8 can't work with top_k"),
        ({"correction": ["fedprox", "fedprox"]}, "share a name"),
        ({"protocol": "hidden", "aggregation": "mean"}, "not weighted"),
    ],
)
def test_a_kind_is_refused_for_its_traits_whatever_its_name(container, sections, reason):
    with pytest.raises(ky.SettingsError, match=reason):
        container(**sections)


@pytest.mark.parametrize(
    "sections",
    [
        {"protocol": "hidden", "aggregation": "average"},
        {"aggregation": "average", **PRIVACY},
        {"protocol": "shuffled", "correction": "fedprox"},
        {"compression": "sparse"},
    ],
)
def test_a_kind_works_under_another_name(container, sections):
    assert result(container(**sections)) == pytest.approx(31, abs=1e-4)


@pytest.mark.parametrize("sections", [{"protocol": "secure"}, PRIVACY, {"protocol": "secure", **PRIVACY}])
def test_a_private_sum_never_goes_round_an_overridden_kernel(container, sections):
    checked = container(**sections)
    with checked.aggregation_kernels.fedavg.override(providers.Factory(Negated)):
        assert result(checked) == pytest.approx(-31)
    checked.aggregation_kernels.fedavg.override(providers.Factory(Median))
    with pytest.raises(ky.SettingsError, match="not linear"):
        result(checked)


def test_terms_reach_the_client_half_or_else_the_plan(container):
    assert result(container(correction="shift")) == 41
    clients = dict.fromkeys("abc", lambda model, plan: ky.Update({"w": model["w"] + plan.terms["shift"]}))
    assert result(container(correction="terms"), clients) == 10


def test_an_update_passes_a_list_in_its_order(container):
    assert [result(container(correction=order)) for order in (["shift", "double"], ["double", "shift"])] == [
        82,
        72,
    ]


def test_a_client_half_that_is_refused_takes_its_server_half_with_it(ky_container):
    with pytest.raises(ky.KernelyardError, match="ClientStage"):
        ky_container.corrections.register("mine", Undeclared, client=Undeclared)
    assert "mine" not in ky_container.corrections
