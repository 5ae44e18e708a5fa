"""Runs of operators that are split once, along the batch or the height, and joined once."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .builder import Builder
from .operators.info import Node, OperatorInfo, Value, size_of
from .reading import reads

AXES = {"batch": 0, "height": 2}


@dataclass(frozen=True)
class Member:
    info: OperatorInfo
    sliced: Mapping[int, int]


def regions_of(graph: Sequence[Node], members: Mapping[Node, Member]) -> list[list[Node]]:
    """The connected sets of members, in an order in which they can be built.

    A node's level rises at each edge that can't carry a piece. A path that left a region and came
    back would end on a higher level, so no region ever needs its own join.
    """
    level: dict[Node, int] = {}
    region: dict[Node, list[Node]] = {}
    for node in graph:
        sources = [(v.producer(), _carries(members, node, v)) for v in reads(node) if v.producer() in level]
        level[node] = max((level[source] + (not carried) for source, carried in sources), default=0)
        if node in members:
            region[node] = [node]
            for source, carried in sources:
                if carried and level[source] == level[node] and region[source] is not region[node]:
                    small, large = sorted([region[source], region[node]], key=len)
                    large += small
                    region |= dict.fromkeys(small, large)
    order = {node: (level[node], place) for place, node in enumerate(graph)}
    found = [sorted(nodes, key=order.__getitem__) for nodes in {id(r): r for r in region.values()}.values()]
    return sorted(found, key=lambda nodes: order[nodes[0]])


def _carries(members: Mapping[Node, Member], node: Node, value: Value) -> bool:
    reader, writer = members.get(node), members.get(value.producer())
    if not (reader and writer and reader.info.strategy == writer.info.strategy):
        return False
    axes = {reader.sliced.get(index) for index, given in enumerate(node.inputs) if given is value}
    return axes == {AXES[reader.info.strategy.mode]}


def split_region(
    build: Builder, nodes: list[Node], members: Mapping[Node, Member]
) -> dict[Node, Counter[int]]:
    """Replace a region by its pieces. Returns the fraction of each node that each device computes."""
    strategy, inside = members[nodes[0]].info.strategy, set(nodes)
    axis, shares = AXES[strategy.mode], {node: Counter[int]() for node in nodes}
    results = [node.outputs[0] for node in nodes]
    exits = [value for value in results if value.is_graph_output() or set(value.consumers()) - inside]
    pieces = {value: strategy.pieces(size_of(value, axis)) for value in exits}
    parts: dict[Value, list[Value]] = {value: [] for value in exits}
    for number in range(len(strategy.rates) * strategy.tiles):
        device, owned = (
            number // strategy.tiles,
            {v: p[number].span for v, p in pieces.items() if p[number].span},
        )
        built: dict[Value, tuple[Value, range]] = {}

        def cut(
            value: Value, at: int, span: range, built: Mapping[Value, tuple[Value, range]] = built
        ) -> Value:
            part, held = built.get(value) or (value, range(size_of(value, at)))
            return (
                part
                if held == span
                else build.take(part, at, range(span.start - held.start, span.stop - held.start))
            )

        with build.on(device, number):
            for node, span, read in reversed(list(_backwards(nodes, members, axis, owned))):
                sliced = members[node].sliced
                inputs = [cut(v, sliced[n], read) if n in sliced else v for n, v in enumerate(node.inputs)]
                built[node.outputs[0]] = members[node].info.piece(build, node, inputs, axis, span), span
                shares[node][device] += len(span) / size_of(node.outputs[0], axis)  # type: ignore[assignment]
            for value, span in owned.items():
                parts[value].append(cut(value, axis, span))
    for value in exits:
        build.replace(value, build.join(parts[value], axis, [len(p.span) for p in pieces[value] if p.span]))
    return shares


def _backwards(
    nodes: list[Node], members: Mapping[Node, Member], axis: int, owned: Mapping[Value, range]
) -> Iterator[tuple[Node, range, range]]:
    """From the last node to the first: the span that each must compute, and the span that it reads."""
    needed = dict(owned)
    for node in reversed(nodes):
        if wanted := needed.get(node.outputs[0]):
            span, read = members[node].info.reach(node, axis, wanted)
            for value in (node.inputs[index] for index in members[node].sliced):
                other = needed.get(value, read)
                needed[value] = range(min(other.start, read.start), max(other.stop, read.stop))
            yield node, span, read
