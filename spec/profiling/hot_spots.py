"""Picks the few lines, functions and layers that a profile's reader should look at first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from spec.profiling.layers import Layer, common_layer
from spec.profiling.record import ProfileRecord, Spot
from spec.profiling.samples import LEAST_SAMPLES

_MOST_OF_THE_PHASE = 3
_MOST = 5
_LEAST_SHARE = 0.02
_LEAST_SHARE_ELSEWHERE = 0.08
_LARGE_LAYER = 0.2
_LARGEST_BLOCK = 0.75
"""These two are shares of the time in all layers. To name a block that is nearly the whole model would say nothing."""
_DEEPEST = 32
_ON_THE_DEVICE = ("forward", "generation", "backward", "optimizer")
"""With CUDA, the host's stack does not tell where the time of these phases goes."""
_OF_ONE_CALL = ("backward", "optimizer")
"""The samples of these phases are at `loss.backward()` or `optimizer.step()`, unless the user's code runs inside."""


class HotSpot(NamedTuple):
    """A line, a function or a layer, with all its samples in one phase."""

    phase: str
    seconds: float
    samples: int
    name: str
    """For a sentence."""
    description: str
    """For a line of its own."""
    is_layer: bool = False


def hot_spots(profile: ProfileRecord, phase: str) -> list[HotSpot]:
    """Return the largest ones of the phase that takes longest, and any large ones of the others, the largest first."""
    wall = profile.wall_time
    found = [spot for spot in all_hot_spots(profile) if spot.seconds >= _LEAST_SHARE * wall]
    explaining = "forward" if phase == "backward" else phase
    own = [spot for spot in found if spot.phase in (phase, explaining)][:_MOST_OF_THE_PHASE]
    large = [spot for spot in found if spot.seconds >= _LEAST_SHARE_ELSEWHERE * wall and spot not in own]
    return sorted([*own, *large][:_MOST], key=lambda spot: -spot.seconds)


def all_hot_spots(profile: ProfileRecord) -> list[HotSpot]:
    """Return all that have been sampled often enough, the largest first."""
    found: list[HotSpot] = []
    for spots in _grouped(profile.spots, lambda spot: profile.phase_at(spot.path)):
        phase = profile.phase_at(spots[0].path)
        if profile.clock == "cuda" and phase in _ON_THE_DEVICE:
            continue
        found += _layers(phase, [spot for spot in spots if spot.layer_class])
        found += _code(phase, [spot for spot in spots if _is_telling_code(spot, phase)])
    return sorted((spot for spot in found if spot.samples >= LEAST_SAMPLES), key=lambda spot: -spot.seconds)


def busiest_function(profile: ProfileRecord, row: str) -> str:
    """Return the function that holds most of a row's samples, with the lines at which it was found, or nothing."""
    spots = [spot for spot in profile.spots if spot.path[-1] == row and spot.place]
    functions = _grouped(spots, lambda spot: (_file_of(spot), spot.function))
    if not functions or _samples(functions[0]) < LEAST_SAMPLES:
        return ""
    first = functions[0][0]
    numbers = sorted({spot.place.rpartition(":")[2] for spot in functions[0]}, key=lambda text: (len(text), text))
    lines = f"{_file_of(first)}:{numbers[0]}"
    if len(numbers) > 1:
        lines += f"-{numbers[-1]}"
    return _name(first._replace(place=lines))


def _is_telling_code(spot: Spot, phase: str) -> bool:
    only_starts_it = phase in _OF_ONE_CALL and ("backward(" in spot.source or "step(" in spot.source)
    return bool(spot.place) and not spot.layer_class and not only_starts_it


def _layers(phase: str, spots: Sequence[Spot]) -> Iterator[HotSpot]:
    """Yield the layers. Those that repeat from block to block count together, unless one stands out."""
    for family in _families(_in_blocks(spots)):
        members = _grouped(family, _layer_of)
        if _seconds(members[0]) > _seconds(family) * 2 / 3:
            family = members[0]
        layer = common_layer([_layer_of(spot) for spot in family])
        name = description = str(layer)
        busiest = _grouped(family, lambda spot: spot.place)[0]
        place = busiest[0].place
        is_between_layers = "." not in layer.path  # The outermost module's own code.
        if place and _seconds(busiest) > _seconds(family) / 2:
            description = _with_source(f"{layer}, at {place}", busiest[0])
        elif place and is_between_layers:
            description = _with_source(f"{layer}, most often at {place}", busiest[0])
        if place and is_between_layers:
            name = f"{layer}'s own code ({place})"
        yield HotSpot(phase, _seconds(family), _samples(family), name, description, is_layer=True)


