"""What an export writes, refuses and leaves alone. None of it needs a browser."""

import json
import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.devices import only_on

on_cpu = only_on("cpu")
pytestmark = pytest.mark.usefixtures("device")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def export_training(device, folder):
    with T.default_device(device):
        weight, generator = T.asarray([1.0, 2.0, 3.0], requires_grad=True), T.random.Generator(1)
    optimiser, dropout = T.optim.Adam([weight]), nn.Dropout().eval()

    def step(x):
        dropout.train()
        optimiser.zero_grad()
        (weight * x * T.rand(3, device=device, generator=generator)).sum().backward()
        optimiser.step()

    T.export(step, T.ones(3, device=device), to=folder)
    return weight, optimiser, dropout, generator


def test_every_device_gives_the_same_bundle_and_keeps_its_model(device, tmp_path):
    weight, optimiser, dropout, generator = export_training(device, tmp_path / "own")
    export_training("cpu", tmp_path / "cpu")
    assert contents(tmp_path / "own") == contents(tmp_path / "cpu")
    assert (weight.tolist(), weight.grad, optimiser.state, dropout.training) == ([1, 2, 3], None, {}, False)
    drawn, fresh = (T.rand(3, device=device, generator=each).tolist() for each in (generator, T.random.Generator(1)))
    assert drawn == fresh
    weights = T.load(tmp_path / "own/weights.safetensors")
    assert weights["weight"].tolist() == [1, 2, 3]
    assert {"optimiser.lr", "optimiser.state.0.exp_avg", "generator.state"} <= weights.keys()


@on_cpu
def test_names_of_inputs_outputs_and_state(tmp_path):
    scale, unused = T.asarray([2.0]), nn.Linear(1, 1)
    T.export(
        lambda pair, by: (pair[0] * scale, {"b": pair[1] * by}, None),
        [T.ones(1), np.ones(1, np.float32)],
        3.0,
        to=tmp_path,
        state={"net": unused},
    )
    manifest = manifest_of(tmp_path)
    (function,) = manifest["functions"]
    names = [[view["name"] for view in views] for views in (function["inputs"], function["outputs"], manifest["state"])]
    assert names == [["pair.0", "pair.1"], ["0", "1.b"], ["net.weight", "net.bias", "scale"]]


@on_cpu
def test_it_needs_no_adapter(tmp_path):
    script = (
        "import sys; sys.modules['wgpu'] = None; import tensor as T; T.export(T.negative, T.ones(3), to=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=os.path.dirname(kp.__path__[0]))
    assert [step["op"] for step in manifest_of(tmp_path)["functions"][0]["steps"]] == ["dispatch"]


@on_cpu
def test_large_products_and_attention_fit_a_browser(tmp_path):
    a, q = kp.empty((2048, 2048)), kp.empty((512, 64))
    with kp.capture(for_export=True) as graph:
        kp.lib.matmul(kp.empty(a.shape), kp.empty(a.shape))
        kp.lib.attention(q, q, q)
    kp.export(graph, to=tmp_path)
    for path in (tmp_path / "shaders").iterdir():
        arrays = re.findall(r"var<workgroup> \w+: array<(vec4)?.*, (\d+)>", path.read_text())
        assert 0 < sum(int(length) * (16 if is_packed else 4) for is_packed, length in arrays) <= 16384


@on_cpu
def test_tensor_functions_that_cannot_be_exported(tmp_path):
    x, weight, total, seen = T.ones(2), T.ones(2, requires_grad=True), T.zeros(2), []

    def keeps(x):
        nonlocal total
        total = total + x

    for f, error, message in [
        (lambda x: x.sum().item(), kp.CaptureError, "reading a value"),
        (lambda x: x.astype(T.int64) + 1, kp.DeviceError, "needs i64, which <device browser"),
        (lambda x: (x, 3), TypeError, "'1' of 'main' is int"),
        (keeps, kp.CaptureError, "keeps a tensor that it made"),
        (lambda x: seen.append(1), kp.CaptureError, "the variable seen changed"),
        (lambda x: (weight * x).sum().backward(), kp.CaptureError, "clear gradients before backward"),
        (lambda: x, TypeError, "takes 0 arguments, but there are 1 examples"),
        (3, TypeError, "takes a function"),
    ]:
        with pytest.raises(error, match=message):
            T.export(f, x, to=tmp_path / "bundle")
    assert (total.tolist(), seen, weight.grad, contents(tmp_path)) == ([0, 0], [], None, {})


calls = 0


class Scale(nn.Module):
    def __init__(self, counts=None):
        super().__init__()
        self.counts, self.calls, self.shape, self.factors = counts, 0, (2,), {}

    def forward(self, x):
        global calls
        calls += self.counts == "globally"
        self.calls += self.counts == "itself"
        self.shape = tuple(int(length) for length in x.shape)
        return x * self.factors.setdefault(x.shape, 2.0)


@on_cpu
def test_a_cache_may_change_but_a_count_may_not(tmp_path):
    x, logger, scale, caches = T.ones(2), logging.Logger("export"), Scale(), {"factors": {}}
    config = SimpleNamespace(run=SimpleNamespace(steps=0))

    def cached(x):
        logger.debug("a logger notes which levels are enabled")
        return scale(x) * caches["factors"].setdefault(x.ndim, 3.0)

    def counts(x):
        config.run.steps += 1

    T.export(cached, x, to=tmp_path)
    for f in (counts, nn.Sequential(Scale("itself")), nn.Sequential(Scale("globally"))):
        with pytest.raises(kp.CaptureError, match="a second call would differ"):
            T.export(f, x, to=tmp_path)
    assert (scale.factors, caches, config.run.steps, calls) == ({}, {"factors": {}}, 0, 0)


def test_numpy_examples_go_to_the_device_of_the_nearest_tensor(device, tmp_path):
    weight, generator = T.ones(2, device=device), T.random.Generator(0)
    T.rand(1, device="reference", generator=generator)
    array, app = kp.asarray(weight), SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(weight=weight)))
    for f in (
        lambda x: x * app.a.b.weight,
        lambda x: x * T.asarray(array),
        lambda x: x * weight + T.rand(2, device=device, generator=generator),
    ):
        T.export(f, np.ones(2, np.float32), to=tmp_path)


