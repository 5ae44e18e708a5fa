"""What a server that starts again makes of the uploads that it had."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import links
import numpy as np
import pytest
from safetensors.numpy import save, save_file

import kernelyard as ky
from kernelyard.app.files import checksum
from kernelyard.app.tensors.difference import difference

SMALL, LARGE = 10, 300_000


def w(value, size):
    return {"w": np.full(size, value, "float32")}


@pytest.fixture
def restart(served, tmp_path):
    """`restart(size, **sections)` closes the last service, and starts another on the same folder."""
    services = []

    def restart(size, meanwhile=lambda: None, **sections):
        if services:
            services[-1].close()
        meanwhile()
        job = {"state_dir": tmp_path / "state", "iterations": 2} | sections.pop("job", {})
        services.append(served(w(0, size), job=job, **{"rounds": {"clients": 3}} | sections))
        return services[-1]

    return restart


def report(service, name, value, size, **message):
    caller = service.caller(name)
    assert caller.start()["state"] == "train"
    return caller.upload(w(value, size), **message).status_code


@pytest.mark.parametrize("size", [SMALL, pytest.param(LARGE, marks=pytest.mark.slow)])
def test_accepted_updates_count_once_after_any_number_of_restarts(restart, size, until):
    service = restart(size)
    assert report(service, "c", np.nan, size) == 422
    assert report(service, "a", 1, size, weight=2, metrics={"loss": 4}) == 200
    assert report(restart(size), "b", 4, size) == 200
    service = restart(size)
    assert service.caller("a").upload(w(9, size)).json()["code"] == "repeated"
    assert report(service, "c", 6, size) == 200
    assert (service.model["w"][-1], service.status()["metrics"]) == (3, {"loss": 4})
    until(lambda: not list(service.folder.glob("uploads/*")))
    assert restart(size).status()["reported"] == 0


def test_an_iteration_that_had_all_its_updates_commits_with_no_client_there(restart, until):
    service = restart(SMALL, rounds={"clients": 1})
    caller = service.caller("a")
    caller.start()
    service.pause()
    caller.upload(w(5, SMALL))
    service = restart(SMALL, rounds={"clients": 1})
    service.resume()
    until(lambda: service.status()["iteration"] == 1)
    assert service.model["w"][0] == 5


@pytest.mark.slow
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("change", ["revoked", "plan", "flipped", "cut", "weight"])
def test_an_update_that_no_longer_holds_is_dropped_and_asked_for_again(restart, size, change, caplog):
    service = restart(size)
    report(service, "a", 1, size, weight=2)

    def meanwhile():
        [log] = service.folder.glob("uploads/*.log")
        largest = max(service.folder.glob("uploads/*"), key=lambda path: path.stat().st_size)
        if change == "revoked":
            service.tokens.revoke("a")
            service.tokens.issue("a")
        elif change == "weight":
            log.write_bytes(log.read_bytes().replace(b":2.0,", b":3.0,"))
        elif change != "plan":
            largest.write_bytes(largest.read_bytes()[:-1] + (b">" if change == "flipped" else b""))

    service = restart(size, meanwhile, job={"plan": {"lr": 2}} if change == "plan" else {})
    assert (service.status()["selected"], service.status()["reported"]) == (0, 0)
    assert any(word in caplog.text for word in ("is dropped", "is damaged"))
    assert report(service, "a", 1, size) == 200
    assert restart(size, job={"plan": {"lr": 2}} if change == "plan" else {}).status()["reported"] == 1


def test_the_updates_of_a_failed_attempt_are_not_replayed(restart, until):
    service = restart(SMALL, rounds={"clients": 1})
    report(service, "a", 1, SMALL, weight=0)
    until(lambda: service.status()["failures"])
    assert restart(SMALL).status()["reported"] == 0


def test_what_an_earlier_release_staged_is_taken_up(restart, root, tmp_path):
    """The folder has a's small update in the log, b's in a file, and the first 50 bytes of c's."""
    shutil.copytree(root / "tests" / "stored" / "staged-1", tmp_path / "state")
    service = restart(SMALL)
    caller = service.caller("c")
    caller.start()
    [note] = service.folder.glob("uploads/*.json")
    rest = save(w(6, SMALL))[50:]
    assert caller.patch(f"uploads/{note.stem}", content=rest, headers={"Upload-Offset": "50"}).is_success
    assert caller.post(f"update_model?upload={note.stem}", json={"iteration": 1}).is_success
    assert service.model["w"][0] == 3


def test_a_store_with_no_folder_stages_in_a_temporary_one(served):
    service = served(w(0, LARGE), state="memory", rounds={"clients": 1})
    assert (report(service, "a", 1, LARGE), service.model["w"][0]) == (200, 1)
    assert not list(service.folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["federated", "secure"])
