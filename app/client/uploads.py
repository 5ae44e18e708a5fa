"""Sends a file in pieces, and goes on from wherever the server says that it was cut."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import TooLargeForProxy
from ..messages.http import JSON, OFFSET, PIECE, UPLOADS, UploadPlace
from ..tensors.encoded import Encoded
from .connection import Connection
from .headway import reached
from .pace import Pace
from .progress import Bar, Measured
from .transport import TryLater

_SETTLING = 0.05  # seconds for the server to store the last bytes of a piece that was cut


class Uploader:
    """It remembers nothing about a file, since the server knows an upload by its checksum."""

    def __init__(self, connection: Connection, credentials: Mapping[str, str], measured: Measured) -> None:
        self._connection = connection
        self._credentials = credentials
        self.pace = Pace()
        self._measured = measured

    def send(self, kernel: str, message: dict[str, Any], file: Encoded) -> str:
        """Returns the id of the complete upload. After a cut it goes on, unless that try got nowhere."""
        new = json.dumps({"kernel": kernel, "message": message, "size": file.size, "checksum": file.checksum})
        place = self._announce(new)
        with Bar("sending", file.size) as bar:
            while place.offset < file.size:
                start = place.offset
                try:
                    self._send_rest(file, place, bar)
                except TryLater:
                    raise
                except OSError:  # going on here saves working out the checksum again
                    time.sleep(_SETTLING)
                    place = self._announce(new)
                    if place.offset <= start:
                        raise
        return place.id

    def _announce(self, new: str) -> UploadPlace:
        headers = {**self._credentials, "Content-Type": JSON}
        with self._connection.request("POST", UPLOADS, headers, new.encode()) as response:
            return UploadPlace.model_validate_json(response.read())

    def _send_rest(self, file: Encoded, place: UploadPlace, bar: Bar) -> None:
        while place.offset < file.size:
            size = min(self.pace.size, file.size - place.offset)
            began = time.monotonic()
            try:
                self._send_piece(file, place, size, bar)
            except TooLargeForProxy:
                if not self.pace.refused(size):
                    raise
            except OSError:
                self.pace.cut(size)
                raise
            else:
                seconds = time.monotonic() - began
                self.pace.arrived(size, seconds)
                self._measured(size, seconds)
                place.offset += size
                reached("acknowledged", place.offset)

    def _send_piece(self, file: Encoded, place: UploadPlace, size: int, bar: Bar) -> None:
        def body(position: int) -> Iterator[memoryview]:
            for block in file.pieces(position, position + size):
                yield block
                position += len(block)
                bar.reach(position)

        headers = {"Content-Type": PIECE, "Content-Length": str(size), OFFSET: str(place.offset)}
        path = f"{UPLOADS}/{place.id}"
        with self._connection.request(
            "PATCH", path, {**self._credentials, **headers}, body(place.offset)
        ) as response:
            response.read()
