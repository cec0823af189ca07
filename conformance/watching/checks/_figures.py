"""Judges what a loop adds up by hand. The source shows the sums, and the run shows what they are sums of."""

import re

from conformance.watching.events import Pass
from conformance.watching.measures.loops import Divisor, Start, Term, Total, Window

_RUNNING = re.compile(r"step|iter|global|epoch(?!_)")
"""A total that is divided by one of these is meant as a mean over the whole run."""


def mistake_in(total: Total, loader: Pass, *, is_repeated: bool, is_mean: bool) -> tuple[str, str] | None:
    """Return what is amiss and the fix. `is_mean` says whether the total's loss is known to be a batch's mean."""
    name = f"`{total.name}`"
    divided = f"is divided by `{total.divided_by}`"
    counts = total.divisor in (Divisor.BATCHES, Divisor.SAMPLES, Divisor.LAST_INDEX)
    has_rows = (loader.batch_size or 1) > 1
    if total.start is Start.ONCE and is_repeated and not _RUNNING.search(total.divided_by):
        return f"{name} never starts anew, so its mean has all earlier passes in it", "Reset it before each pass."
    if total.start is Start.EACH_BATCH and counts:
        return f"{name} holds only the last batch's value, and {divided}", "Set it to 0 before the loop, and use `+=`."
    if total.divisor is Divisor.ANOTHER_SET:
        return f"{name} {divided}, which is not what the loop ran over", "Divide by the length of that."
    if total.divisor is Divisor.LAST_INDEX:
        return f"{name} {divided}, which counts from 0 and so is one batch short", "Add 1 to it."
    if total.term is Term.LOSS and is_mean and total.divisor is Divisor.SAMPLES and has_rows:
        seen = f"{name} adds up each batch's mean and {divided}, so it is {loader.batch_size} times too small"
        return seen, "Multiply each mean by the size of its batch."
    is_sum = total.term is Term.COUNT or (total.term is Term.LOSS_TIMES_SIZE and is_mean)
    if is_sum and total.divisor is Divisor.BATCHES and has_rows:
        return f"{name} adds up samples and {divided}, which counts batches", "Divide by the number of samples."
    return None


def mistake_in_window(window: Window, loader: Pass) -> tuple[str, str] | None:
    """As `mistake_in`, for a mean that is shown at every so many batches."""
    divided = f"`{window.name}` is divided by `{window.divided_by}`"
    if not window.is_reset and window.divided_by == window.period != "1":
        return f"{divided}, and is not reset after that many batches", "Set it to 0 each time that it is shown."
    if window.is_reset and window.is_comparable and window.period.isdecimal() and window.divided_by.isdecimal():
        period = int(window.period)
        if int(window.divided_by) not in (period, period * (loader.batch_size or 1)):
            return f"{divided}, and has {period:,} batches in it", "Divide by that number."
    return None
