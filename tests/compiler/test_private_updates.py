"""Which augmented assignments are proved to be private, and that those cost what a load and a store do."""

import random
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile

ALONE = "def update(out, rows, x, at, n, wide):\n    i = kp.global_id()\n"
IN_A_GROUP = ALONE + "    t, g, sh = kp.local_id(), kp.group_id(), kp.shared(64, kp.f32)\n"
IN_A_PLANE = ALONE + "    j = kp.global_id(1)\n"
LAUNCHES = {ALONE: (16, None), IN_A_GROUP: (16, 8), IN_A_PLANE: ((4, 4), None)}

PRIVATE = {
    ALONE: [
        "out[i] += x[i]",
        "out[i] *= 2; out[i] -= x[i]; out[i] **= 2",
        "for k in range(n): rows[i, k] += x[k]",
        "rows[i, at[i]] += 1",
        "rows[at[0], i] += 1",
        "out[2 * i] += 1; out[2 * i + 1] += 1",
        "out[(i << 2) + 3] += 1",
        "for k in range(5): out[5 * i + k] += 1",
        "for k in range(0, 6, 2): out[6 * i + k] += 1;     out[6 * i + k + 1] += 1",
        "for k in range(n): out[i * n + k] += 1",
        "start = i * (n + 1); for k in range(n + 1): out[start + k] += 1",
        "for k in range(len(x)): out[i * len(x) + k] += 1",
        "for k in range(n): for m in range(2): out[(i * n + k) * 2 + m] += 1",
        "for k in range(n): for m in range(n): out[(i * n + k) * n + m] += 1",
        "for k in range(n): out[k * kp.grid_size() + i] += 1",
        "for k in range(i * n, min((i + 1) * n, len(out))): out[k] += 1",
        "if i < n: for k in range(3): out[k * n + i] += 1",
        "out[i * 64] += 1",
        "out[-1 - i] += 1",
        "out[i ^ 5] += 1",
        "out[kp.i64(i)] += 1",
        "out[kp.u32(i) * 3] += 1",
        "out[i + len(x)] += 1",
        "if i < len(out): out[i - 1] += 1",
        "if i < len(out): out[len(out) - 1 - i] += 1",
        "if i < n: out[(i + 1) % n] += 1",
        "if i < n: out[i] += 1;     out[i + n] += 1",
        "rows[i // 4, i % 4] += 1",
        "rows[divmod(i, rows.shape[1])] += 1",
        "for k in range(i, len(out), kp.grid_size()): out[k] += 1",
        "while i < len(out): out[i] += 1;     i += kp.grid_size()",
        "if i == 0: out[at[0]] += 1",
        "if i < 1: out[3] += 1",
        "if not i: out[3] += 1",
        "if i == n: out[3] += 1",
        "if i != 0: return; for k in range(n): out[0] += x[k]",
        "if i == 0 and x[0] > 0: out[3] += 1",
        "if i == 0: out[0] += 1; else: out[i] += 2",
        "out[2 * i] += 1; kp.atomic_add(out, 2 * at[i] * 0 + 1, 1)",
    ],
    IN_A_GROUP: [
        "out[i] += 1",
        "out[8 * g + t] += 1",
        "rows[g, t] += 1",
        "if t == 0: out[g] += 1",
        "if t == 7 and g == 0: out[0] += 1",
        "for k in range(t, rows.shape[1], 8): rows[g, k] += 1",
        "for k in range(g, len(rows), kp.num_groups()): rows[k, t] += 1",
        "out[i] += 1; kp.barrier(); out[8 * g + 7 - t] += 1",
        "sh[t] += 1",
        "sh[t] += 1; kp.barrier(); sh[7 - t] += 1",
        "if t == 0: sh[at[0]] += 1",
        "for k in range(t, 64, 8): sh[k] += 1",
        "s = 4; while s > 0: kp.barrier();     if t < s: sh[t] += sh[t + s];     s //= 2",
        "s = 1; while s < 8: kp.barrier();     if 2 * s * t < 8: sh[2 * s * t] += sh[2 * s * t + s];     s *= 2",
        "for k in range(3): kp.barrier();     s = 1 << k;     if t < 4 >> k: sh[2 * s * t] += sh[2 * s * t + s]",
        "for k in range(n): sh[(t + k) % 8] += 1;     kp.barrier()",
        "for k in range(n): kp.barrier();     if t == k: sh[0] += 1",
    ],
    IN_A_PLANE: [
        "rows[i, j] += 1",
        "for k in range(n): rows[j, i] += x[k]",
        "if j == 0: out[i] += 1",
        "if j < 4: out[4 * i + j] += 1",
        "if j < n: out[i * n + j] += 1",
        "out[i * kp.grid_size(1) + j] += 1",
        "out[i * rows.shape[1] + j] += rows[i, j]",
        "if i == j: out[i] += 1",
    ],
}
SHARED = {
    ALONE: [
        "out[0] += x[i]",
        "out[at[i]] += 1",
        "out[i // 2] += 1",
        "out[i % 4] += 1",
        "out[i] += 1; out[i + 1] += 1",
        "for k in range(6): out[5 * i + k] += 1",
        "for k in range(n + 1): out[i * n + k] += 1",
        "for k in range(wide): out[i * wide + k] += 1",  # a NumPy scalar wraps
        "out[kp.u8(i)] += 1",
        "for k in range(i, len(out), 8): out[k] += 1",
        "while i < len(out): out[i] += 1;     i += 8",
        "if i < 2: out[0] += 1",
        "if i == at[i]: out[0] += 1",
        "if i == 0 or x[0] > 0: out[3] += 1",
        "out[i] += 1; kp.atomic_add(out, at[i], 1)",
    ],
    IN_A_GROUP: [
        "out[g] += 1",
        "out[t] += 1",
        "if t == 0: out[0] += 1",
        "out[i] += 1; kp.barrier(); out[i + 1] += 1",  # a barrier does not hold back another workgroup
        "sh[0] += 1",
        "sh[t] += 1; sh[7 - t] += 1",
        "sh[t] += 1; if n > 9: kp.barrier(); sh[7 - t] += 1",
        "for k in range(n): sh[t] += 1;     kp.barrier();     sh[7 - t] += 1",
        "for k in range(n): sh[(t + k) % 8] += 1",
        "for k in range(n): sh[(t + k) % 8] += 1;     if k % 2: kp.barrier()",
        "for k in range(n): if t == k: sh[0] += 1",
    ],
    IN_A_PLANE: ["out[i] += 1", "out[3 * i + j] += 1", "rows[i, j] += 1; rows[j, i] += 1"],
}


