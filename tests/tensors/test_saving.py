import json
import os
import tracemalloc

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.support.pytorch import safetensors_torch, torch

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def file_of(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_every_dtype_and_layout_comes_back(device, path):
    dtypes = [getattr(T, name) for name in NAMES if device.supports(getattr(T, name))]
    saved = {str(dtype): T.asarray(np.arange(6).reshape(2, 3), dtype=dtype, device=device).mT for dtype in dtypes}
    saved |= {"scalar": T.asarray(2.5, requires_grad=True), "empty": T.asarray(np.zeros((0, 3), np.float32))}
    T.save(saved, path)
    loaded = T.load(path, device=device)
    assert set(loaded) == set(saved)
    for name, x in loaded.items():
        assert x.device is device and not x.requires_grad
        np.testing.assert_array_equal(x.numpy(), saved[name].numpy(), strict=True)


def test_files_pass_to_and_from_pytorch(path):
    theirs = {name: torch.arange(3).to(getattr(torch, name)) for name in NAMES}
    safetensors_torch.save_file(theirs, path, metadata={"format": "pt"})
    ours = T.load(path)
    assert all(ours[name].dtype is getattr(T, name) for name in NAMES)
    T.save(ours, path)
    for name, x in safetensors_torch.load_file(path).items():
        assert (x.dtype, x.tolist()) == (theirs[name].dtype, theirs[name].tolist())


def test_loading_on_the_cpu_makes_no_second_copy(path):
    T.save({"x": T.asarray(np.ones(1 << 21, np.float32))}, path)
    cpu = kp.device("cpu")
    before = cpu.memory_used
    tracemalloc.start()
    loaded = T.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size
    assert cpu.memory_used - before <= 4 * loaded["x"].size


@pytest.mark.parametrize("kept", [0, 5, 20, -1])
def test_a_truncated_file(path, kept):
    T.save({"x": T.asarray([1.0, 2.0])}, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"weights.safetensors: it is truncated"):
        T.load(path)


@pytest.mark.parametrize(("lost", "name"), [(1, "c"), (8, "c"), (9, "b"), (24, "a")])
def test_a_truncated_file_names_the_first_tensor_that_is_cut_off(path, lost, name):
    T.save(dict.fromkeys("abc", T.ones(2)), path)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ValueError, match=f"truncated, before the end of the tensor '{name}'"):
        T.load(path)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda path: None, FileNotFoundError, "weights.safetensors"),
        (lambda path: torch.save({}, path), ValueError, "as torch.save"),
        (lambda path: path.write_text("<html>Not found</html>"), ValueError, "not a safetensors file"),
        (
            lambda path: path.write_bytes(
                file_of({"x": {"dtype": "F8_E8M0", "shape": [], "data_offsets": [0, 1]}}, b"7")
            ),
            ValueError,
            "'x' in .* has the dtype F8_E8M0",
        ),
        (
            lambda path: path.write_bytes(file_of({"x": {"dtype": "BOOL", "shape": [], "data_offsets": [0, 1]}}, b"7")),
            ValueError,
            "neither 0 nor 1",
        ),
    ],
)
def test_a_foreign_file(path, write, error, message):
    write(path)
    with pytest.raises(error, match=message):
        T.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    T.save({"x": T.asarray(1)}, path)
    with pytest.raises(TypeError, match="'nested' is dict"):
        T.save({"nested": {}}, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        T.save({"x": T.asarray(2)}, path)
    assert T.load(path)["x"].item() == 1
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(path):
    T.save({}, path)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    T.save({"x": T.asarray(2)}, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert T.load(path)["x"].item() == 2


@pytest.fixture
def sharded(tmp_path):
    T.save({"a": T.ones(2), "c": T.arange(3)}, tmp_path / "1.safetensors")
    T.save({"b": T.zeros(1)}, tmp_path / "2.safetensors")

    def index(**changes):
        files = {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"} | changes
        (path := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return path

    return index


def test_a_sharded_checkpoint_loads_by_its_index_or_its_folder(device, sharded):
    for given in (sharded(), sharded().parent):
        loaded = [(name, x.tolist(), x.device) for name, x in T.load(given, device=device).items()]
        assert loaded == [("a", [1, 1], device), ("b", [0], device), ("c", [0, 1, 2], device)]


@pytest.mark.parametrize(
    ("file", "error", "message"),
    [
        ("3.safetensors", FileNotFoundError, "its shard 3.safetensors is missing"),
        ("1.safetensors", ValueError, "'b' is not in 1.safetensors"),
        ("../2.safetensors", ValueError, "files beside it"),
        (None, ValueError, "files beside it"),
    ],
)
def test_an_index_that_does_not_fit_its_shards(sharded, file, error, message):
    with pytest.raises(error, match=message):
        T.load(sharded(b=file))


def test_a_folder_must_have_one_checkpoint(sharded, tmp_path):
    with pytest.raises(FileNotFoundError, match="neither"):
        T.load(tmp_path)
    T.save({"whole": T.ones(1)}, tmp_path / "model.safetensors")
    assert list(T.load(tmp_path)) == ["whole"]
    with pytest.raises(ValueError, match="both"):
        T.load(sharded().parent)
