"""Learns word vectors by skip-gram, with a cache a tenth the size of the table.

bible -l100000 gen1:1-rev22:21 > bible.txt     # from Debian's bible-kjv
python vectors.py bible.txt
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch

import kernelyard as ky

vocabulary, text = np.unique_inverse(re.findall(r"[a-z]+", Path(sys.argv[1]).read_text().lower()))
frequency = np.bincount(text) / len(text)
text = text[np.random.default_rng(0).random(len(text)) < np.sqrt(1e-4 / frequency[text])]  # thins out "the"


def learn(capacity):
    """A word's row has its number as id, and its row as a context has the complement of that."""
    table = {"dim": 32, "capacity": capacity, "optimizer": {"kind": "adagrad", "lr": 0.2}}
    container, rng = ky.build_container(ky.Settings(tables={"words": table})), np.random.default_rng(0)
    with container.embedding_table("words") as rows:
        embed, signs = ky.Embedding(rows), torch.tensor([1.0] * 4 + [-1.0] * 4)
        for places in rng.integers(2, len(text) - 2, (1500, 512)):
            contexts = np.hstack([text[places[:, None] + [-2, -1, 1, 2]], rng.choice(text, (512, 4))])
            scores = (embed(torch.tensor(text[places, None])) * embed(torch.tensor(~contexts))).sum(dim=-1)
            torch.nn.functional.softplus(-signs * scores).sum().backward()
        print(f"capacity {capacity:,}: hit rate {rows.statistics.hit_rate:.0%}")
        return rows.pull(range(len(vocabulary)))


vectors = learn(2 * len(vocabulary) // 10)
print("the same as without the cache:", np.array_equal(vectors, learn(2 * len(vocabulary))))

vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for word in {"east", "gold", "seven"} & set(vocabulary):
    print(f"{word}:", *vocabulary[np.argsort(-vectors @ vectors[vocabulary == word][0])[1:9]])
