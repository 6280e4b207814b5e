"""`check_parity`, against devices that are made to misbehave."""

import math

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.reference.device import ReferenceDevice
from kernelpy.backends.reference.interpreter import Interpreter
from kernelpy.ir import ops
from kernelpy.testing import NothingCompared, ParityError, array, check_parity, output
from tests.support.devices import only_on
from tests.support.running import run_python
from tests.support.values import assert_same, floats, ints
from tests.testing.kernels import atomic_sum, compaction, row_means, saxpy


class Tampered(ReferenceDevice):
    """The interpreter under another name, with `change(interpreter, instr, mask)` run in place of `op`."""

    def __init__(self, name, op, change):
        super().__init__()
        self.name, self.op, self.change = name, op, change

    def _compile(self, translation):
        device = self

        class Faulty(Interpreter):
            def instr(self, instr, mask):
                (device.change if instr.op is device.op else Interpreter.instr)(self, instr, mask)

        return lambda block, grid, storages: Faulty(translation.unoptimised, block, grid).run()


def off_by(ulps):
    def change(interpreter, instr, mask):
        Interpreter.instr(interpreter, instr, mask)
        interpreter.values[instr] = (interpreter.values[instr].view(np.int32) + np.int32(ulps)).view(np.float32)

    return change


@kp.kernel
def grow(x, out):
    i = kp.global_id()
    out[i] = math.exp(x[i])


def arguments(n=100):
    x, y = np.random.default_rng(0).random((2, n), np.float32)
    return 2.0, x, y, np.zeros(n, np.float32)


@only_on("cpu", "cuda", "webgpu")
def test_it_runs_on_the_device_and_leaves_the_arguments_alone(device):
    args, before = arguments(), device.launches
    counts = check_parity(saxpy, 100, args, devices=[device], reference=lambda a, x, y: a * x + y)
    assert counts == {"reference=": 100, device.name: 100}
    assert device.launches == before + 1
    for given, original in zip(args[1:], arguments()[1:], strict=True):
        assert_same(given, original)


def test_it_takes_every_device_by_default():
    assert set(check_parity(saxpy, 100, arguments())) == {device.name for device in kp.devices()} - {"reference"}


@only_on("cpu", "cuda", "webgpu")
def test_it_keeps_layouts_and_shared_memory(device):
    whole = np.arange(48, dtype=np.float32)
    on_device = kp.asarray(whole[:8], device=device)
    for x, y, out in [
        (whole[:16:2], whole[31:23:-1], whole[1:16:2]),
        (whole[1:9], np.broadcast_to(whole[20], 8), whole[1:9]),
        (whole[:8].astype(">f4"), np.zeros(33, np.uint8)[1:].view(np.float32), whole[:8].astype(">f4")),
        (on_device, on_device, on_device),
    ]:
        counts = check_parity(saxpy, 8, (2.0, x, y, out), devices=[device], reference=lambda x, y: 2 * x + y)
        assert counts[device.name] == 8
    with pytest.raises(ValueError, match="overlaps"):
        check_parity(saxpy, 8, (2.0, whole[:8], whole[:8], whole[1:9]), devices=[device])


def test_the_report_has_the_devices_element_values_error_bound_and_line():
    with pytest.raises(ParityError) as caught:
        check_parity(grow, 2, (floats(0, 0), floats(0, 0)), devices=[Tampered("gpu", ops.EXP, off_by(6))])
    lines = str(caught.value).splitlines()
    assert lines[:5] == [
        "gpu and reference differ at out[0] (2 of 2 elements)",
        "  gpu        1.0000007",
        "  reference  1.0",
        "  error      7.15e-07, against a bound of 4.77e-07",
        "thread 0 writes it here:",
    ]
    assert lines[5].startswith(f'  File "{__file__}", line {grow.python_function.__code__.co_firstlineno + 3}')
    assert lines[6].strip() == "out[i] = math.exp(x[i])"
    assert lines[-1].startswith("check_parity(grow, ")
    assert isinstance(caught.value, AssertionError)


@pytest.mark.parametrize(
    ("name", "kernel", "op", "allowed", "too_many"),
    [("gpu", saxpy, ops.MUL, 0, 1), ("gpu", grow, ops.EXP, 3, 10), ("webgpu:9", grow, ops.EXP, 7, 20)],
)
def test_each_device_is_held_to_its_own_promise(name, kernel, op, allowed, too_many):
    args = arguments()[-3 if kernel is grow else 0 :][:: 2 if kernel is grow else 1]
    assert check_parity(kernel, 100, args, devices=[Tampered(name, op, off_by(allowed))]) == {name: 100}
    with pytest.raises(ParityError, match=f"{name} and reference differ"):
        check_parity(kernel, 100, args, devices=[Tampered(name, op, off_by(too_many))])


def test_two_ieee_devices_must_have_the_same_bits_within_the_bound_too():
    devices = [Tampered("one", ops.EXP, off_by(0)), Tampered("other", ops.EXP, off_by(1))]
    with pytest.raises(ParityError, match="one and other differ"):
        check_parity(grow, 1, (floats(1), floats(0)), devices=devices)


def test_a_missing_store_shows_even_where_the_output_held_the_answer():
    lazy = Tampered("lazy", ops.STORE, lambda *_: None)
    with pytest.raises(ParityError, match="may never have written it"):
        check_parity(grow, 1, (floats(0), floats(1)), devices=[lazy])


