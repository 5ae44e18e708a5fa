import json

import numpy as np
import pytest

import kernelyard as ky


@pytest.mark.slow
def test_a_run_in_memory_writes_nothing_and_gives_the_same_result(shell, tmp_path):
    def run(*flags):
        command = "kernelyard", "run", "digits", "--set", "job.iterations=2", "--set", "compression=top_k"
        return json.loads(shell(*command, *flags, "--json").stdout)

    in_memory = run("--set", "state=memory")
    assert (list(tmp_path.iterdir()), in_memory["model"]) == ([], None)
    assert in_memory["metrics"] == run()["metrics"]


def test_a_service_in_memory_has_tokens_and_tables_and_resumes_within_its_container(build, listen):
    container = build(state="memory", rounds={"clients": 1}, job={"iterations": 2}, tables={"t": {"dim": 1}})
    token = container.tokens().issue("a")
    with container.service({"w": np.zeros(1)}) as service:
        client = ky.Client(listen(service, lifespan="off"), token=token)
        assert client.table("t").pull([1]).shape == (1, 1)
        client.run(lambda model, plan: ky.Update({"w": model["w"] + 1}))
    with container.service({"w": np.zeros(1)}) as service:
        assert service.model["w"] == 2
    assert build(state="memory").tokens().verify(token) is None
