"""Puts the gauges of one process together, and has the sensors tell them what happens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from conformance.watching.chronicle import Story
from conformance.watching.events import OptimizerWaits, SchedulerWaits, Updater
from conformance.watching.gauges.casts import CastGauge
from conformance.watching.gauges.census import CensusGauge
from conformance.watching.gauges.clamps import ClampGauge
from conformance.watching.gauges.contents import ContentsGauge
from conformance.watching.gauges.copies import CopyGauge
from conformance.watching.gauges.draws import DrawGauge
from conformance.watching.gauges.evaluations import EvaluationGauge
from conformance.watching.gauges.fixtures import FixtureGauge
from conformance.watching.gauges.given import GivenGauge
from conformance.watching.gauges.inputs import InputGauge
from conformance.watching.gauges.intents import IntentGauge
from conformance.watching.gauges.layers import LayerGauge
from conformance.watching.gauges.ledger import ParameterLedger
from conformance.watching.gauges.lineage import Lineages
from conformance.watching.gauges.loads import LoadGauge
from conformance.watching.gauges.losses import LossGauge
from conformance.watching.gauges.metrics import MetricGauge
from conformance.watching.gauges.options import is_told_to_evaluate
from conformance.watching.gauges.parts import PartGauge
from conformance.watching.gauges.presets import preset_layers
from conformance.watching.gauges.progress import ProgressGauge
from conformance.watching.gauges.pulse import PulseGauge
from conformance.watching.gauges.reports import ReportGauge
from conformance.watching.gauges.saves import SaveGauge
from conformance.watching.gauges.scaling import ScalingGauge, limit_of
from conformance.watching.gauges.search import SearchGauge
from conformance.watching.gauges.seeds import SeedGauge
from conformance.watching.gauges.settings import SettingGauge
from conformance.watching.gauges.sources import SourceGauge
from conformance.watching.gauges.subsets import SubsetGauge
from conformance.watching.gauges.teachers import TeacherGauge
from conformance.watching.gauges.updates import UpdateGauge
from conformance.watching.gauges.waits import steps_on_a_condition
from conformance.watching.measures.course import Epoch, Tally
from conformance.watching.measures.settings import PresetLayers
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.courier import Courier
from conformance.watching.runtime.guard import Arguments, Keywords
from conformance.watching.runtime.tensors import first_tensor
from conformance.watching.runtime.torch_private import WRITERS, has_compiled
from conformance.watching.sensors.bundle import Sensors
from conformance.watching.sensors.listener import Listener
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import Named
from conformance.watching.sensors.updaters import Tracked
from spec.profiling.loaders import Meter


class Gauges(Listener):
    """Passes on what the sensors tell to the gauges that need it.

    `review` has the checks look for failures to announce.
    """

    def __init__(self, context: Context, sensors: Sensors, review: Callable[[], None]) -> None:
        self._context = context
        self._sensors = sensors
        self._courier = courier = Courier()
        self._ledger = ledger = ParameterLedger()
        census = CensusGauge(context, courier, ledger)
        self._given = GivenGauge(context)
        self._settings = settings = SettingGauge(context)
        self._updates = updates = UpdateGauge(context, census, settings, sensors.updaters, sensors.optimizers)
        self._losses = losses = LossGauge(context, courier, ledger, updates)
        self._scaling = scaling = ScalingGauge(context, courier, losses)
        self._clamps = ClampGauge(context, scaling, self._given.program)
        self._pulse = PulseGauge(context, courier, losses, updates, census, scaling, review)
        self._parts = parts = PartGauge(context)
        self._layers = LayerGauge(context, courier, sensors.modules, sensors.loaders, ledger, parts)
        self._loads = loads = LoadGauge(context, courier, ledger, sensors.optimizers)
        self._contents = ContentsGauge(context, Lineages(context, loads, sensors.updaters.count_optimizers))
        self._has_new_gradients = False
        self._draws = DrawGauge(context)
        self._evaluations = EvaluationGauge(context, courier, loads, sensors.updaters)
        self._metrics = MetricGauge(context, courier)
        self._inputs = InputGauge(context, courier)
        self._sources = SourceGauge(context)
        self._saves = SaveGauge(context, courier, ledger, loads, sensors.updaters)
        self._seeds = SeedGauge(context)
        self._progress = ProgressGauge(context, sensors, self._given.program)
        self._subsets = SubsetGauge(context)
        self._intents = IntentGauge(context)
        self._search = SearchGauge(context, courier, loads)
        self._fixtures = FixtureGauge(context, sensors.models)
        self._copies = CopyGauge(context, courier, ledger)
        self._teachers = TeacherGauge(context, courier, sensors.optimizers)
        self._casts = CastGauge(context, ledger)
        self._reports = ReportGauge(context, courier, sensors)
        self._backward_passes: dict[OpenPass, int] = {}
        """How many came before each open pass."""
        census.after_look = self._layers.note_census
        self._layers.after_model = losses.probabilities.note_result
        settings.after_look = self._clamps.look

    def story(self) -> Story:
        """Return the run so far, for the report. Another thread may call this."""
        has_cuda = torch.cuda.is_initialized()
        return self._pulse.chronicle.story(
            self._ledger.of_trained_models(),
            updates=self._context.position.updates,
            samples=self._contents.trained_samples,
            peak_device_memory=torch.cuda.max_memory_allocated() if has_cuda else 0,
        )

    def attach(self) -> None:
        for gauge in (self._scaling, self._layers, self._loads, self._contents, self._given, self._settings):
            gauge.attach()
        self._saves.attach()
        self._seeds.attach()
        self._fixtures.attach()
        self._reports.attach()
        for name in WRITERS:
            self._context.patcher.wrap(torch.serialization, name, self._updates.look_now)
        self._sensors.tell(self)

    def after_fork(self) -> None:
        self._courier.forget()

    def finish(self) -> None:
        position = self._context.position
        self._updates.look_now()
        self._contents.finish()
        self._metrics.finish()
        self._sources.finish()
        self._fixtures.finish()
        self._given.finish(self._scaling.limits)
        self._clamps.finish()
        for number, place in self._sensors.schedulers.idle().items():
            if steps_on_a_condition(self._given.program, place):
                self._context.emit(SchedulerWaits(number))
        for number, place in self._sensors.optimizers.idle().items():
            if position.updates and steps_on_a_condition(self._given.program, place):
                self._context.emit(OptimizerWaits(number))
        self._losses.flush()
        self._scaling.flush()
        self._courier.deliver_all()
        if position.backward_passes:
            self._pulse.take(is_last=True)
        tally = Tally(
            position.updates,
            position.backward_passes + position.grad_calls,
            self._sensors.modules.calls,
            self._sensors.optimizers.first_made,
            has_compiled(),
            is_told_to_evaluate(),
            self._search.has_searched,
        )
        self._context.emit(tally)

    def before_forward(self, inputs: Any) -> None:
        self.wants_input = False
        if self._losses.is_late:
            self._losses.note_input(first_tensor(inputs))
        if self._inputs.steps_left:
            self._seeds.note_forward()
            self._inputs.note_step(inputs)

    def model_read(self, model: nn.Module, parameters: list[Named]) -> None:
        self._ledger.note_model(model, parameters)
        self._settings.look_at_model(model, parameters)
        self._given.note_model(model, parameters)

    def before_model(self, model: nn.Module, whole: nn.Module | None, inputs: Any) -> None:
        current = self._sensors.loaders.current
        self._layers.note_model(model, whole)
        self._evaluations.note_model(model, current)
        self._fixtures.note_model(model, current)
        self._teachers.note_model(model)
        if whole is not None and torch.is_grad_enabled():
            self._intents.look()
        if whole is not None:
            self._sources.note_model(whole)
            self._saves.note_model(whole)
            self._seeds.note_model(whole)
            self._progress.note_model(whole, current)
        if whole is not None and current is not None:
            self._inputs.note_model(model, current, inputs)
            self._contents.note_model(current, whole)
        elif current is not None:
            self._inputs.note_fixed_module(model, current)
        elif whole is not None and not torch.is_grad_enabled():
            self._contents.note_evaluation_without_loader(whole, inputs)

    def before_untrained_model(self, whole: nn.Module) -> None:
        self._search.before_call(whole)

    def before_switch(self, module: nn.Module, *, training: bool) -> None:
        self._parts.note_switch(module, training=training)
        if not training:
            self._reports.stretches.note_evaluation()

    def figures_logged(self, row: Any) -> None:
        self._reports.note_row(row)

    def metric_made(self, metric: object) -> None:
        self._metrics.note_made(metric)

    def before_compute(self, metric: object) -> None:
        self._metrics.before_compute(metric, self._sensors.loaders.current)

    def file_sampled(self, matrices: dict[str, Any]) -> None:
        self._loads.note_sample(matrices)

    def before_saving(self, contents: Any) -> None:
        self._saves.before_saving(contents)

    def before_backward(self, roots: Any) -> None:
        self._has_new_gradients = True
        if self._sensors.modules.is_following_layers:
            self._layers.end_round()
        if self._evaluations.swap is not None:
            self._evaluations.confirm_swap()
        if self._draws.arrived:
            self._draws.emit_arrived()
        if self._loads.unconfirmed:
            self._loads.confirm()
        if self._casts.looks_left:
            self._casts.before_backward(roots)
        self._losses.before_backward(roots)
        self._pulse.before_backward(roots)
        self.wants_input = self._losses.is_late or self._inputs.steps_left > 0

    def first_stray_found(self) -> None:
        self._context.emit(PresetLayers(preset_layers(self._given.program)))

    def before_grad(self, inputs: Any) -> None:
        self._copies.before_grad(inputs)

    def after_clipping(
        self, args: Arguments, kwargs: Keywords, norm: Any, reached: set[Updater], *, is_in_time: bool
    ) -> None:
        has_new_gradients = self._has_new_gradients or is_in_time
        limit = limit_of(args, kwargs)
        self._scaling.after_clipping(limit, norm, has_new_gradients=has_new_gradients)
        if has_new_gradients:
            self._clamps.note_clipping(limit, reached)

    def before_first_step(self, tracked: Tracked) -> None:
        self._intents.look()
        self._updates.before_first_step(tracked)
        self._metrics.note_optimizer()
        self._reports.note_optimizer()
        self._given.before_first_step(tracked)

    def after_update(self, tracked: Tracked) -> None:
        self._has_new_gradients = False
        if self._scaling.scaled is not None:
            self._scaling.note_scaled_update(tracked)
        self._updates.after_update(tracked)
        if self._copies.original is not None:
            self._copies.after_update(tracked)
        if self._teachers.suspect is not None:
            self._teachers.after_update()

    def pass_begun(self, opened: OpenPass, loader: Any) -> None:
        self._contents.note_begin(opened, loader)
        self._subsets.note_begin(opened, loader)
        self._metrics.note_begin(opened)
        self._sources.note_begin(opened)
        self._progress.note_begin()
        self._reports.note_begin(opened)
        self._backward_passes[opened] = self._context.position.backward_passes

    def pass_metered(self, opened: OpenPass, meter: Meter) -> None:
        self._draws.note_meter(opened, meter)

    def batch_pulled(self, opened: OpenPass, batch: Any) -> bool:
        return self._contents.note_batch(opened, batch) | self._reports.stretches.note_batch(opened, batch)

    def pass_ended(self, opened: OpenPass) -> None:
        self._draws.emit_arrived()
        self._contents.note_end(opened)
        self._metrics.note_end(opened)
        self._progress.note_end(opened)
        self._fixtures.look()
        self._reports.stretches.note_end(opened)
        self._given.note_pass(opened)
        backward_passes = self._context.position.backward_passes - self._backward_passes.pop(opened)
        if opened.is_trained:
            self._context.emit(Epoch(opened.pulled, backward_passes, opened.began))
            self._evaluations.note_training_so_far()
