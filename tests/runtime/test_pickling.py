"""Kernels, and what they are launched with, in other processes."""

import copy
import pickle
import textwrap

import numpy as np
import pytest

import kernelpy as kp
from tests.support.running import output_of, start_python
from tests.support.values import DTYPES, assert_same, counting

cloudpickle = pytest.importorskip("cloudpickle")


@kp.autotune(workgroup=[1, 2])
@kp.kernel
def tuned(x):
    x[kp.global_id()] += 1


def test_what_can_be_imported_goes_by_name():
    public = [member for name, member in vars(kp).items() if callable(member) and not name.startswith("_")]
    for thing in (tuned, tuned.kernel, kp.vjp(tuned.kernel), *DTYPES, *public):
        for pickler in (pickle, cloudpickle):
            assert pickle.loads(pickler.dumps(thing)) is thing
    assert len(pickle.dumps(tuned)) < 100


def test_arrays_devices_and_vectors_pickle(device):
    x, m = kp.asarray(counting(3, 4), device=device)[::-1, 1:], kp.mat2x3(counting(2, 3))
    theirs, their_device, their_m = pickle.loads(pickle.dumps((x, device, m)))
    assert theirs.device is their_device is device
    assert_same(theirs, x.numpy())
    assert (repr(their_m), their_m.dtype) == (repr(m), kp.i32)


def test_a_local_kernel_needs_cloudpickle_and_keeps_its_options():
    @kp.kernel(workgroup=4, checked=False)
    def local(x, value=7):
        x[kp.local_id()] = value + kp.group_size()

    with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
        pickle.dumps(local)
    assert copy.deepcopy(local) is local
    theirs, x = pickle.loads(cloudpickle.dumps(local)), np.zeros(4, np.int32)
    theirs[1](x)
    assert_same(x, [11] * 4)
    assert theirs.source("ir", x) == local.source("ir", x)


SENDER = """
    from __future__ import annotations

    import functools, multiprocessing, sys
    from typing import NamedTuple

    import cloudpickle, numpy as np
    import kernelpy as kp
    from kernelpy import Const, sqrt

    OFFSET = kp.vec2(100, 200)

    class Scale(NamedTuple):
        factor: kp.f32

        def of(self, x):
            return self.factor * x

        def launch(self, x):
            main[len(x)](x)

    @kp.derivative(lambda y, x: 1000.0)
    def root(x):
        return sqrt(x)

    HELPERS = {"root": functools.partial(lambda function, x: function(x), root)}

    @kp.kernel
    def main(x, repeats: Const = 1):
        scale = Scale(2)
        for _ in kp.unroll(range(repeats)):
            x[kp.global_id()] = scale.of(HELPERS["root"](x[kp.global_id()])) + OFFSET.x

    @kp.kernel
    def roots(x, out):
        out[kp.global_id()] = root(x[kp.global_id()])

    def closure(step):
        return kp.kernel(lambda x: (main(x), kp.atomic_add(x, kp.global_id(), step), None)[-1])

    @kp.autotune(times=[3], workgroup=[1, 2])
    @kp.kernel
    def tuned(x, times: Const):
        x[kp.global_id()] *= times

    def from_text(number):
        return kp.kernel_from_source(f"def f(v): return v + {number}\\ndef k(x): x[kp.global_id()] = f(x[0] * 0)")

    def from_cells():
        import linecache

        for number, cell in enumerate(["def negated(v): return -v", "@kp.kernel\\ndef cell(x): x[0] = negated(x[0])"]):
            linecache.cache[f"<cell {number}>"] = len(cell), None, [cell], f"<cell {number}>"
            exec(compile(cell, f"<cell {number}>", "exec", dont_inherit=True), globals())
        return globals()["cell"]

    def is_own(kernels):
        x = np.float32([4, 9])
        kernels[0][2](x)
        return kernels == [main, tuned, tuned.kernel], x.tolist()

    if __name__ == "__main__":
        from dask.base import tokenize

        kernels = [main, closure(0.5), tuned, from_text(5), from_text(6), from_cells(), kp.vjp(roots)]
        before = list(map(tokenize, kernels))
        main[2](np.float32([1, 1]))
        tuned[2](np.float32([1, 1]))
        assert before == list(map(tokenize, kernels)) and len({*before, tokenize(closure(0.25))}) == 8
        assert tokenize(closure(0.5)) == before[1]
        with open(sys.argv[1], "wb") as file:
            cloudpickle.dump([*kernels, Scale], file)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(is_own, ([main, tuned, tuned.kernel],)))
"""

RECEIVER = """
    import pickle, sys
    import numpy as np

    *kernels, cell, backward, Scale = pickle.load(open(sys.argv[1], "rb"))
    launches = [kernel[2] for kernel in kernels] + [cell[1], Scale(0).launch]
    launches.append(lambda x: backward[2](x + 0, x + 0, grads={"out": np.float32([1, 2]), "x": x}))
    for launch in launches:
        launch(x := np.float32([4, 9]))
        print(*x)
    kernels[0][3](x)
"""


def test_kernels_of_a_script_reach_a_process_that_has_no_source(tmp_path):
    pytest.importorskip("dask")
    script, payload = tmp_path / "sender.py", tmp_path / "kernels.pickle"
    script.write_text(textwrap.dedent(SENDER))
    assert output_of(start_python(script, payload)) == "(True, [104.0, 106.0])"
    script.unlink()
    out, errors = start_python("-c", textwrap.dedent(RECEIVER), payload).communicate(timeout=300)
    expected = [(104, 106), (104.5, 106.5), (12, 27), (5, 5), (6, 6), (-4, 9), (104, 106), (1004, 2009)]
    assert [tuple(map(float, line.split())) for line in out.splitlines()] == expected, errors
    assert "IndexError" in errors
    assert 'scale.of(HELPERS["root"]' in errors
