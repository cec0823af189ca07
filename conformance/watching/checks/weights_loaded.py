from collections import Counter
from collections.abc import Iterator
from math import prod

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.measures.state import LoadUndone, StaleSave, WeightsLoad
from conformance.watching.words import counted, listed

_WRAPPERS = ("module", "_orig_mod")
_A_LARGE_PART = 0.25


class WeightsLoaded(Check):
    id = "state/weights_loaded"
    holds = "Loading a state gives the model those weights."
    needs = "a call of a module's `load_state_dict`"
    fails_when = "No name in the state fits the model, or the state is the model's own tensors, kept without a copy"
    sound = "A partial load for fine-tuning. Weights that miss by their names, or are overwritten, are a note"
    harm = "The model goes on with other weights than were meant: random ones, or the last in place of the best."
    fix = "Rename the keys and load with `strict=True`, after initializing. Keep a `copy.deepcopy` of `state_dict()`."

    def set_up(self) -> None:
        self._open: dict[int, Finding] = {}
        """By module. A later load can put these right, as when a program tries one prefix after another."""
        self._has_loaded: dict[int, int] = {}
        """By module, the number of keys of the state that it has taken from."""

    @on(WeightsLoad)
    def _load(self, event: WeightsLoad) -> None:
        self.observed = True
        if event.is_own_memory:
            self._judge_own_memory(event)
        elif event.taken <= 0 and event.missing:
            self._judge_nothing_taken(event)
        else:
            self._open.pop(event.module, None)
            self._has_loaded[event.module] = event.given
            if misnamed := _misnamed(event):
                seen = (
                    f"{listed(misnamed)} of {event.name} stayed as they were, though the state has them by other names"
                )
                example = next(iter(misnamed.values()))
                self._open[event.module] = Finding(f"{seen}, such as {example}", event.when, is_note=True)
        forget_oldest(self._open)
        forget_oldest(self._has_loaded)

    def _judge_own_memory(self, event: WeightsLoad) -> None:
        if event.updates_since_taken:
            seen = f"{event.name} loaded a `state_dict()` that was kept without a copy, so it has followed the"
            self.report(f"{seen} {counted(event.updates_since_taken, 'update')} since", event.when)
        elif event.follows_a_file:
            seen = f"{event.name} loaded nothing but its own weights, and none from the file that was read"
            self._open[event.module] = Finding(seen, event.when, is_note=True)

    def _judge_nothing_taken(self, event: WeightsLoad) -> None:
        is_for_another_part = event.module in self._has_loaded or event.given in self._has_loaded.values()
        if is_for_another_part and not _misnamed(event):
            return  # One of several files may have nothing for this module, and one file nothing for one of several.
        seen = f"{event.name} took nothing from a state with {counted(event.given, 'key')}"
        if event.unexpected:
            seen += f": it has {next(iter(event.missing))}, and the state has {next(iter(event.unexpected))}"
        self._open[event.module] = Finding(seen, event.when)

    @on(StaleSave)
    def _saved(self, event: StaleSave) -> None:
        if not any(self.findings()):
            seen = f"the saved state of {event.name} was kept without a copy, so it has followed the"
            self.report(f"{seen} {counted(event.updates, 'update')} since", event.when, is_note=True)

    @on(LoadUndone)
    def _undone(self, event: LoadUndone) -> None:
        self.report(f"the weights that {event.name} loaded were overwritten before training", event.when, is_note=True)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        yield from list(self._open.values())


def _misnamed(event: WeightsLoad) -> dict[str, str]:
    """Return the missing parameters that the state has under other names, with those names."""
    whole = {(_bare(name), shape): name for name, shape in event.unexpected.items()}
    endings = {(ending, shape): name for (words, shape), name in whole.items() for ending in _endings(words)}
    found = {}
    for name, shape in event.missing.items():
        with_prefix = endings.get((_bare(name), shape))
        without_prefix = (whole.get((ending, shape)) for ending in _endings(_bare(name)))
        if other := with_prefix or next(filter(None, without_prefix), None):
            found[name] = other
    spare = Counter(event.unexpected.values()) & Counter(event.missing.values())
    if found or sum(prod(shape) * count for shape, count in spare.items()) < _A_LARGE_PART * event.size:
        return found
    by_shape = {shape: name for name, shape in reversed(event.unexpected.items())}
    is_only_a_head = sum(len(shape) > 1 for shape in spare.elements()) < 2
    return {name: by_shape[shape] for name, shape in event.missing.items() if shape in spare and not is_only_a_head}


def _bare(name: str) -> tuple[str, ...]:
    return tuple(word for word in name.split(".") if word not in _WRAPPERS)


def _endings(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return a name without none, one and more of its prefixes, down to the module's name and the parameter's."""
    return [words[start:] for start in range(max(1, len(words) - 1))]