@on_cpu
@pytest.mark.parametrize("stale", [None, [5.0, 5.0]])
def test_a_gradient_does_not_pass_between_functions(tmp_path, stale):
    weight = T.ones(2, requires_grad=True)
    optimiser, weight.grad = T.optim.SGD([weight], lr=0.1), stale and T.asarray(stale)

    def backward():
        optimiser.zero_grad()
        weight.sum().backward()

    with pytest.raises(kp.CaptureError, match=r"'update', since it uses a \.grad that 'backward' replaces"):
        T.export({"update": optimiser.step, "backward": backward}, to=tmp_path)


@on_cpu
def test_an_input_may_overlap_state_but_no_other_input(tmp_path):
    x = kp.asarray([1.0, 2.0, 3.0])
    with kp.capture(for_export=True) as graph:
        pass
    with pytest.raises(ValueError, match="'a' and 'b' overlap"):
        kp.export(graph, to=tmp_path, inputs={"a": x[:2], "b": x[1:]})
    kp.export(graph, to=tmp_path, inputs={"a": x[::2], "b": x[1:2]})
    kp.export(graph, to=tmp_path, inputs={"x": x}, state={"tail": x[1:]})
    (buffer,) = manifest_of(tmp_path)["buffers"]
    assert T.load(tmp_path / "weights.safetensors")[buffer["tensor"]].numpy().view("f4").tolist() == [0, 2, 3]


def fill(*arrays):
    for array in arrays:
        array[kp.global_id()] = 1


@on_cpu
def test_graphs_that_cannot_be_exported(tmp_path):
    def export(work, **roles):
        with kp.capture(for_export=True) as graph:
            made = work()
        kp.export(graph, to=tmp_path, **{role: {"x": made} for role in roles})

    x, many, host = kp.zeros(512), [kp.zeros(1) for _ in range(9)], np.zeros(4, np.float32)
    imports = kp.from_dlpack(host), kp.from_dlpack(host[2:])
    for work, roles, error, message in [
        (lambda: kp.kernel(fill, workgroup=512)[512](x), {}, kp.DeviceError, "is 512, but the limit on browser is 256"),
        (lambda: kp.kernel(fill)[1](*many), {}, kp.DeviceError, "arrays in fill is 9, but the limit on browser"),
        (lambda: kp.empty(2**26 + 1), {"outputs": 1}, kp.DeviceError, "size in bytes is 268435460"),
        (lambda: kp.empty(1), {"inputs": 1}, ValueError, "'x' was made in the capture"),
        (lambda: host, {"state": 1}, TypeError, "'x' is ndarray"),
        (lambda: [kp.kernel(fill)[1](each) for each in imports], {}, ValueError, "imported separately"),
    ]:
        with pytest.raises(error, match=message):
            export(work, **roles)
    with kp.capture() as plain:
        pass
    with pytest.raises(ValueError, match="for_export=True"):
        kp.export(plain, to=tmp_path)
    with kp.capture(for_export=True) as foreign:
        pass
    with pytest.raises(kp.CaptureError, match="captured for export"):
        foreign.replay()
    assert not contents(tmp_path)


