"""Each run is a new process that shares the cache folder. The oracle is the rule run as plain Python."""

import shutil

import pytest

HELPERS = """
import numba
import numpy as np
from numba.extending import overload, register_jitable

ATTRIBUTE = {attribute}
TABLE = np.zeros(2000)
TABLE[1000] = {array}

@register_jitable
def helper(x):
    return x + {helper}

@numba.njit
def jitted(x, extra={default}):
    return x + extra

def overloaded(x):
    return x + float("{overload}")

@overload(overloaded)
def _overloaded(x):
    return lambda x: x + {overload}
"""

PLUGIN = """
import numpy as np
import helpers
from helpers import TABLE, helper, jitted, overloaded
from kernelyard.app.kernels.optimizers.loops import dense_loop

CONSTANT = {constant}

def make(captured):
    def rule(xp, weight, gradient, state, coefficients):
        shift = CONSTANT + captured + helpers.ATTRIBUTE + TABLE[1000]
        return overloaded(jitted(helper(weight))) + shift, state
    return rule

rule = make({closure})
weight = np.zeros(1)
dense_loop(rule)(weight, np.zeros(1), (None,), (1.0,))
print(weight[0], rule(np, 0.0, 0.0, (), ())[0], dense_loop(rule).stats.cache_hits.total())
"""

FINITE = """
import numpy as np
from kernelyard.app.kernels.aggregation import loops
total = np.zeros(1)
loops.add_weighted([np.ones(1, "float16")], np.ones(1), total)
print(total[0], loops._add_weighted.stats.cache_hits.total())
"""


@pytest.fixture
def python(shell):
    def python(*arguments, **env):
        return shell("python", "-B", *arguments, NUMBA_CACHE_DIR="cache", **env).stdout.split()

    return python


@pytest.mark.slow
def test_a_rule_is_compiled_again_when_anything_that_it_reaches_changes(python, write):
    values = dict.fromkeys(
        ["constant", "closure", "helper", "default", "attribute", "array", "overload"], 1.0
    )

    def run():
        write("helpers.py", HELPERS.format(**values))
        compiled, plain, hits = python(write("plugin.py", PLUGIN.format(**values)))
        assert float(compiled) == float(plain) == sum(values.values())
        return int(hits)

    assert [run(), run()] == [0, 1]
    for name in values:
        values[name] = 2.0
        assert run() == 0, name


@pytest.mark.slow
def test_a_loop_is_compiled_again_when_what_it_imports_changes(python, root, tmp_path):
    package = tmp_path / "copy/kernelyard"
    shutil.copytree(root, package, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs"))
    assert python("-c", FINITE, PYTHONPATH="copy") == ["1.0", "0"]
    source = package / "app/kernels/compiled.py"
    source.write_text(source.read_text().replace("2.0**112", "2.0**113"))
    assert python("-c", FINITE, PYTHONPATH="copy") == ["2.0", "0"]


def flip_a_bit(data):
    damaged = bytearray(data)
    damaged[len(data) // 3] ^= 1
    return damaged


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: data[:-9]),
        ("nbc", lambda data: b""),
        ("nbc", flip_a_bit),
    ],
)
@pytest.mark.slow
def test_a_damaged_file_is_replaced(python, tmp_path, suffix, damage):
    python("-c", FINITE)
    [path] = tmp_path.rglob(f"*_add_weighted*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [python("-c", FINITE), python("-c", FINITE)] == [["1.0", "0"], ["1.0", "1"]]
