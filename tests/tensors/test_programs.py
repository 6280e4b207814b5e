"""Drawn programs give the same values and gradients unfused, fused, under `T.jit` and in PyTorch.

A program is lines of Python, so a failure prints as one. For a longer search, give a device, a seed and a count:

    python -m tests.tensors.test_programs reference 1 500
"""

import functools
import re
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import kernelpy as kp
import tensor as T
from tests.support.launchers import python_calls
from tests.support.pytorch import torch
from tests.support.tensors import SEEDED, normal

# Every tensor has two axes, each of length 1 or 3. `a`, `b` and `c` are variables, `m` is a buffer, and `w` and `v`
# are parameters. `v` has no views, since PyTorch's do not follow a change to the `requires_grad` of their base.
# `z` is a complex buffer.
FIELDS = {"out": "abc", "target": "abcm", "source": "abcmw", "x": "abcmwv", "y": "abcmwv", "flag": ["p", "q"]}
OPS = [
    "{out} = {x} * {y}",
    "{out} = {x} + {y}",
    "{out} = {x} * k",
    "{out} = n - {x}",
    "{out} = X.tanh({x})",
    "{out} = X.lgamma(X.i0(X.tanh({x})) + 2) + X.erfinv(X.tanh({y}) / 2)",
    "{out} = {x} @ w",
    "{out} = {x}.sum(axis=0, keepdims=True)",
    "{out} = {x}.clone()",
    "{out} = X.where({x} > 0.123, {y}, k)",
    "{out} = X.concat([{x}, {x} * k])[::2]",
    "{out} = {x}[order % len({x})]",
    "{out} = w.scatter_add(0, X.zeros_like({x}, dtype=order.dtype) + n % 3, {x})",
    "{out} = {x}.logsumexp(1)[:, None]",
    "{out} = F.pad({x}, (1, -1), 'replicate')",
    "{out} = F.interpolate({x}[None, None], 3, mode='bilinear')[0, 0]",
    "{out} = X.topk({x} + order * 0.377, 1, largest={flag}).values",  # PyTorch may break a tie either way
    "{out} = X.linalg.solve(definite(X, {x}), {x}).clone()",
    "{out} = X.linalg.pinv(X.linalg.cholesky(definite(X, {x})))",
    "{out} = F.max_pool1d({x}, 3, 1, 1)",
    "{out} = F.batch_norm({x} + v, None, None, w[0], w[1], True, eps=1.0)",  # with no small divisor
    "{out} = X.real(({x} + 1j * {y}) * z.conj()).clone()",
    "{out} = (z @ (w * complex(k, 0.5))).imag",
    "{out} = X.abs(X.exp(X.complex(X.tanh({x}), {y})) + 3j)",
    "z = {x} * complex(k, 0.5) + w",
    "z = X.fft.fft({x} + w, norm='ortho')",
    "{out} = X.fft.irfft(X.fft.rfft({x}, 4) * z, 3).clone()",
    "{out} = {x} * w if {flag} else {x} + v",
    "with X.no_grad(): {out} = {x} * k",
]
VIEWS = [
    "{out} = {source}.T",
    "{out} = {source}[n % len({source})][None]",
    "{out} = {source}[:, -1:]",
    "{out} = m.reshape(-1)[n % 7 : n % 7 + 3].reshape(1, 3)",
    "{out} = z.real",
    "{out} = X.view_as_real(z.T)[..., 1]",
    "{out} = {source}.detach()",
    "{out} = {source}",
    "{out} = {source} if {flag} else m",
    "{out} = m if w.grad is None else w.grad.detach()",
]
WRITES = [
    "F.leaky_relu({target}, 0.5, inplace=True)",
    "{target} += apart({x})",
    "{target} *= k",
    "{target}[...] = apart({x})",
    "{target}[n % len({target})] = k",
    "{target}[:, :1] *= apart({x}[:1, :1])",
    "m[1:] = apart(m[:-1])",
    "m[order] = apart({x})",
    "z[n % 3] = {x}[0] * 1j",
    "z.imag[1:] = apart({x}[:1])",
    "z *= complex(0.5, k)",
    "{target}[{target} > 0.123] = k",
    "with X.no_grad(): {source} *= k",
    "with X.no_grad(): {target}[...] = apart({x})",
]
LAUNCHES = ["{out} = multiplied({x}, {y}, k)", "add_into({target}, {x}, k)"]
BACKWARDS = [
    "backward(({x} * {y}).sum())",
    "backward(({out} * w).sum(), retain_graph=True)",
    "backward({out}, X.ones_like({out}))",
    "optimiser.step()",
    "optimiser.zero_grad()",
    "optimiser.zero_grad(set_to_none=False)",
]
READS = ["seen.append({x}.tolist())", "{flag} = {x}.sum().item() > 0.123"]
RESULTS = [
    "kept.append({source})",
    "kept.append({x} * k)",
    "kept.append(w.grad)",
    "kept.clear()",
    "{out} = data()",
    "{x} * {y}",
]
CHANGES = [
    "k = next(numbers)",
    "n += 1",
    "{flag} = not {flag}",
    "v.requires_grad_(not v.requires_grad)",
    "a, b = b, a",
    "optimiser.param_groups[0]['lr'] = abs(k) / 8",
]
# PyTorch means something else by these, so it leaves a program that has one.
OURS_ALONE = [
    "a, b = {source}.split(1)[0], {source}.chunk(3, 1)[-1]",  # it cannot differentiate writes to these
    "w.requires_grad_(not w.requires_grad)",
    "{out}.requires_grad_({flag})",
    "with X.no_grad(): {out} = {source}.T",
    "backward(({x} * {y}).sum(), create_graph=True)",
    "{out} = m if w.grad is None else w.grad",
    "w.grad = {target}",
    "{out} = {x} * X.rand(3, 3, device=w.device, generator=generator)",
    "generator.seed(n)",
    "{out} = X.grad(lambda x: (x * x * {y}).sum())({x})",
]
ENDINGS = [
    [],
    ["a, b, c = a.detach(), b.detach(), c.detach()"],
    ["a = a.detach() * k", "with X.no_grad(): m *= k", "b, c = b.detach() * k, a.T"],
    ["backward(((a + b) * w + c * v).sum())", "optimiser.step()", "optimiser.zero_grad()"],
    ["optimiser.zero_grad()", "backward(((a + b) * w + c * v).sum())", "optimiser.step()"],
]
FEEDS = [
    ["a, b, c, m, z = data(), data(), data(), m.detach(), z.detach()"],
    ["a, b, c, m, z = data(), b.detach(), c.detach(), m.detach(), z.detach()", "k = next(numbers)"],
    ["m, z = m.detach(), z.detach()", "a, b, c = data(), m, m.T", "n += 1"],
    [],
]
# What a warm step has never met, as lines before a call and lines after it.
SURPRISES = [
    (["k = next(numbers)", "n += 1"], []),
    (["kept += [m * k, w * k, a * k, b * k]"], []),
    (["a = m.detach()", "b = m.detach()", "c = m.detach()"], []),
    ([], ["kept += [a, b, c, w.grad]"]),
    ([], ["kept.append(c * k)", "a += v.sum()", "b += v.sum()", "backward((c * w).sum(), retain_graph=True)"]),
]
START = [
    "a, b, c, m, w, v = data(), data(), data(), data(), data().requires_grad_(), data().requires_grad_()",
    "z = X.complex(data(), data())",
    "optimiser = X.optim.SGD([w, v], lr=0.125, momentum=0.5)",
    "k, n, p, q, kept, seen = 0.5, 0, True, False, [], []",
]
REFUSALS = re.compile(
    "cannot write a tensor of shape|cannot be written in place|can be written only there|freed|has no gradient:"
    "|matmul|launch needs|only on a leaf|cannot have a gradient"
)
LARGEST = 1e3  # the tolerance grows with the values, and past this it could hide a fault


