"""The readers of a body of tensors."""

import numpy as np
from inputs import file_in, some_model, spelled, spelled_file, tensors_in

from kernelyard.app.tensors import difference as codec
from kernelyard.app.tensors.encoded import encode
from kernelyard.app.tensors.wire import decode, metadata_in


def safetensors(folder):
    def parse(data):
        file = file_in(data)
        model = decode(file)
        assert sum(array.nbytes for array in model.values()) < len(file)
        assert encode(decode(b"".join(encode(model)))).checksum == encode(model).checksum
        metadata_in(file)

    files = [b"".join(encode(model, {"format": "pt"})) for model in ({}, {"w": np.ones(2)}, some_model())]
    yield [*files, *map(spelled_file, files)], parse


def difference(folder):
    def parse(data):
        coded = tensors_in(data)
        about = codec.about_of(coded)
        model = codec.restore(coded, base if about.base else None, threads=1)
        assert codec.checksum_of(model) == about.result

    base = some_model()
    models = base, some_model(1e-4), base | {"a": np.ones(3), "new": np.ones(2, "int8")}
    yield [spelled(codec.difference(model, old)) for model in models for old in (base, None)], parse
