"""Bearer tokens. Each is a document named by its hash, so any process can issue or revoke one."""

import hashlib
import json
import secrets
from dataclasses import asdict

from ..errors import UnknownKindError, suggest
from ..messages.identity import ROLES, Identity, Role, checked_id
from .store import StateStore

_GROUP = "tokens"
_MARK = "tokens/changed"


class Tokens:
    """Issues, checks and revokes the tokens of one job."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._current: tuple[bytes | None, frozenset[Identity]] | None = None

    def issue(self, client: str, role: Role = "client") -> str:
        """Returns a new token. Only its hash is stored, so it can't be shown again."""
        if role not in ROLES:
            raise UnknownKindError(f"there is no role {role!r}. {suggest(role, ROLES)}")
        identity = Identity(checked_id(client), role)
        token = f"ky_{secrets.token_urlsafe(32)}"
        self._store.put(_name_of(token), [json.dumps(asdict(identity)).encode()])
        self._note_change()
        return token

    def revoke(self, client: str) -> int:
        """Revokes all of a client's tokens from the next request on, and returns how many there were."""
        stored = self._stored()
        names = [name for name, identity in stored.items() if identity.client == client]
        if not names:
            holders = sorted(identity.client for identity in stored.values())
            raise UnknownKindError(f"{client!r} has no token. {suggest(client, holders)}")
        for name in names:
            self._store.delete(name)
        self._note_change()
        return len(names)

    def current(self) -> frozenset[Identity]:
        """Returns those who hold a valid token. It is cheap, and is the same object until they change."""
        mark = self._store.get(_MARK)
        if self._current is None or self._current[0] != mark:
            self._current = mark, frozenset(self._stored().values())
        return self._current[1]

    def holders(self) -> list[Identity]:
        return sorted(self._stored().values(), key=lambda identity: identity.client)

    def verify(self, token: str) -> Identity | None:
        """Returns the token's holder, or None if it is unknown."""
        return self._read(_name_of(token))

    def _note_change(self) -> None:
        self._store.put(_MARK, [secrets.token_hex(8).encode()])

    def _stored(self) -> dict[str, Identity]:
        identities = {name: self._read(name) for name in self._store.names(_GROUP) if name.endswith(".json")}
        return {name: identity for name, identity in identities.items() if identity}

    def _read(self, name: str) -> Identity | None:
        try:
            return Identity(**json.loads(self._store.get(name) or b""))
        except (TypeError, ValueError):  # an absent or damaged document vouches for nobody
            return None


def _name_of(token: str) -> str:
    return f"{_GROUP}/{hashlib.sha256(token.encode()).hexdigest()}.json"