@on_cpu
def test_a_second_export_replaces_only_its_own_files(tmp_path):
    T.export(lambda x: (x + 1, x.sum()), T.ones(2), to=tmp_path)
    own = {"index.html": b"mine", "notes.txt": b"mine too", "shaders/mine.wgsl": b"and this"}
    for name, data in own.items():
        (tmp_path / name).write_bytes(data)
    T.export(lambda x: x + 1, T.ones(2), to=tmp_path)
    after = contents(tmp_path)
    assert own.items() <= after.items()
    assert after.keys() == {"manifest.json", "shaders", *own, *manifest_of(tmp_path)["files"]}

    (tmp_path / "weights.safetensors").write_bytes(b"edited")
    with pytest.raises(FileExistsError, match=r"weights\.safetensors there is not from an export"):
        T.export(lambda x: x + 1, T.ones(2), to=tmp_path)
    assert contents(tmp_path) == after | {"weights.safetensors": b"edited"}


@on_cpu
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_at_any_point_leaves_the_earlier_bundle(tmp_path, monkeypatch, call):
    T.export(lambda x: x + 1, T.ones(2), to=tmp_path)
    before, real = contents(tmp_path), getattr(os, call)
    for failing in range(len(before) - 1 if call == "fsync" else 2 * len(before) - 2):
        calls = iter(range(1000))

        def flaky(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError("no space left")
            return real(*arguments)

        monkeypatch.setattr(os, call, flaky)
        with pytest.raises(OSError, match="no space left"):
            T.export(lambda x: x + 1, T.ones(3), to=tmp_path)
        assert contents(tmp_path) == before


@on_cpu
def test_four_halves_that_move_together_are_no_64_bit_type(tmp_path):
    folder = T.export(lambda x: T.astype(x, T.float16), T.ones(64), to=tmp_path / "bundle")
    assert any("vec2<u32>" in shader.read_text() for shader in folder.rglob("*.wgsl"))


def published(folder, values):
    files = b"".join(filter(None, contents(folder).values()))
    return [x.item() for x in values.ravel() if x.tobytes() in files]


PRIVATE = np.arange(24, dtype=np.float32).reshape(4, 6) + np.float32(1234.567)


@pytest.mark.parametrize("examples", [False, True])
def test_the_arguments_are_published_only_on_request(device, tmp_path, examples):
    T.export(lambda x: x * 2, T.asarray(PRIVATE, device=device), to=tmp_path, examples=examples)
    assert len(published(tmp_path, PRIVATE)) == PRIVATE.size * examples


@pytest.mark.parametrize("key", [np.s_[0], np.s_[:, 2], np.s_[::-2, 1::2], np.s_[:0]], ids=str)
def test_a_view_is_published_without_the_rest_of_its_array(device, tmp_path, key):
    view = T.asarray(PRIVATE, device=device)[key]
    T.export(lambda x: x * view, T.zeros(view.shape, device=device), to=tmp_path)
    assert published(tmp_path, PRIVATE) == sorted(PRIVATE[key].ravel().tolist())


def test_an_array_that_is_only_written_or_partly_an_input_keeps_its_secrets(device, tmp_path):
    rows, scratch = (kp.asarray(PRIVATE, device=device) for _ in range(2))
    with kp.capture(device, for_export=True) as graph:
        kp.lib.map(lambda x: x + 1, rows[:2], out=scratch[:2])
    kp.export(graph, to=tmp_path, inputs={"x": rows[0]})
    assert published(tmp_path, PRIVATE) == PRIVATE[1].tolist()


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-2, 1:]], ids=str)
def test_state_that_is_only_overwritten_starts_as_zeros(device, tmp_path, key):
    last = T.asarray(PRIVATE, device=device)[key]

    def remember(x):
        last[...] = x

    def shift(x):
        last[1:] = x[1:] + last[0]

    for f, kept in ((remember, 0), (shift, 1)):
        T.export(f, T.zeros_like(last), to=tmp_path)
        expected = PRIVATE[key] * (np.arange(len(last)) < kept)[:, None]
        assert T.load(tmp_path / "weights.safetensors")["last"].tolist() == expected.tolist()
        assert set(published(tmp_path, PRIVATE)) == set(PRIVATE[key][:kept].ravel().tolist())
    T.export(remember, T.zeros_like(last), to=tmp_path, state={"last": last})
    assert set(published(tmp_path, PRIVATE)) == set(PRIVATE[key].ravel().tolist())


