import json
import shutil

import jsonschema
import pytest

import kernelyard as ky

PLUGIN = """
from pathlib import Path
from dependency_injector import providers
from pydantic import BaseModel, SecretStr
import kernelyard as ky

class Ticks(ky.CostMeasurement):
    class Options(BaseModel):
        scale: float = 1
        log: Path = Path("ticks.log")
        pin: SecretStr = SecretStr("")

    def __init__(self, context, options, clock):
        self.clock = clock
        super().__init__(context, options)

    def read(self):
        return self.clock() * self.options.scale

def register(container):
    container.cost_measurements.register("NAME", providers.Factory(Ticks, clock=container.clock))

def duplicate(container):
    register(container)
    container.cost_measurements.register("wall", Ticks)

def misfit(container):
    container.optimizer_kernels.register("ticks", Ticks)

def unfinished(container):
    container.optimizer_kernels.register("half", ky.OptimizerKernel)
"""
JOB = "plugins: [extras]\ncost: {measurements: [{kind: ticks, scale: 2, log: out.log, pin: hunter2}]}"


@pytest.fixture
def job(write):
    write("a/extras.py", PLUGIN.replace("NAME", "ticks"))
    return write("a/job.yaml", JOB)


def test_a_plugin_gets_its_options_and_providers(job):
    container, now = ky.build_container(ky.load_settings(job)), iter([10, 13])
    container.clock.override(lambda: next(now))
    measurement = container.cost_measurements("ticks", ky.CostContext())
    assert (measurement.total(), measurement.options.log) == (6, job.parent / "out.log")
    assert measurement.options.pin.get_secret_value() == "hunter2"


def test_a_plugin_stays_in_its_container_even_beside_one_of_the_same_name(job, write):
    write("b/extras.py", PLUGIN.replace("NAME", "tocks"))
    files = [job, write("b/job.yaml", "plugins: extras:register"), "digits"]
    containers = [ky.build_container(ky.load_settings(file)) for file in files]
    found = [{"ticks", "tocks"} & set(container.cost_measurements.known()) for container in containers]
    assert found == [{"ticks"}, {"tocks"}, set()]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "plugins=[extras:duplicate]",
            r"extras:duplicate failed: .*'wall' from .*WallTime, so .*Ticks \(from",
        ),
        ("plugins=[extras:misfit]", "extras:misfit failed: .*of type OptimizerKernel, not Ticks"),
        ("plugins=[extras:unfinished]", "extras:unfinished failed: .*must implement step"),
        ("plugins=[absent:register]", "absent:register failed: .*No module named 'absent'"),
        ("cost.measurements=[{kind: ticks, scael: 1}]", "Did you mean 'scale'"),
        ("cost.measurements=[{kind: ticks, scale: big}]", "scale: should be a valid number"),
    ],
)
def test_a_mistake_names_the_plugin_and_the_cause(job, setting, message):
    with pytest.raises(ky.KernelyardError, match=message):
        ky.build_container(ky.load_settings(job, set=[setting]))


@pytest.mark.slow
def test_every_report_knows_the_plugin_and_none_shows_its_secret(job, shell):
    for command in ["list"], ["schema"], ["graph"], ["check"], ["check", "--resolved"]:
        output = shell("kernelyard", *command, job).stdout
        assert ("ticks" in output, "hunter2" in output) == (True, False)


@pytest.mark.slow
def test_the_example_package_is_installed_and_chosen_in_yaml(root, tmp_path, shell, write):
    shutil.copytree(root / "docs/examples/midrange", tmp_path / "plugin")
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"
    shell("python", "-m", "pip", "install", *flags, "./plugin")
    write("site/broken-1.dist-info/METADATA", "Name: broken\nVersion: 1")
    write("site/broken-1.dist-info/entry_points.txt", "[kernelyard.plugins]\nbroken = absent:register")
    job, site = write("job.yaml", (tmp_path / "plugin/job.yaml").read_text()), {"PYTHONPATH": "site"}

    def report(*arguments, status=0):
        return json.loads(shell("kernelyard", *arguments, "--json", status=status, **site).stdout)

    assert report("run", job)["metrics"]["accuracy"] > 0.7
    assert report("explain", job)["tensors"][0]["aggregation"]["plugin"] == "midrange"
    validator = jsonschema.Draft7Validator(report("schema"))
    assert [validator.is_valid({"aggregation": {"kind": "midrange", "quantile": q}}) for q in (0, 1)] == [
        True,
        False,
    ]
    for setting in "aggregation=promised", "plugins=broken":
        assert (
            "plugin broken failed: ModuleNotFoundError"
            in report("check", job, "--set", setting, status=2)["error"]
        )
    assert " passed" in shell("pytest", "-q", "plugin/test_midrange.py", **site).stdout
