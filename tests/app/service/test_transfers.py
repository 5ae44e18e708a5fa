"""Uploads in pieces and ranges of downloads, as a client in another language would use them."""

import asyncio
import errno
import os
import shutil
import socket

import httpx
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load, save

from kernelyard.app.files import as_state_error
from kernelyard.app.service import uploads
from kernelyard.app.state.staging import FolderStaging

SIZE = 100_000


def w(value, size=SIZE):
    return {"w": np.full(size, value, "float32")}


FILE = save(w(1))


def outcome(response):
    return response.status_code, response.json().get("code")


def announce(caller, file=FILE, **changes):
    new = {"kernel": "update_model", "message": {"iteration": 1}, "size": len(file)}
    return caller.post("uploads", json=new | {"checksum": xxhash.xxh3_128_hexdigest(file)} | changes)


def patch(caller, id, offset, piece):
    return caller.patch(f"uploads/{id}", content=piece, headers={"Upload-Offset": str(offset)})


def offset_of(caller, id):
    return int(caller.head(f"uploads/{id}").headers["Upload-Offset"])


def finish(caller, id):
    return caller.post(f"update_model?upload={id}", json={"iteration": 1})


def staged(service):
    return os.listdir(service.folder / "uploads")


@pytest.fixture
def service(served):
    return served(w(0), rounds={"clients": 2, "quorum": 1, "deadline": 60}, job={"iterations": 2})


@pytest.fixture
def callers(service):
    callers = [service.caller(name) for name in "abc"]
    assert [caller.start()["state"] for caller in callers] == ["train", "train", "wait"]
    return callers


def test_an_upload_goes_on_from_the_last_byte_of_a_piece_that_was_cut(service, callers, until):
    a, b, _ = callers
    made = announce(a)
    id = made.json()["id"]
    assert (made.status_code, made.url.join(made.headers["Location"]).path) == (201, f"/v1/uploads/{id}")
    with socket.create_connection((a.base_url.host, a.base_url.port)) as line:
        head = f"Authorization: Bearer {a.token}\r\nUpload-Offset: 0\r\nContent-Length: {len(FILE)}"
        line.sendall(f"PATCH /v1/uploads/{id} HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n".encode() + FILE[:1234])
        until(lambda: service.status()["clients"]["a"]["transfer"]["bytes"] == 1234)
    until(lambda: offset_of(a, id) == 1234)
    assert announce(a).json() == {"id": id, "offset": 1234}
    assert service.status()["clients"]["a"]["state"] == "uploading"
    assert outcome(finish(a, id)) == outcome(patch(a, id, 1235, FILE[1235:])) == (409, "offset")
    assert patch(a, id, 1000, FILE[1000:]).headers["Upload-Offset"] == str(len(FILE))
    assert finish(a, id).json() == {"iteration": 1}
    assert outcome(finish(a, id)) == outcome(patch(a, id, 0, b"x")) == (404, "no_upload")
    b.upload(w(3))
    assert (service.model["w"] == 2).all()
    until(lambda: not staged(service))
    assert (service.folder / "uploads").stat().st_mode & 0o777 == 0o700


def test_what_is_bound_to_fail_is_refused_when_it_is_announced(service, callers):
    a, _, c = callers
    assert [
        outcome(response)
        for response in [
            announce(c),
            announce(service.caller("root", "admin")),
            announce(a, message={"iteration": 2}),
            announce(a, message={}),
            announce(a, kernel="start_job"),
            announce(a, checksum="../lock"),
            announce(a, size=0),
            announce(a, size=10**12),
        ]
    ] == [
        (409, "unselected"),
        (403, "forbidden"),
        (409, "late"),
        (400, "malformed"),
        (404, "unknown"),
        (400, "malformed"),
        (400, "malformed"),
        (413, "too_large"),
    ]
    assert not staged(service)


def test_an_upload_is_its_clients_alone_and_holds_only_what_was_announced(service, callers):
    a, b, _ = callers
    id = announce(a).json()["id"]
    assert announce(b).json()["id"] != id
    assert outcome(patch(b, id, 0, FILE)) == outcome(finish(b, id)) == (404, "no_upload")
    assert outcome(patch(a, id, 0, FILE + b"x")) == (413, "too_large")
    assert outcome(patch(a, id, "-1", FILE)) == (400, "malformed")
    patch(a, id, 0, save(w(2)))
    assert outcome(finish(a, id)) == (409, "damaged")
    again = announce(a).json()
    patch(a, again["id"], again["offset"], FILE)
    assert finish(a, again["id"]).status_code == 200


def test_a_client_has_only_a_few_unfinished_uploads(callers):
    statuses = [announce(callers[0], save(w(value))).status_code for value in range(5)]
    assert statuses == [201] * 4 + [429]


def test_an_idle_upload_gives_way_to_the_next_and_is_dropped_at_last(served, until, monkeypatch):
    service = served(w(0), server={"stall": "50ms"})
    a = service.caller("a")
    a.start()
    first = announce(a).json()["id"]
    until(lambda: service.status()["clients"]["a"]["transfer"] is None)
    announce(a, save(w(2)))
    assert (a.head(f"uploads/{first}").status_code, len(staged(service))) == (404, 1)
    monkeypatch.setattr(uploads, "MAX_IDLE", 0)
    until(lambda: not staged(service))


