import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import save, save_file

import kernelyard as ky
from kernelyard.app.cli.decorators import container_for
from kernelyard.app.tensors.checkpoints import archives
from kernelyard.app.tensors.checkpoints.reading import read_checkpoint

SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(write, tmp_path):
    """The files are links to another folder, as in Hugging Face's cache."""
    folder = write(f"[a] #snapshot/{INDEX}", json.dumps({"weight_map": SHARDS})).parent
    for value, (name, shard) in enumerate(SHARDS.items()):
        write(f"blobs/{name}", save({name: np.float32([value])}))
        (folder / shard).symlink_to(f"../blobs/{name}")
    return folder


def values(model):
    return {name: array.tolist() for name, array in model.items()}


@pytest.mark.parametrize("names", [[""], [INDEX], [SHARDS["b"]], list(SHARDS.values())])
def test_shards_load_whole_by_folder_index_or_name(sharded, names, monkeypatch):
    monkeypatch.chdir(sharded.parent)
    container = container_for([f"{sharded.name}/{name}" for name in names], [])
    assert values(container.first_model()) == {"a": [0], "b": [1]}


def test_shards_need_no_index_but_none_may_be_missing(sharded):
    (sharded / INDEX).unlink()
    assert list(read_checkpoint(sharded)) == ["a", "b"]
    (sharded / SHARDS["a"]).unlink()
    with pytest.raises(ky.KernelyardError, match=f"lacks the shard '{SHARDS['a']}'"):
        read_checkpoint(sharded)


def test_a_pattern_is_told_from_a_missing_file(sharded):
    with pytest.raises(ky.KernelyardError, match="Name the folder, or any one shard"):
        read_checkpoint(sharded / "model-*.safetensors")


def test_a_suffix_in_capitals_names_a_checkpoint_too(write):
    path = write("MODEL.SAFETENSORS", save({"a": np.ones(1)}))
    assert values(container_for([str(path)], []).first_model()) == {"a": [1]}


def test_two_checkpoints_are_never_taken_for_one(write, tmp_path):
    paths = [str(write(f"{name}.safetensors", save({name: np.ones(1)}))) for name in "ab"]
    with pytest.raises(ky.KernelyardError, match="are not shards of one checkpoint"):
        container_for(paths, [])
    with pytest.raises(ky.KernelyardError, match=r"several checkpoints. Name one: a.safetensors, b"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"a": "../blobs/a"}, "outside its folder"),
        ({"a": "/blobs/a"}, "outside its folder"),
        ({"a": "."}, "lacks the shard"),
        ({"a": "nul\0"}, "lacks the shard"),
        ({"a": INDEX}, "can't be read as a safetensors file"),
        ({"c": SHARDS["a"]}, "lacks tensor 'c'"),
        ({"a": 1}, "not an index of shards: weight_map: a"),
        ({}, "not an index of shards"),
        ({str(n): str(n) for n in range(501)}, "the limit is 500"),
    ],
)
def test_a_bad_index_is_refused(sharded, index, message):
    (sharded / INDEX).write_text(json.dumps({"weight_map": index}))
    with pytest.raises(ky.KernelyardError, match=message):
        read_checkpoint(sharded)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", save({}), "has no tensors"),
        ("model.npz", b"", "can't be read as an .npz file"),
        ("m-1-of-999999.safetensors", b"", "the limit is 500"),
        ("notes.txt", b"", "holds no checkpoint"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named(write, name, content, message):
    with pytest.raises(ky.KernelyardError, match=message):
        read_checkpoint(write(name, content).parent)


ARRAYS = {
    "file/with.dots": np.arange(6, dtype=">f4").reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2), "float16"),
}


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_an_npz_file_gives_what_numpy_loads_and_can_be_served(tmp_path, savez, build):
    savez(tmp_path / "model.npz", **ARRAYS)
    with build(job={"model": tmp_path / "model.npz", "state_dir": tmp_path / "state"}).service() as service:
        assert values(service.model) == values(ARRAYS)


def test_an_npz_file_is_never_unpickled_and_may_not_expand_without_bound(tmp_path, monkeypatch):
    np.savez(tmp_path / "objects.npz", w=np.array([{}]))
    with pytest.raises(ky.KernelyardError, match="'w' holds object"):
        read_checkpoint(tmp_path / "objects.npz")
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 1000)
    np.savez_compressed(tmp_path / "bomb.npz", w=np.zeros(100_000))
    with pytest.raises(ky.KernelyardError, match="would expand to 800,128 bytes"):
        read_checkpoint(tmp_path / "bomb.npz")


def test_an_array_may_not_claim_more_than_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.npz", "w") as archive, archive.open("w.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)}
        )
    with pytest.raises(ky.KernelyardError, match="doesn't fit its shape"):
        read_checkpoint(tmp_path / "model.npz")


@settings(max_examples=30)
@given(place=st.integers(0, 10_000), byte=st.integers(0, 255))
def test_a_changed_npz_file_is_refused_or_holds_no_wrong_value(tmp_path, place, byte):
    np.savez_compressed(file := io.BytesIO(), w=np.arange(5))
    data = bytearray(file.getvalue())
    data[place % len(data)] = byte
    (tmp_path / "model.npz").write_bytes(data)
    try:
        model = read_checkpoint(tmp_path / "model.npz")
    except ky.KernelyardError:
        return
    assert values(model) == {"w": [0, 1, 2, 3, 4]}


def unpadded(model, path):
    data = save(model)
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])


@pytest.mark.parametrize(
    ("name", "saver"),
    [
        ("m.safetensors", save_file),
        ("m.safetensors", unpadded),
        ("m.npz", lambda m, path: np.savez(path, **m)),
    ],
)
def test_reading_takes_no_memory_of_the_models_size(tmp_path, name, saver):
    weight = np.arange(4 << 20, dtype="float32")
    saver({"w": weight}, tmp_path / name)
    tracemalloc.start()
    try:
        model = read_checkpoint(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 3
    assert np.array_equal(model["w"], weight)
