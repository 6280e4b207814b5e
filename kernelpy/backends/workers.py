"""Compiles in other processes, since the passes hold the GIL.

A worker is a new interpreter that runs this module, so it shares no thread or driver with the program, and never
imports the user's code. It only saves time: a job that fails there is done again here, where its error is raised.
"""

from __future__ import annotations

import bisect
import operator
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection
from typing import Any

from kernelpy.backends.compiling import Job
from kernelpy.ir import pickling
from kernelpy.signals import signals_held

START_SECONDS = 1.0  # about what a worker takes to start, so less work than this is done here
_SHORT_SECONDS = 0.3  # of a job that is done here while workers start
_BAR_DELAY_SECONDS = 2
_POLL_SECONDS = 0.1
_REST_SECONDS = 0.01  # between looks at the workers, while the step goes on
_seconds = operator.attrgetter("seconds")
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Compilations:
    """The jobs of one step, and the workers that do them. It has no thread, so it advances only when it is called."""

    def __init__(self, most_workers: int) -> None:
        self._most_workers, self._pid = most_workers, os.getpid()
        self._jobs: dict[Job, None] = {}
        self._waiting: list[Job] = []  # the longest last, to be handed out first
        self._workers: list[_Worker] = []
        self._began = self._last_looked = time.monotonic()
        self._bar: Any = None

    def add(self, job: Job) -> None:
        if job not in self._jobs:
            bisect.insort_left(self._waiting, job, key=_seconds)
            self._jobs[job], self._last_looked = None, 0

    def advance(self, timeout: float = 0) -> None:
        """Takes the results that are ready, and hands out more jobs."""
        if not timeout and time.monotonic() - self._last_looked < _REST_SECONDS:
            return
        if self._pid != os.getpid():  # the workers of a forked child are its parent's
            self._workers, self._most_workers = [], 0
        try:
            with signals_held():
                self._exchange(timeout)
                self._last_looked = time.monotonic()
                if self._workers or sum(map(_seconds, self._waiting[:-1])) >= START_SECONDS:
                    self._start_workers()
                self._show_progress()
        except BaseException:  # Ctrl-C may have cut a message short
            self.pause()
            raise

    def wait(self) -> None:
        """Until each job is done or has failed. This process does them while no worker can."""
        self._last_looked = 0
        self.advance()
        while self._waiting or any(worker.job for worker in self._workers):
            is_busy = any(worker.has_started for worker in self._workers)
            if is_busy or (self._workers and self._waiting[0].seconds > _SHORT_SECONDS):
                self.advance(_POLL_SECONDS)
            else:
                with suppress(Exception):  # it is raised when its launch is reached
                    self._waiting.pop(0).result()
                self.advance()

    def pause(self) -> None:
        """Ends the workers and the progress bar. Others start if it is called again."""
        if self._bar is not None:
            self._bar = self._bar.close()
        while self._workers and self._pid == os.getpid():
            self._workers.pop().stop()
        self._waiting = sorted((job for job in self._jobs if not job.is_done), key=_seconds)

    def _exchange(self, timeout: float) -> None:
        self._hand_out()
        if expected := [worker for worker in self._workers if not worker.is_idle]:
            ready: list[Any] = connection.wait(expected, timeout)  # type: ignore[arg-type]
            for worker in ready:
                self._talk_to(worker, worker.receive)
        self._hand_out()

    def _hand_out(self) -> None:
        for worker in self._workers.copy():
            if worker.is_idle and self._waiting:
                self._talk_to(worker, worker.send, self._waiting.pop())

    def _show_progress(self) -> None:
        if self._bar is None and self._last_looked - self._began >= _BAR_DELAY_SECONDS:
            self._bar = _progress_bar(len(self._jobs))
        if self._bar is not None:
            self._bar.total = len(self._jobs)
            self._bar.update(sum(job.is_done for job in self._jobs) - self._bar.n)

    def _start_workers(self) -> None:
        starting = sum(not worker.has_started for worker in self._workers)
        for _ in range(min(len(self._waiting) - starting, self._most_workers - len(self._workers))):
            try:
                self._workers.append(_Worker())
            except OSError:  # the system has no process to spare
                self._most_workers = len(self._workers)
                return

    def _talk_to(self, worker: _Worker, talk: Callable[..., None], *args: Job) -> None:
        try:
            talk(*args)
        except (OSError, EOFError, pickle.UnpicklingError):  # it has died, perhaps for lack of memory
            self._workers.remove(worker)
            self._most_workers = len(self._workers)
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        self.has_started = False
        self.job: Job | None = None
        self._connection, theirs = connection.Pipe()
        self.fileno = self._connection.fileno
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, *(path for path in sys.path if isinstance(path, str))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # so that Ctrl-C reaches only the program
            )

    @property
    def is_idle(self) -> bool:
        return self.has_started and self.job is None

    def send(self, job: Job) -> None:
        try:
            message = pickling.dumps(job)
        except (pickle.PicklingError, AttributeError, RecursionError):
            return  # so it is done here
        self.job = job
        self._connection.send_bytes(message)

    def receive(self) -> None:
        if (message := self._connection.recv_bytes()) and self.job:
            self.job.finish(pickle.loads(message))
        self.has_started, self.job = True, None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def serve() -> None:
    """It answers each job with its result, or with nothing. It ends when the program does, if not before."""
    program, answer = connection.Connection(sys.stdin.fileno()), b""
    while True:
        program.send_bytes(answer)
        message, answer = program.recv_bytes(), b""
        with suppress(Exception):
            answer = pickling.dumps(pickle.loads(message).result())


def _progress_bar(total: int) -> Any:
    if not (sys.stderr and sys.stderr.isatty()):
        return None
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # or it would leave a thread running

    Bar.set_lock(threading.RLock())  # its usual lock may start a process
    return Bar(total=total, bar_format="Compiling kernels: {n}/{total} |{bar}|", miniters=0, leave=False)
