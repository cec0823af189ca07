"""Ignite's own schedulers: ones that never run or do not fit the run, each beside its sound twin."""

import gc
import weakref

import pytest
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import (
    ConcatScheduler,
    CosineAnnealingScheduler,
    FastaiLRFinder,
    LinearCyclicalScheduler,
    LRScheduler,
    ParamGroupScheduler,
    ParamScheduler,
    PiecewiseLinear,
    create_lr_scheduler_with_warmup,
)
from torch.nn import functional as F
from torch.optim import lr_scheduler

from tests.watch.outcomes.helpers import STEPS, Programs, adam, classifier, findings, shuffled, through_a_file, train

programs = Programs()
STEPPED = "effects/scheduler_steps"
FITS = "outcome/schedule_fits"
EPOCHS = 6
ITERATIONS = EPOCHS * STEPS


def set_up():
    model = classifier()
    optimizer = adam(model)
    return create_supervised_trainer(model, optimizer, F.cross_entropy), optimizer


def fit(make, event, size, epochs=EPOCHS):
    trainer, optimizer = set_up()
    scheduler = make(optimizer, size)
    if event is not None:
        trainer.add_event_handler(event, scheduler)
    trainer.run(shuffled(), max_epochs=epochs)


def linear(optimizer, size):
    return PiecewiseLinear(optimizer, "lr", [(0, 0.01), (size, 0.0)])


def cosine(optimizer, size):
    return CosineAnnealingScheduler(optimizer, "lr", 0.01, 0.001, size)


def wrapped(optimizer, size):
    return LRScheduler(lr_scheduler.CosineAnnealingLR(optimizer, size))


def warmed_up(optimizer, size, **options):
    return create_lr_scheduler_with_warmup(lr_scheduler.CosineAnnealingLR(optimizer, size - 2), 0.001, 2, **options)


def joined(optimizer, size):
    rise = PiecewiseLinear(optimizer, "lr", [(0, 0.001), (2, 0.01)])
    return ConcatScheduler([rise, linear(optimizer, size - 2)], [2])


def grouped(optimizer, size):
    decay = PiecewiseLinear(optimizer, "weight_decay", [(0, 0.001), (size, 0.0)])
    return ParamGroupScheduler([linear(optimizer, size), decay])


@programs.notes(STEPPED)
def a_warm_up_is_attached_only_on_request(*, is_wanted=False):
    trainer, optimizer = set_up()
    warm_up = PiecewiseLinear(optimizer, "lr", [(0, 0.0), (STEPS, 0.01)])
    if is_wanted:
        trainer.add_event_handler(Events.ITERATION_STARTED, warm_up)
    trainer.run(shuffled(), max_epochs=2)


@programs.notes(STEPPED)
def a_handler_only_asks_a_scheduler_for_its_value():
    trainer, optimizer = set_up()
    curve = LinearCyclicalScheduler(optimizer, "lr", 0.001, 0.01, STEPS)

    @trainer.on(Events.ITERATION_STARTED)
    def set_rate():
        curve.event_index = trainer.state.iteration % STEPS
        optimizer.param_groups[0]["lr"] = curve.get_param()

    trainer.run(shuffled(), max_epochs=2)


KINDS = [linear, cosine, wrapped, warmed_up, joined, grouped]


@pytest.mark.parametrize("make", KINDS)
def test_one_that_is_never_attached_fails(make):
    found, said = findings(fit, make, None, ITERATIONS)
    assert found == {STEPPED: "fail"}, said
    assert said.count(f"never stepped in {ITERATIONS} updates") == 1
    assert "test_ignite_schedules.py" in said


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize(
    ("event", "size"),
    [
        (Events.ITERATION_STARTED, ITERATIONS),
        (Events.ITERATION_COMPLETED, ITERATIONS),
        (Events.EPOCH_STARTED, EPOCHS),
        (Events.EPOCH_COMPLETED, EPOCHS),
    ],
)
def test_one_that_fits_its_event_is_sound(make, event, size):
    assert findings(fit, make, event, size) == ({}, "")


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("event", [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED])
def test_one_for_iterations_fails_on_an_epochs_event(make, event):
    found, said = findings(fit, make, event, ITERATIONS)
    assert found == {FITS: "fail"}, said
    assert "one for each epoch" in said


@pytest.mark.parametrize("make", KINDS)
def test_one_for_epochs_is_found_on_an_iterations_event(make):
    found, said = findings(fit, make, Events.ITERATION_STARTED, EPOCHS)
    assert found[FITS] == ("note" if make is cosine else "fail"), said


@programs.sound
def a_cycle_in_each_epoch():
    fit(cosine, Events.ITERATION_STARTED, STEPS)


@programs.sound
def a_cycle_in_each_of_as_many_epochs_as_it_has_steps():
    fit(cosine, Events.ITERATION_STARTED, STEPS, epochs=STEPS)


@programs.sound
def short_cycles_that_grow():
    def growing(optimizer, size):
        return LinearCyclicalScheduler(optimizer, "lr", 0.001, 0.01, size, cycle_mult=2)

    fit(growing, Events.ITERATION_STARTED, EPOCHS)


@programs.sound
def warm_restarts():
    def restarting(optimizer, size):
        return LRScheduler(lr_scheduler.CosineAnnealingWarmRestarts(optimizer, size))

    fit(restarting, Events.ITERATION_STARTED, STEPS)


