import json
import ssl
import threading
import time

import numpy as np
import pytest
import trustme
from click.testing import CliRunner
from starlette.responses import JSONResponse

import kernelyard as ky
from kernelyard.app.cli import main, status as status_view

STEERING = "\x1b]0;title\x07\x9b2J\r\u202e[red]"


def kernelyard(*arguments, status=0, **env):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def words(result):
    return " ".join(result.output.split())


def job_at(iteration, state="running", **fields):
    return {"job": "j", "state": state, "iteration": iteration, "iterations": 2} | fields


def client(state="training", **fields):
    return {"state": state, "last_seen": time.time(), "last_error": None, "transfer": None} | fields


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(status_view, "WATCH_SECONDS", 0.001)


@pytest.fixture
def scripted(listen):
    """`scripted(*answers)` is the URL of a server that gives them in order, and repeats the last."""

    def scripted(*answers, **options):
        answers = list(answers)

        async def app(scope, receive, send):
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            await (JSONResponse(answer) if isinstance(answer, dict) else answer)(scope, receive, send)

        return listen(app, lifespan="off", **options)

    return scripted


@pytest.fixture
def service(served):
    service = served({"w": np.zeros(2)}, job={"iterations": 5}, rounds={"clients": 2})
    service.admin = service.url, "--token", service.tokens.issue("boss", "admin")
    return service


@pytest.fixture
def stuck(service, until):
    """The service, once `quick` has reported and `slow` is still training. `finals` gains their models."""
    may_finish = threading.Event()
    service.finals = {}

    def take_part(name, token):
        def train(model, plan):
            if name == "slow":
                may_finish.wait(60)
            return ky.Update({"w": model["w"] + 1})

        service.finals[name] = ky.Client(service.url, token=token, patience=1).run(train)

    threads = [
        threading.Thread(target=take_part, args=[name, service.tokens.issue(name, "client")], daemon=True)
        for name in ("quick", "slow")
    ]
    for thread in threads:
        thread.start()
    until(lambda: service.status()["reported"] == 1 and service.status()["waiting_for"] == ["slow"])
    service.may_finish = may_finish
    yield service
    kernelyard("stop", *service.admin)
    may_finish.set()
    for thread in threads:
        thread.join(30)


def test_status_names_the_awaited_client_for_an_admin_only(stuck):
    shown = words(kernelyard("status", *stuck.admin))
    assert "running at iteration 0 of 5 reported 1 of 2 selected" in shown
    assert "awaited slow" in shown
    assert "quick reported" in shown
    assert json.loads(kernelyard("status", *stuck.admin, "--json").stdout)["waiting_for"] == ["slow"]
    own = words(kernelyard("status", stuck.url, KERNELYARD_TOKEN=stuck.tokens.issue("quick", "client")))
    assert "quick reported" in own
    assert "slow" not in own


def test_drop_has_the_iteration_go_on_without_a_client(stuck):
    assert "nobody" in kernelyard("drop", *stuck.admin, "nobody", status=2).stderr
    assert "Dropped slow." in kernelyard("drop", *stuck.admin, "slow").stdout
    assert (stuck.status()["iteration"], stuck.status()["clients"]["slow"]["last_error"]) == (
        1,
        "an admin dropped it",
    )


def test_stop_gives_the_clients_the_last_commit(stuck, until):
    assert "finished" in kernelyard("stop", *stuck.admin).stdout
    stuck.may_finish.set()
    until(lambda: len(stuck.finals) == 2)
    assert [model["w"].tolist() for model in stuck.finals.values()] == [[0, 0], [0, 0]]


def test_only_an_admin_pauses_and_resumes(service):
    kernelyard("pause", service.url, "--token", service.tokens.issue("a", "client"), status=2)
    assert "--token or KERNELYARD_TOKEN" in kernelyard("pause", service.url, status=2).stderr
    assert service.status()["state"] == "running"
    assert "paused by boss" in kernelyard("pause", *service.admin).stdout
    assert service.status()["state"] == "paused"
    assert json.loads(kernelyard("resume", *service.admin, "--json").stdout)["state"] == "running"


def test_a_sites_file_is_a_target_and_only_a_flag_goes_over_its_token(service, write):
    token = service.tokens.issue("a", "client")
    site = write("site.yaml", f"{{url: '{service.url}', client_id: a, token: '{token}'}}")
    assert "running" in kernelyard("status", site, KERNELYARD_TOKEN="another job's").stdout
    assert "paused by boss" in kernelyard("pause", site, *service.admin[1:]).stdout


