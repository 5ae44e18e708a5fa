"""A short, seeded run of each fuzzer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

RUNS = {"safetensors": 20_000, "difference": 10_000, "packed_upload": 5000, "packed_download": 5000}
RUNS |= {"npz": 2000, "pytorch": 2000, "index": 3000, "commit": 2000, "requests": 400}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "runs"), RUNS.items())
def test_a_parser_refuses_bad_input_within_its_memory_and_time(target, runs, tmp_path):
    pytest.importorskip("atheris")
    repeatable = "-seed=1", "-use_cmp=0", "-use_memmem=0"  # compared values include random names
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), target, f"-runs={runs}", *repeatable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    assert re.search(rf"^Done {runs} runs", done.stderr, re.M)
