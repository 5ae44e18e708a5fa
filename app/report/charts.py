"""Charts as SVG, in which names stay text."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..state.commit import Record
from .runs import Curve

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
}
_MAX_CELLS, _MAX_LABELS = 400, 20


def colour(run: int) -> str:
    return str(matplotlib.colors.to_hex(matplotlib.colormaps["tab10"](run % 10)))


def curves(title: str, by_run: Mapping[int, Curve], names: Sequence[str]) -> Markup:
    with _axes(title, svg := io.StringIO()) as axes:
        lines = [
            axes.plot(list(curve), list(curve.values()), color=colour(run), marker="." * (len(curve) < 30))[0]
            for run, curve in by_run.items()
        ]
        axes.legend(lines, [_label(names[run]) for run in by_run], frameon=False)
        axes.grid(alpha=0.25)
    return _inline(svg)


def participation(title: str, history: Sequence[Record], run: int) -> Markup:
    """A cell for each client and iteration. Where there are too many, a cell is shaded for several."""
    clients = sorted({client for record in history for client in record.clients}, key=_naturally)
    rows, first, last = (
        {client: row for row, client in enumerate(clients)},
        history[0].iteration,
        history[-1].iteration,
    )
    places = [(rows[client], record.iteration) for record in history for client in record.clients]
    spans, sizes = [(-0.5, len(clients) - 0.5), (first - 0.5, last + 0.5)], (len(clients), last - first + 1)
    cells = np.histogramdd(np.array(places), np.minimum(sizes, _MAX_CELLS), spans)[0]
    shades = matplotlib.colors.LinearSegmentedColormap.from_list("", ["white", colour(run)])
    with _axes(title, svg := io.StringIO()) as axes:
        extent = (*spans[1], *spans[0][::-1])
        axes.imshow(cells, shades, aspect="auto", interpolation="none", vmin=0, extent=extent)
        if max(sizes) <= 60:  # room for a line between the cells
            axes.hlines(np.arange(*spans[0]), *spans[1], "white", linewidth=0.6)
            axes.vlines(np.arange(*spans[1]), *spans[0], "white", linewidth=0.6)
        shown = range(0, len(clients), -(-len(clients) // _MAX_LABELS))
        axes.set_yticks(shown, [_label(clients[row]) for row in shown], fontsize=7)
    return _inline(svg)


@contextmanager
def _axes(title: str, svg: io.StringIO) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser brings its own fonts
        axes = (figure := Figure((4.0, 2.8), layout="constrained")).subplots()
        axes.set(title=_label(title, 40), xlabel="iteration")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        yield axes
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def _inline(svg: io.StringIO) -> Markup:
    """Matplotlib has escaped the text in it."""
    return Markup("".join(svg.getvalue().partition("<svg")[1:]))


def _label(name: str, most: int = 32) -> str:
    name = name if name.isprintable() else ascii(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-most // 2 :]}"


def _naturally(name: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
