"""The part of the HTML report that shows a watched run: its plots, its parameters and its profile."""

from collections.abc import Sequence
from math import log10
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.results import Training
from conformance.watching.chronicle import PlotPoint
from conformance.watching.merging import Mark, MergedRun
from spec.profiling.page import render_profile

_MEGABYTE = 2**20
_PLOTS = {
    "loss": ("Loss", 1.0),
    "rate": ("Learning rate", 1.0),
    "gradient_norm": ("Gradient norm", 1.0),
    "step_seconds": ("Step time, ms", 1e3),
    "memory": ("Memory, MB", 1 / _MEGABYTE),
}
"""By the field of a `PlotPoint`: the title, and the factor to its unit."""
_WIDE_RANGE = 1000
"""Positive values that span this factor are drawn on a logarithmic scale."""


class _Plot(NamedTuple):
    title: str
    lowest: float
    highest: float
    lines: list[str]
    """The points of each unbroken stretch, in percent of the plot's width and height."""


class _Flag(NamedTuple):
    mark: Mark
    left: float
    """In percent."""


def figures_of(training: Training) -> str:
    """Return the run's work, speed and memory as a sentence."""
    text = f"{training.updates:,} update{'s' * (training.updates != 1)}"
    if training.samples_per_second is not None:
        speed = f"{training.samples_per_second:,.{0 if training.samples_per_second >= 100 else 1}f}"
        text += f" on {training.samples:,} samples, at {speed} samples a second"
    text += f". Peak memory: {training.peak_memory / _MEGABYTE:,.0f} MB"
    if training.peak_device_memory:
        text += f", and {training.peak_device_memory / _MEGABYTE:,.0f} MB on the GPU"
    return f"{text}."


def render_run(outcome: MergedRun) -> str:
    moments = outcome.moments
    steps = moments[-1].steps if moments else 0
    training = outcome.report.training
    loader = PackageLoader("conformance", "watching")
    template = Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("run.html.jinja")
    run = template.render(
        plots=[plot for name in _PLOTS if steps > 1 and (plot := _plot(name, moments))],
        flags=[_Flag(mark, _left_of(mark, moments)) for mark in outcome.marks if steps],
        steps=steps,
        figures="" if training is None else figures_of(training),
        parts=() if training is None else training.parts,
    )
    return run + render_profile(outcome.profile, whole_page=False)


def _plot(name: str, moments: Sequence[PlotPoint]) -> _Plot | None:
    title, factor = _PLOTS[name]
    figures = [getattr(moment, name) for moment in moments]
    values = [None if figure is None else figure * factor for figure in figures]
    known = [value for value in values if value is not None]
    if not known:
        return None
    lowest = min(known) if name in ("loss", "gradient_norm") else min(0.0, *known)
    highest = max(known)
    is_logarithmic = lowest > 0 and highest > _WIDE_RANGE * lowest
    scaled = log10 if is_logarithmic else float
    height = scaled(highest) - scaled(lowest)
    lines: list[list[str]] = [[]]
    for moment, value in zip(moments, values, strict=True):
        if value is not None:
            top = 100 * (scaled(highest) - scaled(value)) / height if height else 50
            lines[-1].append(f"{100 * moment.steps / moments[-1].steps:.2f},{top:.2f}")
        elif lines[-1] and name == "loss":
            lines.append([])
    # A single point is drawn as a line of no length.
    drawn = [" ".join(points * (2 if len(points) == 1 else 1)) for points in lines if points]
    return _Plot(f"{title}, log scale" if is_logarithmic else title, lowest, highest, drawn)


def _left_of(mark: Mark, moments: Sequence[PlotPoint]) -> float:
    later = (moment for moment in moments if moment.epoch >= mark.line.epoch and moment.step >= mark.line.step)
    return 100 * next(later, moments[-1]).steps / moments[-1].steps