def lines(body):
    """Statements are parted by `; `, and what follows `: ` is indented."""
    for statement in body.split("; "):
        indent, parts = len(statement) - len(statement.lstrip()), statement.strip().split(": ")
        for depth, part in enumerate(parts):
            yield " " * (4 + indent + 4 * depth) + part + ":" * (depth < len(parts) - 1)


def make(header, body):
    if header is IN_A_GROUP:
        body = f"for k in range(t, 64, 8): sh[k] = k; kp.barrier(); {body}; kp.barrier(); x[i] = sh[t]"
    return kp.kernel_from_source(header + "\n".join(lines(body)), workgroup=LAUNCHES[header][1])


def arguments():
    out, rows, x = np.ones(1000, np.float32), np.ones((20, 20), np.float32), np.ones(32, np.float32)
    return out, rows, x, np.arange(32, dtype=np.int32) // 8, 5, np.int32(5)


def cases(table):
    return pytest.mark.parametrize(
        ("header", "body"), [pytest.param(header, body, id=body) for header, some in table.items() for body in some]
    )


def spelled_out(body):
    return re.sub(r"(\w+\[[^;:=]*\]) ([-+*]+)= ", r"\1 = \1 \2 ", body)


@cases(PRIVATE)
def test_a_private_update_is_a_load_and_a_store(header, body):
    kernel, grid = make(header, body), LAUNCHES[header][0]
    plain = make(header, spelled_out(body)).source("ir", *arguments(), grid=grid)
    assert "] +=" not in spelled_out(body)
    assert kernel.source("ir", *arguments(), grid=grid).count("atomic") == plain.count("atomic")
    kernel[grid](*arguments(), device="reference")  # which would find the race of a wrong proof