def test_it_takes_an_authority_and_a_certificate(scripted, write):
    authority = trustme.CA()
    ca = write("ca.pem", authority.cert_pem.bytes())
    server = write("server.pem", authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes())
    own = authority.issue_cert("boss")
    cert = write("cert.pem", own.cert_chain_pems[0].bytes())
    key = write("key.pem", own.private_key_pem.bytes())
    url = scripted(job_at(1), ssl_certfile=server, ssl_ca_certs=str(ca), ssl_cert_reqs=ssl.CERT_REQUIRED)
    url = url.replace("http", "https")
    assert "TLS" in kernelyard("status", url, status=2).stderr
    assert "running" in kernelyard("status", url, "--ca", ca, "--cert", cert, "--key", key).stdout


@pytest.mark.parametrize("command", ["status", "status --watch", "pause", "resume", "stop"])
def test_an_absent_server_is_an_error_at_once(command, port):
    result = kernelyard(*command.split(), f"http://127.0.0.1:{port}", status=2)
    assert result.stderr.startswith(f"error: http://127.0.0.1:{port} did not answer")


def test_a_target_that_is_no_job_is_named(scripted):
    assert "neither a file nor a URL" in kernelyard("status", "site.yml", status=2).stderr
    failure = json.loads(kernelyard("status", scripted({"ok": True}), "--json", status=2).stdout)
    assert "can't be read" in failure["error"]


def test_a_watch_prints_each_change_rides_out_a_restart_and_ends_with_the_job(scripted):
    away = JSONResponse({}, 503)
    beats = [job_at(0, clients={"a": client(last_seen=seconds)}) for seconds in (1, 2)]
    url = scripted(*beats, away, away, job_at(1), job_at(2, "finished"))
    result = kernelyard("status", url, "--watch", "--json")
    assert [json.loads(line)["iteration"] for line in result.stdout.splitlines()] == [0, 1, 2]
    assert result.stderr.count("Trying again") == 1


def test_a_watch_gives_up_after_its_patience(scripted, write):
    site = write("site.yaml", f"{{url: '{scripted(job_at(0), JSONResponse({}, 503))}', patience: 0.05}}")
    assert "error:" in kernelyard("status", site, "--watch", status=2).stderr


def test_a_watch_redraws_a_terminal(scripted):
    url = scripted(job_at(1), job_at(2, "finished"))
    shown = kernelyard("status", url, "--watch", TTY_COMPATIBLE="1", TERM="xterm").stdout
    assert "\x1b[2K" in shown[shown.index("iteration 1") : shown.index("iteration 2")]


@pytest.mark.parametrize("flags", ["", "--watch", "--json"])
def test_clients_text_cannot_steer_the_terminal(scripted, flags):
    hostile = job_at(
        2,
        "finished",
        reason=STEERING,
        waiting=STEERING,
        waiting_for=[STEERING],
        metrics={STEERING: [1, 2]},
        evaluation={"iteration": 1, "clients": 1, "metrics": {STEERING: 1}},
        held_out={"iteration": 1, "clients": 0, "metrics": {STEERING: 1}},
        best={"iteration": 1, "metric": STEERING, "value": 1},
        clients={STEERING: client(last_error=STEERING)},
    )
    shown = kernelyard("status", scripted(hostile), *flags.split()).stdout_bytes.decode()
    assert shown.replace("\n", "").isprintable()
    assert shown.count("[red]") == 9


def test_a_refusal_cannot_steer_the_terminal(scripted):
    url = scripted(JSONResponse({"code": "unknown", "message": STEERING, "retry_after": None}, 404))
    assert kernelyard("drop", url, "a", status=2).stderr.strip().isprintable()


def test_of_many_clients_it_lists_those_that_matter(scripted):
    clients = {f"site-{n}": client("reported") for n in range(1000)}
    upload = {"direction": "upload", "bytes": 2000, "total": 8000}
    clients["site-700"] = client("uploading", transfer=upload)
    clients["site-800"] = client("left", last_error="train raised OSError")
    shown = words(kernelyard("status", scripted(job_at(0, clients=clients, waiting_for=["site-700"]))))
    assert "1 uploading, 998 reported, 1 left" in shown
    assert "2 kB of 8 kB site-800 left" in shown
    assert shown.endswith("train raised OSError And 960 more, which --json lists.")
