"""The service's routes for transfers: their headers, queries and bodies."""

import asyncio
import itertools
import json
import logging
import shutil

import numpy as np
from inputs import APART

import kernelyard as ky
from kernelyard.app.files import checksum
from kernelyard.app.tensors.difference import checksum_of, difference
from kernelyard.app.tensors.encoded import encode

MODEL = {"w": np.random.default_rng(0).normal(size=20_000).astype("float32")}
INPUTS_A_JOB = 100


async def answer(service, text, upload):
    """Sends one request, spelled as HTTP is but with bare newlines. UPLOAD stands for the last upload."""
    head, _, body = text.partition(b"\n\n")
    first, *lines = head.replace(b"UPLOAD", upload.encode()).split(b"\n")
    method, _, target = first.partition(b" ")
    path, _, query = target.partition(b"?")
    headers = [(name.lower(), value.strip()) for name, _, value in (line.partition(b":") for line in lines)]
    scope = {"type": "http", "method": method.decode("latin-1"), "path": path.decode(errors="replace")}
    scope |= {"query_string": query, "headers": [*headers, (b"kernelyard-client", b"site")]}
    events = iter([{"type": "http.request", "body": body}])
    sent = []

    async def receive():
        return next(events, {"type": "http.disconnect"})

    async def send(event):
        sent.append(event)

    await service(scope, receive, send)
    start, *pieces = sent
    content = b"".join(piece["body"] for piece in pieces)
    assert start["status"] < 500, content
    if method != b"HEAD" and content:
        assert int(dict(start["headers"])[b"content-length"]) == len(content)
    return json.loads(content)["id"] if start["status"] == 201 else upload


def seeds():
    file = b"".join(encode(difference(MODEL, MODEL)))
    new = {
        "kernel": "update_model",
        "message": {"iteration": 1},
        "size": len(file),
        "checksum": checksum([file]),
    }
    wish = json.dumps({"base": checksum_of(MODEL), "price": 0.01})
    in_pieces = [
        f"POST /v1/uploads\n\n{json.dumps(new)}".encode(),
        b"PATCH /v1/uploads/UPLOAD\nUpload-Offset: 0\nContent-Length: 100\n\n" + file[:100],
        b"HEAD /v1/uploads/UPLOAD",
        b"PATCH /v1/uploads/UPLOAD\nUpload-Offset: 90\n\n" + file[90:],
        b'POST /v1/update_model?upload=UPLOAD&then=start_job\n\n{"iteration": 1, "weight": 2}',
    ]
    return [
        APART.join([b"POST /v1/start_job?wait=0.01", *in_pieces]),
        b'POST /v1/start_job\n~~\nPOST /v1/update_model\nKernelyard-Message: {"iteration": 1}\n\n' + file,
        f'GET /v1/model\nRange: bytes=5-900\nIf-Range: "{checksum_of(MODEL)}"'.encode(),
        b'HEAD /v1/model\nRange: bytes=-20\nIf-None-Match: W/"a", "b"',
        f"POST /v1/start_job?then=get_model\nKernelyard-Difference: {wish}\nRange: bytes=9-".encode(),
    ]


def requests(folder):
    """The job starts anew now and then, so that requests for its first iteration keep getting through."""

    def parse(data):
        nonlocal service
        if next(count) % INPUTS_A_JOB == 0 or service.status()["iteration"]:
            if service:
                service.close()
                shutil.rmtree(folder / "job")
            service = ky.build_container(settings).service(MODEL)
        upload = "0" * 32
        for text in data.split(APART)[:8]:
            upload = loop.run_until_complete(answer(service, text, upload))

    logging.disable(logging.WARNING)
    settings = ky.Settings(job={"state_dir": folder / "job"}, rounds={"clients": 1}, server={"auth": "none"})
    loop = asyncio.new_event_loop()
    count = itertools.count()
    service = None
    yield seeds(), parse
