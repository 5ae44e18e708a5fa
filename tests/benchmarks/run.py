"""`make bench`: runs the suites, prints their tables and writes them into docs/performance.md.

Usage: run.py PEERS_PYTHON [SUITE...]. It exits 1 if a target is missed.
"""

import importlib
import re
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
        before, _, after = re.split(f"(?s)(?<=<!-- {suite} -->\n)(.*?)(?=<!-- end -->)", MANUAL.read_text())
        MANUAL.write_text(before + "\n".join(lines) + "\n" + after)
    return not met


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
