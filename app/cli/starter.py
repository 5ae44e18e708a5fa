"""`kernelyard init`."""

import json
from pathlib import Path

from ...containers.container import build_container
from ...containers.inspection import schema
from ..errors import StateError
from ..files import as_state_error

TEMPLATES = Path(__file__).parents[2] / "config" / "starter"


def write_starter(folder: Path) -> list[str]:
    """Write the starter's files into `folder`, and return their names.

    Raises `StateError` if the folder can't be written, or, before writing anything, if a name is taken.
    """
    files = {path.stem: path.read_bytes() for path in sorted(TEMPLATES.glob("*.template"))}
    files["schema.json"] = json.dumps(schema(build_container()), indent=2).encode()
    taken = [name for name in files if (folder / name).exists()]
    if taken:
        raise StateError(f"{folder} already has {', '.join(taken)}, and nothing is overwritten")
    with as_state_error(f"write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    return list(files)
