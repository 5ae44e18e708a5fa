"""Bearer tokens. Each is a file named by its hash, so any process can issue or revoke one with no lock."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from ...config.settings import Settings
from ..errors import Problem, SettingsError, UnknownKindError, suggest
from ..files import as_state_error, sync_folder, write_file
from ..messages.http import checked_id
from ..rounds.kernels import Role
from .identity import Identity


def state_dir_of(settings: Settings) -> Path:
    if settings.job.state_dir is None:
        raise SettingsError([Problem(("job", "state_dir"), "is required: a service keeps its commits there")])
    return settings.job.state_dir.absolute()


class Tokens:
    def __init__(self, settings: Settings) -> None:
        self._folder = state_dir_of(settings) / "tokens"

    def issue(self, client: str, role: Role = "client") -> str:
        """A new token. It is not stored, so it can't be shown again."""
        if role not in get_args(Role):
            raise UnknownKindError(f"there is no role {role!r}. {suggest(role, get_args(Role))}")
        identity, token = Identity(checked_id(client), role), f"ky_{secrets.token_urlsafe(32)}"
        with as_state_error(f"store a token in {self._folder}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = Path(self._path(token)).with_suffix(".draft")
            write_file(draft, [json.dumps(asdict(identity)).encode()])
            draft.rename(self._path(token))
            sync_folder(self._folder)
        return token

    def revoke(self, client: str) -> int:
        """Revoke all of a client's tokens, from the next request on, and say how many there were."""
        with as_state_error(f"revoke tokens in {self._folder}"):
            paths = [path for path, identity in self._stored() if identity.client == client]
            if not paths:
                raise UnknownKindError(
                    f"{client!r} has no token. {suggest(client, [h.client for h in self.holders()])}"
                )
            for path in paths:
                path.unlink(missing_ok=True)
            sync_folder(self._folder)
        return len(paths)

    def holders(self) -> list[Identity]:
        return sorted((identity for _, identity in self._stored()), key=lambda identity: identity.client)

    def verify(self, token: str) -> Identity | None:
        return _read(self._path(token))

    def _stored(self) -> Iterator[tuple[Path, Identity]]:
        return ((path, identity) for path in self._folder.glob("*.json") if (identity := _read(path)))

    def _path(self, token: str) -> str:
        return f"{self._folder}/{hashlib.sha256(token.encode()).hexdigest()}.json"


def _read(path: str | Path) -> Identity | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return Identity(**json.loads(file.read()))
    except (FileNotFoundError, TypeError, ValueError):  # a damaged file vouches for nobody
        return None
