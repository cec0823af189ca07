from collections.abc import Iterator
from dataclasses import dataclass

from conformance.watching.bounds import KEPT, forget_oldest
from conformance.watching.check import Check, Finding, on
from conformance.watching.events import Aspect, Backward, GraphSearch, Stray, Update, When
from conformance.watching.measures.course import Pulse, Tally
from conformance.watching.measures.parameters import Census
from conformance.watching.measures.settings import PlainTensors, PresetLayers
from conformance.watching.measures.state import WeightsLoad
from conformance.watching.words import has_word, listed

_IN_A_ROW = 12
_MOST_MODELS = 64
_MEANT_TO_STAY = r"reservoir|rnd_target|prior_net\w*|(random|fixed)_(features?|projection|prior|target)"


@dataclass
class _Suspect:
    stray: Stray
    since: When
    updates_before: int
    may_be_kept: bool
    """When it was first seen. A later load, as of the best checkpoint, does not make it a pretrained part."""
    has_missed_an_update: bool = False


class ParametersOptimized(Check):
    id = "effects/parameters_optimized"
    holds = "A parameter that gets gradients is in an optimizer."
    needs = "a backward pass after an optimizer step"
    fails_when = "Parameters get gradients, are in no optimizer, and never change"
    sound = (
        "A note for a part in eval mode, a pretrained or copied part, a layer whose weights the program sets, batch "
        "normalization alone, a net through which an input is optimized, parameters that are new in each step, and a "
        "module's tensor that is no `nn.Parameter`"
    )
    harm = "They keep their first values, and their gradients cost time and memory."
    fix = "Make the optimizer from the finished model, or freeze them with `requires_grad_(False)`."
    relies_on = frozenset({Aspect.OWNERSHIP})

    def set_up(self) -> None:
        self._suspects: dict[int, _Suspect] = {}
        self._updates = 0
        self._optimizer_made_at = ""
        self._renewals = 0
        """How many searches in a row, each after an update, have found only strays that were new."""
        self._searched_after = 0
        self._has_adopted = False
        self._trains_a_model = False
        self._trains_another_tensor = False
        self._presets: frozenset[str] = frozenset()
        self._reaches_an_optimizer = False
        """Whether a backward pass has. In first-order meta-learning, all of them end in copies of the model."""
        self._plain: PlainTensors | None = None
        self._backward_passes = 0
        self._loaded_layers: dict[int, frozenset[int]] = {}
        """By the id of the module that loaded them."""

    @on(WeightsLoad)
    def _load(self, event: WeightsLoad) -> None:
        if not event.is_own_memory:
            self._loaded_layers[event.module] = self._loaded_layers.get(event.module, frozenset()) | event.layers
            forget_oldest(self._loaded_layers, _MOST_MODELS)

    @on(PlainTensors)
    def _plain_tensors(self, event: PlainTensors) -> None:
        self._plain = self._plain or event

    @on(Census)
    def _census(self, event: Census) -> None:
        if event.updates and not self._trains_a_model:
            trained = [account for account in event.accounts if account.gradients]
            self._trains_a_model = any(account.is_in_a_model for account in trained)
            self._trains_another_tensor |= any(not account.is_in_a_model for account in trained)

    @on(PresetLayers)
    def _preset_layers(self, event: PresetLayers) -> None:
        self._presets = event.names

    @on(Pulse)
    def _pulse(self, event: Pulse) -> None:
        self._backward_passes = event.backward_passes

    @on(Tally)
    def _tally(self, event: Tally) -> None:
        # The tally also counts `autograd.grad`. With that, they may be the points at which a derivative is taken.
        if self._plain is not None and event.backward_passes == self._backward_passes and not self.obstacle:
            seen = f"{listed(self._plain.names)} got gradients as a plain tensor, which `parameters()` leaves out"
            fix = "Make it an `nn.Parameter`, and call `to` on the model, not on the parameter."
            self.report(seen, self._plain.when, is_note=True, fix=fix)

    @on(Backward)
    def _backward(self, event: Backward) -> None:
        self._reaches_an_optimizer |= bool(event.optimizers)

    @on(Update)
    def _update(self, event: Update) -> None:
        if not event.is_by_hand:
            self._updates += 1
            self._optimizer_made_at = event.updater.made_at

    @on(GraphSearch)
    def _search(self, event: GraphSearch) -> None:
        self.observed |= self._updates > 0
        self._judge_renewal(event)
        for stray in event.strays:
            suspect = self._suspects.get(stray.number)
            if suspect is None:
                suspect = _Suspect(stray, event.when, self._updates, self._may_be_kept(stray))
                self._suspects[stray.number] = suspect
            suspect.has_missed_an_update = suspect.updates_before < self._updates
        for number in event.adopted:
            self._suspects.pop(number, None)
        forget_oldest(self._suspects, KEPT)

    def _judge_renewal(self, event: GraphSearch) -> None:
        """Note parameters that each step makes anew.

        Copies that are adapted to a task, as in meta-learning, are new too, but they change or come twice.
        """
        are_new = bool(event.strays) and not any(stray.number in self._suspects for stray in event.strays)
        self._has_adopted |= bool(event.adopted)
        self._renewals = self._renewals + 1 if are_new and self._updates > self._searched_after else 0
        self._searched_after = self._updates
        if self._renewals == _IN_A_ROW and self._reaches_an_optimizer and not self._has_adopted and not self.obstacle:
            seen = f"each step makes {listed(stray.name for stray in event.strays)} anew, so nothing is learned there"
            self.report(seen, event.when, is_note=True, times=0, fix="Make layers in `__init__`, and not in `forward`.")

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        if self.obstacle:
            return  # An update too small for a parameter's precision shows only in the optimizer's copy.
        missed = [suspect for suspect in list(self._suspects.values()) if suspect.has_missed_an_update]
        for in_eval_mode in (False, True):
            group = [suspect for suspect in missed if suspect.stray.is_in_eval_mode is in_eval_mode]
            if not group:
                continue
            seen = listed(sorted(suspect.stray.name for suspect in group))
            seen += " got gradients in eval mode" if in_eval_mode else " got gradients"
            when = group[0].since.at(self._optimizer_made_at or group[0].since.place)
            optimizes_an_input = self._trains_another_tensor and not self._trains_a_model
            are_kept = all(suspect.may_be_kept or self._is_preset(suspect.stray) for suspect in group)
            may_be_meant = in_eval_mode or optimizes_an_input or are_kept
            finding = Finding(f"{seen}, and no optimizer has them", when, is_note=may_be_meant)
            paths = [suspect.stray.name.partition(".")[2] for suspect in group]  # Without the model's class.
            are_all_named = all(has_word(path, _MEANT_TO_STAY) for path in paths)
            yield finding.excused_by(paths[0] if are_all_named else "")

    def _may_be_kept(self, stray: Stray) -> bool:
        """Fine-tuning often keeps a pretrained part, or batch normalization, by leaving it out of the optimizer."""
        was_loaded = any(stray.layer in layers for layers in list(self._loaded_layers.values()))
        return was_loaded or stray.was_trained or stray.is_a_copy or stray.is_of_batch_norm

    def _is_preset(self, stray: Stray) -> bool:
        if stray.layer is None or not self._presets:
            return False
        model, _, layer = stray.name.rpartition(".")[0].rpartition(".")
        if not model:  # A layer on its own is known by its class, and not by a name.
            return layer.startswith(("Embedding", "Conv"))
        return layer in self._presets
