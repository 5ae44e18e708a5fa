"""The language model of docs/examples/diloco with sparse transfers, against its dense run."""

import subprocess
import tempfile
from pathlib import Path

from harness import Row

EXAMPLE = Path(__file__).parents[2] / "docs/examples/diloco"


def train(text, files, assignments=()):
    """Returns the held-out loss, and the kilobytes that a site sends and receives in a mean iteration.

    A download is the difference from the one before, as on a slow link. The first is counted whole.
    """
    import torch

    import kernelyard as ky
    from kernelyard.app.messages.task import held_out_metrics, trainer
    from kernelyard.app.tensors.difference import difference
    from kernelyard.app.tensors.encoded import encode
    from kernelyard.app.testing import Federation

    torch.set_num_threads(1)
    files = [EXAMPLE / name for name in files]
    settings = ky.load_settings(*files, set=[f"job.task.text={text}", *assignments])
    container = ky.build_container(settings)
    task = container.task()
    count = settings.rounds.clients
    sites = {f"site-{index}": trainer(task, index, count, settings.job.seed, {}) for index in range(count)}
    held = None
    down = 0
    uploads = []
    with Federation(container) as federation:
        kernel = federation.dispatcher.kernels["update_model"]
        handle = kernel.handle

        def weighed(job, client, request):
            uploads.append(encode(request.tensors).size)
            return handle(job, client, request)

        kernel.handle = weighed
        for _ in range(settings.job.iterations):
            package = federation.job.stages.package if settings.compression else federation.model
            down += encode(package if held is None else difference(package, held)).size
            held = package
            federation.iterate(sites)
        return {
            "loss": held_out_metrics(task, federation.model)["loss"],
            "up": sum(uploads) / len(uploads) / 1e3,
            "down": down / settings.job.iterations / 1e3,
            "whole": encode(federation.model).size / 1e3,
        }


def rows(sides):
    with tempfile.NamedTemporaryFile() as text:
        subprocess.run(["bible", "-l100000", "gen1:1-rev22:21"], stdout=text, check=True)
        dense = sides.ours(train, text.name, ["dense.yaml"])
        sparse = sides.ours(train, text.name, ["dense.yaml", "sparse.yaml"])
    yield Row("DiLoCo with `top_k`: an upload", sparse["up"], "float32", dense["whole"], 100, "kB")
    yield Row("DiLoCo with `top_k`: a download", sparse["down"], "float32", dense["whole"], None, "kB")
    yield Row("DiLoCo with `top_k`: held-out loss", sparse["loss"], "dense", dense["loss"], 1 / 1.03, "nats")
