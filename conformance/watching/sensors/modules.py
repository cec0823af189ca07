"""Observes the outermost module calls, and the mode that they run in."""

import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from conformance.watching.events import Forward, Mode
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments, Enter, Keywords, Leave, Observer
from conformance.watching.runtime.patching import argument
from conformance.watching.runtime.places import here, programs_frames, users_site
from conformance.watching.runtime.probes import is_probe
from conformance.watching.runtime.purposes import Purpose, is_named_evaluation, stated_purpose
from conformance.watching.runtime.static import class_name
from conformance.watching.runtime.tensors import first_tensor, identity_of, shape_of
from conformance.watching.runtime.torch_private import (
    MODULE_CALL,
    is_compiling,
    is_in_autograd_function,
    is_tracing,
    never_compile,
)
from conformance.watching.sensors.engines import Engine
from conformance.watching.sensors.eval_parts import EvalParts
from conformance.watching.sensors.gradients import Gradients
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.loaders import LoaderSensor
from conformance.watching.sensors.models import Models, children_of, is_training, modules_of, settings_of
from conformance.watching.sensors.optimizers import OptimizerSensor
from conformance.watching.sensors.scans import Scan, Scans
from conformance.watching.sensors.trained_results import TrainedResults
from conformance.watching.sensors.updaters import Updaters
from spec.profiling.patches import looking_like
from spec.profiling.places import users_frame

_RESCAN_EVERY = 512
"""Calls. It finds a mode that was set by assignment."""
_FEWEST_TILES = 4
_TILING = frozenset({"repeat", "repeat_interleave", "tile", "expand"})
_PASSES_TO_ROUTINE = 16
"""By then the gauges have taken their looks at the start of passes."""


@dataclass(slots=True)
class _Heard:
    """A call that the checks have heard of."""

    name: str
    row: str
    scan: Scan
    event: Forward | None
    evaluates: bool = False
    """For the profile of a plain loop, outside a pass over a loader."""


