"""What both ends of the HTTP protocol agree on."""

MESSAGE = "Kernelyard-Message"
"""This header holds the JSON message when the body holds tensors."""
EARLIER = "Kernelyard-Earlier"
"""When `then` named requests to follow, this header lists the replies that came before the last."""
CLIENT = "Kernelyard-Client"
"""This header holds the caller's id, percent-encoded."""
GUEST = "Kernelyard-Guest"
"""This header holds a random name. It tells apart callers that share an id, or have none."""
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
