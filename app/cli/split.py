"""`kernelyard split`."""

from dataclasses import asdict
from pathlib import Path

from rich.console import Group

from ...containers.container import Container
from .output import Report, table


def split(container: Container, source: Path, target: Path, shapes: dict[str, list[int]]) -> Report:
    summary = container.splitter().split_file(source, target, shapes)
    devices = zip(summary.devices, summary.rates, summary.shares, strict=True)
    rows = ([device, f"{rate:.3g}", f"{share:.1%}"] for device, rate, share in devices)
    shares = table(["device", "rate", "share of the work"], rows)
    lines = [
        f"\n{len(summary.split)} operators split, with a halo overhead of {summary.halo_overhead:.1%}",
        f"{len(summary.left)} left whole, with {summary.unsplit_share:.1%} of the work",
        *(f"  {name}: {reason}" for name, reason in summary.left.items()),
        f"largest difference from the original: {summary.largest_difference:.3g}",
        f"wrote {target}",
    ]
    return Report(asdict(summary) | {"model": target}, Group(shares, *lines))
