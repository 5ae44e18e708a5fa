import json

import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture
def report(shell):
    return lambda *arguments, **more: json.loads(shell("kernelyard", *arguments, "--json", **more).stdout)


@pytest.fixture
def model(tmp_path):
    tensors = {"w": np.ones(2, "bfloat16"), "bn.running_var": np.ones(2, "float32"), "count": np.array(1)}
    save_file(tensors, tmp_path / "model.safetensors")


def test_check_passes_or_lists_each_problem(report, write):
    assert report("check", "digits")["ok"]
    problems = report("check", write("job.yaml", "devise: cpu\naggregation: mode"), status=2)["problems"]
    assert [(problem["key"], problem["where"][-2:]) for problem in problems] == [
        (["devise"], ":1"),
        (["aggregation"], ":2"),
    ]


def test_list_shows_each_familys_kinds_and_options(report, shell):
    listing = report("list")
    assert listing["optimizer_kernels"]["sgd"]["options"]["lr"]["required"]
    assert list(listing["cost_measurements"])[:4] == ["wall", "cpu", "bytes", "no_op"]
    assert "byzantine=1, keep=1" in shell("kernelyard", "list").stdout


def test_explain_says_why_candidates_were_passed_over(report, shell, write, model):
    job = write("job.yaml", "job: {model: model.safetensors}\noptimizer: adam")
    tensors = {tensor["name"]: tensor for tensor in report("explain", job)["tensors"]}
    assert tensors["w"]["optimizer"]["candidate"] == "WithMaster(Adam)"
    assert tensors["count"]["aggregation"]["candidate"] == "StreamingIntegers(FedAvg)"
    assert (
        tensors["bn.running_var"]["optimizer"]["passed_over"][0]["reason"] == "role is buffer, not parameter"
    )
    assert "hidden.weight" in shell("kernelyard", "explain", "digits").stdout


def test_help_loads_nothing_heavy(shell):
    imports = shell("kernelyard", "--help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "click" in imports
    assert not any(name in imports for name in ("numpy", "pydantic", "rich", "dependency_injector"))
