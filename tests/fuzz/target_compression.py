"""The readers of packed uploads and of quantised downloads."""

import numpy as np
from inputs import some_model, spelled, tensors_in

from kernelyard.app.algorithms.compression.download import quantise, restore
from kernelyard.app.algorithms.compression.packing import PREFIX, Packing
from kernelyard.app.tensors.space import UNBOUNDED

SIZE = 700
PACKINGS = [
    Packing(bits=bits, kept=kept, block=block)
    for bits in (1, 2, 4, 8)
    for kept, block in [(None, None), (30, None), (3, 64), (350, None)]
]


def packed_upload(folder):
    """An input's first byte chooses the job's terms."""

    def parse(data):
        packing = PACKINGS[sum(data[:1]) % len(PACKINGS)]
        change = packing.unpack(tensors_in(data[1:]), SIZE, UNBOUNDED)
        values = change[:]
        assert values.shape == (SIZE,)
        assert np.isfinite(values).all()
        assert np.array_equal(change.part(slice(250, 600))[3:300], values[253:550])

    change = np.random.default_rng(0).normal(size=SIZE).astype("float32")
    uploads = (spelled(packing.pack(change.copy(), UNBOUNDED)) for packing in PACKINGS)
    yield [bytes([number]) + upload for number, upload in enumerate(uploads)], parse


def packed_download(folder):
    def parse(data):
        with np.errstate(all="ignore"):  # scales can stand for infinities, as a plain download can hold them
            model = restore(tensors_in(data), UNBOUNDED)
        assert sum(array.nbytes for array in model.values()) <= 8 * len(data)

    model = some_model() | {"long": np.ones(600, "float16")}
    coded = quantise(model, ["a", "b", "long"], UNBOUNDED)
    yield (
        [spelled({PREFIX + name: array for name, array in coded.items()} | {"count": model["count"]})],
        parse,
    )
