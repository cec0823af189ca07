"""Tells ranks that each make a run of their own, such as a trial or a fold, from ranks that fail to share one."""

from dataclasses import dataclass, field

from conformance.watching.checks._replicas import differing
from conformance.watching.events import PassEnd, Replica
from conformance.watching.measures.intents import Intent, IntentNamed
from conformance.watching.measures.state import FirstStep


@dataclass
class RankSetup:
    """How one rank was set up to train."""

    first_rate: float | None = None
    divides_samples: bool = False
    """Whether a `DistributedSampler` gives it a share, which says that the ranks are to train one model."""
    names: list[str] = field(default_factory=list)
    """Those of the program's that speak of separate runs or of shared prompts."""

    @property
    def name_of_run(self) -> str:
        return next(filter(Intent.SEPARATE_RUNS.is_named_by, self.names), "")

    def note_first_step(self, event: FirstStep) -> None:
        if self.first_rate is None:
            self.first_rate = event.settings.rate

    def note_pass(self, event: PassEnd) -> None:
        self.divides_samples |= event.is_trained and event.loader.shared_by > 1

    def note_intent(self, event: IntentNamed) -> None:
        if event.intent in (Intent.SEPARATE_RUNS, Intent.SHARED_PROMPTS):
            self.names.append(event.name)


def are_separate_runs(first: Replica, second: Replica, setups: tuple[RankSetup, RankSetup]) -> bool:
    """Return whether the ranks share nothing, and either began at different rates or have a name for their runs."""
    if first.is_data_parallel or any(setup.divides_samples for setup in setups):
        return False
    learned = set(differing(first.history[0], first.history[-1]))
    have_learned_alike = not learned.issubset(differing(first.history[-1], second.history[-1]))
    return not have_learned_alike and (is_a_sweep(setups) or bool(setups[0].name_of_run))


def is_a_sweep(setups: tuple[RankSetup, RankSetup]) -> bool:
    return setups[0].first_rate != setups[1].first_rate