@programs.sound
def a_rate_that_is_held_up_to_a_far_milestone():
    def holding(optimizer, size):
        return PiecewiseLinear(optimizer, "lr", [(0, 0.01), (size, 0.005), (10**6, 0.005)])

    fit(holding, Events.ITERATION_STARTED, STEPS)


@programs.sound
def a_single_epoch_that_begins_with_the_only_call():
    fit(linear, Events.EPOCH_STARTED, 1, epochs=1)


@programs.sound
def a_long_schedule_is_cut_off_by_the_next():
    def cut_off(optimizer, size):
        return ConcatScheduler([cosine(optimizer, 10_000), linear(optimizer, size - STEPS)], [STEPS])

    fit(cut_off, Events.ITERATION_STARTED, ITERATIONS)


def simulated(optimizer, size):
    PiecewiseLinear.simulate_values(size, param_name="lr", milestones_values=[(0, 0.01), (size, 0.0)])
    return warmed_up(optimizer, size, output_simulated_values=[None] * size)


@programs.sound
def a_schedule_is_simulated_first():
    fit(simulated, Events.ITERATION_STARTED, ITERATIONS)


@programs.fails(STEPPED, "ConcatScheduler never stepped")
def a_schedule_is_only_simulated():
    fit(simulated, None, ITERATIONS)


@programs.sound
def another_scheduler_is_plotted_first():
    def plotted(optimizer, size):
        shown = linear(optimizer, size)
        for _ in range(size):
            shown(None)
        return linear(optimizer, size)

    fit(plotted, Events.ITERATION_STARTED, ITERATIONS)


@programs.sound
def a_rate_is_searched_for_first():
    model = classifier()
    optimizer = adam(model)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    saved = {"model": model, "optimizer": optimizer}
    with FastaiLRFinder().attach(trainer, saved, num_iter=STEPS, end_lr=0.1, step_mode="linear") as searching:
        searching.run(shuffled())
    trainer.add_event_handler(Events.ITERATION_STARTED, linear(optimizer, ITERATIONS))
    trainer.run(shuffled(), max_epochs=EPOCHS)


@programs.notes(STEPPED, "PiecewiseLinear never stepped")
def its_event_never_comes():
    fit(grouped, Events.EPOCH_COMPLETED(every=10), 5)


@programs.notes(STEPPED, "PiecewiseLinear never stepped")
def its_call_waits_for_a_later_epoch():
    trainer, optimizer = set_up()
    late_decay = PiecewiseLinear(optimizer, "lr", [(0, 0.01), (10, 0.0)])

    @trainer.on(Events.EPOCH_COMPLETED)
    def decay(engine):
        if engine.state.epoch > 10:
            late_decay(engine)

    trainer.run(shuffled(), max_epochs=EPOCHS)


@programs.notes(FITS, "and made 1 in")
def it_is_called_once_at_the_start():
    fit(linear, Events.STARTED, ITERATIONS)


@programs.sound
def a_plain_loop_calls_it():
    model = classifier()
    optimizer = adam(model)
    by_step = linear(optimizer, ITERATIONS)
    train(model, optimizer, epochs=EPOCHS, after_step=lambda: by_step(None))


class Inverse(ParamScheduler):
    def __init__(self, optimizer, size):
        super().__init__(optimizer, "lr")
        self.size = size

    def get_param(self):
        return 0.01 / (1 + self.event_index / self.size)


class ByTheEngine(Inverse):
    def __call__(self, engine):
        self.optimizer.param_groups[0]["lr"] = 0.01 / (1 + engine.state.iteration / self.size)


@programs.fails(STEPPED, "Inverse never stepped")
def a_subclass_is_never_attached():
    fit(Inverse, None, STEPS)


@programs.sound
def a_subclass_has_a_call_of_its_own():
    fit(ByTheEngine, Events.ITERATION_STARTED, STEPS)


def resume(make, *restored):
    def parts():
        model = classifier()
        optimizer = adam(model)
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
        scheduler = make(optimizer, ITERATIONS)
        trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
        return {"model": model, "optimizer": optimizer, "trainer": trainer, "scheduler": scheduler}

    first = parts()
    first["trainer"].run(shuffled(), max_epochs=4)
    saved = through_a_file({name: part.state_dict() for name, part in first.items()})
    second = parts()
    for name in ("model", "optimizer", *restored):
        second[name].load_state_dict(saved[name])
    second["trainer"].run(shuffled(), max_epochs=2)


@pytest.mark.parametrize("make", KINDS)
def test_one_that_is_restored_is_sound(make):
    assert findings(resume, make, "scheduler") == ({}, "")


@programs.notes("state/resumed_whole", "its schedule began again")
def it_is_not_restored():
    resume(linear)


@programs.sound
def it_is_not_kept_alive():
    trainer, optimizer = set_up()
    schedulers = [warmed_up(optimizer, ITERATIONS)]
    handle = trainer.add_event_handler(Events.ITERATION_STARTED, schedulers[0])
    trainer.run(shuffled(), max_epochs=EPOCHS)
    handle.remove()
    gone = weakref.ref(schedulers.pop())
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("name", programs)
def test_what_is_found(name):
    programs.judge(name)
