import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trustme
from cryptography import x509

import kernelyard as ky

pytestmark = pytest.mark.parametrize(
    "version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=lambda version: version.name
)

CA = "sites/a/ca.pem"
OF_A = {"ca": CA, "cert": "sites/a/client.pem", "key": "sites/a/client.key"}


def step(model, plan):
    return ky.Update({"w": model["w"] + 1}, 1)


@pytest.fixture
def url(cli, port):
    cli("enrol", "job.yaml", "a", "b")
    return f"https://127.0.0.1:{port}"


@contextmanager
def front(port, version, verify_mode):
    """A TLS server that hangs up after each handshake, as a proxy does while its service restarts."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=CA)
    context.load_cert_chain("federation/authority/server.pem")
    context.maximum_version = version
    context.verify_mode = verify_mode or ssl.CERT_NONE
    stop = threading.Event()

    def answer():
        while not stop.is_set():
            with suppress(OSError), listener.accept()[0] as connection:
                if verify_mode is not None:
                    context.wrap_socket(connection, server_side=True).close()

    with socket.create_server(("127.0.0.1", port)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(0.02)
        pool.submit(answer)
        try:
            yield
        finally:
            stop.set()


def test_one_clients_certificate_is_refused_with_anothers_token(url, serving, version):
    with serving(max_tls=version) as service:
        for token in Path("sites/b/token").read_text(), service.tokens.issue("c"):
            with pytest.raises(ky.Refusal, match="certificate was not issued to the holder of this token"):
                ky.Client(url, token=token, **OF_A).run(step)
        assert service.status()["iteration"] == 0
        renewed = service.tokens.issue("a")
        assert ky.Client(url, token=renewed, **OF_A).run(step)["w"][0] == 1


def test_a_certificate_from_before_a_revocation_is_refused_with_the_new_token(url, cli, serving, version):
    cli("token", "revoke", "job.yaml", "--client-id", "a")
    cli("enrol", "job.yaml", "a", "-o", "again")
    with serving(max_tls=version), pytest.raises(ky.Refusal, match="certificate was not issued"):
        ky.Client(url, token=Path("again/a/token").read_text(), **OF_A).run(step)


def test_a_missing_certificate_is_named_at_once(url, serving, version):
    with serving(max_tls=version):
        start = time.monotonic()
        with pytest.raises(ky.KernelyardError, match=r"^TLS with .* needs a client certificate"):
            ky.Client(url, ca=CA, patience=30).run(step)
        assert time.monotonic() - start < 10


def test_a_missing_certificate_is_named_when_the_server_sends_an_alert(url, port, version):
    refused = pytest.raises(ky.KernelyardError, match=r"^TLS with .* needs a client certificate")
    with front(port, version, ssl.CERT_REQUIRED), refused:
        ky.Client(url, ca=CA, patience=30).run(step)


def test_another_authoritys_certificate_is_named_at_once(url, serving, version):
    trustme.CA().issue_cert("a").private_key_and_cert_chain_pem.write_to_path("foreign.pem")
    refused = pytest.raises(ky.KernelyardError, match=r"^TLS with .* refuses the client certificate foreign")
    with serving(max_tls=version), refused:
        ky.Client(url, ca=CA, cert="foreign.pem", patience=30).run(step)


@pytest.mark.parametrize(
    ("verify_mode", "files"),
    [
        (None, {"ca": CA}),
        (ssl.CERT_NONE, {"ca": CA}),
        (ssl.CERT_OPTIONAL, {"ca": CA}),
        (ssl.CERT_REQUIRED, OF_A),
    ],
    ids=["before the handshake", "asks for none", "accepts none", "accepts this one"],
)
def test_a_server_that_only_hangs_up_is_waited_for(url, port, version, verify_mode, files):
    with front(port, version, verify_mode), pytest.raises(ky.KernelyardError, match=r"^gave up"):
        ky.Client(url, patience=0.3, **files).run(step)


def test_a_client_carries_on_across_a_restart(url, serving, version, until):
    with ThreadPoolExecutor() as pool:
        with serving("rounds.clients=2", max_tls=version) as service:
            final = pool.submit(ky.Client.from_file("sites/a").run, step)
            until(lambda: service.ledger.by_client() or final.done())
        with serving(max_tls=version):
            assert final.result(60)["w"][0] == 1


def test_an_authenticator_sees_the_tls_extension(cli, serving, version):
    seen = []

    def authenticate(request):
        seen.append(request.scope["extensions"]["tls"])
        return "a, b"

    cli("enrol", "job.yaml", "a, b")
    with serving(max_tls=version, authenticator=authenticate):
        ky.Client.from_file("sites/a%2C%20b").run(step)
    pem = Path("sites/a%2C%20b/client.pem").read_text()
    assert list(seen[0]["client_cert_chain"]) == [pem]
    assert (
        seen[0]["client_cert_name"] == x509.load_pem_x509_certificate(pem.encode()).subject.rfc4514_string()
    )
    assert seen[0]["tls_version"] == version
