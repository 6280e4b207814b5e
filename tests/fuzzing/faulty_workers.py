"""Workers for a campaign that go wrong. A spawned process must be able to import them."""

import ast
import os
import threading

import pytest

from kernelpy.ir import ops
from kernelpy.lang import operators
from kernelpy.testing.programs import worker


def crash_on_program_1(*arguments):
    generate = worker.generate
    worker.generate = lambda seed, number, *rest: os._exit(9) if number == 1 else generate(seed, number, *rest)
    worker.serve(*arguments)


def hang(*arguments):
    threading.Event().wait()


def plant_misread_xor(monkeypatch):
    monkeypatch.setitem(operators.BINARY, ast.BitXor, ops.OR)


def misread_xor(*arguments):
    plant_misread_xor(pytest.MonkeyPatch())
    worker.serve(*arguments)
