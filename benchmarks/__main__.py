"""Runs the chosen rows and prints one table. The exit status reports errors, not missed targets."""

import argparse
import sys
import traceback
from pathlib import Path

from benchmarks import machine
from benchmarks.results import Result
from benchmarks.rows import ROWS

_CASE_COLUMNS = "{:<19}{:<16}{:<16}"
_RESULT_COLUMNS = "{:>10}{:>13}{:>9}  {:<21}{}"


def main() -> None:
    names = list(dict.fromkeys(["cpu", "gpu", *(row.name for row in ROWS)]))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=names, metavar="row", help=", ".join(names))
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draws the ratios too, as PNG, SVG or PDF")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if {row.name, row.group} & set(arguments.rows)]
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
    hardware = machine.describe({row.device for row in rows})
    print(f"\n{hardware}", flush=True)
    if arguments.chart and results:
        chart.draw(results, hardware, arguments.chart)
    sys.exit("".join(failures) or 0)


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
