"""Draws each result as a bar from parity with its peer, with a tick at its target."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.results import Result

_LOOKS = {True: ("#0072b2", "target met"), False: ("#d55e00", "target missed"), None: ("#999999", "no target")}
_INCHES_A_BAR = 0.19


def why_unwritable(path: Path) -> str | None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        return f"the chart's name must end in one of {', '.join(formats)}"
    return None if path.parent.is_dir() else f"the chart's folder, {path.parent}, does not exist"


def draw(results: list[Result], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(10, 2.2 + _INCHES_A_BAR * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.row.name} {result.size}, against {result.row.peer}" for result in results]
    colours = [_LOOKS[result.is_met][0] for result in results]
    axes.barh(range(len(results)), [result.speed - 1 for result in results], left=1, color=colours, tick_label=labels)
    for line, result in enumerate(results):
        axes.text(1.01, line, f"{result.speed:.2f}x", transform=axes.get_yaxis_transform(), va="center", size=8)
    targets = {line: result.row.target.least_speed for line, result in enumerate(results) if result.is_met is not None}
    ticks = axes.scatter(list(targets.values()), list(targets), marker="|", color="black", label="target", zorder=3)

    axes.use_sticky_edges = False
    axes.set(xscale="log", ylim=(len(results), -1), xlabel="The peer's figure over kernelpy's: right is better")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labelsize=8)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.grid(axis="x", alpha=0.3)
    key = [Patch(color=colour, label=label) for colour, label in _LOOKS.values()]
    figure.legend(handles=[*key, ticks], loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(hardware, size=8)
    figure.savefig(path, dpi=120)
