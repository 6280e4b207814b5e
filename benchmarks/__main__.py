"""Runs the chosen rows and prints one table. The exit status reports errors, not missed targets."""

import argparse
import sys
import traceback

from benchmarks import machine
from benchmarks.rows import ROWS, Reported, Row
from benchmarks.timing import Times

_CASE_COLUMNS = "{:<19}{:<16}{:<16}"
_RESULT_COLUMNS = "{:>10}{:>13}{:>9}  {:<21}{}"


def main() -> None:
    names = list(dict.fromkeys(["cpu", "gpu", *(row.name for row in ROWS)]))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=names, metavar="row", help=", ".join(names))
    chosen = set(parser.parse_args().rows)
    rows = [row for row in ROWS if chosen & {row.name, row.group}]

    print(_CASE_COLUMNS.format("row", "size", "peer"), end="")
    print(_RESULT_COLUMNS.format("our time", "peer's time", "ratio", "target", "met"), flush=True)
    failures = []
    for row in rows:
        for size, measure in row.cases.items():
            try:
                machine.require_device(row.device)
                outcome = _result(row, measure())
            except machine.UnavailableError as error:
                outcome = f"not run: {error}"
            except Exception as error:  # the other rows are still worth having
                outcome = f"FAILED: {type(error).__name__}: {error}".splitlines()[0]
                failures.append(f"\n{row.name}, {size}:\n{traceback.format_exc()}")
            print(_CASE_COLUMNS.format(row.name, size, row.peer) + outcome, flush=True)
    print(f"\n{machine.describe({row.device for row in rows})}", flush=True)
    sys.exit("".join(failures) or 0)


def _result(row: Row, times: Times) -> str:
    if machine.cores() < row.cores_for_target:
        verdict = f"needs {row.cores_for_target} cores"
    elif isinstance(row.target, Reported):
        verdict = ""
    else:
        verdict = "yes" if row.target.is_met(times) else "NO"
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
