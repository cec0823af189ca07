"""Knows the shapes that the course of a learning rate has when its schedule does not fit the run."""

from itertools import groupby, islice, pairwise, takewhile

from conformance.watching.checks._course import Point

_SHORTEST_FALL = 4
_FEWEST_RISES = 3
_TELLING_EPOCHS = 3
_COSINE = {-0.5: 0.5, -0.25: 0.146, 0.25: 0.146, 0.5: 0.5}
"""By the distance from its lowest point, the height of a cosine. Both are shares of its fall."""
_SLACK = 0.07


def last_stretch(points: list[Point], ceiling: float) -> Point | None:
    """Return the point from which on no rate is above `ceiling`."""
    start = None
    for point in reversed(points):
        if point.value > ceiling:
            break
        start = point
    return start


def late_start(points: list[Point]) -> Point | None:
    """Return the latest rate of a start at 0 that fills most of the run. A warm-up by the epoch has one such epoch."""
    zeros = list(takewhile(lambda point: not point.value, points))
    if not zeros or zeros[-1].step <= points[-1].step / 2:
        return None
    is_one_epoch = zeros[0].when.epoch == zeros[-1].when.epoch < points[-1].when.epoch
    return None if is_one_epoch else zeros[-1]


def early_end_of_decay(points: list[Point], highest: float) -> Point | None:
    """Return where the rate settled far below its highest, if that was early in a run of several epochs."""
    last = points[-1]
    start = last_stretch(points, last.value)
    if start is None or start.value != last.value or last.value > highest / 9:
        return None
    return start if start.step <= last.step / 7 and start.when.epoch < last.when.epoch - 1 else None


def late_jump(points: list[Point]) -> Point | None:
    """Return the last rise of a rate that goes up in steep stairs, as a decay with the wrong sign does."""
    changes = [(earlier, later) for earlier, later in pairwise(points) if earlier.value != later.value]
    if len(changes) < 2 or not all(later.value >= 3 * earlier.value > 0 for earlier, later in changes):
        return None
    return changes[-1][1] if changes[-1][1].step > points[-1].step / 2 else None


def is_warm_up(points: list[Point]) -> bool:
    """Return whether the rate has risen steadily to the end. A search for a rate rises much faster."""
    middle = next(point for point in points if point.step >= points[-1].step / 2)
    has_risen = all(earlier.value <= later.value for earlier, later in pairwise(points))
    rises = [later.step for earlier, later in pairwise(points) if earlier.value < later.value]
    # One that steps by the epoch goes up in stairs, and the last is no longer than the one before it.
    goes_on = len(rises) >= _FEWEST_RISES and points[-1].step - rises[-1] <= rises[-1] - rises[-2]
    return has_risen and goes_on and points[-1].value <= 5 * middle.value


def second_warm_up(points: list[Point]) -> Point | None:
    """Return where the rate first dropped back, if each of the first epochs warms it up anew and ends high."""
    groups = groupby(points, lambda point: point.when.epoch)
    # If the rate is set after each update, an epoch's first update still has that of the epoch before.
    epochs = [list(group)[1:] for _, group in islice(groups, _TELLING_EPOCHS)]
    if len(epochs) < _TELLING_EPOCHS or not all(map(_warms_up, epochs)):
        return None
    drops = all(later[0].value < earlier[-1].value / 2 for earlier, later in pairwise(epochs))
    return epochs[1][0] if drops else None


def _warms_up(epoch: list[Point]) -> bool:
    rises = sum(earlier.value < later.value for earlier, later in pairwise(epoch))
    highest = max((point.value for point in epoch), default=0.0)
    return rises >= _FEWEST_RISES and epoch[0].value < highest / 2 < epoch[-1].value


def end_of_cosine(points: list[Point]) -> Point | None:
    """Return where a cosine had done its fall, if the rate then climbs back along it.

    Cycles that are meant rise with a jump, or along a straight line, or begin with a rise as long as their fall.
    """
    changes = [later for earlier, later in pairwise(points) if earlier.value != later.value]
    pairs = list(pairwise([points[0], *changes]))
    top = next((earlier for earlier, later in pairs if later.value < earlier.value), None)
    if top is None:
        return None
    bottom = next(
        (earlier for earlier, later in pairs if earlier.step > top.step and later.value > earlier.value), None
    )
    if bottom is None or (length := bottom.step - top.step) < _SHORTEST_FALL:
        return None
    if abs(top.step - points[0].step - length) <= length / 4:
        return None
    for distance, height in _COSINE.items():
        rate = _rate_at(pairs, bottom.step + distance * length)
        if rate is None or abs((rate - bottom.value) / (top.value - bottom.value) - height) > _SLACK:
            return None
    return bottom


def _rate_at(pairs: list[tuple[Point, Point]], step: float) -> float | None:
    for earlier, later in pairs:
        if earlier.step <= step <= later.step:
            return earlier.value + (later.value - earlier.value) * (step - earlier.step) / (later.step - earlier.step)
    return None
