"""Interrupts training loops at random moments, and prints what each interrupt left wrong. It has a process of its own.

python -m tests.tensors.interrupted cpu 1000
"""

import gc
import json
import os
import random
import signal
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensor as T
from kernelpy.backends import hooks
from kernelpy.backends.compiling import compiler_lock
from tensor import nn
from tensor._core.modes import modes
from tensor._core.oplog import turns

WRAPPERS = {"eager": lambda f: f, "jit": T.jit, "frozen": lambda f: T.jit(f, frozen=True)}
PATIENCE_SECONDS = 2


class Training:
    def __init__(self, device, wrap):
        with T.default_device(device):
            self.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
            self.x, self.total, self.losses = T.rand(4, 4), T.zeros(()), []
        self.optimiser, self.wrap = T.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.5), wrap
        self.start()

    def start(self):
        self.step = self.wrap(self.train)

    def train(self, x):
        self.optimiser.zero_grad()
        loss = self.loss(x)
        loss.backward()
        self.optimiser.step()
        with T.no_grad():
            self.total += loss
        return loss

    def loss(self, x):
        return T.square(self.model(x) - x).mean()

    def iterate(self):
        self.losses[:] = [self.step(self.x)]
        float(self.losses[0])

    def check(self):
        """Every tensor can be read, and the next step is right."""
        params = list(self.model.parameters())
        tensors = [*params, *(p.grad for p in params if p.grad is not None), self.total, *self.losses]
        assert all(np.isfinite(x.numpy()).all() for x in tensors), "a tensor is not finite"
        with T.no_grad():
            expected, total = float(self.loss(self.x)), float(self.total)
        self.iterate()
        assert np.allclose([float(self.losses[0]), float(self.total)], [expected, total + expected]), "a wrong step"


def is_free(lock):
    """It waits, since a launcher may be compiling in the background."""
    return lock.acquire(timeout=10) and (lock.release() or True)


def state(other_thread):
    found = {name: (getattr(modes, name), len(stack)) for name, stack in modes.outer_values.items()}
    del found["watched"]
    found |= {"hook": hooks.current_hook(), "active hooks": len(hooks.active)}
    found |= {"handler": signal.getsignal(signal.SIGINT), "gc": gc.isenabled(), "depth": sys.getrecursionlimit()}
    return found | {"locks": list(other_thread.map(is_free, (turns.lock, compiler_lock)))}


def raise_interrupt(*_):
    raise KeyboardInterrupt


def send_sigint(*_):
    os.kill(os.getpid(), signal.SIGINT)


def interrupt(training, seconds):
    """The interrupt, with its frames alive as at a prompt; or None if it was swallowed."""
    try:
        deadline = time.monotonic() + seconds + PATIENCE_SECONDS
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while time.monotonic() < deadline:
            training.iterate()
    except KeyboardInterrupt as error:
        return error
    return None


def faults_of(training, count, other_thread):
    began = time.perf_counter()
    training.start()
    for _ in range(3):  # which run, record and link
        training.iterate()
    seconds, before, faults = time.perf_counter() - began, state(other_thread), Counter()
    for number in range(count):
        if is_fresh := number % 2:
            training.start()
        error = interrupt(training, 1e-6 + random.uniform(0, seconds if is_fresh else seconds / 4))
        faults.update(["swallowed"] * (error is None))
        faults.update(name for name, now in state(other_thread).items() if now != before[name])
        training.check()
    return faults


def main(device, count):
    random.seed(0)
    warnings.simplefilter("error")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    faults = {}
    with ThreadPoolExecutor(1) as other_thread:
        for name, wrap in WRAPPERS.items():
            training = Training(device, wrap)
            for _ in range(5):
                training.iterate()
                training.check()
            for handler in (send_sigint, raise_interrupt):
                signal.signal(signal.SIGALRM, handler)
                faults[f"{name}, {handler.__name__}"] = faults_of(training, count, other_thread)
    print(json.dumps({name: found for name, found in faults.items() if found}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
