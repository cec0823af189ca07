"""Observes backward passes and the clearing of gradients."""

from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from conformance.watching.events import Aspect, Backward, GradientsHooked
from conformance.watching.runtime.ahead import a_helper_reads_gradients_next, gradients_are_read_next
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import here
from conformance.watching.runtime.position import BACKWARD_ROW
from conformance.watching.runtime.static import class_name, is_a
from conformance.watching.runtime.torch_private import RUN_BACKWARD, is_autograd_thread, is_capturing
from conformance.watching.sensors.eval_parts import EvalParts
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.graph import Graph
from conformance.watching.sensors.hand_timing import HandTiming
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.loaders import LoaderSensor
from conformance.watching.sensors.loose import LooseTensors
from conformance.watching.sensors.models import modules_of, own_parameters
from conformance.watching.sensors.strays import Strays
from conformance.watching.sensors.updaters import Followed, Tracked, Updaters

_FEW = 16
"""So many updaters are all looked at around a module's `zero_grad`, wherever an engine keeps their parameters."""
_BACKWARD = "backward"
"""A backward pass, among the calls that `Sampling` is told of."""
_CAPTURED = "A backward pass was captured in a CUDA graph, whose replays write gradients unseen."
OTHER_THREADS = "Several threads train, and only one is watched."


_Running = tuple[tuple[str, bool], Graph | None]
"""A pass's span, and its graph if the pass is examined."""


class _Zeroing(NamedTuple):
    """A call of `zero_grad` that is examined."""

    target: object
    is_in_place: bool
    row: str | None


