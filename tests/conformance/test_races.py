"""What the reference device says of races and uninitialised reads, and what it lets pass."""

import itertools
import random

import numpy as np
import pytest

import kernelpy as kp


def run(body, grid=8, workgroup=4, size=8):
    header = "def racy(x, out):\n    i = kp.global_id()\n"
    if workgroup:
        header += f"    t, s = kp.local_id(), kp.shared({workgroup}, kp.i32)\n"
    text = header + "".join(f"    {line}\n" for line in body.split("; "))
    x, out = np.arange(size, dtype=np.int32), np.zeros(size, np.int32)
    kp.kernel_from_source(text, workgroup=workgroup)[grid](x, out, device="reference")
    return out


def test_a_race_names_both_lines_both_threads_and_the_element():
    with pytest.raises(kp.RaceError) as caught:
        run("s[t] = x[i]; out[i] = s[3 - t]")
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[:4] == [
        "in kernel racy: read-write race on s[3]",
        "thread 3 writes it here:",
        'File "<kernel source>", line 4, in racy',
        "s[t] = x[i]",
    ]
    assert lines[5:8] == ["thread 0 reads it here:", 'File "<kernel source>", line 5, in racy', "out[i] = s[3 - t]"]
    assert "kp.barrier()" in lines[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s[0] = t", r"write-write race on s\[0\]"),
        ("out[0] = 1", r"write-write race on out\[0\]"),
        ("out[t] = 1", "different workgroups"),
        ("if i < 4: out[t] = 1; kp.barrier(); if i >= 4: x[i] = out[t]", "different workgroups"),
        ("s[t] = 1; kp.barrier(); out[i] = s[3 - t]; s[t] = 2", r"read-write race on s\[0\]"),
        ("s[t] = 1; kp.barrier(); out[i] = s[0]; if t == 3: s[0] = 2", "thread 0 reads"),
        ("s[t] = 1; kp.barrier(); out[i] = s[0]; if t == 0: s[0] = 2", "thread 3 reads"),
        ("s[t] = 1; total = kp.group_sum(t); out[i] = s[3 - t] + total", "read-write"),
        ("s[t] = 1; if kp.group_id() == 0: kp.barrier(); out[i] = s[3 - t]", "thread 7 writes"),
        ("if t == 0: s[0] = 0; kp.atomic_add(s, 0, 1)", "atomically updates"),
        ("kp.atomic_add(x, 0, 1); out[i] = x[0]", r"read-write race on x\[0\]"),
        ("out[i] = s[t]", r"s\[0\] is read while it is uninitialised"),
        ("if i < 7: s[t] = 1; kp.barrier(); out[i] = s[t]", r"s\[3\] is read while it is uninitialised\nthread 7"),
        ("kp.atomic_add(s, 1, 1)", r"s\[1\] is read while it is uninitialised"),
    ],
)
def test_it_is_found(body, message):
    with pytest.raises(kp.RaceError, match=message):
        run(body)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s[t] = x[i]; kp.barrier(); out[i] = s[3 - t]", [3, 2, 1, 0, 7, 6, 5, 4]),
        ("x[i] += 1; kp.barrier(); out[i] = x[i ^ 1]", [2, 1, 4, 3, 6, 5, 8, 7]),
        ("s[t] = 1; s[t] += s[t]; out[i] = s[t]; out[i] += x[0]", [2] * 8),
        ("kp.atomic_add(out, 0, 1); kp.atomic_max(out, 0, 0)", [8] + [0] * 7),
        ("if t == 0: s[0] = 0; kp.barrier(); kp.atomic_add(s, 0, 1); kp.barrier(); out[i] = s[0]", [4] * 8),
        ("kp.atomic_exchange(s, 0, 5); kp.barrier(); out[i] = s[0]", [5] * 8),
    ],
)
def test_ordered_accesses_are_no_race(body, expected):
    assert run(body).tolist() == expected


def test_threads_far_apart_race_without_a_workgroup():
    with pytest.raises(kp.RaceError, match=r"(?s)out\[0\].*thread 0 writes.*thread 99999 writes"):
        run("out[i % 99999] = 1", grid=100_000, workgroup=None, size=100_000)


def test_threads_and_elements_have_an_index_for_each_axis():
    @kp.kernel
    def transpose_in_place(x):
        i, j = kp.global_id(0), kp.global_id(1)
        x[i, j] = x[j, i]

    with pytest.raises(kp.RaceError, match=r"(?s)x\[0, 1\].*thread \(1, 0\) reads.*thread \(0, 1\) writes"):
        transpose_in_place[3, 3](np.zeros((3, 3), np.float32), device="reference")


def test_it_agrees_with_comparing_every_pair_of_accesses():
    @kp.kernel(workgroup=3)
    def play(kinds, elements, barriers, memory):
        i = kp.global_id()
        for step in range(len(kinds)):
            if barriers[step, kp.group_id()]:
                kp.barrier()
            if kinds[step, i] == 1:
                assert memory[elements[step, i]] == 0
            elif kinds[step, i] == 2:
                memory[elements[step, i]] = 0
            elif kinds[step, i] == 3:
                kp.atomic_add(memory, elements[step, i], 0)

    outcomes = set()
    for seed in range(400):
        rng, weights = np.random.default_rng(seed), random.Random(seed).choice([(16, 3, 1, 0), (16, 1, 1, 2)])
        kinds = rng.choice(4, (6, 6), p=np.divide(weights, 20))
        elements = np.where(rng.random((6, 6)) < 0.9, np.arange(6) // 3, 0)
        barriers = rng.random((6, 2)) < 0.7
        accesses = [(s, i) for s in range(6) for i in range(6) if kinds[s, i]]
        expected = any(
            i != j
            and elements[s, i] == elements[r, j]
            and (kinds[s, i] != kinds[r, j] or kinds[s, i] == 2)
            and (i // 3 != j // 3 or not barriers[s + 1 : r + 1, i // 3].any())
            for (s, i), (r, j) in itertools.combinations(accesses, 2)
        )
        try:
            play[6](kinds, elements, barriers, np.zeros(2, np.int32), device="reference")
            found = False
        except kp.RaceError:
            found = True
        assert found == expected, seed
        outcomes.add(found)
    assert outcomes == {False, True}
