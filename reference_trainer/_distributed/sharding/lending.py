"""Lets each rank run sharded layers by itself outside training steps: in evaluation, to generate text, or in a hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from reference_trainer._distributed.host_group import HostGroup
from reference_trainer._distributed.sharding.units import Units, is_in_backward, self_synchronising, set_synchronising


class Lending:
    """A rank asks before it gathers a unit, and the others take part from whichever meeting they have come to.

    That costs a meeting for each gather, so training steps and backward passes do without it. It `is_needed` only if
    some ranks have other batches.
    """

    def __init__(self, module: nn.Module, units: Units, group: HostGroup, *, is_needed: bool) -> None:
        self._units = units
        self._group = group
        self._generators = self_synchronising(module)
        self._asks = is_needed
        self._may_differ = False
        """Whether the ranks may have run different units since the latest training step."""

    @contextmanager
    def offered(self) -> Iterator[None]:
        set_synchronising(self._generators, False)  # A rank without a batch would not join in.
        try:
            with self._group.lending(self._lend):
                yield
        finally:
            set_synchronising(self._generators, True)

    def before_gather(self, number: int) -> None:
        if self._asks and not is_in_backward():
            self._may_differ = True
            self._group.ask_for(number)
        self._group.note_gather(number)

    def in_lockstep(self, step: Callable[[], Any]) -> Any:
        """Run a step in which all ranks run the same units."""
        if self._may_differ:
            self._may_differ = False
            self._units.reshard()
            self._units.forget_forward_passes()
        set_synchronising(self._generators, True)
        try:
            return self._without_asking(step)
        finally:
            set_synchronising(self._generators, False)

    def _lend(self, number: int) -> None:
        self._may_differ = True
        self._without_asking(lambda: self._units.lend(number))

    def _without_asking(self, work: Callable[[], Any]) -> Any:
        asked = self._asks
        self._asks = False
        try:
            return work()
        finally:
            self._asks = asked