def test_a_killed_server_loses_neither_an_acknowledged_upload_nor_half_of_one(
    spawn, port, tmp_path, until, protocol
):
    size = 2_000_000
    save_file(w(0, size), tmp_path / "model.safetensors")
    settings = {"job.state_dir": "state", "job.iterations": 1, "rounds.clients": 3, "protocol": protocol}
    settings |= {"server.auth": "none", "server.port": port}
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    url = f"http://127.0.0.1:{port}"
    values = {name: np.random.default_rng(ord(name)).normal(size=size).astype("float32") for name in "abc"}
    trained = []

    def run(name, url):
        train = lambda model, plan: trained.append(name) or ky.Update({"w": values[name]})  # noqa: E731
        return ky.Client(url, name, patience=90).run(train)

    def reported():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/v1/status").json().get("reported")

    server = spawn("kernelyard", "serve", "model.safetensors", *flags)
    with links.relay(url) as fast, links.relay(url) as slow, ThreadPoolExecutor(3) as pool:
        is_held = threading.Event()
        runs = [pool.submit(run, "a", fast.url), pool.submit(run, "b", fast.url)]
        client = ky.Client(slow.url, "c", patience=90)
        transport = client.container.transport()
        request = transport._connection.request

        def held_half_way(method, *arguments):
            if method == "PATCH" and slow.up > 4_000_000 and not is_held.is_set():
                until(lambda: reported() == 2)
                server.kill()
                server.wait()
                is_held.set()
            return request(method, *arguments)

        transport._connection.request = held_half_way
        client.container.transport.override(transport)
        runs.append(pool.submit(client.run, lambda *_: trained.append("c") or ky.Update({"w": values["c"]})))
        assert is_held.wait(120)
        before = fast.up
        spawn("kernelyard", "serve", "model.safetensors", *flags)
        for done in runs:
            np.testing.assert_allclose(done.result()["w"], sum(values.values()) / 3, atol=1e-4)
    assert sorted(trained) == ["a", "b", "c"]
    if protocol != "secure":  # a new session has new masks
        assert fast.up - before < 100_000
        assert slow.up < 1.2 * 4 * size


@pytest.mark.parametrize("size", [30_000, pytest.param(LARGE, marks=pytest.mark.slow)])
def test_an_update_that_came_as_a_difference_is_replayed(restart, size):
    service = restart(size, rounds={"clients": 2})
    caller = service.caller("a")
    caller.start()
    update = {"w": np.random.default_rng(0).integers(0, 2**16, size).astype("float32")}
    assert caller.upload(difference(update, w(7, size))).json()["code"] == "unknown_base"
    assert caller.upload(difference(update, w(0, size))).status_code == 200
    service = restart(size, rounds={"clients": 2})
    report(service, "b", 0, size)
    assert np.array_equal(service.model["w"], update["w"] / 2)


def announced(caller, file, kernel="update_model", **message):
    new = {"kernel": kernel, "message": message, "size": len(file), "checksum": checksum([file])}
    return caller.post("uploads", json=new)


def send(caller, upload, file, start, stop):
    headers = {"Upload-Offset": str(start)}
    assert caller.patch(f"uploads/{upload}", content=file[start:stop], headers=headers).is_success


def test_a_users_own_file_among_the_uploads_is_left_alone(restart, write):
    photo = write("state/uploads/photo.jpg", "mine")
    restart(SMALL)
    assert photo.read_text() == "mine"


def test_a_buffered_update_outlives_a_pause_and_a_restart(restart):
    service = restart(SMALL, protocol={"kind": "buffered", "size": 2})
    assert report(service, "a", 1, SMALL) == 200
    assert service.caller("boss", "admin").post("pause").is_success
    assert restart(SMALL, protocol={"kind": "buffered", "size": 2}).status()["reported"] == 1


def test_an_update_that_is_damaged_while_it_waits_is_never_committed(restart, caplog, until):
    service = restart(LARGE, rounds={"clients": 2})
    assert report(service, "a", 1, LARGE) == 200
    with max(service.folder.glob("uploads/*"), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\xbf")
    assert report(service, "b", 1, LARGE) == 200
    until(lambda: "was damaged on the server's disk" in caplog.text)
    assert [report(service, name, 1, LARGE) for name in "ab"] == [200, 200]
    assert (service.status()["iteration"], service.model["w"][-1]) == (1, 1)


@pytest.mark.slow
def test_an_unfinished_upload_keeps_its_place_over_a_restart_and_goes_with_its_iteration(restart, until):
    file = save(w(2, LARGE))
    caller = restart(LARGE, rounds={"clients": 1}).caller("a")
    caller.start()
    send(caller, announced(caller, file, iteration=1).json()["id"], file, 0, 1000)
    service = restart(LARGE, rounds={"clients": 1})
    assert service.caller("b").start()["state"] == "wait"
    assert announced(service.caller("a"), file, iteration=1).json()["offset"] == 1000
    service.drop("a")
    assert report(service, "b", 1, LARGE) == 200
    until(lambda: not list(service.folder.glob("uploads/*")))


@pytest.mark.slow
def test_a_workers_moving_upload_holds_the_deadline_back(restart):
    service = restart(LARGE, rounds={"clients": 1, "deadline": 5}, protocol="hybrid")
    assert report(service, "a", 1, LARGE) == 200
    worker, file = service.caller("k", "worker"), save(w(2, LARGE))
    attempt = json.loads(worker.post("pull_weights").headers["Kernelyard-Message"])["attempt"]
    upload = announced(worker, file, "push_weights", attempt=attempt).json()["id"]
    send(worker, upload, file, 0, 1000)
    service.clock.advance(6)
    send(worker, upload, file, 1000, None)
    assert worker.post(f"push_weights?upload={upload}", json={"attempt": attempt}).status_code == 200


@pytest.mark.slow
def test_an_update_whose_token_is_revoked_on_its_way_does_not_count(restart, until):
    service = restart(LARGE)
    caller, file = service.caller("a"), save(w(1, LARGE))
    caller.start()
    with caller.begin(len(file), file[:1000]) as connection:
        until(lambda: (service.status()["clients"]["a"]["transfer"] or {}).get("bytes"))
        service.tokens.revoke("a")
        until(lambda: service.status()["clients"]["a"]["state"] == "left")
        connection.sendall(file[1000:])
        assert b" 503 " in connection.recv(100)
    assert service.status()["reported"] == 0
