from collections.abc import Iterator

from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Pass, PassEnd
from conformance.watching.measures.intents import Intent
from conformance.watching.measures.state import Evaluated, WeightsSwapped

_MOST_PASSES = 64
"""Only a run's first evaluations are told of."""


class TrainedWeights(Check):
    id = "state/trained_weights"
    holds = "An evaluation uses what was trained, and leaves it in place."
    needs = "an evaluation on a loader, after a few updates"
    fails_when = "A copy of the model is evaluated with learned weights, and with batch statistics that never saw data"
    sound = (
        "A reference model beside the trained one. Evaluating only the first weights is a note, as is training on from "
        "weights that were swapped in"
    )
    harm = "The score is that of another model than the one that was trained."
    fix = (
        "Have an average or a copy follow all parameters and buffers, and put the trained weights back after using it."
    )

    def set_up(self) -> None:
        self._untrained: dict[Pass, Evaluated | None] = {}
        """`None` once the pass has trained, or a model with other weights has had its batches too."""
        self._with_trained_weights: set[int] = set()

    @on(Evaluated)
    def _evaluated(self, event: Evaluated) -> None:
        self.observed = True
        if event.has_no_statistics:
            seen = f"{event.name} was evaluated with learned weights, and with batch statistics that never saw data"
            self.keep(Finding(seen, event.when).excused_by(self.name_for(Intent.FOLDING)), times=0)
        if event.has_first_weights:
            self._untrained.setdefault(event.loader, event)
        else:
            self._untrained[event.loader] = None
            self._with_trained_weights.add(event.model)

    @on(PassEnd)
    def _end_pass(self, event: PassEnd) -> None:
        if event.is_trained and (event.loader in self._untrained or len(self._untrained) < _MOST_PASSES):
            self._untrained[event.loader] = None

    @on(WeightsSwapped)
    def _swapped(self, event: WeightsSwapped) -> None:
        seen = f"{event.name} got other weights for this evaluation, and training went on from those"
        self.report(seen, event.when, is_note=True, times=0)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        untrained = [event for event in list(self._untrained.values()) if event and event.loader.stage != "sanity"]
        untrained = [event for event in untrained if event.model not in self._with_trained_weights]
        if len(untrained) > bool(self._with_trained_weights):  # Once, beside a trained model, it is a baseline.
            seen = f"{untrained[0].name} was evaluated with the weights that training began with"
            yield Finding(seen, untrained[0].when, is_note=True)