@pytest.mark.parametrize("key", [np.s_[...], np.s_[:2], np.s_[::-2, 1:4], np.s_[1, 2]], ids=str)
def test_what_is_overwritten_before_it_is_read_is_not_published(device, tmp_path, key):
    buffer, left = T.asarray(PRIVATE, device=device), PRIVATE.copy()
    left[key] = 0

    def through(x):
        buffer[key] = x
        return buffer * 2, buffer

    x = T.zeros(PRIVATE[key].shape, device=device)
    T.export(through, x, to=tmp_path)
    assert T.load(tmp_path / "weights.safetensors")["buffer"].tolist() == left.tolist()
    assert published(tmp_path, PRIVATE) == left[left > 0].tolist()
    T.export({"through": (through, x), "peek": lambda: buffer + 1}, to=tmp_path)
    assert len(published(tmp_path, PRIVATE)) == PRIVATE.size


@on_cpu
def test_a_map_in_tiles_overwrites_everything(tmp_path):
    x, buffer = kp.zeros((1024, 512)), kp.asarray(np.ones((512, 1024), np.float32))
    with kp.capture(for_export=True) as graph:
        kp.lib.map(lambda x: x, x.T, out=buffer)
    kp.export(graph, to=tmp_path, inputs={"x": x}, outputs={"y": buffer})
    assert not T.load(tmp_path / "weights.safetensors")


def store_some(out, x, n):
    i = kp.global_id()
    if i >= n:
        return
    out[-1 - 2 * i] = x[i]


def store_by_group(out, x, n):
    if kp.local_id() == 1:
        out[kp.group_id() + n] = 1


def store_if_positive(out, x, n):
    if x[kp.global_id()] > 0:
        out[kp.global_id()] = 1


def store_where_told(out, x, n):
    out[kp.i32(x[kp.global_id()])] = 1


def store_a_tile(out, x, n):
    kp.tile.store(out, (kp.global_id(),), kp.tile.load(x, (0,), (4,)))


def add_in_place(out, x, n):
    out[kp.global_id()] += 1


@on_cpu
@pytest.mark.parametrize(
    ("kernel", "overwritten"),
    [
        (kp.kernel(store_some), [23, 21, 19]),
        (kp.kernel(store_by_group, workgroup=4), [3, 4]),
        *((kp.kernel(f), []) for f in (store_if_positive, store_where_told, store_a_tile, add_in_place)),
    ],
)
def test_only_stores_that_are_certain_keep_elements_out(tmp_path, kernel, overwritten):
    out, x = kp.asarray(PRIVATE.ravel()), kp.zeros(8)
    with kp.capture(for_export=True) as graph:
        kernel[8](out, x, 3)
    kp.export(graph, to=tmp_path, inputs={"x": x}, outputs={"out": out})
    assert published(tmp_path, PRIVATE) == np.delete(PRIVATE, overwritten).tolist()


def test_a_named_tensor_is_state_only_if_all_of_it_is_used(device, tmp_path):
    table = T.asarray(PRIVATE, device=device)

    def exported(f, **options):
        T.export(f, T.zeros(4, device=device), to=tmp_path, **options)
        return [view["name"] for view in manifest_of(tmp_path)["state"]], len(published(tmp_path, PRIVATE))

    assert exported(lambda x: x * table[:, 0]) == ([], 4)
    assert exported(lambda x: x * table[:, 0], state={"all": table}) == (["all"], 24)
    assert exported(lambda x: x @ table[:, :3] + x @ table[:, 3:]) == (["table"], 24)


@pytest.mark.parametrize("reads_first", [False, True])
def test_gradients_that_a_step_clears_are_not_published(device, tmp_path, reads_first):
    weight = T.zeros((4, 6), device=device, requires_grad=True)
    optimiser, weight.grad = T.optim.SGD([weight]), T.asarray(PRIVATE, device=device)

    def step(x):
        if reads_first:
            optimiser.step()
        optimiser.zero_grad(set_to_none=False)
        (weight * x).sum().backward()
        optimiser.step()

    T.export(step, T.zeros(6, device=device), to=tmp_path)
    assert len(published(tmp_path, PRIVATE)) == PRIVATE.size * reads_first


def test_an_export_is_not_the_first_to_draw(device, tmp_path):
    T.manual_seed(0)
    T.export(lambda x: x + T.rand(2, device=device), T.zeros(2, device=device), to=tmp_path)
    assert (
        T.randint(0, 99, 8, device="reference").tolist()
        == T.randint(0, 99, 8, generator=T.random.Generator(0)).tolist()
    )
