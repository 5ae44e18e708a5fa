"""Lays runs out as one page that needs no network and runs no script."""

import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from ..cost.ledger import whole_costs
from ..state.summary import Totals
from . import charts
from .runs import Run

_MAX_METRICS, _MAX_CLIENTS = 12, 50


def page(runs: Sequence[Run]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": _figure, "colour": charts.colour, "costs": _costs}
    names = [run.name for run in runs]
    metrics = {kind: _commonest(runs, kind) for kind in ("evaluation", "training")}
    curves = [
        charts.curves(
            f"{metric} ({kind})",
            {n: getattr(run, kind)[metric] for n, run in enumerate(runs) if metric in getattr(run, kind)},
            names,
        )
        for kind in metrics
        for metric in metrics[kind]
    ]
    spent = {n: run.epsilon for n, run in enumerate(runs) if run.epsilon}
    settings = {key: [_shown(run, key) for run in runs] for run in runs for key in run.summary.settings}
    return environment.from_string((files(__package__) / "page.html").read_text("utf-8")).render(
        runs=runs,
        headline=metrics["evaluation"][:4],
        curves=curves,
        privacy=spent and charts.curves("epsilon spent", spent, names),
        settings=settings,
        differences={
            key: values
            for key, values in settings.items()
            if len(set(values) - {"?"}) > 1 and key != "job.state_dir"
        },
        participation=[
            charts.participation(run.name, run.history, n) for n, run in enumerate(runs) if run.history
        ],
    )


def _commonest(runs: Sequence[Run], kind: str) -> list[str]:
    """Clients name the metrics, so there may be any number of them."""
    points: Counter[str] = Counter()
    for run in runs:
        points.update({metric: len(curve) for metric, curve in getattr(run, kind).items()})
    return sorted(metric for metric, _ in points.most_common(_MAX_METRICS))


def _shown(run: Run, key: str) -> str:
    """A run that recorded no settings shows `?`."""
    value = run.summary.settings.get(key, "" if run.summary.settings else "?")
    return (
        value
        if isinstance(value, str)
        else ""
        if value in (None, {}, [])
        else json.dumps(value, ensure_ascii=False)
    )


def _costs(totals: Totals) -> dict[str, Any]:
    """The costliest rows first, and the kinds of cost that they have."""
    rows = {name: whole_costs(costs) for name, costs in totals.items()}
    kinds = list(dict.fromkeys(kind for row in rows.values() for kind in row))
    by = next((kind for kind in kinds if kind != "requests"), "requests")
    ranked = sorted(rows.items(), key=lambda item: -item[1].get(by, 0))
    return {"kinds": kinds, "rows": ranked[:_MAX_CLIENTS], "more": len(ranked[_MAX_CLIENTS:])}


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
