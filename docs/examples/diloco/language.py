"""DiLoCo with a small transformer that predicts the next character.

bible -l100000 gen1:1-rev22:21 > bible.txt     # from Debian's bible-kjv
kernelyard run dense.yaml
kernelyard run dense.yaml sparse.yaml
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import kernelyard as ky

SYMBOLS = 128
CONTEXT = 64
HELD_OUT_EVERY = 256


@cache
def passages(path):
    """Returns the text as rows of characters: those to train on, and those that are held out."""
    text = np.frombuffer(path.read_bytes(), np.uint8) % SYMBOLS
    rows = torch.tensor(text[: len(text) - len(text) % (CONTEXT + 1)]).view(-1, CONTEXT + 1)
    is_held_out = torch.arange(len(rows)) % HELD_OUT_EVERY == 0
    return rows[~is_held_out], rows[is_held_out]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.attend(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.think(x)


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.symbols = nn.Parameter(0.1 * torch.randn(SYMBOLS, width))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, rows):
        """Returns the loss, in nats a character."""
        rows = rows.long()
        scores = self.head(self.blocks(nn.functional.embedding(rows[:, :-1], self.symbols) + self.positions))
        return nn.functional.cross_entropy(scores.flatten(0, 1), rows[:, 1:].flatten())


class Language(ky.TorchTask):
    class Options(ky.Options):
        text: Path = Path("bible.txt")
        width: int = 64
        depth: int = 2

    def module(self):
        return Transformer(self.options.width, self.options.depth)

    def fit(self, module, plan, share):
        """Each site has its own passages, and keeps its AdamW's moments from one turn to the next."""
        mine = passages(self.options.text)[0][share.index :: share.count]
        optimizer = torch.optim.AdamW(module.parameters(), fused=True, **plan.adamw)
        optimizer.param_groups[0]["lr"] *= max(0, 1 - (plan.iteration - 1) / plan.decay_iterations)
        names = {weight: name for name, weight in module.named_parameters()}
        for weight, name in names.items():
            if f"step/{name}" in share.state:
                slots = "step", "exp_avg", "exp_avg_sq"
                optimizer.state[weight] = {
                    slot: torch.tensor(share.state[f"{slot}/{name}"]) for slot in slots
                }
        for batch in share.rng.integers(len(mine), size=(plan.steps, plan.batch_size)):
            optimizer.zero_grad()
            loss = module(mine[batch])
            loss.backward()
            optimizer.step()
        for weight, slots in optimizer.state.items():
            share.state.update({f"{slot}/{names[weight]}": value.numpy() for slot, value in slots.items()})
        return plan.steps * plan.batch_size, {"loss": loss}

    def test(self, module):
        return {"loss": module(passages(self.options.text)[1])}
