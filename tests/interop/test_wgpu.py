"""Choosing an adapter, and sharing devices and buffers with wgpu and pygfx."""

import importlib.util

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.running import run_python

on_webgpu = pytest.mark.parametrize("device", ["webgpu"], indirect=True)  # and not again on vulkan


@kp.kernel
def add_one(x, out):
    out[kp.global_id()] = x[kp.global_id()] + 1


def contents(gpu, buffer, count):
    return np.frombuffer(gpu.queue.read_buffer(buffer), np.float32)[:count].tolist()


@only_on("webgpu")
def test_arguments_choose_the_adapter(device):
    api, name = device.info["driver"].partition(",")[0], device.info["adapter"]
    assert kp.device(device.name, api=api.upper(), adapter=name[1:].swapcase()) is device
    for error, message, kind, options in [
        (kp.DeviceError, f"'no such' in its name.*the adapters are.* on {api}", "webgpu", {"adapter": "no such"}),
        (kp.DeviceError, "take vulkan, metal, dx12", "webgpu", {"api": "glide"}),
        (kp.DeviceError, "only on Vulkan", "vulkan", {"api": "metal"}),
        (ValueError, "not of 'cpu'", "cpu", {"api": "metal"}),
        (TypeError, "webgpu:1", "webgpu", {"adapter": 1}),
    ]:
        with pytest.raises(error, match=message):
            kp.device(kind, **options)


@on_webgpu
def test_the_environment_chooses_the_adapter(device):
    script = """
        import os, sys, kernelpy as kp
        try:
            kp.device("webgpu")
        except kp.DeviceError as error:
            print(error)
        os.environ["KERNELPY_WEBGPU_API"], os.environ["KERNELPY_WEBGPU_ADAPTER"] = sys.argv[1:]
        print(kp.device("webgpu").info["adapter"])
    """
    api, name = device.info["driver"].partition(",")[0], device.info["adapter"]
    absent = "dx12" if api == "Metal" else "metal"
    refusal, chosen = run_python(
        script, api, name, KERNELPY_WEBGPU_API=absent, KERNELPY_WEBGPU_ADAPTER="zz"
    ).splitlines()
    assert "with 'zz' in its name" in refusal
    assert f"{name!r} on {api}" in refusal
    assert chosen == name


@on_webgpu
def test_opengl_runs_kernels_on_request(device):
    script = """
        import numpy as np, kernelpy as kp
        try:
            device = kp.device("webgpu", api="opengl")
        except kp.DeviceError:
            raise SystemExit(0)
        x = kp.asarray(np.arange(9, dtype=np.int32), device=device)
        print(device.info["driver"][:6], kp.lib.sum(x[1::3]).numpy())
    """
    if not (printed := run_python(script, KERNELPY_WEBGPU_API="")):
        pytest.skip("there is no OpenGL driver")
    assert printed == "OpenGL 12"


@only_on("webgpu")
def test_launches_on_a_shared_buffer_are_in_order_with_the_queue(device):
    gpu, x, out = kp.to_wgpu(device), kp.zeros(3, kp.f32, device), kp.zeros(3, kp.f32, device)
    assert kp.device(gpu) is device
    add_one[3](x, out)
    buffer = kp.to_wgpu(out)
    assert contents(gpu, buffer, 3) == [1, 1, 1]
    add_one[3](out, x)
    gpu.queue.write_buffer(buffer, 0, np.float32([7, 8, 9]))
    assert (x.numpy().tolist(), out.numpy().tolist()) == ([2, 2, 2], [7, 8, 9])
    add_one[3](x, out)
    assert contents(gpu, buffer, 3) == [3, 3, 3]
    with pytest.raises(ValueError, match="overlap"):
        add_one[2](kp.from_wgpu(buffer, 2, kp.f32, offset=4), out)


@only_on("webgpu")
def test_a_buffer_that_was_handed_out_is_not_reused(device):
    buffer = kp.to_wgpu(kp.asarray([1.0, 2.0], device=device))
    assert not kp.zeros(2, kp.f32, device).numpy().any()
    assert contents(kp.to_wgpu(device), buffer, 2) == [1, 2]


@only_on("webgpu")
def test_a_foreign_buffer_is_an_array(device):
    gpu, used = kp.to_wgpu(device), device.memory_used
    buffer = gpu.create_buffer_with_data(data=np.arange(9, dtype=np.float32), usage="STORAGE|COPY_SRC")
    first, second = (kp.from_wgpu(buffer, 3, kp.f32, offset) for offset in (4, 20))
    assert device.memory_used <= used
    add_one[3](first, second)
    assert contents(gpu, buffer, 9) == [0, 1, 2, 3, 4, 2, 3, 4, 8]
    assert kp.to_wgpu(second) is buffer
    for error, message, call in [
        (ValueError, "multiple of 16", lambda: kp.from_wgpu(buffer, (3, 3), kp.f32)),
        (ValueError, "bytes -4 to 0", lambda: kp.from_wgpu(buffer, 1, kp.f32, -4)),
        (ValueError, "multiples of 4", lambda: kp.from_wgpu(buffer, 1, kp.f32, 2)),
        (ValueError, "STORAGE", lambda: kp.from_wgpu(gpu.create_buffer(size=16, usage="VERTEX"), 1, kp.f32)),
        (TypeError, "GPUBuffer", lambda: kp.from_wgpu(first, 1, kp.f32)),
        (ValueError, "not on cpu", lambda: kp.to_wgpu(kp.zeros(1, kp.f32))),
    ]:
        with pytest.raises(error, match=message):
            call()
    with kp.capture(device) as graph:
        add_one[3](second, first)
    graph.replay()
    buffer.destroy()
    for use in (lambda: add_one[3](first, second), first.numpy, graph.replay):
        with pytest.raises(kp.DeviceError, match="destroyed"):
            use()
    assert not kp.zeros(3, kp.f32, device).numpy().any()


@pytest.mark.skipif(not importlib.util.find_spec("pygfx"), reason="pygfx is not installed")
@on_webgpu
@pytest.mark.slow
def test_pygfx_draws_what_a_kernel_wrote(device):
    """In a process of its own, since an adopted device stays in `kp.devices()`."""
    script = """
        import numpy as np, pygfx as gfx, kernelpy as kp
        from rendercanvas.offscreen import RenderCanvas

        @kp.kernel
        def place(positions, x):
            positions[kp.global_id(), 0], positions[kp.global_id(), 1] = x, kp.global_id() - 0.5

        canvas = RenderCanvas(size=(40, 40), pixel_ratio=1)
        renderer = gfx.WgpuRenderer(canvas)
        device = kp.device(renderer.device)
        assert device is kp.device(device.name) and kp.to_wgpu(device) is renderer.device
        assert not device.supports(kp.i64)  # pygfx did not ask for it
        positions = kp.zeros((2, 3), kp.f32, device)
        buffer = gfx.Buffer(nbytes=positions.nbytes, nitems=2, format="3xf4")
        buffer._wgpu_object = kp.to_wgpu(positions)
        points = gfx.Points(gfx.Geometry(positions=buffer), gfx.PointsMaterial(size=4, color="red"))
        canvas.request_draw(lambda: renderer.render(points, gfx.NDCCamera()))
        for x in (-0.5, 0.5):
            place[2](positions, x)
            red = np.asarray(canvas.draw())[..., 0]
            print([(row, column) for row in (10, 20, 30) for column in (10, 20, 30) if red[row, column] > 200])
    """
    assert run_python(script).splitlines() == ["[(10, 10), (30, 10)]", "[(10, 30), (30, 30)]"]
