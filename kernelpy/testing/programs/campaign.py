"""Shares programs out among worker processes, and outlives any that crashes or hangs."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from kernelpy.testing.programs.generator import LONGEST
from kernelpy.testing.programs.series import Family, generate
from kernelpy.testing.programs.worker import Failure, Outcome, serve


@dataclass
class Findings:
    compared: dict[str, set[bytes]]  # for each device, the fingerprints of the programs on which it agreed
    refused: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)
    tried: int = 0


@dataclass(frozen=True)
class Campaign:
    seed: int
    devices: Sequence[str]
    jobs: int = 1
    shrinks: bool = True
    patience: float = 120  # seconds of silence after which a worker counts as hung
    time_limit: float = float("inf")
    length: int = LONGEST
    family: Family = Family.MIXED
    serve: Callable[..., None] = serve

    def run(self, numbers: Iterable[int], findings: Findings) -> Iterator[Failure | None]:
        """Adds to `findings`. Yields each failure, and None now and then so that progress can be shown."""
        deadline, pending = time.monotonic() + self.time_limit, iter(numbers)
        workers: list[_Worker] = []
        with tempfile.TemporaryDirectory(prefix="kernelpy-campaign-") as cache:
            try:
                for _, number in zip(range(self.jobs), pending, strict=False):
                    workers.append(_Worker(self, cache, number))
                while workers and time.monotonic() < deadline:
                    wait([worker.connection for worker in workers], timeout=0.25)
                    for worker in [worker for worker in workers if worker.has_finished(findings)]:
                        findings.tried += 1
                        failure, following = worker.failure, next(pending, None)
                        if following is None or not worker.process.is_alive():
                            worker.stop()
                            workers.remove(worker)
                            workers += [] if following is None else [_Worker(self, cache, following)]
                        else:
                            worker.assign(following)
                        if failure:
                            findings.failures.append(failure)
                            yield failure
                    yield None
            except KeyboardInterrupt:
                pass
            finally:
                for worker in workers:
                    worker.stop()
        for failure in filter(None, [worker.failure for worker in workers]):  # cut short while shrinking
            findings.failures.append(failure)
            yield failure


class _Worker:
    def __init__(self, campaign: Campaign, cache: str, number: int) -> None:
        context = multiprocessing.get_context("spawn")  # a GPU does not survive a fork
        self.campaign = campaign
        self.connection, theirs = context.Pipe()
        options = campaign.seed, campaign.length, campaign.family, campaign.devices, campaign.shrinks
        self.process = context.Process(target=campaign.serve, args=(theirs, cache, *options), daemon=True)
        self.process.start()
        theirs.close()
        self.assign(number)

    def assign(self, number: int) -> None:
        self.number, self.device, self.heard = number, self.campaign.devices[0], time.monotonic()
        self.failure: Failure | None = None
        with suppress(ConnectionError):  # `has_finished` reports the crash
            self.connection.send(number)

    def has_finished(self, findings: Findings) -> bool:
        """Reads what the process has sent about its program."""
        try:
            while self.connection.poll():
                message, self.heard = self.connection.recv(), time.monotonic()
                if isinstance(message, Outcome):
                    for device in message.compared:
                        findings.compared[device].add(message.fingerprint)
                    findings.refused.update(message.refused)
                    if self.failure:  # it may have left the device unusable
                        self.stop()
                    return True
                if isinstance(message, Failure):
                    self.failure = message
                else:
                    self.device = message
        except (EOFError, ConnectionError):
            self.process.join(self.campaign.patience)
            self._give_up(f"The process ended with exit code {self.process.exitcode}.")
            return True
        is_hung = time.monotonic() - self.heard > self.campaign.patience
        if is_hung:
            self._give_up(f"The process gave no answer in {self.campaign.patience:g} seconds.")
        return is_hung

    def _give_up(self, reason: str) -> None:
        self.stop()
        program = generate(self.campaign.seed, self.number, self.campaign.length, self.campaign.family).program()
        self.failure = self.failure or Failure(self.number, program, [self.device], reason)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()