def _families(spots: Iterable[Spot]) -> list[list[Spot]]:
    return _grouped(spots, lambda spot: _layer_of(spot).family)


def _in_blocks(spots: Sequence[Spot]) -> Iterator[Spot]:
    """Yield the spots, with those of small layers given to the innermost block that is large as a whole."""
    whole = _seconds(spots)
    inside: defaultdict[str, float] = defaultdict(float)
    kinds = {}
    for spot in spots:
        kinds[_layer_of(spot).family.path] = spot.layer_class
        for path in _paths_to(_layer_of(spot).family.path):
            inside[path] += spot.seconds
    large = {path for path, seconds in inside.items() if seconds >= _LARGE_LAYER * whole}
    around_large = {outer for path in large for outer in _paths_to(path)[:-1]}
    blocks = {path for path in large - around_large if "." in path and inside[path] <= _LARGEST_BLOCK * whole}
    for spot in spots:
        outer = [path for path in _paths_to(spot.layer)[:-1] if Layer(path, "").family.path in blocks]
        if outer:
            kind = kinds.get(Layer(outer[0], "").family.path, "")
            spot = spot._replace(layer=outer[0], layer_class=kind, place="")
        yield spot


def _paths_to(path: str) -> list[str]:
    """Return the paths of the modules around one, the outermost first, and then its own."""
    return list(accumulate(path.split(".")[:_DEEPEST], "{}.{}".format))


def _code(phase: str, spots: Sequence[Spot]) -> Iterator[HotSpot]:
    """Yield each function as a whole, under its busiest line. One that holds much of the time is split by line."""
    for function in _grouped(spots, lambda spot: (_file_of(spot), spot.function)):
        lines = _grouped(function, lambda spot: spot.place)
        busiest = lines[0][0]
        if len(lines) == 1 or busiest.function == "<module>" or _seconds(function) > _seconds(spots) / 2:
            for line in _grouped(function, lambda spot: (spot.place, spot.called_at)):
                yield HotSpot(phase, _seconds(line), _samples(line), _name(line[0]), _line(line[0]))
        else:
            description = _with_source(f"{busiest.function}, most often at {busiest.place}", busiest)
            yield HotSpot(phase, _seconds(function), _samples(function), _name(busiest), description)


def _name(spot: Spot) -> str:
    return spot.place if spot.function == "<module>" else f"{spot.function} ({spot.place})"


def _line(spot: Spot) -> str:
    text = spot.place if spot.function == "<module>" else f"{spot.place} in {spot.function}"
    filename, _, number = spot.called_at.rpartition(":")
    if spot.called_at and spot.place.startswith(f"{filename}:"):
        text += f", from line {number}"
    elif spot.called_at:
        text += f", from {spot.called_at}"
    return _with_source(text, spot)


def _with_source(text: str, spot: Spot) -> str:
    return f"{text}: {spot.source}" if spot.source else text


def _file_of(spot: Spot) -> str:
    return spot.place.rpartition(":")[0]


def _layer_of(spot: Spot) -> Layer:
    return Layer(spot.layer, spot.layer_class)


def _grouped(spots: Iterable[Spot], key: Callable[[Spot], Hashable]) -> list[list[Spot]]:
    """Return the spots in groups with equal keys, the longest group first."""
    groups = defaultdict(list)
    for spot in spots:
        groups[key(spot)].append(spot)
    return sorted(groups.values(), key=lambda group: -_seconds(group))


def _seconds(spots: Iterable[Spot]) -> float:
    return sum(spot.seconds for spot in spots)


def _samples(spots: Iterable[Spot]) -> int:
    return sum(spot.samples for spot in spots)