class BackwardSensor:
    """Times backward passes and `zero_grad`, and emits what they do to the gradients.

    It wraps the engine's entry, so `Tensor.backward` and `torch.autograd.backward` stay the functions they are.
    """

    def __init__(
        self,
        context: Context,
        loaders: LoaderSensor,
        updaters: Updaters,
        gradients: Gradients,
        strays: Strays,
        eval_parts: EvalParts,
    ) -> None:
        self.listener = Listener()
        self.is_running = False
        self.has_other_threads = False
        self._context = context
        self._loaders = loaders
        self._updaters = updaters
        self._gradients = gradients
        self._strays = strays
        self._eval_parts = eval_parts
        self._loose = LooseTensors(updaters)
        self._hand_timing = HandTiming(context)
        self._has_chosen_thread = False
        self._was_captured = False
        self._unexamined = 0
        self._place = ""
        self._zeroed = 0
        """The id of the object whose `zero_grad` was called last."""
        self._zeroing_row = ""
        self._stale: set[int] = set()
        """The parameters that held an applied gradient when the latest pass began."""

    def attach(self) -> None:
        self._strays.attach()
        patcher = self._context.patcher
        patcher.wrap(torch.autograd, RUN_BACKWARD, self._before, self._after, on_any_thread=True)
        patcher.wrap(Optimizer, "zero_grad", self._before_zeroing, self._after_zeroing)
        patcher.wrap(torch.nn.Module, "zero_grad", self._before_zeroing, self._after_zeroing)
        patcher.wrap(torch.cuda.CUDAGraph, "replay", self._before_replay, self._context.spans.stop_work)
        for name in ("register_full_backward_hook", "register_backward_hook"):
            patcher.wrap(torch.nn.Module, name, self._before_hooking)
        self._context.sampling.when_resuming(self._catch_up)

    def _before_hooking(self, *_: object) -> None:
        if here():
            self._context.emit(GradientsHooked())

    def emit_early(self, parameters: list[Followed]) -> None:
        """Emit the running pass for these parameters alone, since their optimizer steps before the pass has ended."""
        numbers = tuple(followed.number for followed in parameters)
        added_to = tuple(number for number in numbers if number in self._stale)
        self._context.emit(Backward(numbers, added_to, when=self._context.position.when(self._place), times=0))

    def note_other_thread(self) -> None:
        """Say that another thread trains too. The watched one acts on that, since only it may emit events."""
        self.has_other_threads = True

    def finish(self) -> None:
        self._give_up_if_not_alone()
        self._gradients.look_at_all()

    def _give_up_if_not_alone(self) -> None:
        if self.has_other_threads and self._gradients.is_following:
            for tracked in self._updaters.awake.values():
                self._gradients.use(tracked)
            self._gradients.give_up(OTHER_THREADS, Aspect.MODES, Aspect.OWNERSHIP, Aspect.UPDATES)

    def _before(self, args: Arguments, kwargs: Keywords) -> _Running | None:
        context = self._context
        # A reentrant checkpoint starts a pass inside the running one. On CUDA, it does so on a thread of autograd's.
        if self.is_running or is_autograd_thread():
            return None
        if not kwargs.get("accumulate_grad", True):
            self._before_grad(argument(args, kwargs, 4, "inputs"))
            return None
        if not (self._has_chosen_thread and context.guard.thread == get_ident()) and not self._adopt_thread():
            return None
        if context.brake.is_armed:
            context.brake.before_training()
        self.is_running = True
        try:
            graph = self._examine_before(args[0]) if self._is_examined() else None
            self.listener.before_backward(args[0])
            call = context.position.call
            if call is None:
                context.spans.set_evaluating(False)
            row = call.backward_row if call else BACKWARD_ROW
            has_row = context.spans.innermost().endswith("backward")  # A trainer's hook of that name is running.
            return context.spans.start_work("" if has_row else row), graph
        except BaseException:
            self.is_running = False
            self._loose.release()
            raise

    def _before_grad(self, inputs: Any) -> None:
        if self._context.guard.is_watched_thread():
            self._context.position.count_grad_call()
            if self._context.sampling.is_examining and not self._context.spans.is_busy:
                self._gradients.look_at_all()
                self.listener.before_grad(inputs)

    def _adopt_thread(self) -> bool:
        """Return whether this thread is watched. The first to train is, and after its end the next."""
        guard = self._context.guard
        is_free = not self._has_chosen_thread
        self._has_chosen_thread = True
        if guard.is_watched_thread():
            return True
        if is_free or guard.has_watched_thread_ended():
            self._context.adopt_thread()
        if not guard.is_watched_thread():
            self.note_other_thread()
        return guard.is_watched_thread()

    def _is_examined(self) -> bool:
        """Take note of a pass that is about to run. Return False if it is only timed."""
        context = self._context
        sampling = context.sampling
        if self.has_other_threads:
            self._give_up_if_not_alone()
        may_be_captured = sampling.is_examining or context.spans.recorder.cuda is not None
        if may_be_captured and not self._was_captured and is_capturing():
            self._was_captured = True
            self._gradients.give_up(_CAPTURED)
        if context.position.backward_passes + 1 >= sampling.next_search:
            sampling.examine()
        return not sampling.skips(_BACKWARD)

    def _examine_before(self, roots: Any) -> Graph:
        graph = Graph(roots)
        self._updaters.settle()
        self._loose.reach(graph)
        for tracked in self._updaters.awake.values():
            if tracked.has_lazy:
                self._updaters.mark_changed(tracked)
        self._gradients.look_at_all()
        self._stale = self._gradients.find_stale()
        return graph

    def _after(self, running: _Running, _: object, error: BaseException | None) -> None:
        context = self._context
        work, graph = running
        self.is_running = False
        context.spans.stop_work(work)
        if error is None:
            context.position.count_backward_pass()
            if self._loaders.has_own_pass:
                self._loaders.note_use(_BACKWARD)
        if graph is None and not context.sampling.is_examining:
            self._unexamined += 1
            if self._loaders.is_undecided:
                self._loaders.note_training()
            return
        try:
            if error is None:
                self._examine_after(graph or Graph(()))
            else:
                self._gradients.find_fed("", has_failed=True)
        finally:
            self._stale = set()
            self._loose.release()

    def _examine_after(self, graph: Graph) -> None:
        context = self._context
        self._place = here()
        fed = self._gradients.find_fed(self._place)
        self._eval_parts.note_backward(graph)
        for tracked in self._updaters.awake.values():
            # Of an engine's gradients, all that can be told is whether its optimizer ever steps.
            if tracked.is_engines and not tracked.steps and not tracked.model_ids.isdisjoint(graph.leaf_ids):
                fed[tracked] = []
        self._note_training(fed)
        feeds_inputs = False
        if context.position.backward_passes >= context.sampling.next_search:
            context.sampling.count_search(context.position.backward_passes)
            feeds_inputs = self._strays.search(graph, self._place)
        self._emit(fed, self._stale, feeds_inputs=feeds_inputs, is_at_its_line=True)
        self._updaters.let_idle_ones_sleep()
        unstepped = [tracked for tracked in fed if tracked.updates > tracked.steps == 0]
        if not self._updaters.has_optimizer_stepped:
            unstepped += [tracked for tracked in fed if not tracked.is_optimizer]
        self._hand_timing.after_backward(unstepped[0] if unstepped else None)
        if self._gradients.is_settled():  # The optimizers may have stepped inside the pass.
            context.sampling.rest_if_sound()

    def _note_training(self, fed: dict[Tracked, list[Followed]]) -> None:
        """That may begin an epoch, so it comes before the pass's events."""
        confirmed = [tracked for tracked in fed if tracked.is_confirmed]
        self._loaders.note_training(next((tracked.first_number for tracked in confirmed or fed), None))

    def _emit(
        self,
        fed: dict[Tracked, list[Followed]],
        stale: set[int],
        *,
        feeds_inputs: bool = False,
        is_at_its_line: bool = False,
    ) -> None:
        position = self._context.position
        confirmed = [tracked for tracked in fed if tracked.is_confirmed]
        parameters = [followed.number for tracked in confirmed for followed in fed[tracked]]
        parameters += [tracked.number for tracked in confirmed if tracked.is_engines]
        event = Backward(
            tuple(parameters),
            added_to=tuple(number for number in parameters if number in stale),
            optimizers=tuple(tracked.updater for tracked in confirmed),
            when=position.when(self._place),
            loader=self._loaders.current_pass,
            batch=position.batches,
            feeds_inputs=feeds_inputs,
            times=self._unexamined + 1,
            is_read_next=is_at_its_line and gradients_are_read_next(),
            may_be_read_next=is_at_its_line and a_helper_reads_gradients_next(),
        )
        self._unexamined = 0
        self._context.emit(event)

    def _catch_up(self) -> None:
        """Emit the latest backward pass, if it was only timed. Its gradients still show what it has done."""
        self._context.position.ask_trainer()
        latest = self._context.sampling.latest_call
        # While a pass is being entered, the latest call is still the one before it.
        was_backward = latest == _BACKWARD and self._unexamined > 0 and not self._context.spans.is_busy
        fed = self._gradients.catch_up(latest, was_fed_last=was_backward)
        if was_backward:
            self._unexamined -= 1
            self._note_training(fed)
            self._emit(fed, set())

    def _before_zeroing(self, args: Arguments, kwargs: Keywords) -> str | _Zeroing | None:
        spans = self._context.spans
        target = args[0]
        is_examined = not self._context.sampling.skips(id(target))
        if is_examined:
            self._gradients.note_clearing("" if self._gradients.is_settled() else here())
            for tracked in self._concerned_by(target):
                self._gradients.look(tracked)
        if is_examined or id(target) != self._zeroed:
            self._zeroed = id(target)
            self._zeroing_row = f"[Optimizer]{class_name(target)}.zero_grad" if is_a(target, Optimizer) else ""
        row = None
        if self._zeroing_row and not spans.innermost().endswith("zero_grad"):
            row = spans.start(self._zeroing_row)
        if is_examined:
            return _Zeroing(target, argument(args, kwargs, 1, "set_to_none", True) is False, row)
        return row

    def _after_zeroing(self, token: str | _Zeroing, result: object, error: object) -> None:
        if isinstance(token, str):
            self._context.spans.stop(token)
            return
        if token.row is not None:
            self._context.spans.stop(token.row)
        for tracked in self._concerned_by(token.target):
            self._gradients.look_after_zeroing(tracked, is_in_place=token.is_in_place)

    def _concerned_by(self, target: Any) -> list[Tracked]:
        """Return the updaters whose gradients this object's `zero_grad` may clear."""
        updaters = self._updaters
        updaters.settle()
        tracked = updaters.get(target)
        if tracked is not None and tracked.is_optimizer:
            updaters.keep_awake(tracked)
            return [tracked, *updaters.sharers_of(tracked).values()]
        if len(updaters.awake) <= _FEW or not is_a(target, torch.nn.Module):
            return list(updaters.awake.values())
        # Each member of an ensemble is cleared in turn, so a look at all of them each time would be quadratic.
        modules = [module for _, module in modules_of(target)]
        owners = updaters.owners_of(id(tensor) for module in modules for _, tensor in own_parameters(module))
        hands = filter(None, map(updaters.get, modules))
        return [tracked for tracked in (*owners.values(), *hands) if tracked.number in updaters.awake]

    def _before_replay(self, *_: object) -> tuple[str, bool] | None:
        if self._context.spans.is_busy:  # A graphed layer, in an ordinary pass.
            return None
        if self._loaders.has_own_pass:
            self._loaders.note_use("replay", trains=self._was_captured)
        if self._was_captured and torch.is_grad_enabled():
            self._loaders.note_training()
        return self._context.spans.start_work("[Torch].replay")
