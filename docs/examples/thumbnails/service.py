"""A small service with families of its own and no federated learning: it shrinks rows of pixels.

python service.py
"""

import sys
from collections.abc import Sequence
from typing import Protocol

from dependency_injector import providers
from dependency_injector.wiring import Provide, inject

import kernelyard as ky


class Shrinker(Protocol):
    def shrink(self, pixels: Sequence[float]) -> list[float]: ...


class Average:
    def shrink(self, pixels: Sequence[float]) -> list[float]:
        return [(a + b) / 2 for a, b in zip(pixels[::2], pixels[1::2], strict=False)]


class Nearest:
    """For palette indices, whose mean would be some other colour."""

    def shrink(self, pixels: Sequence[float]) -> list[float]:
        return list(pixels[::2])


class Csv:
    def __init__(self, separator: str = ",") -> None:
        self.separator = separator

    def write(self, pixels: Sequence[float]) -> str:
        return self.separator.join(map(str, pixels))


class Thumbnails(ky.TypedContainer):
    matcher = providers.Object(ky.serves)
    shrinkers: ky.MatchedSelector[Shrinker] = ky.MatchedSelector(
        matcher,
        {
            "half": [
                (ky.ParamsInfo({"pixels": "float32"}), Average),
                (ky.ParamsInfo({"pixels": "uint8"}), Nearest),
            ]
        },
        interface=Shrinker,
    )
    writers = ky.Family({"csv": Csv, "tsv": providers.Factory(Csv, "\t")}, interface=Csv)


@inject
def thumbnail(
    pixels: Sequence[float],
    dtype: str,
    shrinkers: ky.MatchedSelector[Shrinker] = Provide[Thumbnails.shrinkers],
    writers: ky.Family[Csv] = Provide[Thumbnails.writers],
) -> str:
    return writers("csv").write(shrinkers("half", ky.TensorSpec(dtype)).shrink(pixels))


if __name__ == "__main__":
    Thumbnails().wire([sys.modules[__name__]])
    print(thumbnail([0, 1, 4, 5], "float32"), thumbnail([0, 1, 4, 5], "uint8"))