def test_an_upload_that_began_in_time_holds_the_deadline_between_its_pieces(service, callers):
    a, b, _ = callers
    b.upload(w(3))
    id = announce(a).json()["id"]
    patch(a, id, 0, FILE[:1000])
    service.clock.advance(61)
    assert (b.start()["iteration"], announce(a).json()["offset"]) == (1, 1000)
    patch(a, id, 1000, FILE[1000:])
    assert finish(a, id).status_code == 200
    assert (service.model["w"] == 2).all()


def test_a_full_disk_is_a_503_that_loses_nothing(service, callers, monkeypatch):
    a, b, _ = callers
    append = FolderStaging.append

    def filling(self, name, pieces):
        append(self, name, [b"".join(pieces)[:100]])
        with as_state_error("write"):
            raise OSError(errno.ENOSPC, "No space left on device")

    id = announce(a).json()["id"]
    with monkeypatch.context() as patched:
        patched.setattr(FolderStaging, "append", filling)
        assert outcome(patch(a, id, 0, FILE)) == outcome(b.upload(w(3))) == (503, "unavailable")
    patch(a, id, offset_of(a, id), FILE[100:])
    with monkeypatch.context() as patched:
        patched.setattr(FolderStaging, "append", filling)
        assert outcome(finish(a, id)) == (503, "unavailable")
    assert finish(a, id).status_code == b.upload(w(3)).status_code == 200
    assert (service.model["w"] == 2).all()


def test_any_range_of_the_model_is_those_bytes_of_its_file(served):
    caller = served({"w": np.arange(300_000, dtype="float32"), "b": np.ones(3, "int8")}).caller("a")
    whole = caller.get("model")
    file = whole.content
    assert whole.headers["ETag"] == f'"{xxhash.xxh3_128_hexdigest(file)}"'
    places = st.none() | st.integers(0, 2 * len(file)) | st.sampled_from([1 << 20, len(file) - 1, len(file)])

    @settings(max_examples=30)
    @given(places, places)
    def check(first, last):
        reply = caller.get("model", headers={"Range": f"bytes={first}-{last}".replace("None", "")})
        if last is None if first is None else last is not None and last < first:
            assert (reply.status_code, reply.content) == (200, file)
            return
        start = max(0, len(file) - last) if first is None else first
        part = file[start:] if None in (first, last) else file[start : last + 1]
        if part:
            expected = 206, f"bytes {start}-{start + len(part) - 1}/{len(file)}", part
            assert (reply.status_code, reply.headers["Content-Range"], reply.content) == expected
        else:
            assert (reply.status_code, reply.headers["Content-Range"]) == (416, f"bytes */{len(file)}")

    check()


def test_conditions_hold_only_for_the_model_that_has_the_tag(callers):
    a, b, _ = callers
    tag = a.head("model").headers["ETag"]
    conditions = {"If-None-Match": f'"other", W/{tag}'}, {"Range": "bytes=9-", "If-Range": tag}
    assert [a.get("model", headers=headers).status_code for headers in conditions] == [304, 206]
    a.upload(w(1))
    b.upload(w(1))
    assert [load(a.get("model", headers=headers).content)["w"][0] for headers in conditions] == [1, 1]


def test_head_answers_wherever_get_does_and_a_405_lists_the_methods(service):
    admin = service.caller("root", "admin")
    assert httpx.head(f"{service.url}/v1/health").status_code == 200
    for path in "ready", "status", "model", "openapi.json", "costs":
        head, get = admin.head(path), admin.get(path)
        assert (head.status_code, head.content) == (200, b"")
        assert head.headers["Content-Type"] == get.headers["Content-Type"]
    assert admin.head("model").headers["Content-Length"] == str(len(admin.get("model").content))
    assert [admin.put(path).headers["Allow"] for path in ("model", "pause")] == ["GET, HEAD", "POST"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_goes_on_with_a_download(service, shell, write):
    caller = service.caller("a")
    file = caller.get("model").content
    path = write("model.safetensors", file[:1000])
    options = "-sSf", "-C", "-", "-o", path, "-w", "%{size_download}"
    done = shell("curl", *options, "-H", f"Authorization: Bearer {caller.token}", f"{service.url}/v1/model")
    assert (path.read_bytes(), int(done.stdout)) == (file, len(file) - 1000)


@pytest.mark.parametrize("fault", ["stalls", "hangs up"])
def test_a_reader_that_is_gone_is_given_up_on(served, fault):
    service = served(w(0, 2_000_000), server={"stall": "50ms", "auth": "none"})
    events = [{"type": "http.disconnect"}] * (fault == "hangs up") + [{"type": "http.request"}]
    bodies = []

    async def receive():
        return events.pop() if events else await asyncio.Future()

    async def send(event):
        if "body" in event:
            bodies.append(event["body"])
            if fault == "stalls":
                await asyncio.Future()

    scope = {"type": "http", "method": "GET", "path": "/v1/model", "query_string": b"", "headers": []}
    asyncio.run(asyncio.wait_for(service(scope, receive, send), 60))
    assert set(map(type, bodies)) == {bytes}
    assert sum(map(len, bodies)) <= 2 << 20
