"""A WebGPU device that is lost, and a wgpu that cannot load."""

import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.running import run_python
from tests.support.stand_ins import stand_in

WGSL = "@compute fn raw(@builtin(global_invocation_id) id: vec3u) { x[id.x] = 1.0; }"


def fill(x):
    x[kp.global_id()] = 1


@only_on("webgpu")
def test_every_use_of_a_lost_device_is_a_device_error(device):
    lost, kernel = stand_in(device), kp.kernel(fill)
    x, unbound = kp.zeros(4, device=lost), kp.zeros(4, device=lost)
    kp.empty(4, device=lost)  # which leaves a block in the pool, for the upload
    with kp.capture(lost) as graph:
        kernel[4](x)
    kernel[4](x)
    kp.to_wgpu(lost).destroy()

    @kp.raw_kernel(wgsl=WGSL, writes="x", workgroup=4)
    def raw(x: kp.Array[kp.f32]): ...

    uses = [
        x.numpy,
        lost.synchronize,
        graph.replay,
        lambda: [kernel[4](x) for _ in range(100)],
        lambda: kernel[4](unbound),
        lambda: kp.kernel(fill)[4](x),
        lambda: raw[4](x),
        lambda: kp.asarray([1.0] * 4, device=lost),
        lambda: kp.empty(1 << 20, device=lost),
        lambda: kp.benchmark(lambda: None, lost),
    ]
    for use in uses:
        with pytest.raises(kp.DeviceError, match="lost"):
            use()
    lost._unreported.clear()  # or they would be reported again at exit


@only_on("webgpu")
def test_a_loss_during_a_wait_is_a_device_error(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("Could not map buffer (3 : Parent device is lost).")

    x = kp.zeros(4, device=device)
    monkeypatch.setattr(type(kp.to_wgpu(device).queue), "read_buffer", fail)
    with pytest.raises(kp.DeviceError, match="has been lost"):
        x.numpy()


def test_a_native_library_that_does_not_load_is_a_device_error(tmp_path):
    (library := tmp_path / "damaged").write_text("not a library")
    script = """
        import kernelpy as kp
        try:
            kp.device("webgpu")
        except kp.DeviceError as error:
            print("could not load" in str(error), "cpu" in kp.devices(), "webgpu" in kp.devices())
    """
    assert run_python(script, WGPU_LIB_PATH=library) == "True True False"
