"""Differential privacy for whole clients: each change is clipped, and Gaussian noise is added."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ...config.options import AnyCase, Options as BaseOptions
from ..errors import Problem, SettingsError, StateError, TensorError
from ..extras import needs_extra
from ..messages.requests import UpdateModel
from ..messages.training import Update
from ..stages.stage import ClientStage, Onward, Stage, Terms
from ..tensors.changes import Flat
from ..tensors.model import Array, Model, as_model
from ..tensors.spec import is_variance

if TYPE_CHECKING:
    from ...config.settings import Settings
    from ..rounds.attempt import Attempt
    from ..rounds.job import Job

_ADAPTATION_RATE = 0.2
_MARGIN = 1 - 1e-9  # so that rounding never reports more than the budget


def clipped(change: Array, bound: float) -> tuple[Array, bool]:
    """A change scaled to an L2 norm of at most `bound`, and whether it was within that already."""
    if not math.isfinite(norm := math.sqrt(np.einsum("i,i", change, change))):  # with no BLAS threads
        raise TensorError("the update holds a value that is not finite, or is too large to measure")
    return (change, True) if norm <= bound else (change * (bound / norm), False)


def noise(deviation: float, size: int | None = None) -> Array:
    """A generator with no seed takes one from the operating system."""
    return np.asarray(np.random.default_rng().normal(0, deviation, size))


@lru_cache(maxsize=64)
def _epsilon(spent: float, delta: float) -> float | None:
    """Gaussian mechanisms compose into one, whose inverse variance `spent` is the sum of theirs."""
    import dp_accounting

    return (
        None if spent == math.inf else spent and float(dp_accounting.get_epsilon_gaussian(spent**-0.5, delta))
    )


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
    withholds = True
    protocols = {  # noqa: RUF012
        "hybrid": "the worker would see the aggregate before it is noised",
        "buffered": "the accounting assumes that all changes start from one model",
        "parameter_server": "it clips changes to a model, and not gradients",
    }

    def problems(self, settings: "Settings") -> Iterator[str]:
        with needs_extra("privacy", "differential privacy"):
            import dp_accounting  # noqa: F401
        yield from super().problems(settings)
        if reason := settings.only_means("its noise is measured for a plain mean"):
            yield reason
        if self.options.quantile and settings.protocol.kind == "secure":
            yield "a quantile can't be followed under protocol secure, which hides the clients' norms"

    def open(self, job: "Job", stored: Model, iteration: int) -> None:
        import dp_accounting

        if iteration and not stored:
            raise StateError("this job has been trained without privacy, so no budget can be claimed for it")
        options = self.options
        super().open(job, stored or {"spent": np.array(0.0), "clip": np.array(options.clip)}, iteration)
        self._budget = (
            dp_accounting.get_sigma_gaussian(options.epsilon, options.delta) ** -2 * _MARGIN
            if options.epsilon
            else math.inf
        )
        left, to_go = (
            self._budget - float(self.state["spent"]),
            max(1, job.settings.job.iterations - iteration),
        )
        calibrated = math.sqrt(to_go / left) if left > 1e-6 * self._budget else 1.0
        self._multiplier = calibrated if options.noise_multiplier is None else options.noise_multiplier
        self._cost = self._multiplier**-2 if self._multiplier else math.inf
        if self.exhausted and not iteration:
            message = f"at this noise_multiplier, epsilon {options.epsilon} doesn't cover even one iteration"
            raise SettingsError([Problem(("privacy",), message)])

    @property
    def exhausted(self) -> str | None:  # type: ignore[override]
        over = self.state["spent"] + self._cost > self._budget * (1 + 1e-12)
        return f"the privacy budget of epsilon {self.options.epsilon:g} is spent" if over else None

    def terms(self) -> Terms:
        local = self.options.noise_at == "client"
        by_client = local or self.job.protocol.attempt.masked
        return {"clip": self._bound if by_client else None, "noise": self._multiplier * self._bound * local}

    def report(self) -> Terms:
        return {
            "epsilon": _epsilon(float(self.state["spent"]), self.options.delta),
            "delta": self.options.delta,
        }

    def count(self, attempt: "Attempt", update: UpdateModel, base: Model, onward: Onward) -> UpdateModel:
        if not attempt.masked:
            # Summed in float64, as rounding a clipped change to the model's dtypes could break the bound.
            bound = self._bound if self.options.noise_at == "server" else math.inf
            change, within = clipped(Flat.of_floats(base).change(update.tensors), bound)
            attempt.sums["change"] = attempt.sums.get("change", 0.0) + change
            attempt.sums["within"] = attempt.sums.get("within", 0.0) + within - 0.5
        else:
            onward(update)
        return update.model_copy(update={"weight": 1.0, "metrics": {}})

    def commit(self, attempt: "Attempt", onward: Callable[[], None]) -> None:
        base, count = self.job.commit.model, len(attempt.reports.clients)
        flat, bound, multiplier = Flat.of_floats(base), self._bound, self._multiplier
        total = attempt.sums["change"][: flat.size]
        if quantile := self.options.quantile:
            # The count of unclipped changes, which one client moves by 1, takes part of the noise's budget.
            deviation = max(count / 20, 2 * multiplier) if multiplier else 0.0
            multiplier = multiplier and (multiplier**-2 - deviation**-2) ** -0.5
            within = np.clip((attempt.sums["within"] + noise(deviation)) / count + 0.5, 0, 1)
            bound *= math.exp(-_ADAPTATION_RATE * (within - quantile))
        if self.options.noise_at == "server":
            total = total + noise(multiplier * self._bound, flat.size)
        aggregate = {**base, **flat.moved(total / count)}
        for name in filter(is_variance, flat.spans):
            aggregate[name] = np.where(aggregate[name] < 0, np.zeros_like(aggregate[name]), aggregate[name])
        attempt.commit_aggregate(aggregate)
        self.state = {"spent": np.array(self.state["spent"] + self._cost), "clip": np.array(bound)}

    @property
    def _bound(self) -> float:
        return float(self.state["clip"]) if self.options.quantile else self.options.clip


class Privatiser(ClientStage):
    """Sends no weight, metric or integer tensor of the client's own."""

    def conceals(self, terms: Terms) -> bool:
        return terms["clip"] is not None

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        flat = Flat.of_floats(base)
        change = flat.change(model := as_model(update.model))
        if terms["clip"] is None:
            return Update({**base, **{name: model[name] for name in flat.spans}})
        change = clipped(change, terms["clip"])[0] + noise(terms["noise"], flat.size)
        return Update({**base, **flat.moved(change)}, change=change)
