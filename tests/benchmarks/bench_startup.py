"""How long the command line takes, as a new process each time."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Row, median_time


def command(*arguments, cold=False):
    def work():
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | ({"NUMBA_CACHE_DIR": folder} if cold else {})
            program = Path(sys.executable).absolute().with_name("kernelyard")
            subprocess.run([program, *arguments], cwd=folder, env=env, check=True, capture_output=True)

    return median_time(work)


def rows(sides):
    yield Row("`kernelyard --help`", command("--help"), "the limit", 0.5, 1)
    yield Row("`kernelyard check digits`", command("check", "digits"), "one second", 1)
    yield Row(
        "`kernelyard run digits`",
        command("run", "digits"),
        "first run, compiling",
        command("run", "digits", cold=True),
    )
