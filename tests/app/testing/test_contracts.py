"""Every built-in implementation under its family's contract, and proof that the contracts can fail."""

import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app import testing
from kernelyard.app.messages import requests as messages
from kernelyard.app.privacy.secure import Secure

EXAMPLES = {
    "start_job": messages.StartJob(),
    "get_model": messages.GetModel(),
    "update_model": messages.UpdateModel(iteration=1, tensors={}),
    "pull_weights": messages.PullWeights(),
    "push_weights": messages.PushWeights(attempt="a", tensors={}),
    "pull_rows": messages.PullRows(table="t", tensors={}),
    "push_rows": messages.PushRows(table="t", receipt="r", tensors={}),
    "get_package": messages.GetPackage(),
    "push_metrics": messages.PushMetrics(iteration=0, metrics={"loss": 1}),
}
CONTRACTS = [getattr(testing, name) for name in testing.__all__ if name.endswith("Contract")]

CONTRACTS.remove(testing.OperatorContract)  # it needs a model, and is used in tests/app/split
CONTRACTS.remove(testing.StageContract)
CONTRACTS += [
    type("Stage", (testing.StageContract,), {"family": f})
    for f in ("compressions", "corrections", "mechanisms")
]
OPTIONS = {"sgd": {"lr": 0.5}, "gaussian": {"noise_multiplier": 0.01}}

for contract in CONTRACTS:
    family = getattr(ky.Container(), contract.family)
    for kind in sorted(
        set(family.known()) - {"cuda", "torch", "gpu", "redis", *Secure.kernels[4:]}
    ):  # tested where they are set up
        globals()[f"Test_{contract.family}_{kind}"] = type(
            "Test",
            (contract,),
            {
                "implementation": family.entries(kind)[0].implementation,
                "options": OPTIONS.get(kind, {}),
                "request": EXAMPLES.get(kind),
                "name": kind,
            },
        )


class First(ky.CollectingKernel):
    def reduce(self, updates, weights):
        return updates[0]


class Normalised(ky.OptimizerKernel):
    elementwise = True

    def step(self, weight, gradient, state, count):
        weight -= gradient / np.linalg.norm(gradient)


class Remembering(ky.OptimizerKernel):
    calls = 0

    def step(self, weight, gradient, state, count):
        self.calls += 1
        weight -= gradient / self.calls


@pytest.mark.parametrize(
    ("contract", "implementation", "test"),
    [
        (testing.AggregationContract, First, "test_the_order_of_updates_does_not_matter"),
        (testing.OptimizerContract, Normalised, "test_an_elementwise_kernel_does_not_mix_values"),
        (testing.OptimizerContract, Remembering, "test_all_that_it_remembers_is_in_its_slots"),
    ],
)
def test_a_faulty_kernel_breaks_its_contract(contract, implementation, test):
    with pytest.raises(AssertionError):
        getattr(type("Faulty", (contract,), {"implementation": implementation})(), test)()


def test_the_pytest_plugin_loads_nothing_heavy(write, shell):
    write(
        "test_other.py",
        "import sys\ndef test(): assert not {'numpy', 'pydantic', 'numba'} & set(sys.modules)",
    )
    done = shell("pytest", "-p", "kernelyard.app.testing.plugin", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 passed" in done.stdout


def test_the_fake_clock_is_the_containers(ky_container, ky_clock):
    ky_clock.advance(5)
    assert ky_container.clock()() == 5
