"""Decides which steps of a long run are examined, which graphs are searched, and when a tensor's values may be read.

A loop repeats its backward passes, clearings and updates in the same order. Once that order has been examined and
found sound, calls that keep to it are only timed. The first call that leaves it is examined, with those after it.

Other looks thin out too, by constants at the top of their files:

- Gradients are followed by their version counters. Values are read a few times, to rule out changes through `.data`.
- The whole graph is searched for parameters without an optimizer in the first backward passes, when an epoch begins
  with other parameters to train, after a new optimizer's first step, and otherwise seldom.
- All parameters are looked at after each of the first 16 updates, then at gaps of an eighth of the run so far, up to
  251 updates. A model of many tensors gets fewer looks.
- Weights that are updated by hand through `.data` are read after each of about the first 40 backward passes, and then
  only to confirm an update in eval mode.
- A torchmetrics object's count is read where a pass begins or ends and at `compute()`, up to 256 times.
"""

from collections.abc import Callable, Hashable

from conformance.watching.bounds import FIRST_ROUNDS, KEPT

_LATER_ROUNDS = 4
FIRST_SEARCHES = 16
"""How many backward passes in a row have their whole graph searched, at the start and after a model has changed."""
_LATER_SEARCHES = 3
_LONGEST_GAP = 509
"""Between searches. It is prime, so that they fall on each kind of backward pass in a cycle of them."""
_MOST_STAGES = 32
"""So many new optimizers have the graphs searched anew. Some programs make one for each step."""


class ReadAllowance:
    """How often one question may still be settled by reading values, which waits for the device."""

    __slots__ = ("left",)

    def __init__(self, reads: int) -> None:
        self.left = reads


class Sampling:
    """Says of each call whether it is examined, or only timed.

    `doubts` returns a count that rises whenever a check has seen something that may be amiss.
    """

    def __init__(self, doubts: Callable[[], int], is_capturing: Callable[[], bool]) -> None:
        self.is_examining = True
        self.latest_call: Hashable = None
        self.doubts = doubts
        self._is_capturing = is_capturing
        self._doubts_before = 0
        self._rounds_left = FIRST_ROUNDS
        self._in_this_round: set[int] = set()
        self._sound: set[tuple[Hashable, Hashable]] = set()
        self._seen: set[tuple[Hashable, Hashable]] = set()
        """Pairs of a call and the next."""
        self.next_search = 1
        """The number, from 1, of the next backward pass whose graph is to be searched."""
        self._searches_left = FIRST_SEARCHES
        self._stages_left = _MOST_STAGES
        self._on_resuming: list[Callable[[], None]] = []

    def when_resuming(self, catch_up: Callable[[], None]) -> None:
        """Have `catch_up` called whenever examining begins again, after calls that were only timed."""
        self._on_resuming.append(catch_up)

    def examine(self) -> None:
        """Examine the next few rounds."""
        self._rounds_left = max(self._rounds_left, _LATER_ROUNDS)
        if not self.is_examining:
            self.is_examining = True
            for catch_up in self._on_resuming:
                catch_up()

    def skips(self, call: Hashable) -> bool:
        """Take note of a call, and return whether it need not be examined."""
        pair = self.latest_call, call
        if not self.is_examining:
            if pair in self._sound:
                self.latest_call = call
                return True
            self.examine()
        if len(self._seen) + len(self._sound) > KEPT:
            self._seen.clear()
            self._sound.clear()
        self._seen.add(pair)
        self.latest_call = call
        return False

    def count_update(self, optimizer: int) -> None:
        """Take note of an update that was examined."""
        if optimizer in self._in_this_round or len(self._in_this_round) > KEPT:
            self._in_this_round.clear()
        if not self._in_this_round:
            self._rounds_left -= 1
        self._in_this_round.add(optimizer)

    def rest_if_sound(self) -> None:
        """Stop examining, if enough rounds have raised no doubt. Call it only while no gradient's fate is open."""
        if self._rounds_left > 0 or not self.is_examining:
            return
        doubts = self.doubts()
        if doubts == self._doubts_before:
            self._sound |= self._seen
            self.is_examining = False
        else:
            self.examine()
        self._doubts_before = doubts
        self._seen.clear()

    def count_search(self, backward_pass: int) -> None:
        self._searches_left -= 1
        if not self._searches_left:
            self.next_search = backward_pass + min(3 * backward_pass, _LONGEST_GAP)
            self._searches_left = _LATER_SEARCHES

    def search_anew(self) -> None:
        """Search the coming graphs as at the start of a run."""
        self.next_search = 0
        self._searches_left = FIRST_SEARCHES
        self.examine()

    def count_new_optimizer(self) -> None:
        """Take note of an optimizer's first step. Late in a run, that begins another stage, or another model."""
        is_past_first_searches = self.next_search > 1
        if is_past_first_searches and self._stages_left:
            self._stages_left -= 1
            self.search_anew()
        else:
            self.examine()

    def may_copy(self) -> bool:
        """Return whether values may be copied on their device. A CUDA graph would record the copy, and not make it."""
        return not self._is_capturing()

    def may_read(self, allowance: ReadAllowance) -> bool:
        """Return whether values may be read now, and if so count the read. One during a capture would abort it."""
        if allowance.left <= 0 or self._is_capturing():
            return False
        allowance.left -= 1
        return True
