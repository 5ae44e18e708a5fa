import hashlib
import json
from datetime import timedelta

import numpy as np
import pytest
from starlette.testclient import TestClient

import kernelyard as ky


@pytest.fixture
def now():
    return [1e9]


@pytest.fixture
def tokens(build, tmp_path, now):
    return ky.Tokens(build(job={"state_dir": tmp_path}).state_store(), lambda: now[0])


@pytest.mark.parametrize("span", ["2d", "48h", 172800, timedelta(days=2)])
def test_a_token_is_valid_until_it_expires(tokens, now, span):
    token = tokens.issue("a", expires=span)
    now[0] += 172799
    assert tokens.verify(token) == ky.Identity("a")
    now[0] += 1
    assert tokens.verify(token) is None
    assert tokens.holders() == []
    assert tokens.revoke("a") == 1


@pytest.mark.parametrize("span", ["soon", "", 0, -1, True, float("nan"), "99999999d"])
def test_a_bad_lifetime_issues_nothing(tokens, span):
    with pytest.raises(ky.KernelyardError, match="expires"):
        tokens.issue("a", expires=span)
    assert tokens.grants() == []


def test_a_token_stored_by_the_last_release_stays_valid(tokens, write, now):
    write(f"tokens/{hashlib.sha256(b'ky_old').hexdigest()}.json", '{"client": "a", "role": "admin"}')
    now[0] *= 2
    assert tokens.verify("ky_old") == ky.Identity("a", "admin")
    assert tokens.current() == {ky.Identity("a", "admin")}


def test_the_current_holders_are_one_object_until_they_change(tokens, now, monkeypatch):
    other_process = ky.Tokens(tokens.store, lambda: now[0])
    other_process.issue("a", expires=10)
    other_process.issue("b", expires=20)
    both = tokens.current()
    other_process.issue("a")
    assert tokens.current() is both
    now[0] += 10
    assert tokens.current() is both
    with monkeypatch.context() as patch:
        patch.setattr(tokens.store, "names", lambda group: pytest.fail("it listed the tokens"))
        assert tokens.current() is both
    now[0] += 10
    assert tokens.current() == {ky.Identity("a")}
    other_process.revoke("a")
    assert tokens.current() == set()


def test_an_expired_token_is_refused_with_the_time(build, tmp_path):
    container = build(job={"state_dir": tmp_path})
    token = ky.Tokens(container.state_store(), lambda: 0).issue("a", expires="1d")
    with container.service({"w": np.zeros(1)}) as service:
        reply = TestClient(service).get("/v1/status", headers={"Authorization": f"Bearer {token}"})
    assert reply.status_code == 401
    assert "the token of 'a' expired at 1970-01-02 00:00:00 UTC" in reply.json()["message"]


def test_jobs_that_share_an_enrolment_share_its_tokens_and_its_log(build, tmp_path):
    server = {"enrolment": tmp_path / "shared"}
    one = build(job={"state_dir": tmp_path / "one"}, server=server).tokens()
    two = build(state="memory", server=server).tokens()
    token = one.issue("a", "worker")
    assert two.verify(token) == ky.Identity("a", "worker")
    two.revoke("a")
    assert one.verify(token) is None
    assert [(line["action"], line["client"]) for line in one.log()] == [("enrol", "a"), ("revoke", "a")]
    assert two.log() == one.log()
    assert token not in json.dumps(one.log())
    assert not (tmp_path / "one").exists()
