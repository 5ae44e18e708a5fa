"""What a metric may be."""

from typing import Annotated

from pydantic import Field, StringConstraints

MAX_METRICS = 64

Metric = float

Metrics = Annotated[
    dict[Annotated[str, StringConstraints(min_length=1, max_length=100)], Metric],
    Field(max_length=MAX_METRICS),
]
