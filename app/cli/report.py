"""`kernelyard report`."""

from collections.abc import Sequence
from pathlib import Path

from ..extras import needs_extra
from ..files import as_state_error
from ..report.runs import read_runs
from .output import Report


def write_report(folders: Sequence[Path], output: Path) -> Report:
    with needs_extra("report", "a report"):
        from ..report.page import page
    text = page(runs := read_runs(folders))
    with as_state_error(f"write {output}"):
        output.write_text(text, "utf-8", "backslashreplace")
    return Report({"report": output.absolute(), "runs": [run.name for run in runs]}, f"Wrote {output}")
