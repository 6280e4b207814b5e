"""Holds a step under `T.jit` to the same step without it."""

import functools

import numpy as np

import tensor as T
from tensor import nn
from tests.support.launchers import python_calls

CALLS = 5  # the first runs the ops, the second records them, and the third links graphs


def is_replayed(call):
    """Whether this call runs no op."""
    return not {"pending", "propagate", "_compute"} & set(python_calls(call))


def as_numbers(result):
    if isinstance(result, tuple | list):
        return [as_numbers(each) for each in result]
    return result.tolist() if isinstance(result, T.Tensor | np.ndarray) else result


def assert_like_eager(make):
    """`make()` gives a step, and a function that calls it and gives what there is to compare."""
    runs = []
    for wrap in (lambda f: f, T.jit):
        T.manual_seed(0)
        f, drive = make()
        step = wrap(f)
        runs.append([as_numbers(drive(step, number)) for number in range(CALLS)])
    assert runs[1] == runs[0]
    return step, functools.partial(drive, step, CALLS)


def training(model, optimiser):
    def step(x, labels):
        optimiser.zero_grad()
        loss = nn.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    return step
