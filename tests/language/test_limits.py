"""Past a limit, a kernel is refused with the figure and the limit. Just inside it, the kernel works."""

import dataclasses
import re
import textwrap

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import limits
from tests.support.devices import only_on
from tests.support.values import assert_same, floats, ints


def kernel_of(body, parameters="x", **options):
    return kp.kernel_from_source(f"def k({parameters}):\n{textwrap.indent(body, ' ')}", **options)


def assert_is_past(limit, error):
    pattern = re.escape(limit.excess).replace(r"\{\}", r"([\d,]+|2\*\*\d+)") + f", but the limit is {limit.most:,}"
    match = re.search(pattern, str(error))
    assert match and ("*" in match[1] or int(match[1].replace(",", "")) > limit.most), error


def helpers(count, expression):
    """Each calls the one before it as `{h}`."""
    lines = [f"def h{n + 1}(v): return {expression.format(h=f'h{n}')}" for n in range(count)]
    return "\n".join(["def h0(v): return v + 1", *lines, f"x[0] = h{count}(x[0])"])


def retyped_loops(depth, innermost="pass"):
    """Each carries a variable that starts as an int and turns out to be a float, and so is read twice."""
    body = innermost
    for level in range(depth):
        inside = textwrap.indent(f"{body}\nv{level} += x[1]", " ")
        body = f"v{level} = 0\nfor _ in range(1):\n{inside}\nx[0] += v{level}"
    return body


def doubling(start, step):
    return f"v = {start}\nfor _ in kp.unroll(range(99)):\n v = {step}"


UNROLL = "for _ in kp.unroll(range({})):\n".format
PAST = {
    limits.STATEMENTS: [
        f"{UNROLL(limits.STATEMENTS.most)} pass",
        f"{UNROLL(1000)} {UNROLL(1000)}  {UNROLL(1000)}   v = 1",
    ],
    limits.OPERATIONS: [
        helpers(40, "{h}(v) + {h}(v)"),
        "v = [0 for a in range(10**5) for b in range(10**5) if False]",
        "v = sum((x[0],) * 10**5) + sum((x[0],) * 10**5)",
        f"v = (0,) * 10**5\n{UNROLL(1000)} w = v[1:]",
    ],
    limits.NESTING: [
        helpers(200, "{h}(v)"),
        "x[0] = " + "-" * 300 + "x[0]",
        "x[0] = " + "not " * 300 + "x[0]",
        "x[0] = " + "1 if x[0] else " * 300 + "2",
        "x[0] = " + " < ".join(["x[0]"] * 300),
        "v = [0" + " for _ in (1,)" * 300 + "]",
    ],
    limits.READINGS: [retyped_loops(19)],
    limits.ITEMS: [
        f"{UNROLL('10**9')} pass",
        f"{UNROLL('10**100')} pass",
        "v = (0,) * 10**10",
        *(
            doubling("(0,)", step)
            for step in ("v + v", "(*v, *v)", "(v, v)", "[v for _ in (1, 2)]", "tuple(zip(v, v))")
        ),
        doubling("0", "(lambda *items: items)(v, v)"),
        *(doubling("'aa'", step) for step in ("v + v", "f'{v}{v}'", "v.replace('a', v)", "v.join(v)")),
        "v = 'a'.ljust(10**10)",
        "v = (1).to_bytes(10**10)",
        "v = 'a'.zfill(10**5).translate(('a'.zfill(10**5),) * 99)",
        "v = '{:{}}'.format(1, 10**10)",
        "v = f'{1:{10**10}}'",
        "print(f'{x[0]:.9999999999}')",
        "print(*(1,) * 10**4, sep='a'.zfill(10**4))",
        "v = 0.5 in range(10**18)",
        "v = math.fsum(range(10**18))",
        "v = np.gcd(range(10**10), 2)",
        "v = max(range(10**18))",
    ],
    limits.LITERAL_BITS: [
        "v = 10**10**10",
        "v = 1 << 10**12",
        "v = ((3**4000) ** 4000) ** 4000",
        doubling("3", "v * v"),
        doubling("3", "math.lcm(v, v + 1)"),
        "v = math.factorial(10**9)",
        "v = math.comb(10**18, 10**9)",
        "v = math.perm(10**18, 10**9)",
        "v = round(1, -(10**9))",
    ],
    limits.MESSAGE_VALUES: [f"print(*(x[0],) * {limits.MESSAGE_VALUES.most + 1})"],
    limits.RANK: ["v = kp.local((1,) * 33, kp.f32)"],
    limits.SHARED_BYTES: ["v = kp.shared((10**6, 10**6), kp.f32)"],
    limits.LOCAL_BYTES: ["v = kp.local(10**10, kp.f32)", "v = kp.local((10**1000,) * 32, kp.f32)"],
}


@pytest.mark.parametrize(
    ("limit", "body"), [pytest.param(limit, body, id=body[-40:]) for limit in PAST for body in PAST[limit]]
)
def test_a_kernel_past_a_limit_is_refused_with_its_line(limit, body):
    with pytest.raises(kp.CompileError) as caught:
        kernel_of(body, workgroup=1).source("ir", floats(1, 2))
    assert_is_past(limit, caught.value)
    assert caught.value.where.line > 1


