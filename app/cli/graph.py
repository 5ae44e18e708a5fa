"""`kernelyard graph`."""

from typing import Any

from rich.tree import Tree

from ...containers.container import Container
from ...containers.inspection import wiring
from .output import Report


def graph(container: Container, mermaid: bool) -> Report:
    nodes = wiring(container)
    return Report(nodes, _mermaid(nodes) if mermaid else _tree(nodes))


def _tree(nodes: dict[str, Any]) -> Tree:
    drawn: set[str] = set()

    def draw(parent: Tree, name: str) -> None:
        if name in drawn:
            parent.add(f"{name} (above)", style="dim")
            return
        drawn.add(name)
        branch = parent.add("  ".join(_label(name, nodes[name])))
        for need in nodes[name]["needs"]:
            draw(branch, need)

    root = Tree("container")
    needed = {need for node in nodes.values() for need in node["needs"]}
    for name in nodes:
        if name not in needed:
            draw(root, name)
    return root


def _mermaid(nodes: dict[str, Any]) -> str:
    lines = ["flowchart LR"]
    for name, node in nodes.items():
        label = "<br>".join(_escaped(line) for line in _label(name, node))
        lines.append(f'  p_{name}["{label}"]')
        lines += [f"  p_{name} --> p_{need}" for need in node["needs"]]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    """Write each character that Mermaid might read as syntax as an entity."""
    return "".join(char if char.isalnum() or char in " _.,=:()" else f"#{ord(char)};" for char in text)


def _label(name: str, node: dict[str, Any]) -> list[str]:
    title = f"{name} (overridden)" if node["overridden"] else name
    return [title, *node["provides"]]