@pytest.mark.parametrize("target", ["ir", "llvm", "cuda", "wgsl", "spirv"])
@cases({header: some[:1] + some[-2:-1] for header, some in PRIVATE.items()})
def test_its_code_is_the_same(header, body, target):
    first, second = (
        make(header, text).source(target, *arguments(), grid=LAUNCHES[header][0]) for text in (body, spelled_out(body))
    )
    assert first == second


def test_it_keeps_its_wide_accesses():
    kernel = make(ALONE, "out[i] += x[i]")
    assert "kp_Pack<f32, 4>" in kernel.source("cuda", *arguments())
    assert "array<vec4<f32>>" in kernel.source("wgsl", *arguments())


@cases(SHARED)
def test_an_update_that_threads_may_share_is_atomic(header, body):
    kernel, grid = make(header, body), LAUNCHES[header][0]
    assert kernel.source("ir", *arguments(), grid=grid).count("atomic") == body.count("+= 1") + body.count("+= x") + (
        body.count("atomic")
    )
    kernel[grid](*arguments(), device="reference")


# An update; a grid and an `n` with which it is private; and ones with which it is not. `out` has 1000 elements.
AT_SOME_LAUNCHES = [
    (ALONE, "out[i * n] += 1", (16, 5), (16, 0)),
    (ALONE, "out[i + n] += 1", (16, 5), (1005, -5)),
    (ALONE, "out[i - 1] += 1", (1000, 0), (1001, 0)),
    (ALONE, "out[len(out) - 1 - i] += 1", (1000, 0), (1001, 0)),
    (ALONE, "out[i] += 1; out[i + len(out) // 2] += 1", (500, 0), None),
    (ALONE, "out[i] += 1; out[i + n] += 1", (16, 16), (17, 16)),
    (ALONE, "for k in range(9): out[k * n + i] += 1", (16, 16), (16, 15)),
    (ALONE, "for k in range(len(x)): out[i * n + k] += 1", (16, 32), (16, 31)),
    (ALONE, "for k in range(32): out[at[k]] += 1", (1, 0), (2, 0)),
    (IN_A_PLANE, "out[i * n + j] += 1", ((9, 70), 70), ((9, 70), 69)),
    (IN_A_PLANE, "out[4 * i + j] += 1", ((70, 4), 0), ((70, 5), 0)),
    (IN_A_PLANE, "out[(i * n + j) * 3 + kp.global_id(2)] += 1", ((4, 5, 3), 5), ((4, 6, 3), 5)),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "body", "private", "shared"), AT_SOME_LAUNCHES, ids=[x[1] for x in AT_SOME_LAUNCHES]
)
def test_a_launch_tests_what_the_proof_took_from_its_sizes(device, header, body, private, shared):
    kernel, (_, rows, x, at, _, wide) = make(header, body), arguments()
    code = compile("if True:\n" + "\n".join(lines(body.replace("kp.global_id(2)", "last"))), "", "exec")
    for grid, n in [private] * 3 + [shared or private, private]:
        out, right = kp.zeros(1000, kp.f32, device), np.zeros(1000, np.float32)
        is_atomic = "atomic" in make(header, body).source("ir", right, rows, x, at, n, wide, grid=grid)
        assert is_atomic == ((grid, n) == shared)
        kernel[grid](out, *(kp.asarray(each, device=device) for each in (rows, x, at)), n, wide)
        for position in np.ndindex(grid):
            exec(code, dict(zip(("i", "j", "last"), position, strict=False), out=right, x=x, at=at, n=n))
        assert out.numpy().tolist() == right.tolist()


