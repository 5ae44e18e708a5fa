"""Works out the address at which sites reach a server."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from ...config.settings import ServerSettings
from ...config.site import checked_url
from .layout import EnrolmentError


def url_for_sites(server: ServerSettings, given: str | None) -> str:
    """Returns the given URL, or else the one in the settings. Raises an `EnrolmentError` if it can't work."""
    try:
        url = checked_url(given or server.public_url or _listening_url(server))
    except ValueError as error:
        raise EnrolmentError(f"the server's URL: {error}") from None
    address = urlsplit(url)
    if _means_every_address(address.hostname or ""):
        raise EnrolmentError(
            f"sites can't connect to {url}. Give its real address as --url or server.public_url"
        )
    if server.tls and address.scheme != "https":
        raise EnrolmentError(f"server.tls is set, so the URL should start with https://, and {url} doesn't")
    return url


def _listening_url(server: ServerSettings) -> str:
    if server.port == 0:
        raise EnrolmentError("server.port is 0, so give the server's address as --url or server.public_url")
    scheme = "https" if server.tls else "http"
    host = f"[{server.host}]" if ":" in server.host else server.host
    return f"{scheme}://{host}:{server.port}"


def _means_every_address(host: str) -> bool:
    try:
        return ip_address(host).is_unspecified
    except ValueError:
        return False
