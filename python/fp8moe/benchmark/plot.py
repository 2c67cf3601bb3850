"""Latency against the roofline. Importing this imports matplotlib."""

from pathlib import Path

import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fp8moe.benchmark.prediction import with_times
from fp8moe.benchmark.results import BF16, FP8, WEIGHT_ONLY, Crossovers, Report, Series

_COLOURS = {FP8: "#0072b2", WEIGHT_ONLY: "#d55e00", BF16: "#666666"}
_OTHER_COLOURS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_SMOOTH_POINTS = 300


def draw(report: Report, model: str, path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=_OTHER_COLOURS)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    for series in report.series:
        _draw_times(axes, series)
        if series.name in _COLOURS:
            _draw_roofline(axes, _smoothed(series, report) if report.predicted else series)
    axes.add_artist(axes.legend(loc="upper left", fontsize=8))
    axes.set_xlim(axes.get_xlim())  # a predicted crossover can lie far outside
    _mark_crossovers(axes, report.crossovers)

    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Tokens in the batch", ylabel="Microseconds a layer")
    axes.grid(alpha=0.25)
    source = "PREDICTED from the data sheet of the" if report.predicted else "Measured on one"
    axes.set_title(f"{model}: {report.shape}\n{source} {report.gpu}: {report.ceilings}", size=10, parse_math=False)
    figure.savefig(path, dpi=130)


def _label(series: Series) -> str:
    return series.name if series.weights in series.name else f"{series.name}, {series.weights}"


def _draw_times(axes: Axes, series: Series) -> None:
    tokens, times = [point.tokens for point in series.points], [point.us for point in series.points]
    colour, label = _COLOURS.get(series.name), f"{_label(series)} ({series.kernels})"
    axes.plot(tokens, times, "o-", color=colour, lw=1.6 if colour else 0.9, ms=4 if colour else 2, label=label)


def _draw_roofline(axes: Axes, series: Series) -> None:
    tokens, floors = [point.tokens for point in series.points], [point.floor_us for point in series.points]
    style, width = (":", 2) if series.name == WEIGHT_ONLY else ("--", 1)  # it lies on FP8's while memory limits both
    style += "_" * (len(tokens) == 1)
    axes.plot(tokens, floors, style, lw=width, color=_COLOURS[series.name], label=f"roofline: {_label(series)}")


def _smoothed(series: Series, report: Report) -> Series:
    """Or the knee would fall between two batch sizes, beside the crossover."""
    sizes = numpy.geomspace(series.points[0].tokens, series.points[-1].tokens, _SMOOTH_POINTS)
    return with_times(series, report.shape, report.ceilings, sorted({round(size) for size in sizes}))


def _mark_crossovers(axes: Axes, found: Crossovers) -> None:
    """They have a legend of their own, since labels on two close lines would collide."""
    marks = [
        (found.weight_only_follows_roofline_up_to, WEIGHT_ONLY, "follows the roofline up to"),
        (found.fp8_wins_from, FP8, "wins from"),
        (found.fp8_wins_clearly_from, FP8, "wins clearly from"),
    ]
    lines = [
        axes.axvline(tokens, color=_COLOURS[name], ls="-.", lw=0.8, label=f"{name} {text} {tokens:,} tokens")
        for tokens, name, text in marks
        if tokens is not None
    ]
    if lines:
        axes.legend(handles=lines, loc="lower right", fontsize=9, framealpha=1)