def lines(*groups):
    def filled(template):
        fields = {name: st.sampled_from(names) for name, names in FIELDS.items() if f"{{{name}}}" in template}
        return st.fixed_dictionaries(fields).map(lambda chosen: template.format(**chosen))

    return st.sampled_from([template for group in groups for template in group]).flatmap(filled)


ANY_LINE = lines(OPS, OPS, VIEWS, WRITES, LAUNCHES, LAUNCHES, BACKWARDS, READS, RESULTS, CHANGES)


@kp.kernel
def multiply(x, y, k, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] * y[i, j] + k


@kp.kernel
def add_to(x, k, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] += x[i, j] * k


def multiplied(x, y, k):
    if x.shape != y.shape:
        raise ValueError("a launch needs equal shapes")
    multiply[x.shape](x, y, k, out := T.zeros_like(x))
    return out


def add_into(out, x, k):
    if x.shape != out.shape:
        raise ValueError("a launch needs equal shapes")
    out += 0  # a launch leaves its refusals to the backward pass, and this raises them now
    add_to[x.shape](x.clone(), k, out)  # a copy, or threads might race


def definite(X, x):
    """A well conditioned matrix, with a row for each of `x`."""
    return X.tanh(x) @ X.tanh(x).T + X.eye(len(x), dtype=x.dtype, device=x.device)


