"""Two sites fine-tune a model from Hugging Face through a poor link, while the server is killed."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import links
import pytest

import kernelyard as ky

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RATE = 100e6 / 8
PAIRS = {
    "north": [("The pump is leaking.", "Water escapes from the pump."), ("It snowed.", "Snow has fallen.")],
    "south": [("Her fever has gone.", "She is no longer hot."), ("Take one a day.", "The dose is daily.")],
}
"""Each site's sentences, in pairs that mean the same."""


@pytest.fixture(scope="module")
def checkpoint():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
    return Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files))


def loaded(folder):
    from transformers import AutoModel

    module, report = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return module


class Site:
    """It trains with no dropout, since the sites are threads and would share a random generator."""

    def __init__(self, name, checkpoint):
        from transformers import AutoTokenizer

        self.name = name
        self.trained = []
        self.after_training = lambda iteration: None
        sentences = [sentence for pair in PAIRS[name] for sentence in pair]
        self._batch = AutoTokenizer.from_pretrained(checkpoint)(sentences, padding=True, return_tensors="pt")
        self._adapter = ky.TorchModel(loaded(checkpoint))

    def run(self, url, folder):
        self.trained.clear()
        client = ky.Client(url, self.name, state_dir=folder / self.name, patience=300)
        client.run(self._adapter.trainer(self._fit))

    def _fit(self, module, plan):
        import torch

        optimizer = torch.optim.AdamW(module.eval().parameters(), lr=2e-5, weight_decay=0)
        for _ in range(2):
            embeddings = module(**self._batch).last_hidden_state[:, 0]
            similarities = embeddings[::2] @ embeddings[1::2].T
            torch.nn.functional.cross_entropy(similarities / 50, torch.arange(2)).backward()
            optimizer.step()
            optimizer.zero_grad()
        self.trained.append(plan.iteration)
        self.after_training(plan.iteration)
        return int(self._batch["attention_mask"].sum())


class Job:
    def __init__(self, folder, checkpoint, port, spawn):
        folder.mkdir()
        self.folder = folder
        self.url = f"http://127.0.0.1:{port}"
        self.file = folder / "job.yaml"
        job = {"model": str(checkpoint), "state_dir": "state", "iterations": 2}
        rounds = {"clients": 2, "silence": 600}
        self.file.write_text(
            json.dumps({"job": job, "rounds": rounds, "server": {"port": port, "auth": "none"}})
        )
        self._spawn = spawn
        self.start()

    def start(self):
        self._server = self._spawn("kernelyard", "serve", self.file)

    def kill(self):
        self._server.kill()
        self._server.wait()

    def reported(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/v1/status").json().get("reported")

    def staged(self):
        """Returns the bytes that have come of each unfinished upload, and its whole size."""
        notes = (self.folder / "state" / "uploads").glob("*.json")
        with suppress(OSError, ValueError):  # the server is making or removing one
            return [
                (note.with_suffix("").stat().st_size, json.loads(note.read_text())["size"]) for note in notes
            ]
        return []


def test_a_cut_link_and_a_killed_server_leave_the_export_as_it_would_be(
    checkpoint, tmp_path, port, spawn, shell, until
):
    import torch

    north, south = sites = [Site(name, checkpoint) for name in PAIRS]
    with ThreadPoolExecutor(2) as pool:
        unbroken = Job(tmp_path / "unbroken", checkpoint, port, spawn)
        list(pool.map(lambda site: site.run(unbroken.url, unbroken.folder), sites))
        unbroken.kill()

    broken = Job(tmp_path / "broken", checkpoint, port, spawn)
    poor = {"rate": RATE, "latency": 0.01, "cut_every": 20_000_000}
    with (
        ThreadPoolExecutor(2) as pool,
        links.relay(broken.url, **poor) as north_link,
        links.relay(broken.url, **poor) as south_link,
    ):
        is_crawling = threading.Event()

        def crawl(iteration):
            """South's last upload starts after north's is accepted, and is too slow to end by itself."""
            if iteration == 2:
                until(lambda: broken.reported() == 1, 300)
                south_link.rate = RATE / 50
                is_crawling.set()

        south.after_training = crawl
        runs = [
            pool.submit(north.run, north_link.url, broken.folder),
            pool.submit(south.run, south_link.url, broken.folder),
        ]
        until(lambda: is_crawling.is_set() or any(run.done() for run in runs), 400)
        assert is_crawling.is_set(), [run.result() for run in runs if run.done()]
        until(lambda: any(held > 500_000 for held, _ in broken.staged()), 200)
        broken.kill()
        [(held, size)] = broken.staged()
        assert held < size
        north_before = north_link.up
        south_link.rate = RATE
        broken.start()
        for run in runs:
            run.result()

    whole = (checkpoint / "model.safetensors").stat().st_size
    assert north.trained == south.trained == [1, 2]
    assert north_link.up - north_before < 1_000_000
    for link in north_link, south_link:
        assert link.cuts >= 5
        assert link.up < whole  # its two uploads were differences

    exports = []
    for job in unbroken, broken:
        shell("kernelyard", "export", job.file, job.folder / "export")
        exports.append(loaded(job.folder / "export").state_dict())
    torch.testing.assert_close(*exports, rtol=0, atol=0)
    name = "encoder.layer.0.output.dense.weight"
    assert not torch.equal(exports[1][name], loaded(checkpoint).state_dict()[name])
