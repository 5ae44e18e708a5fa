"""The protocol over real sockets, as a client in another language would speak it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load, save

import kernelyard as ky

SIZE = 100_000


def w(value):
    return {"w": np.full(SIZE, value, "float32")}


@pytest.fixture
def service(served):
    return served(w(0), rounds={"clients": 3, "quorum": 2, "deadline": 60}, job={"iterations": 2})


@pytest.fixture
def callers(service):
    callers = [service.caller(name) for name in "abcd"]
    assert [caller.start()["state"] for caller in callers] == ["train"] * 3 + ["wait"]
    return callers


def outcome(response):
    return response.status_code, response.json().get("code")


def test_without_a_token_only_the_health_routes_answer(service):
    paths = [*service.caller("a").get("openapi.json").json()["paths"], "/", "/v1/absent"]
    with httpx.Client(base_url=service.url) as anyone:
        for headers in {}, {"Authorization": "Bearer ky_guess"}, {"Authorization": "Bearer ../lock"}:
            answered = {
                path
                for path in paths
                for method in ("GET", "POST")
                if anyone.request(method, path, headers=headers).status_code != 401
            }
            assert answered == {"/v1/health", "/v1/ready"}


def test_a_token_is_tied_to_an_id_and_a_role_until_it_is_revoked(service):
    client, admin = service.caller("../é a"), service.caller("root", "admin")
    assert outcome(client.post("start_job", headers={"Kernelyard-Client": "b"})) == (403, "forbidden")
    assert outcome(client.post("pause")) == outcome(admin.post("start_job")) == (403, "forbidden")
    assert client.get("model").status_code == 200
    stored = b"".join(p.name.encode() + p.read_bytes() for p in service.folder.rglob("*") if p.is_file())
    assert client.token.encode() not in stored
    service.tokens.revoke("../é a")
    assert (client.get("model").status_code, admin.get("model").status_code) == (401, 200)


def test_with_no_auth_anyone_but_a_web_page_is_believed(served):
    url = served(w(0), server={"auth": "none"}).url
    assert httpx.post(f"{url}/v1/pause", headers={"Origin": "https://example.test"}).status_code == 401
    assert httpx.post(f"{url}/v1/pause").json()["state"] == "paused"


def test_a_quorum_commits_at_the_deadline_and_the_late_update_is_refused(service, callers, until):
    a, b, c, _ = callers
    assert (a.upload(w(1), weight=3).status_code, b.upload(w(5)).status_code) == (200, 200)
    service.clock.advance(60)
    until(lambda: service.status()["iteration"] == 1)
    late = c.upload(w(9))
    assert (outcome(late), "Retry-After" in late.headers) == ((409, "late"), True)
    model = c.get("model")
    assert (load(model.content)["w"][0], model.headers["Kernelyard-Message"]) == (2, '{"iteration": 1}')


def test_each_bad_upload_gets_its_own_status_and_changes_nothing(service, callers):
    a, b, c, d = callers
    whole = save(w(1))
    a.begin(len(whole), whole[:200_000]).close()
    assert [
        outcome(response)
        for response in [
            a.upload(b"rubbish"),
            a.upload(whole[:-4]),
            a.upload(whole, weight=-1),
            a.upload(whole, weight=float("nan")),
            a.upload(whole, wieght=1),
            a.upload(whole * 2),
            a.upload(iter([whole] * 2)),
            a.upload(w(np.inf)),
            a.upload({"w": np.zeros(3, "float32")}),
            a.upload(whole, weight=1e10),
            a.upload(whole, iteration=2),
            d.upload(whole),
            a.get("update_model"),
            a.upload(iter([whole[:9], whole[9:]])),
            a.upload(whole),
        ]
    ] == [
        *[(400, "malformed")] * 5,
        *[(413, "too_large")] * 2,
        *[(422, "bad_update")] * 3,
        (409, "late"),
        (409, "unselected"),
        (405, "wrong_method"),
        (200, None),
        (409, "repeated"),
    ]
    b.upload(w(2))
    c.upload(w(6))
    assert (service.model["w"] == 3).all()


def test_what_is_bound_to_fail_is_refused_before_its_body_comes(callers):
    with callers[0].begin(10**12) as oversized, callers[3].begin(4 * SIZE) as unselected:
        assert (oversized.recv(12), unselected.recv(12)) == (b"HTTP/1.1 413", b"HTTP/1.1 409")


def test_a_stalled_upload_is_refused(served):
    caller = served(w(0), server={"stall": "200ms"}).caller("a")
    caller.start()
    with caller.begin(4 * SIZE, b"12") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_slow_uploads_cannot_starve_the_others(service, callers):
    a, b, c, _ = callers
    slow = [caller.begin(4 * SIZE, b"12") for caller in (a, a, a, a, b, b)]
    assert b.upload(w(1)).status_code == c.upload(w(3)).status_code == 200
    assert outcome(a.upload(w(2))) == (429, "busy")
    for connection in slow:
        connection.close()
    while a.upload(w(2)).status_code == 429:
        pass
    assert (service.model["w"] == 2).all()


def test_a_long_poll_is_answered_when_there_is_news(service, callers):
    with ThreadPoolExecutor() as pool:
        for iteration in 1, 2:
            chosen = [caller for caller in callers if caller.start()["state"] == "train"]
            chosen[0].upload(w(1), iteration)
            poll = pool.submit(chosen[0].start, wait=30)
            time.sleep(0.2)
            assert not poll.done()
            for caller in chosen[1:]:
                caller.upload(w(1), iteration)
        assert poll.result(timeout=10)["state"] == "finished"
    assert outcome(callers[0].upload(w(1), 3)) == (410, "finished")


def test_requests_that_follow_share_one_exchange_and_keep_their_roles(served):
    caller = served(w(0), rounds={"clients": 1}, protocol="hybrid").caller("a")
    reply = caller.post("start_job?then=get_model")
    assert (json.loads(reply.headers["Kernelyard-Earlier"])[0]["state"], load(reply.content)["w"][0]) == (
        "train",
        0,
    )
    assert [
        caller.post(f"start_job?then={name}").status_code for name in ("pull_weights", "update_model")
    ] == [403, 400]


def test_a_paused_job_commits_only_when_it_is_resumed(service, callers):
    admin = service.caller("root", "admin")
    assert admin.post("pause").json()["reason"] == "paused by root"
    for caller in callers[:3]:
        caller.upload(w(1))
    service.clock.advance(600)
    assert (callers[0].start()["state"], callers[0].get("status").json()["iteration"]) == ("wait", 0)
    assert admin.post("resume").json()["iteration"] == 1


def test_too_many_failures_pause_it_with_the_reason(served, until):
    service = served(w(0), rounds={"clients": 1, "max_failures": 1})
    caller = service.caller("a")
    caller.start()
    caller.upload(w(1), weight=0)
    assert "weight" in until(lambda: service.status()["reason"])


def test_costs_show_in_each_reply_by_client_and_in_prometheus(service, callers):
    timing = callers[0].upload(w(1)).headers["Server-Timing"]
    assert [part.partition("=")[0] for part in timing.split(", ")] == [
        "wall;dur",
        "cpu;dur",
        "bytes;desc",
        "total;dur",
    ]
    admin = service.caller("root", "admin")
    assert admin.get("costs").json()["clients"]["a"]["bytes"] > 4 * SIZE
    for number in range(20):
        admin.get(f"absent-{number}")
    samples = [
        s for family in text_string_to_metric_families(admin.get("metrics").text) for s in family.samples
    ]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["kernelyard_requests_total", "other", "404"] == 20
    assert (values["kernelyard_reported",], values["kernelyard_requests_total", "/v1/start_job", "200"]) == (
        1,
        4,
    )


class Echoed(ky.Reply):
    text: str


class Echo(ky.RoundKernel):
    """Says it again."""

    class request(ky.Request):
        reply = Echoed
        text: str

    def handle(self, job, client, request):
        return Echoed(text=f"{client}: {request.text}")


def register(container):
    container.round_kernels.register("echo", Echo)


def test_a_plugins_kernel_gets_a_route_and_a_description(served):
    caller = served(w(0), plugins=[__name__], rounds={"extra": ["echo"]}, protocol="hybrid").caller("a")
    assert caller.post("echo", json={"text": "hi"}).json() == {"text": "a: hi"}
    assert caller.post("pull_weights").status_code == 403
    validate(description := caller.get("openapi.json").json())
    assert description["paths"]["/v1/echo"]["post"]["summary"] == "Says it again."


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from([1, 0, "F32"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
FIELDS = st.sampled_from(["iteration", "weight", "metrics", "tensors", "dtype", "shape", "data_offsets"])
CHANGES = st.dictionaries(FIELDS, VALUES, max_size=2)


@st.composite
def uploads(draw):
    header = json.dumps(
        {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | draw(CHANGES)}
    ).encode()
    return len(header).to_bytes(8, "little") + header + draw(st.binary(min_size=7, max_size=9))


PARTS = {
    "message": CHANGES.map(lambda more: {"iteration": 1} | more) | VALUES,
    "body": st.binary(max_size=30) | uploads(),
    "query": st.sampled_from(
        [
            "wait=0",
            "wait=nan",
            "wait=-1",
            "wait=%ff",
            "wait=%D9%A1",
            "&&=",
            "then=get_model",
            "then=push_metrics",
            "then=x",
        ]
    ),
    "client": st.sampled_from([b"%ff", b"\xff", b"%00"]),
}


@pytest.mark.slow
def test_no_request_gets_a_500(served):
    service = served({"w": np.zeros(2, "float32")}, protocol="hybrid", rounds={"clients": 2})
    caller, seen = service.caller("a", "worker"), set()

    @settings(max_examples=700)
    @given(
        st.sampled_from([*["update_model"] * 4, "start_job", "get_model", "push_metrics", "push_weights"]),
        st.fixed_dictionaries({}, optional=PARTS).filter(lambda changed: len(changed) < 3),
    )
    def send(route, changed):
        """A sound request with one or two parts changed."""
        message = json.dumps(
            changed.get("message", {} if route in ("start_job", "get_model") else {"iteration": 1})
        )
        sound = save({"w": np.ones(2, "float32")}) if route in ("update_model", "push_weights") else message
        headers = {"Kernelyard-Message": message, "Kernelyard-Client": changed.get("client", "a")}
        url = f"{route}?{changed.get('query', '')}"
        seen.add(status := caller.post(url, content=changed.get("body", sound), headers=headers).status_code)
        assert status < 500

    send()
    assert {200, 400, 403, 409} <= seen
