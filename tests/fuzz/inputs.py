"""Spells structured inputs so that a mutation of their bytes mostly leaves the structure whole."""

from contextlib import suppress

import numpy as np

from kernelyard.app.tensors.model import dtype_of
from kernelyard.app.tensors.wire import DTYPES

APART = b"\n~~\n"


def spelled(model):
    """Each tensor is a line with its name, dtype and shape, and then its bytes."""
    parts = []
    for name, array in model.items():
        shape = (-1, *array.shape[1:]) if array.size and array.ndim else array.shape
        parts.append(" ".join(map(str, [name, array.dtype, *shape])).encode() + b"\n" + array.tobytes())
    return APART.join(parts)


def tensors_in(data):
    """Returns the tensors that can still be read, each as a safetensors file could hold it."""
    model = {}
    for part in data.split(APART):
        line, _, values = part.partition(b"\n")
        with suppress(ValueError, OverflowError):
            name, dtype, *shape = line.decode().split(" ")
            if dtype in DTYPES.values() and len(shape) <= 32:
                count = len(values) // dtype_of(dtype).itemsize
                model[name] = np.frombuffer(values, dtype_of(dtype), count).reshape(list(map(int, shape)))
    return model


def spelled_file(file):
    """Spells a safetensors file without the length of its header."""
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end] + APART + file[end:]


def file_in(data):
    header, found, body = data.partition(APART)
    return len(header).to_bytes(8, "little") + header + body if found else data


def some_model(step=0.0):
    values = np.random.default_rng(0).normal(size=300) + step
    return {
        "a": values[:200].astype("float32").reshape(10, 20),
        "b": values[200:].astype(dtype_of("bfloat16")),
        "count": np.array(7 + (step > 0)),
        "empty": np.zeros((0, 3), "float16"),
        "mask": np.array([True, False]),
    }
