"""What both ends of the HTTP protocol agree on."""

from ..errors import Refusal

MESSAGE = "Kernelyard-Message"
"""Holds the JSON message when the body holds tensors."""
EARLIER = "Kernelyard-Earlier"
"""When `then` named requests to follow, a JSON list of the replies that came before this one."""
CLIENT = "Kernelyard-Client"
"""The caller's id, percent-encoded."""
GUEST = "Kernelyard-Guest"
"""A random name, which keeps callers apart where there is neither an id nor a token."""
TENSORS = "application/octet-stream"
MAX_WAIT = 30.0

STATUSES = {
    "malformed": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "unknown": 404,
    "wrong_method": 405,
    "stalled": 408,
    "late": 409,
    "repeated": 409,
    "unselected": 409,
    "finished": 410,
    "too_large": 413,
    "bad_update": 422,
    "busy": 429,
    "failed": 500,
    "unavailable": 503,
}


def checked_id(client: str) -> str:
    if not (isinstance(client, str) and 0 < len(client) <= 128 and client.isprintable()):
        raise Refusal("malformed", f"a client id is 1 to 128 printable characters, not {client!r:.140}")
    return client
