"""`make bench`: runs the suites, prints their tables and writes them into docs/performance.md.

Usage: run.py PEERS_PYTHON [SUITE...]. It exits 1 if a target is missed.
"""

import importlib
import sys
from pathlib import Path

from harness import Sides

SUITES = [path.stem.removeprefix("bench_") for path in sorted(Path(__file__).parent.glob("bench_*.py"))]
MANUAL = Path(__file__).parents[2] / "docs" / "performance.md"
HEAD = "| Work | Kernelyard | Against | Its figure | Ratio | Target |\n|---|--:|---|--:|--:|---|"


def main(peers_python, *suites):
    met = True
    for suite in suites or SUITES:
        print(f"\n{suite}\n{HEAD}")
        lines = [HEAD]
        for row in importlib.import_module(f"bench_{suite}").rows(Sides(peers_python)):
            print(row, flush=True)
            lines.append(str(row))
            met &= row.met
        before, marker, rest = MANUAL.read_text().partition(f"<!-- {suite} -->\n")
        MANUAL.write_text(before + marker + "\n".join(lines) + "\n" + rest[rest.index("<!-- end -->") :])
    return not met


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
