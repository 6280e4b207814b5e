"""Sends signals to a launch on the host."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import kernelpy as kp
from tests.support.devices import only_on

on_the_host = only_on("cpu", "reference")


@contextmanager
def signalled_once(has_started):
    """Another thread sends SIGINT as soon as `has_started()`. A launch that ignored it would hang, so that is fatal."""
    is_over = threading.Event()

    def send():
        while not has_started():
            if is_over.wait(0.001):
                return
        signal.raise_signal(signal.SIGINT)
        if not is_over.wait(60):
            os._exit(1)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(send)
        try:
            yield
        finally:
            is_over.set()


@contextmanager
def handled_by(handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def arrays(threads=8):
    return np.zeros(1, np.int32), np.zeros(threads, np.float32)


@kp.kernel
def wait_for_reply(flags, out):
    kp.atomic_exchange(flags, 0, 1)
    i = kp.global_id()
    kept = out[i]
    while kp.atomic_add(flags, 1, 0) == 0:
        kept = -kept
        kept = -kept
    out[i] = kept + 1
