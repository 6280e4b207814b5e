"""Random programs with tangled control flow, run as kernels and as plain Python. A failure prints the program."""

import random
import types

import numpy as np
import pytest

import kernelpy as kp
from tests.support.values import assert_same, small_numbers

GROUP, GROUPS = 20, 3


class Writer:
    """`a`, `b` and `c` differ between threads; `u` and `v` are the same in a whole workgroup."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.helpers = []

    def number(self, names):
        a, b, n = self.choose(names), self.choose(names), self.random.randint(1, 9)
        forms = [f"{a} + {b}", f"{a} * {n} - {b}", f"{a} ^ {b} + {n}", f"max({a}, {b}) + {n}", f"x[{a} % 16]"]
        return self.choose([*forms, f"{a} // {n} + {b}", f"{a} if {self.test(names)} else {n}", str(n)])

    def test(self, names):
        a, b, n = self.choose(names), self.choose(names), self.random.randint(2, 5)
        return self.choose([f"{a} % {n} == 0", f"{a} < {b} + {n}", f"{a} & 1 and {b} % {n}", f"{a} > 70 or {b} & {n}"])

    def block(self, depth, jumps, is_uniform):
        """`jumps` are the statements that may leave the block. All threads of a workgroup run a uniform one."""
        lines = []
        for _ in range(self.random.randint(2, 3)):
            lines += self.statement(depth, jumps, is_uniform)
        return [f"    {line}" for line in lines]

    def statement(self, depth, jumps, is_uniform):
        stays_uniform = is_uniform and self.random.random() < 0.7
        names, variable = "uv" if stays_uniform else "abcuv", self.choose("abc")
        if is_uniform and not stays_uniform:
            jumps = []
        kinds = ["assign", "store"] + ["jump"] * bool(jumps) + ["exchange", "reduce", "uniform"] * is_uniform
        kind = self.choose(kinds + ["if", "if", "for", "while", "unrolled", "call"] * (depth > 0))
        in_loop = [*jumps, "break", "continue"]
        if kind == "assign":
            return [f"{variable} = ({self.number('abcuv')}) % 101"]
        if kind == "store":
            return [f"row[{self.choose('abuv')} % 4] += {self.number('abc')}"]
        if kind == "jump":
            return [f"if {self.test(names)}:", f"    {self.choose(jumps)}"]
        if kind == "exchange":
            read = f"{variable} = part[(t + {self.choose('abu')}) % {GROUP}]"
            return [f"part[t] = {self.choose('abc')}", "kp.barrier()", read, "kp.barrier()"]
        if kind == "reduce":
            return [f"{self.choose('abuv')} = kp.group_sum({variable}) % 101"]
        if kind == "uniform":
            return [f"{self.choose('uv')} = ({self.number('uv')}) % 101"]
        if kind == "call":
            return [f"{variable} = {self.helper(depth - 1)}(b, c, a, u, v, x, row) % 101"]
        if kind == "if":
            then, otherwise = (self.block(depth - 1, jumps, stays_uniform) for _ in range(2))
            return [f"if {self.test(names)}:", *then, *self.choose([[], ["else:", *otherwise]])]
        k, count = f"k{depth}", f"{self.choose(names)} % 4"
        header = {
            "for": [f"for {k} in range({self.choose([count, '3', f'{count}, -2, -2'])}):"],
            "while": [f"{k} = {count}", f"while {k} > 0:", f"    {k} -= 1"],
            "unrolled": [f"for {k} in (1, 2):"],
        }[kind]
        return [*header, f"    {variable} = ({variable} + {k}) % 101", *self.block(depth - 1, in_loop, stays_uniform)]

    def helper(self, depth):
        body = self.block(depth, ["return a", "return b + 1", "return 3"], is_uniform=False)
        name = f"helper{len(self.helpers)}"
        self.helpers.append("\n".join([f"def {name}(a, b, c, u, v, x, row):", *body, "    return a + b + c\n"]))
        return name

    def program(self, has_barriers):
        body = self.block(3, [], has_barriers) + self.block(1, ["return"], has_barriers)
        start = ["def generated(x, out):", "    i = kp.global_id()", "    a, b, c, row = i, x[i % 16], 7, out[i]"]
        start.append("    u, v = x[1], x[0]")
        if has_barriers:
            start.append(f"    t, u, part = kp.local_id(), kp.group_id(), kp.shared({GROUP}, kp.i32)")
        end = "    row[4] = a + 101 * (b + 101 * (c + 101 * (u + v)))"
        return "\n".join([*self.helpers, *start, *body, end])


def run_in_python(text, x, out):
    """Each thread is a generator, which yields at a barrier or a sum."""
    text = text.replace("kp.barrier()", "yield 0").replace("kp.group_sum(", "(yield ").replace("kp.shared(", "shared(")
    code = compile(text + "\n    return\n    yield", "<generated>", "exec")
    for group in range(GROUPS):
        part, threads = [None] * GROUP, []
        for t in range(GROUP):
            ids = {"global_id": group * GROUP + t, "local_id": t, "group_id": group}
            positions = types.SimpleNamespace(i32=int, **{name: lambda n=n: n for name, n in ids.items()})
            scope = {"kp": positions, "shared": lambda *_, part=part: part}
            exec(code, scope)
            threads.append(scope["generated"](x, out))
        total = None
        while None not in (values := [_resume(thread, total) for thread in threads]):
            total = sum(values)


def _resume(thread, value):
    try:
        return thread.send(value)
    except StopIteration:
        return None


@pytest.mark.parametrize("has_barriers", [False, True], ids=["independent", "with barriers"])
@pytest.mark.parametrize("seed", range(8))
def test_a_generated_program_means_what_it_does_in_python(device, seed, has_barriers):
    text = Writer(seed).program(has_barriers)
    print(text)
    x, out = small_numbers(16, seed=seed), np.zeros((GROUP * GROUPS, 5), np.int32)
    expected = out.tolist()
    run_in_python(text, x.tolist(), expected)
    kp.kernel_from_source(text, workgroup=GROUP if has_barriers else None)[len(out)](x, out, device=device)
    assert_same(out, expected)