def test_reading_loops_again_has_a_limit_of_its_own_and_does_not_count_towards_the_others(monkeypatch):
    kernel = kernel_of(retyped_loops(4, f"{UNROLL(limits.STATEMENTS.most // 10)} pass"))
    with monkeypatch.context() as patch:
        lower = dataclasses.replace(limits.REREAD_OPERATIONS, most=5000)
        patch.setattr(limits, "REREAD_OPERATIONS", lower)
        with pytest.raises(kp.CompileError) as caught:
            kernel.source("ir", floats(0, 1))
    assert_is_past(lower, caught.value)
    x = floats(0, 1)
    kernel[1](x, device="reference")
    assert x[0] == 4


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n x[0] += 1",
        "n = 0\nwhile n < 10:\n x[0] += 1",
        "while 1:\n if x.ndim == 2:\n  break",
        "while True:\n for k in range(3):\n  break",
    ],
)
def test_a_loop_that_nothing_can_end_is_refused(body):
    with pytest.raises(kp.CompileError, match=r"(?s)never ends.*while"):
        kernel_of(body).source("ir", floats(1))


@pytest.mark.parametrize(
    "body",
    [
        "x[0] = " + " + ".join(["x[0]"] * 100_000),
        "x[0] = " + "-" * 100_000 + "x[0]",
        "t = lambda f: lambda v: f(f(v))\nv = t(t)(t)(t)(t)(abs)(1)",
        f"v = 0\n{UNROLL(5000)} v = (v,)",
    ],
    ids=["sum", "signs", "lambdas", "tuples"],
)
def test_what_is_too_deep_for_python_is_refused(body):
    with pytest.raises(kp.CompileError, match=r"too deeply|the limit is|recurse"):
        kernel_of(body).source("ir", floats(1))


def test_too_many_parameters():
    with pytest.raises(kp.CompileError) as caught:
        kernel_of("pass", ", ".join(f"p{n}" for n in range(limits.PARAMETERS.most + 1)))
    assert_is_past(limits.PARAMETERS, caught.value)


@pytest.mark.parametrize(
    ("limit", "shape"), [(limits.RANK, (1,) * 33), (limits.ELEMENTS, (2**30, 2**30))], ids=["rank", "size"]
)
def test_an_array_past_a_limit(limit, shape):
    for use in lambda: kp.empty(shape, kp.u8), lambda: kernel_of("pass")[1](np.broadcast_to(np.uint8(1), shape)):
        with pytest.raises(ValueError) as caught:
            use()
        assert_is_past(limit, caught.value)


INSIDE = {
    "statements": (f"v = x[0]\n{UNROLL(limits.STATEMENTS.most - 3)} v = x[1]\nx[0] = v + 1", 2),
    "nested helpers": (helpers(limits.NESTING.most // 2 - 3, "{h}(v)"), 1),
    "nested expressions": ("x[0] = " + "-" * (limits.NESTING.most - 4) + "x[1]", 1),
    "readings": (retyped_loops(8), 8),
    "items": (f"x[0] = len((0,) * {limits.ITEMS.most})", limits.ITEMS.most),
    "literal": ("x[0] = (1 << 4096) >> 4090", 64),
    "long sum": ("v = x[1]\nx[0] = " + " + ".join(["v"] * 1500), 1500),
    "local rank": ("v = kp.local((1,) * 32, kp.f32)\nv[(0,) * 32] += 3\nx[0] = v[(int(x[0]),) * 32]", 3),
}


@pytest.mark.slow
@pytest.mark.parametrize(("body", "expected"), INSIDE.values(), ids=INSIDE)
def test_a_kernel_just_inside_a_limit_works(device, body, expected):
    x = floats(0, 1)
    kernel_of(body)[1](x, device=device)
    assert x[0] == expected


def test_the_most_parameters_and_the_longest_message(device, capsys):
    names = [f"p{n}" for n in range(limits.PARAMETERS.most - 1)]
    shown = limits.MESSAGE_VALUES.most
    body = f"x[0] = {' + '.join(names)}\nassert p1 == 1, ({', '.join(names[:shown])})"
    kernel, x = kernel_of(body, ", ".join(["x", *names])), ints(0)
    kernel[1](x, *range(len(names)), device=device)
    assert x[0] == sum(range(len(names)))
    with pytest.raises(AssertionError, match=re.escape(str(tuple(range(1, shown + 1))))):
        kernel[1](x, *range(1, len(names) + 1), device=device)


@pytest.mark.slow
def test_the_highest_rank(device):
    x = np.zeros((1,) * (limits.RANK.most - 1) + (3,), np.int32)
    kernel_of("x[(0,) * (x.ndim - 1) + (kp.global_id(),)] = x.ndim")[3](x, device=device)
    assert_same(x.ravel(), [limits.RANK.most] * 3)


@only_on("cpu")
def test_the_largest_array(device):
    out = np.zeros(2, np.int64)
    kernel_of("out[0], out[1] = len(x), x[-1]", "x, out")[1](np.broadcast_to(np.uint8(7), limits.ELEMENTS.most), out)
    assert_same(out, [limits.ELEMENTS.most, 7])


@pytest.mark.parametrize("space", ["shared", "local"])
@only_on("reference", "cpu")
def test_the_most_shared_and_local_memory(device, space):
    length = (limits.SHARED_BYTES if space == "shared" else limits.LOCAL_BYTES).most // 4
    body = f"v = kp.{space}({length}, kp.i32)\nv[x[0]] = 5\nx[0] = v[x[1]]"
    x = ints(-1, length - 1)
    kernel_of(body, workgroup=1)[1](x, device=device)
    assert x[0] == 5


def test_the_manual_states_each_limit(request):
    manual = (request.config.rootpath / "docs" / "limits.md").read_text()
    stated = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert [limit for limit in stated if f"| {limit.most:,} |" not in manual] == []
