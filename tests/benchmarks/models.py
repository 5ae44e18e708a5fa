"""Seeded models and updates, the same on both sides."""

import ml_dtypes  # noqa: F401
import numpy as np


def _resnet():
    """ResNet-18's convolutions and normalisations with a smaller head: 11.5M values in 83 tensors."""
    convolutions = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in 128, 256, 512:
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1), *[(width, width, 3, 3)] * 3]
    return [s for shape in convolutions for s in (shape, *[shape[:1]] * 3)] + [(620, 512), (620,), (620,)]


_ODD = [(1237, 301), (301,), (7, 11, 13, 17), (1, 1), (5003, 131), (77_777,)]

SHAPES = {
    "large": _resnet(),
    "tiny": [(8, 8), (8,), (3, 5), (16,)] * 500,
    "small": [(64, 400), (400,), (400, 80), (80,), (80, 24), (24,)],
    "huge": _resnet() * 10,
    "odd": _ODD,
    "odd x10": _ODD * 10,
}


def model(size, dtype="float32"):
    return updates(size, 1, dtype)[0][0]


def updates(size, count, dtype="float32"):
    rng = np.random.default_rng(0)
    return [
        (
            {f"t{n}": (rng.random(s, np.float32) - 0.5).astype(dtype) for n, s in enumerate(SHAPES[size])},
            float(rng.integers(10, 1000)),
        )
        for _ in range(count)
    ]


def nudge(model, plan):
    """The least training that gives compression and clipping something to work on."""
    import kernelyard as ky

    for array in model.values():
        array.reshape(-1)[::3] *= 0.99
    return ky.Update(model, step_size=1)
