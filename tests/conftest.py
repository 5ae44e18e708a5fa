import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import pytest
from hypothesis import HealthCheck, settings

import kernelyard as ky

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run side by side, and spinning BLAS threads would slow them all.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def build():
    return lambda **sections: ky.build_container(ky.Settings(**sections))


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def shell(tmp_path):
    """Runs a program in the test's folder, and checks its exit status."""

    def run(*command, status=0, cwd=tmp_path, **env):
        done = subprocess.run(
            command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