@functools.cache
def compiled(line):
    return compile(line, "<program>", "exec")


class World:
    """The variables of a program, and one way to run its lines."""

    def __init__(self, mode, upload, **names):
        self.mode, seeds = mode, iter(range(sys.maxsize))
        numbers = (float(k) for n in range(sys.maxsize) for k in np.random.default_rng(n).integers(-4, 5, 8) / 4)
        self.names = dict(data=lambda: upload(normal(3, 3, seed=next(seeds)) / 2), numbers=numbers, **names)
        self.names["definite"] = definite

    def run(self, program, skipped=()):
        """Gives the positions of the lines that were refused."""
        refused = []
        with self.mode():
            for at, line in enumerate(program):
                try:
                    if at not in skipped:
                        exec(compiled(line), self.names)
                except (RuntimeError, ValueError) as error:
                    if not REFUSALS.search(str(error)):
                        raise
                    refused.append(at)
        return refused

    def tensors(self):
        found = {name: self.names[name] for name in "abcmwvz"}
        found |= {f"{name}.grad": found[name].grad for name in "wv"}
        found |= {f"kept[{at}]": x for at, x in enumerate(self.names["kept"])}
        return {name: x for name, x in found.items() if x is not None}

    def values(self):
        found = {name: x.tolist() for name, x in self.tensors().items()}
        return found | {f"seen[{at}]": x for at, x in enumerate(self.names["seen"])}

    def flags(self):
        return {name: (x.requires_grad, x.is_leaf, x.grad is None) for name, x in self.tensors().items()}


def ours(device, fuses):
    upload = functools.partial(T.asarray, device=device)
    names = dict(X=T, F=T.nn, order=upload([2, 0, 1]), generator=T.random.Generator(0))
    names |= dict(apart=lambda x: x, backward=T.Tensor.backward, multiplied=multiplied, add_into=add_into)
    return World(lambda: T.fusion(fuses), upload, **names)


def pytorchs():
    """PyTorch must be told to copy what a gradient needs, and a source that may overlap its target."""
    return World(
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x),
        lambda host: torch.tensor(host, dtype=torch.float64),
        X=torch,
        F=torch.nn.functional,
        order=torch.tensor([2, 0, 1]),
        apart=torch.clone,
        backward=lambda *args, **_: torch.Tensor.backward(*args, retain_graph=True),  # it frees other parts than we do
        multiplied=lambda x, y, k: x * y + k,
        add_into=lambda out, x, k: out.add_(x * k),
    )