class ModuleSensor:
    def __init__(
        self,
        context: Context,
        loaders: LoaderSensor,
        models: Models,
        updaters: Updaters,
        gradients: Gradients,
        eval_parts: EvalParts,
        optimizers: OptimizerSensor,
        engines: Sequence[Engine],
    ) -> None:
        self.listener = Listener()
        self.calls = 0
        self.is_following_layers = False
        self.layers = Observer(context.guard, lambda *_: None)
        self.results: Observer | None = None
        self._optimizers = optimizers
        self._context = context
        self._loaders = loaders
        self._models = models
        self._updaters = updaters
        self._gradients = gradients
        self._eval_parts = eval_parts
        self._engines = engines
        self._scans = Scans(models, updaters, eval_parts)
        self._trained_results = TrainedResults(context)
        self._is_switching = False
        self._asked_to_train_at = -1
        self._heard_once: set[Hashable] = set()
        self._undoubted: dict[Hashable, _Heard] = {}
        """By their circumstances, the calls that raised no doubt twice. Their repetitions are left out."""
        self._left_out: tuple[Forward, int] | None = None
        """The latest such repetition with gradients, and the number of updates before it."""
        self._latest_input: Hashable = None
        self._learning_calls = 0

    def attach(self) -> None:
        self._wrap_call()
        self._context.patcher.wrap(nn.Module, "train", self._before_switch, self._after_switch)
        self._loaders.on_new_epoch(self._begin_epoch)

    def listen_to_layers(self, enter: Enter, leave: Leave) -> None:
        """Observe every module's call, however deep, while that is turned on. `enter` gets `(module, args)`."""
        self.layers = Observer(self._context.guard, enter, leave)

    def tell_results(self, observer: Observer | None) -> None:
        """Have an observer's `enter` given `(module, result)` after each outermost module's call, or end that."""
        self.results = observer

    def set_following_layers(self, is_following: bool) -> None:
        self.is_following_layers = is_following

    def _wrap_call(self) -> None:
        sensor = self
        spans = self._context.spans
        original = nn.Module.__call__
        observer = Observer(self._context.guard, self._before_forward, spans.stop_work)
        trained_results = self._trained_results
        follower = Observer(self._context.guard, self._follow_result)
        # Torch's own `__call__` only chooses what to call. Doing that here keeps the stack as deep as it would be.
        is_torchs = original is vars(nn.Module).get(MODULE_CALL) and "__wrapped__" not in vars(original)

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(self, *args, **kwargs)
            if not is_torchs:
                inner = partial(original, self)
            elif (inner := self._compiled_call_impl) is None:  # Each layer comes here, so `getattr` would show.
                inner = self._call_impl
            if (spans.is_busy and not sensor.is_following_layers) or is_compiling():
                return inner(*args, **kwargs)
            token = None if spans.is_busy else observer.before((self, args), kwargs)
            layer = sensor.layers.before((self, args), kwargs) if sensor.is_following_layers else None
            result = None
            try:
                result = inner(*args, **kwargs)
                return result
            finally:
                if layer is not None:
                    sensor.layers.after(layer, result, None)
                if token is not None:
                    observer.after(token, None, None)
                    if sensor.results is not None:
                        sensor.results.before((self, result), kwargs)
                    if trained_results.expected is not None:
                        follower.before((result,), kwargs)

        call.__code__ = call.__code__.replace(co_name=MODULE_CALL)
        never_compile(call, nor_what_it_calls=False)
        looking_like(original, call)
        self._context.patcher.set(nn.Module, "__call__", call)
        if original is vars(nn.Module).get(MODULE_CALL):  # A pickle finds it under that name.
            self._context.patcher.set(nn.Module, MODULE_CALL, call)

    def _follow_result(self, given: Arguments, _: object) -> None:
        self._trained_results.follow(given[0])

    def _begin_epoch(self) -> None:
        """Look at the models again, since parts of them are thawed, frozen or replaced between epochs."""
        self._eval_parts.begin_epoch()
        if self._models.have_changed():
            self._context.sampling.search_anew()
            self._forget_modes()
            for tracked in self._updaters.awake.values():
                self._updaters.mark_changed(tracked)

    def _forget_modes(self) -> None:
        self._scans.outdate()
        self._heard_once.clear()
        self._undoubted.clear()

    def _before_switch(self, args: Arguments, kwargs: Keywords) -> bool | None:
        if self._is_switching:
            return None
        module = args[0]
        training = argument(args, kwargs, 1, "mode", True) is True
        if training:
            self._asked_to_train_at = self._context.position.updates
        # Many loops call `train()` at every step, to no effect.
        is_change = any(is_training(inner) != training for _, inner in modules_of(module))
        if is_change or not self.calls:
            self.listener.before_switch(module, training=training)
        if is_change:
            self._forget_modes()
            model = self._models.unwrap(module)
            if not training and is_training(model):
                self._scans.note_eval_call(model)
        self._is_switching = True
        return True

    def _after_switch(self, *_: object) -> None:
        self._is_switching = False

    def _before_forward(self, given: Arguments, kwargs: Keywords) -> tuple[str, bool] | None:
        if is_tracing():
            return None
        module, args = given
        context = self._context
        loaders = self._loaders
        if context.brake.is_armed:
            context.brake.before_any_work()
        call = context.position.call
        has_grad = is_grad_enabled() or self._is_checkpointed()
        if context.sampling.is_examining and self._gradients.unstepped:
            self._gradients.look_for_updates_by_hand()
        if self._updaters.unread:
            self._updaters.settle()
        if self._trained_results.open:
            self._trained_results.settle()
        if not has_grad and call is None and loaders.current is not None:
            loaders.end_abandoned()
        self.calls += 1
        if not self.calls % _RESCAN_EVERY:
            self._forget_modes()
        current = loaders.current
        is_trained = current is not None and current.is_trained
        # Without a loader, only its line tells an evaluation with gradients from training.
        site = users_site() if has_grad and current is None and call is None else None
        circumstances = (
            id(module),
            id(type(module)),
            settings_of(module).get("training") is False,
            has_grad,
            None if call is None else call.step_stage,
            current,
            is_trained,
            has_grad or context.position.updates > 0,  # An evaluation before any training is not judged.
            self._updaters.changes + self._eval_parts.changes,
            site,
        )
        heard = self._undoubted.get(circumstances)
        if heard is None or (heard.scan.updaters and heard.scan.model() is None):
            heard = self._examine(circumstances, module, args or kwargs, has_grad=has_grad)
            if heard is None:
                return None
        elif has_grad and heard.event is not None:
            self._left_out = heard.event, context.position.updates
        if context.sampling.is_examining:
            for tracked in heard.scan.updaters:
                self._updaters.wake(tracked, expects_gradients=has_grad)
                if self._models.hides_gradients:
                    self._gradients.look_away(tracked)
        if site is not None and heard.scan.updaters:
            self._learning_calls += 1
        if not (has_grad or context.position.updates or context.position.backward_passes):
            self._tell_of_untrained(heard)
        if self.listener.wants_input and has_grad:
            self.listener.before_forward(args or kwargs)
        if loaders.has_own_pass:
            loaders.note_use(heard.name, trains=has_grad, inputs=args or kwargs)
        if call is not None and not call.times_forward:
            return context.spans.start_work("")
        if has_grad or not is_trained:
            is_in_pass = loaders.current is not None and loaders.current.pulled > 1
            context.spans.set_evaluating(heard.evaluates or (is_in_pass and not has_grad))
        return context.spans.start_work(heard.row)

    def _tell_of_untrained(self, heard: _Heard) -> None:
        if heard.scan.updaters and (whole := heard.scan.model()) is not None:
            self.listener.before_untrained_model(whole)

    def _is_checkpointed(self) -> bool:
        """Return whether a call without gradients is one that a backward pass will repeat with them."""
        current = self._loaders.current
        return current is not None and current.is_trained and is_in_autograd_function()

    def _examine(self, circumstances: Hashable, outermost: nn.Module, inputs: Any, *, has_grad: bool) -> _Heard | None:
        call = self._context.position.call
        self._models.note_wrapper(outermost)
        model = self._models.unwrap(outermost)
        if call is not None and model is call.model and not call.step_stage:
            if self._models.hides_gradients:
                for tracked in self._scans.of(outermost).updaters:
                    self._gradients.look_away(tracked)
            return None  # Lightning reaches a step through the wrapper's call.
        scan = None if call is None or call.model is None else self._scans.of(call.model)
        if scan is None or id(model) not in scan.members:
            scan = self._scans.of(outermost)
            if has_grad and not children_of(model):
                scan = self._scans.of_whole(model) or scan
        self.listener.before_model(model, scan.model() if scan.updaters else None, inputs)
        name = class_name(model)
        heard = _Heard(name, f"[Module]{name}.forward", scan, None)
        if call is None:
            self._context.spans.note_model_call()
            heard.evaluates = not has_grad and self._evaluates(scan)
        if self._is_harmless_probe(scan.mode):
            return heard
        doubts = self._context.sampling.doubts()
        if not any(engine.tells_mode_of(model) for engine in self._engines):
            if has_grad:
                self._eval_parts.note_forward(scan.parts_in_eval_mode)
            heard.event = self._emit(model, scan, scan.mode, inputs, has_grad=has_grad)
            if heard.event.is_named_evaluation:
                self._trained_results.expect(heard.event.when.place)
        if doubts == self._context.sampling.doubts() and (circumstances in self._heard_once or self._is_routine(heard)):
            self._undoubted[circumstances] = heard
        self._heard_once.add(circumstances)
        return heard

    def _is_harmless_probe(self, mode: Mode) -> bool:
        """Return whether a trained model is only tried out in training mode, and has no statistics for that to move."""
        position = self._context.position
        is_lone = position.call is None and self._loaders.current is None
        has_only_dropout = mode.has_layer_in_training and not mode.gathers_statistics
        return is_lone and has_only_dropout and position.updates > 0 and is_probe()

    def _is_routine(self, heard: _Heard) -> bool:
        """Return whether a call trains, as in many passes before. A second one like it can show nothing new."""
        current = self._loaders.current
        if heard.event is None or current is None or current.source.passes <= _PASSES_TO_ROUTINE:
            return False
        return heard.event.has_grad and current.is_trained

    def _evaluates(self, scan: Scan) -> bool:
        """Return whether a call without gradients is evaluation, and not a rollout or the pass of a teacher."""
        purpose = stated_purpose()
        if purpose is not Purpose.UNKNOWN:
            return purpose is Purpose.EVALUATION
        is_trained = any(tracked.is_confirmed for tracked in scan.updaters)
        return is_trained or not any(tracked.is_confirmed for tracked in self._updaters.awake.values())

    def announce(self, model: nn.Module, mode: Mode, inputs: Any, *, is_in_eval: bool) -> None:
        """Emit a forward pass of a model whose mode only its library's integration can tell."""
        scan = self._scans.of(model)
        in_eval = {tracked.number: class_name(model) for tracked in scan.updaters if is_in_eval}
        mode = replace(mode, model=id(model), in_eval=in_eval)
        self._emit(model, scan, mode, inputs, has_grad=is_grad_enabled())

    def _emit(self, model: nn.Module, scan: Scan, mode: Mode, inputs: Any, *, has_grad: bool) -> Forward:
        context = self._context
        position = context.position
        call = position.call
        current = self._loaders.current
        self._optimizers.emit_counted_updates()  # They came before this call.
        if self._left_out is not None and self._left_out[1] == position.updates:
            context.emit(self._left_out[0])  # The checks may judge this call by the others of its step.
        self._left_out = None
        stage = None if call is None else call.step_stage
        if stage is None and current is not None and (current.loader.stage is not None or current.is_trained):
            stage = "train"  # A hook's own use of a model is the user's affair.
        has_stages = call is not None and call.stage is not None
        is_trained = any(tracked.is_confirmed for tracked in scan.updaters)
        if mode.has_layer_in_training and stage != "train" and _is_measuring_statistics():
            mode = replace(mode, has_layer_in_training=False)
        is_lone = mode.matters and stage is None and current is None
        was_asked_to_train = self._asked_to_train_at == position.updates
        is_repeat = mode.matters and self._is_repeat(model, inputs)
        if was_asked_to_train and not has_grad and current is not None:
            is_repeat |= _is_tiled(inputs, current.loader.batch_size)
        event = Forward(
            class_name(model),
            mode,
            has_grad=has_grad,
            stage=stage,
            loader=self._loaders.current_pass,
            when=position.when(here()),
            is_repeat=is_repeat,
            was_asked_to_train=was_asked_to_train,
            is_sole_model=is_trained and not has_stages and self._updaters.count_updating() == 1,
            grad_calls=position.grad_calls,
            is_rollout=is_lone and not has_grad and stated_purpose() is Purpose.TRAINING,
            is_named_evaluation=is_lone and has_grad and mode.has_layer_in_training and is_named_evaluation(),
            number=self._learning_calls,
        )
        doubts = context.sampling.doubts()
        context.emit(event)
        if doubts != context.sampling.doubts():
            context.sampling.examine()
        return event

    def _is_repeat(self, model: nn.Module, inputs: Any) -> bool:
        position = self._context.position
        tensor = first_tensor(inputs)
        before = self._latest_input
        self._latest_input = id(model), position.batches, position.updates, tensor is None or identity_of(tensor)
        return before == self._latest_input


def _is_tiled(inputs: Any, batch_size: int | None) -> bool:
    """Return whether the input has the rows of several batches, in a function that repeats tensors."""
    tensor = first_tensor(inputs)
    shape = None if tensor is None else shape_of(tensor)
    if not (shape and batch_size and shape[0] >= _FEWEST_TILES * batch_size):
        return False
    caller = users_frame(inspect.currentframe())
    return caller is not None and not _TILING.isdisjoint(caller.f_code.co_names)


def _is_measuring_statistics() -> bool:
    """Return whether torch's `update_bn` is running. It calls a model in training mode, and rightly."""
    return any(frame.f_code.co_name == "update_bn" for frame in programs_frames())
