"""The routes of an upload that comes in pieces. They follow tus (tus.io), but announce it in JSON."""

import json

from starlette.responses import Response

from ..errors import Refusal, suggest
from ..messages.http import LENGTH, OFFSET, UPLOADS, NewUpload
from ..messages.identity import ROLES
from ..messages.requests import UpdateModel
from ..rounds.dispatcher import too_large
from .bodies import Bodies
from .engine import Engine
from .exchange import Exchange
from .kernel_route import announcing_refusal
from .received import message_of, takes_tensors
from .replies import Call, Route, as_json
from .uploads import Note, Upload

ONE_UPLOAD = f"{UPLOADS}/{{id}}"


def template_of(path: str) -> str:
    """Returns a path as the table of routes has it."""
    return ONE_UPLOAD if path.rpartition("/")[0] == UPLOADS else path


class UploadRoutes:
    def __init__(self, engine: Engine, bodies: Bodies) -> None:
        self._engine = engine
        self._bodies = bodies
        self._uploads = engine.inbox.uploads

    def routes(self) -> dict[str, Route]:
        return {
            UPLOADS: Route("POST", ROLES, self._announce, "Begin an upload in pieces, or find one again."),
            ONE_UPLOAD: Route(
                "PATCH", ROLES, self._continue, "Add a piece. HEAD gives the offset.", ("HEAD",)
            ),
        }

    async def _announce(self, call: Call) -> Response:
        client = call.identity.client
        dispatcher = self._engine.dispatcher
        new = message_of(NewUpload, await self._bodies.small(call.request), "the new upload")
        known = [name for name, kernel in dispatcher.kernels.items() if takes_tensors(kernel.request)]
        if new.kernel not in known:
            raise Refusal("unknown", f"{new.kernel!r} takes no tensors. {suggest(new.kernel, known)}")
        call.identity.require(dispatcher.roles(new.kernel))
        async with announcing_refusal(self._engine, client, new.kernel):
            if new.size > dispatcher.max_bytes(new.kernel):
                raise too_large(dispatcher.max_bytes(new.kernel))
        request = message_of(dispatcher.kernels[new.kernel].request, json.dumps(new.message), "`message`")
        await Exchange(self._engine, call, [(new.kernel, request)]).admit()
        iteration = request.iteration if isinstance(request, UpdateModel) else None
        note = Note(
            client=client, kernel=new.kernel, size=new.size, checksum=new.checksum, iteration=iteration
        )
        upload = await self._engine.run(self._uploads.begin, note)
        headers = _headers(upload) | {"Location": f"uploads/{upload.id}"}
        return as_json({"id": upload.id, "offset": upload.offset}, 201, headers)

    async def _continue(self, call: Call) -> Response:
        request = call.request
        upload = self._uploads.find(call.identity.client, request.scope["path"].rpartition("/")[2])
        if request.method == "PATCH":
            start = request.headers.get(OFFSET, "")
            if not (start.isascii() and start.isdecimal() and len(start) <= 20):
                raise Refusal("malformed", f"the {OFFSET} header should be a number of bytes")
            await self._bodies.piece(request, upload, int(start))
        return Response(None, 204, _headers(upload))


def _headers(upload: Upload) -> dict[str, str]:
    return {OFFSET: str(upload.offset), LENGTH: str(upload.note.size), "Cache-Control": "no-store"}
