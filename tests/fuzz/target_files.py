"""The readers of checkpoints, and of a stored commit."""

import io
import json
import zipfile
from contextlib import suppress

import numpy as np
from inputs import APART, some_model

from kernelyard.app.errors import StateError, TensorError
from kernelyard.app.messages.commit import Record
from kernelyard.app.state.commits import MANIFEST, read_commit, write_commit
from kernelyard.app.state.journals import read_lines
from kernelyard.app.state.seals import seal_json, unseal_json
from kernelyard.app.state.store import Manifest, Snapshot
from kernelyard.app.tensors.checkpoints.reading import read_checkpoint
from kernelyard.app.tensors.encoded import encode

PLAIN = {name: array for name, array in some_model().items() if array.dtype.kind != "V"}


def spelled_archive(file):
    """Each member is a line with its name, and then its bytes. A mutation then breaks no CRC."""
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return APART.join(name.encode() + b"\n" + archive.read(name) for name in archive.namelist())


def archive_in(data):
    if APART not in data:
        return data
    parts = (part.partition(b"\n") for part in data.split(APART))
    members = {name.partition(b"\0")[0].decode("latin-1")[:200] or "_": body for name, _, body in parts}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, body in members.items():
            archive.writestr(zipfile.ZipInfo(name), body)
    return file.getvalue()


def reader_of(path, unspelled):
    def parse(data):
        path.unlink(missing_ok=True)  # the last one may still be mapped
        path.write_bytes(unspelled(data))
        for _ in encode(read_checkpoint(path, path.parent)):  # every value can be read
            pass

    return parse


def written_by(save):
    save(file := io.BytesIO())
    return file.getvalue()


def npz(folder):
    arrays = PLAIN | {"turned": np.ones((2, 3), ">f4").T}
    files = [
        written_by(lambda file, save=save: save(file, **arrays)) for save in (np.savez, np.savez_compressed)
    ]
    yield [*files, spelled_archive(files[0])], reader_of(folder / "model.npz", archive_in)


def pytorch(folder):
    """PyTorch asks for as much memory as a pickle says, so here a refusal at the cap is no failure."""
    import torch

    def parse(data):
        with suppress(TensorError):
            read(data)

    weights = {"w": torch.ones(2, 3).T, "half": torch.ones(2).bfloat16(), "count": torch.tensor(3)}
    wrapped = {"state_dict": weights | {"tied": weights["w"][1:]}, "epoch": 3}
    files = [written_by(lambda file, saved=saved: torch.save(saved, file)) for saved in (weights, wrapped)]
    seeds = [files[0], *map(spelled_archive, files)]
    read = reader_of(folder / "model.pt", archive_in)
    for seed in seeds:
        read(seed)
    yield seeds, parse


def index(folder):
    shards = {"one.safetensors": ["a", "count"], "two.safetensors": ["mask"]}
    for shard, names in shards.items():
        (folder / shard).write_bytes(b"".join(encode({name: PLAIN[name] for name in names})))
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    seed = json.dumps({"metadata": {"total_size": 810}, "weight_map": weight_map}).encode()
    yield [seed], reader_of(folder / "model.safetensors.index.json", bytes)


def commit(folder):
    """An input is tried as it is, and then with a checksum that fits it."""

    def parse(data):
        read_lines(data)
        for text in data, seal_json(data):
            (place / MANIFEST).unlink()  # writing over a file makes some file systems sync it
            (place / MANIFEST).write_bytes(text)
            with suppress(StateError):
                snapshot = read_commit(place, with_state=True)
                assert encode(snapshot.model).checksum == encode(PLAIN).checksum

    place = folder / "000003"
    place.mkdir()
    record = Record(iteration=3, time=1.5, clients=["a"], metrics={"loss": 0.5}, privacy={"epsilon": None})
    manifest = Manifest(job="job", task=None, protocol="federated", record=record)
    write_commit(place, Snapshot(manifest, PLAIN, {"step": np.array(3)}))
    sealed = (place / MANIFEST).read_bytes()
    yield [sealed, unseal_json(sealed)], parse
