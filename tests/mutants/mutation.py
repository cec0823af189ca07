"""How a mutant is declared and judged."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from conformance.checks import all_checks
from conformance.execution.runner import Runner
from conformance.judging.judge import Judge
from reference_trainer.trainer import idle_overrides


def patched(owner, attribute, value):
    """Takes effect at once. The trainer refuses a user's patch of a default hook, where this one is its own fault."""
    patches = ExitStack()
    patches.enter_context(patch.object(idle_overrides, "_check_base_is_unpatched", lambda *_: None))
    patches.enter_context(patch.object(owner, attribute, value))
    return patches


@dataclass(frozen=True)
class Mutant:
    adapter: type
    owner: Any
    attribute: str
    fault: Callable[..., Any]
    """Runs in place of the attribute, and gets the original ahead of its arguments."""
    fails: list[str]
    spares: list[str]

    @property
    def name(self):
        return self.fault.__name__

    def applied(self):
        original = getattr(self.owner, self.attribute)
        return patched(self.owner, self.attribute, lambda *args, **kwargs: self.fault(original, *args, **kwargs))

    def judge(self):
        """A judge to use while the mutant is applied. A rank that is no fork of this process applies it again."""
        return Judge(Runner(partial(self._adapter_for, os.getpid())))

    def _adapter_for(self, patched_process):
        if os.getpid() != patched_process:
            self.applied()
        return self.adapter()


class Mutants(list):
    """The mutants of one trainer. Call it to decorate a fault; check ids are separated by spaces."""

    def __init__(self, adapter):
        self.adapter = adapter

    def __call__(self, owner, attribute, *, fails, spares):
        def register(fault):
            self.append(Mutant(self.adapter, owner, attribute, fault, fails.split(), spares.split()))
            return fault

        return register


def new_judge(adapter):
    return Judge(Runner(adapter))


sound_judge = cache(new_judge)


def verdicts(judge, ids):
    return {each: judge.verdict(all_checks()[each])[0] for each in ids}


def other_than(status, judge, ids):
    """The checks that end otherwise, with their messages."""
    assert ids
    results = verdicts(judge, ids).values()
    return {each.id: f"{each.status}: {each.message}" for each in results if each.status != status}
