"""Runs the chosen rows and prints one table. The exit status reports errors, not missed targets."""

import argparse
import statistics
import sys
import traceback
from pathlib import Path

from benchmarks import machine
from benchmarks.results import Result
from benchmarks.rows import ROWS
from benchmarks.suites import SUITES, Suite
from benchmarks.targets import Faster

_CASE_COLUMNS = "{:<24}{:<18}{:<16}"
_RESULT_COLUMNS = "{:>10}{:>13}{:>9}  {:<21}{}"


def main() -> None:
    names = list(dict.fromkeys(["cpu", "gpu", *(suite.name for suite in SUITES), *(row.name for row in ROWS)]))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=names, metavar="row", help=", ".join(names))
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draws the ratios too, as PNG, SVG or PDF")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if {row.name, *row.groups} & set(arguments.rows)]
    if arguments.chart:  # a missing matplotlib or a bad name should not wait for the last row
        from benchmarks import chart

        if problem := chart.why_unwritable(arguments.chart):
            parser.error(problem)

    print(_CASE_COLUMNS.format("row", "size", "peer"), end="")
    print(_RESULT_COLUMNS.format("our time", "peer's time", "ratio", "target", "met"), flush=True)
    results, failures = [], []
    for row in rows:
        for size, measure in row.cases.items():
            try:
                machine.require_device(row.device)
                results.append(Result(row, size, measure()))
                outcome = _columns(results[-1])
            except machine.UnavailableError as error:
                outcome = f"not run: {error}"
            except Exception as error:  # the other rows are still worth having
                outcome = f"FAILED: {type(error).__name__}: {error}".splitlines()[0]
                failures.append(f"\n{row.name}, {size}:\n{traceback.format_exc()}")
            print(_CASE_COLUMNS.format(row.name, size, row.peer) + outcome, flush=True)
    for suite in SUITES:
        if all(row in rows for row in suite.rows):
            print(*summary(suite, results), sep="\n")
    hardware = machine.describe({row.device for row in rows})
    print(f"\n{hardware}", flush=True)
    if arguments.chart and results:
        chart.draw(results, hardware, arguments.chart)
    sys.exit("".join(failures) or 0)


def summary(suite: Suite, results: list[Result]) -> list[str]:
    """The table's last lines: a suite's geometric mean, and its worst row if it has a target for that."""
    own, count = [result for result in results if result.row in suite.rows], len(suite.rows)
    mean_title = _CASE_COLUMNS.format(suite.name, "geometric mean", f"of {count} rows")
    if len(own) < count:  # the missing rows might be the slow ones
        return [f"{mean_title}not known: {len(own)} of {count} rows ran"]
    lines = [_summary_line(mean_title, statistics.geometric_mean(result.speed for result in own), suite.target())]
    if suite.floor:
        worst = min(own, key=lambda result: result.speed)
        worst_title = _CASE_COLUMNS.format(suite.name, "worst row", worst.row.name)
        lines.append(_summary_line(worst_title, worst.speed, suite.floor))
    return lines


def _summary_line(title: str, speed: float, target: Faster) -> str:
    verdict = "yes" if speed >= target.least_speed else "NO"
    # A row's name may be wider than its column, and the two empty ones after it take that up.
    line = _CASE_COLUMNS.format("", "", "") + _RESULT_COLUMNS.format("", "", f"{speed:.2f}x", str(target), verdict)
    return title + line[len(title) :]


def _columns(result: Result) -> str:
    row, times = result.row, result.times
    verdict = {True: "yes", False: "NO", None: ""}[result.is_met]
    if machine.cores() < row.cores_for_target:
        verdict = f"needs {row.cores_for_target} cores"
    ratio = f"{row.target.ratio(times):.2f}x"
    shown = {"time": _duration, "memory": _megabytes, "perplexity": "{:.2f}".format}[getattr(row.target, "of", "time")]
    return _RESULT_COLUMNS.format(*map(shown, times), ratio, str(row.target), verdict)


def _megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:.1f} MB"


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


if __name__ == "__main__":
    main()