def test_a_write_between_the_elements_of_a_view_is_found():
    def spill(interpreter, instr, mask):
        Interpreter.instr(interpreter, instr, mask)
        np.lib.stride_tricks.as_strided(interpreter.memory(instr.buffer), (2,), (4,))[1] = 7

    with pytest.raises(ParityError, match="in or beside out"):
        check_parity(grow, 2, (floats(0, 0), floats(0, 0, 0)[::2]), devices=[Tampered("sloppy", ops.STORE, spill)])


def test_an_error_on_one_device_alone_is_a_parity_error():
    def fail(*_):
        raise IndexError("somewhere")

    with pytest.raises(ParityError, match="IndexError on strict but not on reference"):
        check_parity(saxpy, 100, arguments(), devices=[Tampered("strict", ops.CHECK, fail)])


def test_a_lost_atomic_is_found_in_a_float_sum():
    def drop_one(interpreter, instr, mask):
        Interpreter.instr(interpreter, instr, mask & (interpreter.threads != 500))

    with pytest.raises(ParityError, match=r"differ at total\[0\]"):
        args = np.ones(1000, np.float32), floats(0)
        check_parity(atomic_sum, 1000, args, devices=[Tampered("lossy", ops.ATOMIC_ADD, drop_one)])


def test_a_sum_may_overflow_on_its_way_to_a_finite_result():
    x = floats(3e38, 3e38, -3e38, -3e38, 5)[np.newaxis]
    exact = lambda x: math.fsum(x[0]) / 5  # noqa: E731
    assert check_parity(row_means, 1, (x, floats(0)), devices=["cpu"], reference=exact) == {"reference=": 1, "cpu": 1}
    with pytest.raises(ParityError, match="differ"):
        check_parity(row_means, 1, (abs(x), floats(0)), devices=[], reference=lambda x: -1e38)


@pytest.mark.parametrize("huge", [np.finfo(np.float64).max, 1e308])
def test_a_reference_in_f64_may_overflow_where_the_kernel_does_not(huge):
    x, out = np.array([[huge, -huge, -huge], [1, 2, 3], [np.inf, -huge, -huge]]), np.zeros(3)
    backwards = lambda x: x[:, ::-1].cumsum(1)[:, -1] / 3  # noqa: E731
    assert check_parity(row_means, 3, (x, out), devices=[], reference=backwards) == {"reference=": 1}
    with pytest.raises(ParityError, match=r"differ at out\[1\] \(2 of 3"):
        check_parity(row_means, 3, (x, out), devices=[], reference=lambda x: np.full(3, np.nan))


def test_outputs_may_be_described_and_inputs_may_not():
    assert check_parity(grow, 2, dict(x=floats(1, 2), out=output(kp.f32, 2)), devices="cpu") == {"cpu": 2}
    with pytest.raises(ParityError, match=r"out\[2\] is left unwritten"):
        check_parity(grow, 2, dict(x=floats(1, 2), out=output(kp.f32, 3)), devices="cpu")
    with pytest.raises(TypeError, match="only fuzz draws"):
        check_parity(grow, 2, (array(kp.f32, 2), floats(1, 2)))


def test_a_check_that_cannot_fail_does():
    with pytest.raises(NothingCompared, match="name a device"):
        check_parity(saxpy, 100, arguments(), devices=["reference"])
    with pytest.raises(NothingCompared, match="wrote no element"):
        check_parity(saxpy, 0, arguments(), devices=["cpu"])
    with pytest.raises(NothingCompared, match="any value"):
        check_parity(grow, 1, (floats(88), floats(0)), devices=[Tampered("webgpu:9", ops.EXP, off_by(-(2**22)))])


def test_the_order_of_atomics_is_the_devices_own():
    def backwards(interpreter, instr, mask):
        Interpreter.instr(interpreter, instr, mask)
        interpreter.values[instr][mask] = interpreter.values[instr][mask][::-1]

    args = floats(1, -2, 3, 4), floats(0, 0, 0, 0), ints(0)
    with pytest.warns(UserWarning, match="most of kept is far from what gpu gives"):
        assert check_parity(compaction, 4, args, devices=[Tampered("gpu", ops.ATOMIC_ADD, backwards)]) == {"gpu": 2}


def test_a_few_equal_elements_do_not_excuse_many_that_no_bound_holds():
    @kp.kernel
    def root(x, out, factor):
        i = kp.global_id()
        guess = x[i]
        while abs(guess * guess - x[i]) > 1e-6 * x[i]:
            guess = (guess + x[i] / guess) / 2
        out[i] = guess * factor

    x = floats(0, 2, 9, 100, 1000)
    assert check_parity(root, 5, (x, x * 0, 1.0), devices=[], reference=lambda x: np.sqrt(x)) == {"reference=": 5}
    with pytest.raises(NothingCompared, match="most of out is far"):
        check_parity(root, 5, (x, x * 0, 2.0), devices=[], reference=lambda x: np.sqrt(x))


def test_a_device_that_lacks_a_type_is_passed_over_aloud_unless_it_was_named(monkeypatch):
    narrow = Tampered("narrow", None, None)
    narrow.supports = lambda dtype: dtype is not kp.f64
    monkeypatch.setattr("kernelpy.runtime.devices.devices", lambda: [kp.device("cpu"), narrow])
    args = np.ones(1), np.ones(1)
    with pytest.warns(UserWarning, match="not checked on narrow, which lacks f64"):
        assert check_parity(grow, 1, args) == {"cpu": 1}
    with pytest.raises(kp.DeviceError, match="needs f64"):
        check_parity(grow, 1, args, devices=[narrow])


def test_only_fuzz_imports_hypothesis():
    assert run_python("import sys, kernelpy.testing; print('hypothesis' in sys.modules)") == "False"
