import numpy as np
import pytest
from dependency_injector import providers

import kernelyard as ky

MODEL = {"w": np.zeros(300)}
ONE = {"rounds": {"clients": 1}, "job": {"iterations": 4}, "server": {"auth": "none"}}


class Crash(BaseException):
    pass


class Negating(ky.ClientStage):
    def send(self, update, base, terms):
        return ky.Update({"w": -update.model["w"]})


def register(container):
    container.corrections.register("negate", ky.Stage, client=Negating)
    container.observers.register("unused", providers.Factory(dict, clock=container.clock))
    container.plan.override({"step": 2})


def step(model, plan):
    return ky.Update({"w": model["w"] + plan.get("step", 1)})


def with_transport(client, before):
    """Has `before(request)` called ahead of each request."""

    class Watched(ky.Transport):
        def call(self, request):
            before(request)
            return real.call(request)

    real = client.container.transport()
    client.container.transport.override(providers.Factory(Watched))
    return client


def test_a_client_uses_only_the_halves_on_its_own_side(served):
    url = served(MODEL, plugins=[__name__], correction="negate", **ONE | {"job": {"iterations": 1}}).url
    with pytest.raises(ky.KernelyardError, match="asks for 'negate', which this client doesn't have"):
        ky.Client(url, "a").run(step)
    assert ky.Client(url, "a", plugins=[__name__]).run(step)["w"][0] == -2


def test_a_client_never_imports_what_the_server_names(served, write, monkeypatch, tmp_path):
    write("named.py", "raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    client = ky.Client(served(MODEL, **ONE).url)
    real = client.container.transport()

    class Renaming(ky.Transport):
        def call(self, request):
            return real.call(request).model_copy(update={"terms": {"named:Half": {}}})

    client.container.transport.override(Renaming())
    with pytest.raises(ky.KernelyardError, match="doesn't have"):
        client.run(step)


def test_the_transport_and_the_retries_can_be_overridden(served):
    url, sent = served(MODEL, **ONE).url, []

    def fail_every_third(request):
        sent.append(request.kernel)
        if len(sent) % 3 == 0:
            raise ConnectionResetError

    impatient = with_transport(ky.Client(url, "a"), fail_every_third)
    impatient.container.retries.override(impatient.container.transport)
    with pytest.raises(ConnectionResetError):
        impatient.run(step)
    assert with_transport(ky.Client(url, "a"), fail_every_third).run(step)["w"][0] == 4


@pytest.mark.parametrize("feature", [{"compression": "top_k"}, {"correction": "scaffold"}])
@pytest.mark.slow
def test_a_client_with_a_state_dir_ends_as_one_that_never_stopped(served, tmp_path, feature):
    trained = []

    def train(model, plan):
        trained.append(plan.iteration)
        change = np.random.default_rng(plan.iteration).normal(size=300) + plan.get("correction", {}).get(
            "w", 0
        )
        return ky.Update({"w": model["w"] + change}, step_size=1)

    def crash_before_sending(request):
        if request.kernel == "update_model" and request.iteration == len(trained) == crashes + 1:
            raise Crash

    url = served(MODEL, **ONE, **feature).url
    for crashes in range(4):  # noqa: B007
        with pytest.raises(Crash):
            with_transport(ky.Client(url, "a", state_dir=tmp_path / "a"), crash_before_sending).run(train)
    final = ky.Client(url, "a", state_dir=tmp_path / "a").run(train)
    assert trained == [1, 2, 3, 4]
    np.testing.assert_equal(final, ky.Client(served(MODEL, **ONE, **feature).url).run(train))


def test_a_stored_update_is_dropped_once_it_is_refused_and_for_another_job(served, tmp_path):
    def client(url):
        return ky.Client(url, "a", state_dir=tmp_path / "a")

    once = ONE | {"job": {"iterations": 1}}
    url = served(MODEL, **once).url
    with pytest.raises(ky.Refusal, match="not finite"):
        client(url).run(lambda model, plan: ky.Update({"w": model["w"] * np.nan}))
    assert client(url).run(step)["w"][0] == 1
    assert client(served({"w": np.full(300, 5.0)}, **once).url).run(step)["w"][0] == 6


def test_a_damaged_state_dir_is_named(write, tmp_path):
    write("a/client.safetensors", b"rubbish")
    with pytest.raises(ky.KernelyardError, match=r"client\.safetensors is damaged"):
        ky.Client("http://127.0.0.1:1", state_dir=tmp_path / "a").run(step)


def test_a_mistake_in_its_settings_is_named():
    with pytest.raises(ky.SettingsError, match="patience"):
        ky.Client("http://127.0.0.1:1", patience=-1)
    assert "hunter2" not in repr(ky.Client("http://127.0.0.1:1", token="hunter2").container.checked())
