"""Fuzzes one parser with atheris, under a cap on memory and on the time that an input takes.

Usage: fuzz.py TARGET [libFuzzer's flags], as in `fuzz.py difference -max_total_time=600`. A target is a
function in a module `target_*.py` beside this one. An input that fails is saved as `crash-*` in the working
folder, and naming that file in place of the flags runs it again.

A target is a generator, and is given an empty folder. It yields its seeds, and a function that tries one
input. That function fails by raising anything but a `KernelyardError`, so a `MemoryError` is a failure.
"""

import importlib
import inspect
import os
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

from kernelyard import KernelyardError

MEMORY = 512 << 20
"""The bytes that a target may allocate, beyond what it holds once it has tried its seeds."""
SECONDS = 60
"""The time for one input. It allows for a busy machine, as a sound input takes milliseconds."""

_CHECKPOINTS = ["tensors.checkpoints.archives", "tensors.checkpoints.finding", "tensors.checkpoints.reading"]
_COMPRESSION = [f"algorithms.compression.{name}" for name in ("codes", "download", "packing", "places")]
_SERVICE = [f"service.{name}" for name in ("downloads", "kernel_route", "received", "upload_routes")]
TARGETS = {
    "safetensors": ("tensors", ["tensors.wire"]),
    "difference": ("tensors", ["tensors.difference", "tensors.planes"]),
    "packed_upload": ("compression", _COMPRESSION),
    "packed_download": ("compression", _COMPRESSION),
    "npz": ("files", _CHECKPOINTS),
    "pytorch": ("files", _CHECKPOINTS),
    "index": ("files", _CHECKPOINTS),
    "commit": ("files", ["state.commits", "state.journals", "state.seals"]),
    "requests": ("requests", _SERVICE),
}
"""Maps each target to its module, and to those of `kernelyard.app` whose coverage guides it."""


def cap_memory():
    held = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY, held + MEMORY))


def functions_of(module):
    """Only a parser's own code guides the fuzzer. That of other threads would make a run unrepeatable."""
    own = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
    methods = [value for kind in own if inspect.isclass(kind) for value in vars(kind).values()]
    functions = filter(inspect.isfunction, map(inspect.unwrap, filter(callable, own + methods)))
    return dict.fromkeys(one for one in functions if one.__code__.co_filename == module.__file__)


def main(name, *flags):
    module, guides = TARGETS[name]
    target = getattr(importlib.import_module(f"target_{module}"), name)
    for guide in guides:
        for function in functions_of(importlib.import_module(f"kernelyard.app.{guide}")):
            atheris.instrument_func(function)

    def try_one(data):
        try:
            parse(data)
        except KernelyardError as error:
            if isinstance(error.__context__, MemoryError):  # it was the cap that stopped it
                raise

    # libFuzzer ends the process with no cleaning up, so a parent holds the folder.
    folder = Path(os.environ["FUZZ_FOLDER"])
    corpus = folder / "corpus"
    corpus.mkdir()
    running = target(folder)
    seeds, parse = next(running)
    for number, seed in enumerate(seeds):
        parse(seed)  # a seed is sound, so it may raise nothing at all
        (corpus / str(number)).write_bytes(seed)
    warnings.simplefilter("error", RuntimeWarning)
    cap_memory()
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    atheris.Setup([name, f"-timeout={SECONDS}", "-reload=0", *flags, *inputs], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    if "FUZZ_FOLDER" in os.environ:
        main(*sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"FUZZ_FOLDER": folder, "PYTHONHASHSEED": "0"}
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=environment))
