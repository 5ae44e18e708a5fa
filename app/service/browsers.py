"""What a browser needs in order to show the live page."""

import base64

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

PAGE = "/v1/page"

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def with_password_as_token(request: Request) -> Request:
    """A browser can't be made to send a bearer token, so the page takes one as the password of Basic sign-in.

    No other route does, since a browser would send that with requests that other sites ask it to make.
    """
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return request
    try:
        _, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return request
    headers = [header for header in request.scope["headers"] if header[0] != b"authorization"]
    headers.append((b"authorization", b"Bearer " + password))
    return Request({**request.scope, "headers": headers}, request.receive)


def page_response(text: str) -> Response:
    return HTMLResponse(text.encode(errors="backslashreplace"), headers=_HEADERS)
