import inspect

import numpy as np
import pytest

import kernelyard as ky

TORCH_NAMES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad"}
CASES = [
    ("sgd", {"lr": 0.3}),
    ("sgd", {"lr": 0.3, "dampening": 0.5, "maximize": True}),
    ("sgd", {"lr": 0.3, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.3, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("adam", {}),
    ("adam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("adam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("adamw", {"lr": 0.1}),
    ("adagrad", {}),
    ("adagrad", {"lr": 0.2, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_results_agree_with_torch(build, torch, kind, options, dtype, tolerance):
    if "decoupled_weight_decay" in options:
        pytest.importorskip("torch", "2.7")
    rng = np.random.default_rng(0)
    model = {"w": rng.normal(size=(30, 7)).astype(dtype)}
    aggregator = build(optimizer={"kind": kind, **options}).aggregator(model)
    weight = torch.tensor(model["w"], requires_grad=True)
    reference = getattr(torch.optim, TORCH_NAMES[kind])([weight], **options)
    for _ in range(12):
        update = rng.normal(size=(30, 7)).astype(dtype)
        weight.grad = torch.from_numpy(model["w"] - update)
        reference.step()
        aggregator.add({"w": update}, 5)
        model = aggregator.commit()
        np.testing.assert_allclose(model["w"], weight.detach(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", TORCH_NAMES)
def test_defaults_are_those_of_torch(ky_container, torch, kind):
    ours = dict(ky_container.optimizer_kernels(kind, ky.TensorSpec("float32"), lr=1).options)
    theirs = inspect.signature(getattr(torch.optim, TORCH_NAMES[kind])).parameters
    shared = ours.keys() & theirs.keys() - {"lr"}
    assert ours.keys() - shared <= {"lr", "decoupled_weight_decay"}
    assert {name: ours[name] for name in shared} == {name: theirs[name].default for name in shared}


def test_yogi_follows_its_paper(build):
    rng = np.random.default_rng(0)
    x, m, v = rng.normal(size=50), 0, 0
    aggregator = build(optimizer="yogi").aggregator({"w": x})
    for scale in 1, 1, 0.01, 0.01, 3:
        delta = rng.normal(0, scale, 50)
        aggregator.add({"w": x + delta}, 1)
        m, v = 0.9 * m + 0.1 * delta, v - 0.01 * delta**2 * np.sign(v - delta**2)
        x = x + 0.01 * m / (np.sqrt(v) + 1e-3)
        np.testing.assert_allclose(aggregator.commit()["w"], x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_steps_too_small_for_a_sixteen_bit_weight_add_up(build, dtype):
    model = {"w": np.ones(3, dtype)}
    aggregator = build(optimizer={"kind": "adam", "lr": 2**-12}).aggregator(model)
    for _ in range(256):
        aggregator.add({"w": model["w"] + model["w"]}, 1)
        model = aggregator.commit()
    assert (model["w"].dtype, float(model["w"][0])) == (np.dtype(dtype), pytest.approx(1 + 2**-4, abs=2e-3))
