"""Works out the client's settings for `kernelyard join`, from its site.yaml, its CONFIG and its flags."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...config.client import ANY_PROTOCOL, ClientSettings
from ...config.origins import Origins
from ...config.site import SiteSettings, load_site
from ...containers.container import Container
from ..files import as_state_error

logger = logging.getLogger("kernelyard")

_STATE_DIRS = Path(".kernelyard")


def site_at(argument: str) -> SiteSettings | None:
    """Reads the site.yaml that an argument names. Returns None if the argument is meant as a URL."""
    is_file = os.path.exists(argument) or argument.endswith((".yaml", ".yml"))
    return load_site(argument) if is_file and "://" not in argument else None


def client_settings(container: Container, site: SiteSettings | None, flags: dict[str, Any]) -> ClientSettings:
    """Returns the site's settings with the flags over them, and the job's plugins.

    Unless a flag says otherwise, the client insists on the job's protocol, if that has a client half.
    """
    job = container.checked()
    given = {name: value for name, value in flags.items() if value is not None}
    values = {name: getattr(site, name) for name in ClientSettings.model_fields} if site else {}
    if values.get("protocol") == ANY_PROTOCOL and given.keys() & {"identity", "peers"}:
        values["protocol"] = None  # these flags imply `secure`, whatever the file says
    protocol = container.protocol().name
    if protocol in container.protocol_halves and values.get("protocol") in (None, ANY_PROTOCOL):
        values["protocol"] = protocol
    values["plugins"] = [*values.get("plugins", ()), *job.plugins]
    folders = (*(site.origins.folders if site else ()), *job.origins.folders)
    return ClientSettings(**values | given).read_from(Origins(folders=folders))


@contextmanager
def with_state_dir(settings: ClientSettings, task: object, place: object) -> Iterator[ClientSettings]:
    """Gives the settings a `state_dir` if they have none, and holds it for the length of the block.

    The folder is named for the server, the client and its `place` in the job, so the same command finds it
    again. A client with no id and no token is known by its `task`.
    """
    if settings.state_dir:
        yield settings
        return
    token = settings.token.get_secret_value().strip() if settings.token else None
    description = json.dumps([settings.url.rstrip("/"), settings.client_id or token or str(task), place])
    name = hashlib.sha256(description.encode()).hexdigest()[:16]
    with as_state_error(f"keep this client's state in {_STATE_DIRS.absolute()} (see --state-dir)"):
        folder, lock = _first_free(name)
    try:
        yield settings.model_copy(update={"state_dir": folder.absolute()})
    finally:
        lock.release()


def _first_free(name: str) -> tuple[Path, FileLock]:
    """Locks the first folder of this name that no other `join` holds."""
    _STATE_DIRS.mkdir(mode=0o700, exist_ok=True)
    (_STATE_DIRS / ".gitignore").write_text("*\n")
    folders = (_STATE_DIRS / f"{name}-{number}" for number in count())
    while True:
        folder = next(folders)
        lock = FileLock(f"{folder}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            logger.warning(
                "another `join` like this one is using %s, so this one keeps its own state", folder
            )
        else:
            return folder, lock