def test_a_proof_takes_no_more_from_the_launch_than_it_needs():
    kernel, (out, *others, _, wide) = make(IN_A_PLANE, "out[i * n + j] += 1"), arguments()
    for grid, n in [((1, 1), 7), ((9, 70), 70), ((70, 9), 9), ((30, 2), 30)]:
        kernel[grid](out, *others, n, wide, device="reference")
    assert max(map(len, kernel._specialisations.values())) == 1


def test_only_the_updates_that_need_it_become_atomic():
    source = make(ALONE, "rows[0, i] += 1; rows[1, at[i]] += 1; out[i] += 1").source("ir", *arguments())
    assert re.findall(r"(store|atomic)\w* @(\w+)", source) == [("store", "rows"), ("atomic", "rows"), ("store", "out")]


def test_many_unrolled_updates_stay_private():
    source = make(ALONE, "for k in kp.unroll(range(100)): out[100 * i + k] += 1").source("ir", *arguments())
    assert source.count("store") == 100


def test_the_elements_of_a_tile_count_as_threads():
    @kp.kernel
    def add(out, step: kp.Const, spread: kp.Const):
        out[kp.global_id() * step + tile.columns(4) // spread] += 1

    def is_atomic(*constants):
        return "atomic" in add.source("ir", np.zeros(64, np.int32), *constants)

    assert (is_atomic(4, 1), is_atomic(3, 1), is_atomic(4, 2)) == (False, True, True)


def random_index(rng, names, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(names)
    x, y = random_index(rng, names, depth - 1), random_index(rng, names, depth - 2 if depth > 1 else 0)
    c, n = rng.choice([1, 2, 3, 4, 8, 16]), rng.choice(["n", "len(x)", "kp.grid_size()"])
    forms = [f"{x} + {y}", f"{x} - {y}", f"{x} * {c} + {y}", f"{x} * {n} + {y}", f"{x} + {c}", f"{x} - {c}"]
    forms += [f"{x} // {c}", f"{x} % {c}", f"{x} % {n}", f"{x} ^ {c}", f"min({x}, {y})", f"kp.i32(kp.i8({x} * 16))"]
    return f"({rng.choice(forms)})"


@pytest.mark.slow
@pytest.mark.parametrize("header", [ALONE, IN_A_GROUP], ids=["alone", "in a group"])
def test_no_proof_of_a_random_index_is_wrong(header):
    rng, proved = random.Random(0), 0
    names = ["i", "k", "t", "g"] if header is IN_A_GROUP else ["i", "i", "k"]
    for _ in range(60):
        array = rng.choice(["out", "sh"]) if header is IN_A_GROUP else "out"
        loop = rng.choice(["range(1)", "range(3)", "range(n)", "range(i, 40, kp.grid_size())", "range(i, i + 2)"])
        body = f"for k in {loop}: pass"
        for _ in range(rng.choice([1, 1, 2])):
            guard = rng.choice(["True", "True", "i < n", f"{rng.choice(names)} == {rng.choice([0, 'k', 'n'])}"])
            body += f";     e = {random_index(rng, names, 2)}"
            body += f";     if {guard} and -len({array}) <= e < len({array}): {array}[e] += 1"
            body += ";     kp.barrier()" * (header is IN_A_GROUP and "i" not in loop and rng.random() < 0.5)
        kernel = make(header, body)
        proved += "atomic" not in kernel.source("ir", *arguments())
        out, *others, _, wide = arguments()
        for grid, n in [(2, 5), (5, 5), (16, 16), (40, 5), (40, -3)] if header is ALONE else [(8, 8), (24, 5)]:
            kernel[grid](out[: rng.choice([30, 1000])], *others, n, wide, device="reference")
    assert proved > 5
