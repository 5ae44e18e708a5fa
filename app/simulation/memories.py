"""What a simulation's clients remember from one iteration to the next."""

from collections import defaultdict, deque
from collections.abc import Container
from pathlib import Path

from ..files import as_state_error, sync_folder, write_file
from ..tensors.files import read_model
from ..tensors.model import Array, as_model
from ..tensors.wire import encode

Memory = dict[str, Array]
Owner = tuple[str, str]


class Memories:
    """Each client's, by part. Those in use are stored before each commit, so that a job resumes exactly."""

    def __init__(self, folder: Path, iteration: int, keep: int = 1) -> None:
        self._folder, self._kept, self._lent = folder, dict[Owner, Memory](), dict[Owner, Memory]()
        self._saved_at: dict[Owner, int] = {}
        with as_state_error(f"read the clients' state in {folder}"):
            files = self._files()
            for number, path in files:
                if number > iteration:  # its commit never came
                    path.unlink()
                else:
                    self._keep(_nested(read_model(path)), number)
        self._needed = deque([{number for number, _ in files}], keep)
        """The files of each commit that is kept."""

    def lend(self, client: str, part: str) -> Memory:
        return self._lent.setdefault((client, part), self._kept.get((client, part), {}))

    def save(self, iteration: int) -> None:
        if used := self._used():
            needed = {iteration}.union(*self._needed)
            with as_state_error(f"write the clients' state to {self._folder}"):
                self._folder.mkdir(exist_ok=True)
                write_file(self._folder / f"{iteration:06}.safetensors", encode(_flat(used)))
                sync_folder(self._folder)
                for path in (path for number, path in self._files() if number not in needed):
                    path.unlink()

    def committed(self, iteration: int, busy: Container[str]) -> None:
        """Take back what was lent, except from those who are `busy` with a turn."""
        self._keep(self._used(), iteration)
        self._needed.append(set(self._saved_at.values()))
        self._lent = {owner: memory for owner, memory in self._lent.items() if owner[0] in busy}

    def _used(self) -> dict[Owner, Memory]:
        return {owner: memory for owner, memory in self._lent.items() if memory or owner in self._kept}

    def _keep(self, memories: dict[Owner, Memory], iteration: int) -> None:
        self._kept |= memories
        self._saved_at |= dict.fromkeys(memories, iteration)

    def _files(self) -> list[tuple[int, Path]]:
        return sorted((int(path.stem), path) for path in self._folder.glob("[0-9]*.safetensors"))


def _flat(memories: dict[Owner, Memory]) -> Memory:
    """As `client/part/name`. The bare `client/part` is there too, so that an emptied memory stays empty."""
    arrays = {
        "/".join((*owner, name)): array for owner in memories for name, array in memories[owner].items()
    }
    return as_model(arrays | dict.fromkeys(map("/".join, memories), ()))


def _nested(arrays: Memory) -> dict[Owner, Memory]:
    memories: dict[Owner, Memory] = defaultdict(dict)
    for key, array in arrays.items():
        client, part, *name = key.split("/", 2)
        memories[client, part] |= dict.fromkeys(name, array)
    return memories
