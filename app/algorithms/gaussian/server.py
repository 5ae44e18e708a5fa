import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ....config.options import AnyCase, Options as BaseOptions
from ....config.settings import Settings
from ...aggregator.accumulator import Accumulator
from ...errors import Problem, SettingsError, StateError
from ...extras import needs_extra
from ...messages.commit import Record
from ...rounds.stage import Stage, Terms
from ...tensors.changes import Flat
from ...tensors.model import Model, Shapes, specs_of
from ...tensors.source import specs_in
from ...tensors.spec import is_variance
from .mechanism import add_noise, clip, noise

_ADAPTATION_RATE = 0.2
_MARGIN = 1 - 1e-9  # so that rounding never reports more than the budget


class Gaussian(Stage):
    """Clips each client's change to all float tensors, and releases the noised mean."""

    class Options(BaseOptions):
        clip: float = Field(1.0, gt=0)
        """The bound on the L2 norm of a change."""
        quantile: float | None = Field(None, gt=0, lt=1)
        """The bound then starts at `clip`, and follows this quantile of the norms (Andrew et al., 2021)."""
        noise_multiplier: float | None = Field(None, ge=0)
        """The noise's standard deviation over the bound. By default, the least that `epsilon` allows."""
        epsilon: float | None = Field(None, gt=0)
        """The budget. The job stops before it would go over."""
        delta: float = Field(1e-5, gt=0, lt=1)
        noise_at: Annotated[Literal["server", "client"], AnyCase] = "server"
        """At the `client`, each adds the whole noise, and the server never sees its change."""

        @model_validator(mode="after")
        def _is_complete(self) -> Self:
            if self.noise_multiplier is None and self.epsilon is None:
                raise ValueError("needs a noise_multiplier or an epsilon")
            if self.quantile and self.noise_at == "client":
                raise ValueError(
                    "a quantile can't be followed when clients add the noise, which hides their norms"
                )
            return self

    options: Options
    name = "privacy"
    traits = ("noised",)
    needs = {"linear": "its noise is measured for a plain mean"}  # noqa: RUF012
    reasons = {  # noqa: RUF012
        "masked": "a quantile can't be followed, as masking hides the clients' norms",
        "refined": "the worker would see the aggregate before it is noised",
        "stale": "the accounting assumes that all changes start from one model",
        "gradients": "it clips changes to a model, and not gradients",
    }
    withholds = True

    @property
    def works_with(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.options.quantile else ("masked",)

    def problems(self, settings: Settings) -> Iterator[str]:
        with needs_extra("privacy", "differential privacy"):
            import dp_accounting  # noqa: F401
        yield from ()

    def open(self, stored: Model) -> Model:
        import dp_accounting

        options = self.options
        iteration = self.context.commit.iteration
        if iteration and not stored:
            raise StateError("this job has been trained without privacy, so no budget can be claimed for it")
        state = stored or {"spent": np.array(0.0), "clip": np.array(options.clip)}
        self._budget = math.inf
        if options.epsilon:
            self._budget = dp_accounting.get_sigma_gaussian(options.epsilon, options.delta) ** -2 * _MARGIN
        left = self._budget - float(state["spent"])
        to_go = max(1, self.context.settings.job.iterations - iteration)
        calibrated = math.sqrt(to_go / left) if left > 1e-6 * self._budget else 1.0
        self._multiplier = calibrated if options.noise_multiplier is None else options.noise_multiplier
        self._cost = self._multiplier**-2 if self._multiplier else math.inf
        if not iteration and self._is_over_budget(state):
            message = f"at this noise_multiplier, epsilon {options.epsilon} doesn't cover even one iteration"
            raise SettingsError([Problem(("privacy",), message)])
        return state

    def exhausted(self) -> str | None:
        if self._is_over_budget(self.state):
            return f"the privacy budget of epsilon {self.options.epsilon:g} is spent"
        return None

    def terms(self) -> Terms:
        clients_noise = self.options.noise_at == "client"
        return {
            "clip": self._bound if self._clients_clip else None,
            "noise": self._multiplier * self._bound if clients_noise else 0.0,
        }

    def accumulator(self, inner: Accumulator) -> "ClippedSum":
        bound = math.inf if self._clients_clip else self._bound
        sensitivity = self._bound if self.options.noise_at == "server" else 0.0
        floats = Flat.of_floats(self.context.commit.model, self.context.space)
        return ClippedSum(inner, floats, bound, sensitivity, self._multiplier, bool(self.options.quantile))

    def next_state(self, accumulator: "ClippedSum", record: Record) -> Model:
        bound = self._bound
        if self.options.quantile:
            bound *= math.exp(-_ADAPTATION_RATE * (accumulator.share_within() - self.options.quantile))
        return {"spent": np.array(self.state["spent"] + self._cost), "clip": np.array(bound)}

    def report(self) -> Mapping[str, float | None]:
        delta = self.options.delta
        return {"epsilon": _epsilon(float(self.state["spent"]), delta), "delta": delta}

    @property
    def _bound(self) -> float:
        return float(self.state["clip"]) if self.options.quantile else self.options.clip

    @property
    def _clients_clip(self) -> bool:
        return self.options.noise_at == "client" or "masked" in self.context.traits

    def _is_over_budget(self, state: Model) -> bool:
        return bool(state["spent"] + self._cost > self._budget * (1 + 1e-12))


class ClippedSum(Accumulator):
    """Sums changes of a norm of at most `bound`, and passes their noised mean on as one update.

    It sums in float64, as rounding a clipped change to the model's dtypes could break the bound. The noise
    has a deviation of `multiplier` times `sensitivity`. If it is `adaptive`, part of that budget goes to
    the count of the changes that were within the bound.
    """

    def __init__(
        self,
        inner: Accumulator,
        floats: Flat,
        bound: float,
        sensitivity: float,
        multiplier: float,
        adaptive: bool,
    ) -> None:
        self._inner = inner
        self._floats = floats
        self._shapes = Shapes(specs_of(floats.base))
        self._bound = bound
        self._sensitivity = sensitivity
        self._multiplier = multiplier
        self._adaptive = adaptive
        self._total = floats.space.zeros(floats.size)
        self._change = floats.space.empty(floats.size)  # taken now, since an unmasked sum must not be lost
        self._count = 0.0
        self._within = 0

    def add(self, update: Model, weight: float) -> None:
        """The weight is 1, or under a masking protocol the number of updates behind their mean."""
        self._shapes.check(specs_in(update))
        change = self._floats.change(update, self._change)
        self._within += clip(change, self._bound)
        if weight != 1:
            change *= weight
        self._total += change
        self._count += weight

    def result(self) -> Model:
        multiplier = self._multiplier
        if self._adaptive and multiplier:
            multiplier = (multiplier**-2 - self._count_deviation**-2) ** -0.5
        if self._sensitivity:
            add_noise(self._total, multiplier * self._sensitivity)
        self._total /= self._count
        changes = self._floats.split(self._total)
        for name in filter(is_variance, changes):  # noise must not make a variance negative
            np.maximum(changes[name], -self._floats.base[name].astype(np.float64), out=changes[name])
        self._inner.add(self._floats.moved(self._total), self._count)
        return self._inner.result()

    def share_within(self) -> float:
        """Returns a noised estimate of the share of the changes that needed no clipping."""
        return float(np.clip((self._within + noise(self._count_deviation)) / self._count, 0, 1))

    @property
    def _count_deviation(self) -> float:
        """One client moves the count by 1."""
        return max(self._count / 20, 2 * self._multiplier) if self._multiplier else 0.0


@lru_cache(maxsize=64)
def _epsilon(spent: float, delta: float) -> float | None:
    """Gaussian mechanisms compose into one, whose inverse variance `spent` is the sum of theirs."""
    import dp_accounting

    if spent == math.inf:
        return None
    return float(dp_accounting.get_epsilon_gaussian(spent**-0.5, delta)) if spent else 0.0
