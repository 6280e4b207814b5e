"""Operations on whole rows compile to the loops that one would write."""

import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.analysis.effects import buffers
from kernelpy.ir import ops
from kernelpy.ir.nodes import If, Space
from kernelpy.ir.traversal import instructions, loops, walk
from tests.support.compiling import count, translation


def compiled(body, width=100):
    kernel = kp.kernel_from_source("def k(x, y, out, n):\n    i = kp.global_id()\n    " + body.replace("\n", "\n    "))
    return translation(kernel, *np.ones((3, 8, width), np.float32), 5, grid=8).optimised


def inner_ops(program):
    """Those in the last loop, without the ones on cells."""
    return [
        instr.op.name for instr in instructions(loops(program.body)[-1].body) if instr.op not in (ops.READ, ops.WRITE)
    ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("out[i] = x[i]", "load store"),
        ("out[i, :] += 1", "load add store"),
        ("out[i, 1:] = 2 * y[i, :-1] + x[i, 0]", "load mul add add store"),
        ("out[i, 0] = x[i].sum()", "load add"),
        ("out[i, 0] = x[i].max()", "load max"),
        ("out[i, 0] = np.dot(x[i], y[n])", "load load mul add"),
        ("out[i, 0] = np.linalg.norm(x[i] - y[n])", "load load sub mul add"),
        ("d = x[i] - y[n]\nout[i, 0] = (d * d).sum()", "load load sub mul add"),
        ("out[i, 0] = sum(v * v for v in x[i])", "load mul add"),
        ("out[i, 0] = min(abs(v) for v in x[i])", "load abs min"),
        ("out[i] = out[i] * out[i]", "load load mul store"),
    ],
)
def test_one_loop_with_no_check_copy_or_atomic(body, expected):
    program = compiled(body)
    assert inner_ops(program) == expected.split()
    assert len(loops(program.body)) == 1
    assert not buffers(program.body, Space.LOCAL)


@pytest.mark.parametrize(
    "body",
    [
        "x[i, 1:] = x[i, :-1]",
        "x[i, n:] += x[i, : x.shape[1] - n]",
        "x[i] -= 2 * x[n]",
        "x[i, 1::2] = x[i, :-1:2]",
        "a, b = x[i], y[i]\nfor _ in range(n):\n    b[1:-1] = a[:-2] + a[2:]\n    a, b = b, a",
    ],
)
def test_a_row_too_long_to_copy_may_overlap_its_source(body):
    program = compiled(body, width=100_000)
    messages = [instr.message.template for instr in instructions(program.body) if instr.op is ops.CHECK]
    assert not buffers(program.body, Space.LOCAL)
    assert not any("overlaps" in message for message in messages)


def test_a_row_too_long_to_copy_is_refused_if_it_needs_a_copy():
    with pytest.raises(kp.CompileError, match=r"(?s)overlaps the left.*524,288 bytes.*line 3"):
        compiled("x[i] = x[i, ::-1]", width=100_000)
    with pytest.raises(kp.CompileError, match=r"(?s)x may be written before it is used.*line 3"):
        compiled("d = x[i] + 1\nx[i, 0] = 0\nout[i] = d", width=100_000)
    flip = kp.kernel_from_source("def flip(x, j, k):\n    x[j] = x[k, ::-1]")
    flip[1](x := np.arange(2000).reshape(2, 1000), 0, 1, device="reference")
    assert x[0, 0] == 1999
    with pytest.raises(ValueError, match="overlaps the left"):
        flip[1](x, 1, -1, device="reference")


def test_rows_of_one_array_are_swapped_without_a_branch():
    program = compiled("a, b = x[i], x[n]\nfor _ in range(n):\n    b[0] = a[1]\n    a, b = b, a")
    assert not any(isinstance(statement, If) for statement in walk(program.body))


def test_a_long_generator_is_a_loop_unless_it_needs_constants():
    assert len(loops(compiled("out[i, 0] = sum(x[i, k % 7] for k in range(100_000))").body)) == 1
    assert not loops(compiled("t = (x, y) * 50\nout[i, 0] = sum(t[k][i, 0] for k in range(100))").body)
    assert not loops(compiled("t = (x[i, 0], y[i, 0]) * 50\nout[i, 0] = sum(t[k] for k in range(100))").body)
    assert count(compiled("out[i, 0] = kp.local(sum(k for k in range(100)), kp.f32)[0]"), ops.ADD) == 0


def test_a_local_array_is_compiled_again_for_another_class_of_lengths():
    kernel = kp.kernel_from_source("def k(x):\n    t = x.copy()\n    x[0] = 0\n    x[:] = t[::-1]")
    for length, room in [(3, 3), (40, 64), (64, 64), (65, 128), (3, 3), (17, 32)]:
        kernel[1](x := np.arange(length), device="reference")
        assert x.tolist() == [*range(length)][::-1]
        assert re.search(rf"local @t: i64\[i32\({room}\)\]", kernel.source("ir", x, grid=1))


def test_the_copies_of_a_slice_have_its_length():
    program = compiled("v = y[i, :8]\nfor _ in range(n):\n    v = v + (np.roll(v, 1) - v * v)\nout[i, :8] = v")
    assert {array.size for array in buffers(program.body, Space.LOCAL)} == {8}
