"""Runs generated programs on devices, and prints a script for each one that a device gets wrong."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial

import kernelpy as kp
from kernelpy.testing.programs.campaign import Campaign, Findings
from kernelpy.testing.programs.series import Family, generate

_PROGRESS_SECONDS = 5


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _devices(text: str) -> list[str]:
    try:
        return list(dict.fromkeys(kp.device(name).name for name in text.split(",")))
    except kp.DeviceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m kernelpy.testing.programs", description=__doc__)
    add = parser.add_argument
    add(
        "--devices", type=_devices, default="reference,cpu", help="reference is compared with CPython, the rest with it"
    )
    add("--programs", type=_positive, default=1000, metavar="N", help="how many to try")
    add("--seed", type=int, default=0, help="each seed has its own series of programs")
    add("--length", type=_positive, default=Campaign.length, help="the most statements in a body; fewer run faster")
    only = partial(parser.add_mutually_exclusive_group().add_argument, dest="family", action="store_const")
    only("--gradients", const=Family.SMOOTH, help="check kp.vjp of smooth programs, against finite differences")
    only("--arrays", const=Family.ARRAYS, help="only array programs: stencils, walks along rows, histograms")
    only("--strided", const=Family.STRIDED, help="only programs in which neighbouring threads share a row")
    only("--tiles", const=Family.TILES, help="only programs with tiles, which are compared with NumPy")
    only("--rows", const=Family.ROWS, help="only programs on whole rows, generators and swapped arrays")
    only("--vectors", const=Family.VECTORS, help="only programs that change and decompose vectors and matrices")
    only("--complex", const=Family.COMPLEX, help="only programs on complex numbers, and some of their gradients")
    parser.set_defaults(family=Family.MIXED)
    add("--jobs", type=_positive, default=1, help="how many processes run them")
    add("--replay", type=int, metavar="NUMBER", help="show this program of the series, and try it alone")
    add("--time-limit", type=float, default=float("inf"), metavar="SECONDS", help="stop after this long")
    add("--patience", type=float, default=Campaign.patience, metavar="SECONDS", help="before a process counts as hung")
    add("--no-shrink", dest="shrinks", action="store_false", help="print failures as they were generated")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a program failed, or a device compared none."""
    options = _parser().parse_args(arguments)
    numbers: Sequence[int] = range(options.programs)
    if options.replay is not None:
        numbers = [options.replay]
        print(generate(options.seed, options.replay, options.length, options.family).program(), file=sys.stderr)
    devices = options.devices
    limits = options.patience, options.time_limit, options.length
    campaign = Campaign(options.seed, devices, options.jobs, options.shrinks, *limits, options.family)
    findings = Findings({device: set() for device in devices})
    started = shown = time.monotonic()
    for failure in campaign.run(numbers, findings):
        if failure:
            print(failure.reproduction(), flush=True)
        elif time.monotonic() - shown > _PROGRESS_SECONDS:
            shown = time.monotonic()
            print(f"{findings.tried:,} of {len(numbers):,} tried, {len(findings.failures)} failed", file=sys.stderr)

    seconds, failed = time.monotonic() - started, [failure.number for failure in findings.failures]
    print(f"# Seed {options.seed}: {findings.tried:,} programs in {seconds:.0f} s, {len(failed)} failed", *failed)
    is_smooth = options.family is Family.SMOOTH
    for device, fingerprints in findings.compared.items():
        oracle = "reference" if device != "reference" else "finite differences" if is_smooth else "CPython"
        oracle = "NumPy" if options.family in (Family.TILES, Family.COMPLEX, Family.ROWS) else oracle
        oracle = "CPython" if options.family is Family.VECTORS else oracle
        reason = "share a vector that they change, or " * (options.family is Family.VECTORS)
        count = findings.refused[device]
        refused = f"; {count:,} {reason}need a 64-bit feature that it lacks" * bool(count)
        adapter = kp.device(device).info["adapter"]
        print(f"# {device} ({adapter}): {len(fingerprints):,} distinct programs ran and agreed with {oracle}{refused}")
    return int(bool(failed) or not all(findings.compared.values()))


if __name__ == "__main__":
    sys.exit(main())
