import json

import numpy as np
import pytest
from dependency_injector import providers

import kernelyard as ky
from kernelyard.app.cache.devices.cpu import CpuDevice

pytestmark = pytest.mark.kernelyard(device="cuda:99", tables={"items": {"dim": 2}})
ABSENT = "CUDA build|sees|`torch` extra"


class Counting(CpuDevice):
    allocations = 0

    def allocate(self, rows, width):
        self.allocations += 1
        return super().allocate(rows, width)


@pytest.mark.parametrize("target", ["ps_cache", "ps_cache__cuda"])
@pytest.mark.parametrize("wrap", [lambda fake: fake, lambda fake: providers.Callable(lambda *_: fake)])
def test_a_fake_stands_in_for_an_absent_device(ky_container, ky_override, target, wrap):
    fake = Counting()
    ky_override(**{target: wrap(fake)})
    with ky_container.embedding_table("items") as table:
        assert table.pull(np.array([1, 2])).shape == (2, 2)
    assert fake.allocations > 0


def test_real_use_reports_an_absent_device(ky_container):
    with pytest.raises(ky.KernelyardError, match=ABSENT):
        ky_container.embedding_table("items")
    with pytest.raises(ky.KernelyardError, match=ABSENT):
        ky_container.aggregator({"w": np.ones(2)})


@pytest.mark.slow
def test_check_reports_an_absent_device_with_the_other_mistakes(shell, write):
    job = write("job.yaml", "device: cuda:99\naggregation: medain")
    problems = json.loads(shell("kernelyard", "check", job, "--json", status=2).stdout)["problems"]
    assert {problem["key"][0]: problem["where"] for problem in problems} == {
        "device": f"{job}:1",
        "aggregation": f"{job}:2",
    }
