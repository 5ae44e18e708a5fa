"""The live page in Chromium, which is driven over its DevTools pipe."""

import json
import os
import select
import shutil
import subprocess
import threading

import numpy as np
import pytest

import kernelyard as ky

pytest.importorskip("matplotlib")

HOSTILE = '<img src="/x.png"><script>alert(1)</script>'
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
]


class Browser:
    """One tab. It notes each request, and lets through only those to the origin that it has opened."""

    def __init__(self, process):
        self._process = process
        self._unread = b""
        self._last_id = 0
        self._session = {}
        self._origin = None
        self._passwords = []
        self.requests = []
        self.challenges = []
        self.statuses = []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        self._call("Network.enable")
        self._call("Fetch.enable", handleAuthRequests=True)

    def open(self, origin, path, passwords):
        """Opens a page. Each sign-in prompt gets the next password, and is cancelled if there is none."""
        self._origin = origin
        self._passwords = list(passwords)
        self._call("Page.navigate", url=origin + path)

    def evaluate(self, expression):
        """Returns None in the middle of a reload."""
        result = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        return result.get("result", {}).get("value")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r})?.textContent") or ""

    def close(self):
        self._session = {}
        self._send("Browser.close")

    def _send(self, method, **params):
        self._last_id += 1
        message = {"id": self._last_id, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        return self._last_id

    def _call(self, method, **params):
        sent = self._send(method, **params)
        while (message := self._receive()).get("id") != sent:
            self._hear(message.get("method"), message.get("params"))
        return message.get("result", {})

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 90)[0], "Chromium is silent"
            piece = self._process.stdout.read(1 << 16)
            assert piece, "Chromium has exited"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _hear(self, event, about):
        if event == "Network.requestWillBeSent":  # also for one that the page's policy then blocks
            self.requests.append(about["request"]["url"])
        elif event == "Network.responseReceived":
            self.statuses.append(about["response"]["status"])
        elif event == "Fetch.requestPaused" and about["request"]["url"].startswith(f"{self._origin}/"):
            self._send("Fetch.continueRequest", requestId=about["requestId"])
        elif event == "Fetch.requestPaused":
            self._send("Fetch.failRequest", requestId=about["requestId"], errorReason="Aborted")
        elif event == "Fetch.authRequired":
            self.challenges.append(about["authChallenge"]["scheme"])
            answer = {"response": "CancelAuth"}
            if self._passwords:
                answer = {
                    "response": "ProvideCredentials",
                    "username": "me",
                    "password": self._passwords.pop(0),
                }
            self._send("Fetch.continueWithAuth", requestId=about["requestId"], authChallengeResponse=answer)


@pytest.fixture
def browser(tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    flags = [*FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", chromium, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            browser = Browser(process)
            yield browser
            browser.close()
            process.wait(30)
        finally:
            process.kill()


@pytest.mark.slow
def test_an_admin_signs_in_and_watches_the_page_follow_the_job(browser, served, until):
    service = served({"w": np.zeros(2)}, job={"iterations": 1}, rounds={"clients": 1})
    may_finish = threading.Event()

    def train(model, plan):
        may_finish.wait(120)
        return ky.Update(model, 1, {"<b>loss</b>": 0.5})

    site = ky.Client(service.url, token=service.tokens.issue(HOSTILE, "client"), patience=1)
    threading.Thread(target=site.run, args=[train], daemon=True).start()

    browser.open(service.url, "/v1/page", passwords=[])
    until(lambda: browser.statuses)
    assert (browser.challenges, browser.statuses[0]) == (["basic"], 401)

    browser.requests.clear()
    browser.open(service.url, "/v1/page", passwords=["wrong", service.tokens.issue("boss", "admin")])
    until(lambda: HOSTILE in browser.text("#waiting"))
    until(lambda: HOSTILE in browser.text("#clients"))
    until(lambda: browser.evaluate("document.querySelector('.track i')?.offsetWidth > 0"))

    may_finish.set()
    until(lambda: browser.text("header .state") == "finished")
    until(lambda: "<b>loss</b> (training)" in browser.text("#metrics svg"))
    until(
        lambda: browser.evaluate(
            "!!document.querySelector('#missed') && !document.querySelector('img, script')"
        )
    )
    assert len(browser.challenges) == 3  # reloads ask for nothing
    fetched = {url for url in browser.requests if not url.startswith("data:")}
    assert fetched - {f"{service.url}/favicon.ico"} == {f"{service.url}/v1/page"}