class Programs(RuleBasedStateMachine):
    def __init__(self, device, counts):
        super().__init__()
        self.device, self.counts = device, counts
        self.unfused, self.fused, self.jitted = ours(device, False), ours(device, True), ours(device, True)
        self.pytorch, self.step = pytorchs(), T.jit(self.jitted.run)
        self.largest, self.was_replayed = 1.0, False
        self.run(["; ".join(START)])

    def run(self, program, as_step=False, tries_all=True):
        """The unfused run says which lines are refused. PyTorch skips those, and the others do unless `tries_all`."""
        if self.largest > LARGEST:  # the program ends here, and what it has done is still compared
            return
        note("\n    ".join(["step:" if as_step else "outside:", *program]))
        refused = self.unfused.run(program)
        skipped, expected = ((), refused) if tries_all else (refused, [])
        assert self.fused.run(program, skipped) == expected
        if as_step:
            calls = python_calls(lambda: self.assert_step(program, skipped, expected))
            self.was_replayed |= (is_replayed := "trace" in calls and not {"pending", "_compute"} & set(calls))
            self.counts.update(calls=1, replayed_calls=is_replayed)
        else:
            assert self.jitted.run(program, skipped) == expected
        if self.pytorch:
            for at in range(len(program)):
                assert self.pytorch.run(program[at : at + 1], [0] * (at in refused)) == []
                self.note_sizes(self.pytorch)
                for x in self.pytorch.tensors().values():
                    _ = x.grad_fn  # or it may take a view for a leaf, after a write to its base
        else:
            self.note_sizes(self.unfused)

    def assert_step(self, program, skipped, expected):
        assert self.step(program, skipped) == expected

    def note_sizes(self, world):
        self.largest = max(self.largest, *(np.abs(x.tolist()).max() for x in world.tensors().values()))

    @initialize(has_pytorch=st.sampled_from([True, True, False]), data=st.data())
    def start(self, has_pytorch, data):
        self.lines = ANY_LINE if has_pytorch else st.one_of(ANY_LINE, ANY_LINE, ANY_LINE, lines(OURS_ALONE))
        self.pytorch = self.pytorch if has_pytorch else None
        self.write_a_step(data)

    @rule(data=st.data())
    def write_a_step(self, data):
        self.body = data.draw(st.lists(self.lines, min_size=3, max_size=8)) + data.draw(st.sampled_from(ENDINGS))
        self.feed = data.draw(st.sampled_from(FEEDS))
        self.call(times=4, tries_all=False)
        self.surprise(data.draw(st.permutations(SURPRISES)))

    @rule(surprises=st.lists(st.sampled_from(SURPRISES), min_size=1, max_size=3))
    def surprise(self, surprises):
        for before, after in surprises:
            self.run(self.feed + before)
            self.run(self.body, as_step=True, tries_all=False)
            self.run(after)

    @rule(data=st.data())
    def edit_the_step(self, data):
        self.body.insert(data.draw(st.integers(0, len(self.body))), data.draw(self.lines))
        self.call(times=3, tries_all=False)

    @rule(times=st.integers(1, 4), tries_all=st.booleans())
    def call(self, times, tries_all):
        for _ in range(times):
            self.run(self.feed)
            self.run(self.body, as_step=True, tries_all=tries_all)

    @rule(data=st.data(), times=st.integers(1, 4))
    def call_among_other_lines(self, data, times):
        between = st.lists(st.one_of(self.lines, lines(CHANGES)), max_size=2)
        before, after = data.draw(between), data.draw(between)
        for _ in range(times):
            self.run(self.feed + before)
            self.run(self.body, as_step=True, tries_all=False)
            self.run(after)

    @rule(data=st.data(), times=st.integers(3, 5))
    def differentiate_a_step(self, data, times):
        """Its results keep their graphs, for backward passes outside it."""
        self.body, self.feed = data.draw(st.lists(lines(OPS, OPS, VIEWS, LAUNCHES), min_size=2, max_size=6)), FEEDS[0]
        self.call(times, tries_all=False)
        self.run(
            data.draw(st.lists(self.lines, max_size=2)) + data.draw(st.lists(lines(BACKWARDS), min_size=2, max_size=4))
        )

    @rule()
    def compare(self):
        """It is no invariant, since reading everything after each rule would leave nothing pending."""
        if self.largest > LARGEST**4:  # f32 may have overflowed on the way
            return
        unfused = self.unfused.values()
        for name, world in (("fused", self.fused), ("jitted", self.jitted), ("pytorch", self.pytorch)):
            if world is None:
                continue
            values = world.values()
            assert values.keys() == unfused.keys(), name
            is_exact = name != "pytorch" and self.device.family != "webgpu"
            for key, value in values.items():
                tolerance = 0 if is_exact else 1e-4 * self.largest
                np.testing.assert_allclose(value, unfused[key], rtol=0, atol=tolerance, err_msg=f"{name} {key}")
            assert name == "pytorch" or world.flags() == self.unfused.flags(), name
        self.counts.update(comparisons=1)

    def teardown(self):
        if sys.exc_info()[0] is None:
            self.compare()
            self.run([f"backward(({name} * w).sum(), retain_graph=True)" for name in "abcm"])
            self.compare()
            self.counts.update(programs=1, replayed_programs=self.was_replayed, too_large=int(self.largest > LARGEST))


def search(device, start, examples, rules, phases=(Phase.generate,)):
    counts = Counter()
    options = settings(SEEDED, max_examples=examples, stateful_step_count=rules, phases=phases, derandomize=False)
    run_state_machine_as_test(seed(start)(lambda: Programs(device, counts)), settings=options)
    return counts


@pytest.mark.slow
def test_drawn_programs_agree(device):
    examples = {"reference": 20, "cpu": 8}.get(device.family, 4)  # by what compiling costs there
    counts = search(device, device.family, examples, rules=4)
    assert counts["replayed_programs"] >= counts["programs"] / 2
    assert counts["comparisons"] >= counts["programs"]


if __name__ == "__main__":
    print(search(kp.device(sys.argv[1]), *map(int, sys.argv[2:4]), rules=8, phases=(Phase.generate, Phase.shrink)))
