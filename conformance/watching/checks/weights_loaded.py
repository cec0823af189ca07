from collections import Counter
from collections.abc import Iterator
from math import prod

from conformance.watching.bounds import forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.measures.course import Tally
from conformance.watching.measures.state import FileUnused, LoadUndone, StaleSave, WeightsLoad
from conformance.watching.words import counted, listed, unwrapped_name

_A_LARGE_PART = 0.25


class WeightsLoaded(Check):
    id = "state/weights_loaded"
    holds = "Loading a state gives the model those weights."
    needs = "a call of a module's `load_state_dict`"
    fails_when = "No name in the state fits the model, or the state is the model's own tensors, kept without a copy"
    sound = (
        "A partial load for fine-tuning. Weights that miss by their names, are overwritten, lack their batch "
        "statistics, or are read from a file and never loaded, are a note"
    )
    harm = "The model goes on with other weights than were meant: random ones, or the last in place of the best."
    fix = "Rename the keys and load with `strict=True`, after initializing. Keep a `copy.deepcopy` of `state_dict()`."

    def set_up(self) -> None:
        self._open: dict[int, Finding] = {}
        """By module. A later load can put these right, as when a program tries one prefix after another."""
        self._has_loaded: dict[int, int] = {}
        """By module, the number of keys of the state that it has taken from."""
        self._passed_over: dict[int, set[int]] = {}
        """By the number of keys of the latest such state, the modules that it had nothing for."""
        self._if_untrained: dict[int, Finding] = {}
        """By module. A new head is meant for fine-tuning, and is a mistake in a model that only runs."""
        self._unused_file: Finding | None = None

    @on(WeightsLoad)
    def _load(self, event: WeightsLoad) -> None:
        self.observed = True
        if self._unused_file is not None and self._unused_file.when.step == event.when.step:  # It was a first look.
            self._unused_file = None
        self._if_untrained.pop(event.module, None)
        if event.is_own_memory:
            self._judge_own_memory(event)
        elif event.taken <= 0 and event.missing:
            self._judge_nothing_taken(event)
        else:
            self._open.pop(event.module, None)
            self._has_loaded[event.module] = event.given
            for module in self._passed_over.pop(event.given, ()):
                self._open.pop(module, None)
            self._judge_rest(event)
        forget_oldest(self._open)
        forget_oldest(self._has_loaded)
        forget_oldest(self._if_untrained)

    def _judge_rest(self, event: WeightsLoad) -> None:
        if misnamed := _misnamed(event):
            self._open[event.module] = _about_names(event, misnamed)
        elif event.lacks_statistics and (event.follows_a_file or event.is_users_start):
            seen = f"{event.name} loaded the weights of its normalizations, and not their running statistics"
            fix = "Save the whole `state_dict()`, which has the buffers too."
            self._open[event.module] = Finding(seen, event.when, is_note=True, fix=fix)
        elif any(len(event.missing[name]) > 1 for name in _of_like_shape(event)):
            self._if_untrained[event.module] = _about_names(event, _of_like_shape(event))

    @on(FileUnused)
    def _file_unused(self, event: FileUnused) -> None:
        self.observed = True
        seen = f"this file has weights for {event.name}, which never got them and ran with others"
        fix = "Give them to `load_state_dict`. Updating the result of `state_dict()` changes no model."
        self._unused_file = Finding(seen, event.when, is_note=True, fix=fix)

    @on(Tally)
    def _tally(self, event: Tally) -> None:
        self._open |= {
            module: found for module, found in self._if_untrained.items() if found.when.step == event.updates
        }

    def _judge_own_memory(self, event: WeightsLoad) -> None:
        if event.updates_since_taken:
            seen = f"{event.name} loaded a `state_dict()` that was kept without a copy, so it has followed the"
            self.report(f"{seen} {counted(event.updates_since_taken, 'update')} since", event.when)
        elif event.follows_a_file or event.is_users_start:
            seen = f"{event.name} loaded nothing but its own weights"
            if event.follows_a_file:
                seen += ", and none from the file that was read"
            self._open[event.module] = Finding(seen, event.when, is_note=True)

    def _judge_nothing_taken(self, event: WeightsLoad) -> None:
        is_for_another_part = event.module in self._has_loaded or event.given in self._has_loaded.values()
        if is_for_another_part and not _misnamed(event):
            return  # One of several files may have nothing for this module, and one file nothing for one of several.
        seen = f"{event.name} took nothing from a state with {counted(event.given, 'key')}"
        if event.unexpected:
            seen += f": it has {next(iter(event.missing))}, and the state has {next(iter(event.unexpected))}"
        self._open[event.module] = Finding(seen, event.when)
        if not _misnamed(event):
            self._passed_over = {event.given: {event.module, *self._passed_over.get(event.given, ())}}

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
        yield from filter(None, [self._unused_file])


def _about_names(event: WeightsLoad, misnamed: dict[str, str]) -> Finding:
    seen = f"{listed(misnamed)} of {event.name} stayed as they were, though the state has them by other names"
    return Finding(f"{seen}, such as {next(iter(misnamed.values()))}", event.when, is_note=True)


def _of_like_shape(event: WeightsLoad) -> dict[str, str]:
    """Return the missing parameters for which the state has a spare tensor of their shape, with its name."""
    by_shape = {shape: name for name, shape in reversed(event.unexpected.items())}
    return {name: by_shape[shape] for name, shape in event.missing.items() if shape in by_shape}


def _misnamed(event: WeightsLoad) -> dict[str, str]:
    """Return the missing parameters that the state has under other names, with those names."""
    whole = {(unwrapped_name(name), shape): name for name, shape in event.unexpected.items()}
    endings = {(ending, shape): name for (words, shape), name in whole.items() for ending in _endings(words)}
    found = {}
    for name, shape in event.missing.items():
        with_prefix = endings.get((unwrapped_name(name), shape))
        without_prefix = (whole.get((ending, shape)) for ending in _endings(unwrapped_name(name)))
        if other := with_prefix or next(filter(None, without_prefix), None):
            found[name] = other
    spare = Counter(event.unexpected.values()) & Counter(event.missing.values())
    if found or sum(prod(shape) * count for shape, count in spare.items()) < _A_LARGE_PART * event.size:
        return found
    is_only_a_head = sum(len(shape) > 1 for shape in spare.elements()) < 2
    return {} if is_only_a_head else _of_like_shape(event)


def _endings(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return a name without none, one and more of its prefixes, down to the module's name and the parameter's."""
    return [words[start:] for start in range(max(1, len(words) - 1))]
