"""What a simulation's clients remember from one iteration to the next."""

from collections import defaultdict
from pathlib import Path

from ..errors import TaskError, TensorError
from ..state.durable import explained, sync_folder, write_file
from ..tensors.files import read_model
from ..tensors.model import Array, as_model
from ..tensors.wire import encode

Memory = dict[str, Array]


class Memories:
    """Arrays that clients keep, by owner. Those in use are stored before each commit, so a job resumes exactly."""

    def __init__(self, folder: Path, iteration: int) -> None:
        self._folder, self._kept, self._lent = folder, dict[str, Memory](), dict[str, Memory]()
        self._saved_at: dict[str, int] = {}
        with explained(f"read the clients' state in {folder}"):
            for number, path in self._files():
                if number > iteration:  # its commit never came
                    path.unlink()
                    continue
                stored: dict[str, Memory] = defaultdict(dict)
                for key, array in read_model(path).items():
                    owner, slash, name = key.partition("/")
                    stored[owner] |= {name: array} if slash else {}
                self._kept |= stored
                self._saved_at |= dict.fromkeys(stored, number)

    def lend(self, owner: str) -> Memory:
        return self._lent.setdefault(owner, self._kept.get(owner, {}))

    def save(self, iteration: int) -> None:
        needed = {*self._saved_at.values()}
        used = {owner: memory for owner, memory in self._lent.items() if memory or owner in self._kept}
        if used:
            with explained(f"write the clients' state to {self._folder}"):
                self._folder.mkdir(exist_ok=True)
                write_file(self._folder / f"{iteration:06}.safetensors", encode(_flat(used)))
                sync_folder(self._folder)
                for path in (path for number, path in self._files() if number not in {*needed, iteration}):
                    path.unlink()

    def committed(self, iteration: int, busy: set[str]) -> None:
        """Take back what was lent, except from those who are `busy` with a turn."""
        used = {owner: memory for owner, memory in self._lent.items() if memory or owner in self._kept}
        self._kept |= used
        self._saved_at |= dict.fromkeys(used, iteration)
        self._lent = {
            owner: memory for owner, memory in self._lent.items() if owner.partition(":")[0] in busy
        }

    def _files(self) -> list[tuple[int, Path]]:
        return sorted((int(path.stem), path) for path in self._folder.glob("[0-9]*.safetensors"))


def _flat(memories: dict[str, Memory]) -> Memory:
    """An owner's bare name stands in the file too, so that a memory that was emptied stays empty."""
    try:
        arrays = {
            f"{owner}/{name}": a for owner, memory in memories.items() for name, a in as_model(memory).items()
        }
    except TensorError as error:
        raise TaskError(f"share.state can hold only arrays and numbers: {error}") from None
    return arrays | as_model(dict.fromkeys(memories, ()))
