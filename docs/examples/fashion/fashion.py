"""Fashion-MNIST (Xiao et al., 2017) with the small network of Li et al., arXiv 2102.02079."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import kernelyard as ky


@cache
def examples(folder, part):
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for kind, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    return torch.tensor(images).view(-1, 1, 28, 28) / 255, torch.tensor(labels).long()


class Fashion(ky.TorchTask):
    class Options(ky.Options):
        data: Path = Path("/usr/share/datasets/fashion-mnist")
        """Where Debian's dataset-fashion-mnist puts it."""
        alpha: float | None = None
        """Of a Dirichlet split. Without it, the split is IID."""

    def module(self):
        return nn.Sequential(
            *(
                nn.Conv2d(1, 6, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
                nn.Conv2d(6, 16, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ),
            *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        ).to(memory_format=torch.channels_last)

    def fit(self, module, plan, share):
        images, labels = examples(self.options.data, "train")
        if alpha := self.options.alpha:
            mine = ky.dirichlet(labels, share.count, alpha, share.seed)[share.index]
        else:
            mine = ky.iid(labels, share.count, share.seed)[share.index]
        optimizer = torch.optim.SGD(module.parameters(), **plan.sgd)
        for _ in range(plan.epochs if len(mine) else 0):
            for batch in torch.tensor(share.rng.permutation(mine)).split(plan.batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
                optimizer.step()
        return len(mine)

    def test(self, module):
        images, labels = examples(self.options.data, "t10k")
        scores = torch.cat([module(batch) for batch in images.split(500)])
        accuracy = (scores.argmax(1) == labels).double().mean()
        return {"accuracy": accuracy, "loss": nn.functional.cross_entropy(scores, labels)}
