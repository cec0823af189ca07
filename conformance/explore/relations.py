"""Rules that compare two runs, and so need no expectation of their own."""

from collections.abc import Callable, Sequence
from typing import Any

from conformance.checks.second_fit import starts_anew
from conformance.contract import Unsupported
from conformance.explore import exemptions, scenarios
from conformance.explore.features import Case, without
from conformance.explore.whole_runs import Part, expect_same_run
from conformance.judging.judge import Judge, expect, expect_none, steps_of
from conformance.judging.plan import plan
from conformance.judging.samplers import told_epoch
from conformance.ledger import Ledger
from conformance.rules import difference, field_difference
from conformance.rules.pairs import StartsHaveEnds
from conformance.scenario import Scenario
from conformance.trace import Event, Kind

View = Callable[[Event], Any]


def _expect_same(what: str, expected: Sequence[Any], seen: Sequence[Any], ledger: Ledger) -> None:
    """Expect two sequences to be equal. Two empty ones show nothing, so the rule is then not judged."""
    if not (expected or seen):
        raise Unsupported("Neither run has any.")
    expect_none(difference(what, expected, seen), ledger)


def batches(step: Event) -> str:
    """Return a step's batches as text."""
    return "+".join(map(str, step["batches"]))


def weights(step: Event) -> tuple[float, ...]:
    """Return a step's weights, rounded to what its precision can be held to."""
    is_double = step["number_format"] and step["number_format"]["dtype"] == "torch.float64"
    return tuple(round(weight, 12 if is_double else 5) for weight in step["weights"])


def rate(step: Event) -> Any:
    return step["learning_rate"]


def _rows(ledger: Ledger, call: int, after: int = -1) -> list[tuple[str, Any, float]]:
    """Return the name, step and value of what the suite logged, as it reached the logger."""
    rows = (row for row in ledger.select(Kind.ROW, call=call) if row.at > after)
    own = ("train_", "val_", "test_")
    return [
        (name, row["step"], round(value, 3))
        for row in rows
        for name, value in sorted(row["metrics"].items())
        if name.startswith(own)
    ]


def unchanged_by_neutral_features(case: Case, judge: Judge) -> None:
    """Expect the run to be the same as one without the features that should not matter."""
    rest = without(case, scenarios.NEUTRAL)
    plain = scenarios.alone(rest)
    if plain.name == scenarios.alone(case).name:
        raise Unsupported("The scenario has no such feature.")
    ledger = judge.run(scenarios.alone(case))
    other = judge.attempt(plain)
    if other.outcomes[0].error:
        raise Unsupported("The run to compare with fails.")
    steps_of(ledger)
    expect_same_run(f"as with `{plain.name}`", Part(other), Part(ledger), exemptions.NEUTRAL, case - rest)


def resumed_scenario(case: Case, judge: Judge) -> Scenario:
    """Return the scenario that interrupts and resumes the case. Where it saves depends on the epoch's length."""
    steps = plan(judge.run(scenarios.alone(case))).of("train")
    return scenarios.resumed(case, sum(step.epoch == 0 for step in steps))


def _saving_hooks(ledger: Ledger) -> list[Event]:
    """Return the first call's entries into `on_save_checkpoint`, on any owner."""
    return [entry for owner in ("module", "callback") for entry in ledger.entries(f"{owner}.on_save_checkpoint", 0)]


class Resumed:
    """The uninterrupted run from the place of the checkpoint on, beside the run that resumes there.

    Attributes:
        whole: The uninterrupted run.
        ledger: The run that saves and resumes.
        call: The index of its last call, which finishes the training.
        expected: The uninterrupted run's training steps after the checkpoint.
        seen: The last call's training steps.
        last_before: The uninterrupted run's last training step before the checkpoint, if there is one.
    """

    def __init__(self, case: Case, judge: Judge) -> None:
        self.whole = judge.run(scenarios.whole(case))
        self.ledger = ledger = judge.run(resumed_scenario(case, judge))
        self.call = len(ledger.scenario.calls) - 1
        saves = {save.call: save.at for save in ledger.select(Kind.SAVE)}
        if "after_crash" in case:  # The trainer chose when to save.
            saves = {0: max(entry.at for entry in _saving_hooks(ledger))}
        trained = ledger.select(Kind.STEP, "train")
        # The steps behind the last checkpoint. A call that no save interrupted counts whole.
        done = sum(step.call < self.call and step.at < saves.get(step.call, len(ledger.events) * 2) for step in trained)
        before = self.whole.select(Kind.STEP, "train")
        self.expected = before[done:]
        self.seen = ledger.select(Kind.STEP, "train", self.call)
        self.last_before = before[min(done, len(before)) - 1] if done else None
        self.is_inside_epoch = bool(self.expected) and plan(self.whole).of("train")[done].batch_idx > 0
        self.is_inside_window = bool(done) and not plan(self.whole).of("train")[min(done, len(before)) - 1].updates

    def same(self, what: str, view: View) -> None:
        """Expect `view` to show the same of each training step after the checkpoint, in both runs."""
        _expect_same(f"after resuming, {what}", list(map(view, self.expected)), list(map(view, self.seen)), self.ledger)


def resumed_finishes(case: Case, judge: Judge) -> None:
    """Expect saving and resuming to raise nothing, where the run reaches its save at all."""
    scenario = resumed_scenario(case, judge)
    ledger = judge.attempt(scenario)
    saving = [index for index, call in enumerate(scenario.calls) if call.save_at and index in ledger.outcomes]
    if any(not ledger.outcomes[index].error and not ledger.select(Kind.SAVE, call=index) for index in saving):
        raise Unsupported("The run ends before the place at which it was to be saved.")
    if "after_crash" in case and not (ledger.select(Kind.FAULT) and _saving_hooks(ledger)):
        raise Unsupported("The run ends before its fault, or has saved nothing by then.")
    judge.run(scenario)
    if Resumed(case, judge).is_inside_epoch and not judge.capabilities.resumes_within_epoch:
        raise Unsupported("The trainer resumes from the ends of epochs only.")


def resumed_steps(case: Case, judge: Judge) -> None:
    """Expect the resumed run to take the remaining steps, with the same indices and counters."""

    def place(step: Event) -> str:
        text = f"batch {step['batch_idx']}"
        if step["counters"] and not judge.capabilities.restarts_counters:
            text += " of epoch {} at step {}".format(*step["counters"])
        return text

    runs = Resumed(case, judge)
    repeats_all = list(map(place, runs.seen)) == list(map(place, runs.whole.select(Kind.STEP, "train")))
    if not runs.expected and repeats_all and starts_anew(judge):
        raise Unsupported("A finished trainer starts anew, which `resume/finished.anew` judges.")
    runs.same("the training steps", place)


def resumed_batches(case: Case, judge: Judge) -> None:
    """Expect the resumed run to train on the batches that were still to come."""
    Resumed(case, judge).same("steps on", batches)


def resumed_rates(case: Case, judge: Judge) -> None:
    """Expect the resumed run's steps to have the uninterrupted one's learning rates."""
    runs = Resumed(case, judge)
    if None in map(rate, runs.seen):
        raise Unsupported("The rates of the trainer's own optimizer show in the weights alone.")
    runs.same("the learning rates", rate)


def resumed_randomness(case: Case, judge: Judge) -> None:
    """Expect the resumed run's steps to draw the uninterrupted one's random numbers."""
    Resumed(case, judge).same("the steps to draw", lambda step: step["random_draw"])


def resumed_loaders(case: Case, judge: Judge) -> None:
    """Expect the resumed run to reload where the uninterrupted one does.

    A resumed run has to build a loader, which is as good as any other from the same period.
    """
    every = scenarios.alone(case).calls[0].settings.reload_dataloaders_every_n_epochs
    what = "batches from loaders built in the periods that start with the epochs"
    Resumed(case, judge).same(what, lambda step: step["made_at"][0] // every * every)


def resumed_weights(case: Case, judge: Judge, *, inside_window: bool) -> None:
    """Expect the same weights at each step and at the end. `inside_window` says which saves this rule is for."""
    runs = Resumed(case, judge)
    if (runs.is_inside_window or {"twice", "accumulation"} <= case) != inside_window:
        raise Unsupported("Another rule judges this position.")
    expected, seen = ([{"weights": weights(step)} for step in steps] for steps in (runs.expected, runs.seen))
    expect_none(field_difference("step {} after resuming", expected, seen), runs.ledger)
    ends = (runs.whole.outcomes[0], runs.ledger.outcomes[runs.call])
    ours, theirs = ([round(weight, 5) for weight in end.weights] for end in ends)
    _expect_same("after resuming, the final weights", ours, theirs, runs.ledger)


def resumed_validation(case: Case, judge: Judge) -> None:
    """Expect the resumed run to validate on the same batches, after the same training steps.

    Before its first training step, a resumed run may check sanity, and may validate what was due.
    """
    runs = Resumed(case, judge)

    def validations(ledger: Ledger, trained: list[Event]) -> list[str]:
        later = [step for step in ledger.select(Kind.STEP, "val") if trained and step.at > trained[0].at]
        return [f"{batches(step)} after {sum(other.at < step.at for other in trained)} batches" for step in later]

    expected = validations(runs.whole, runs.expected)
    seen = validations(runs.ledger, runs.seen)
    if runs.last_before and runs.expected and runs.seen and "sanity_check" not in case:
        due = [
            step for step in runs.whole.select(Kind.STEP, "val") if runs.last_before.at < step.at < runs.expected[0].at
        ]
        early = [step for step in runs.ledger.select(Kind.STEP, "val", runs.call) if step.at < runs.seen[0].at]
        is_sound = not early or list(map(batches, early)) == list(map(batches, due))
        expect(
            is_sound, "no validation on resuming, or the whole of one that was due", [*map(batches, early)], runs.ledger
        )
    _expect_same("after resuming, validation on", expected, seen, runs.ledger)


def resumed_logging(case: Case, judge: Judge) -> None:
    """Expect the resumed run to log the same names at the same steps.

    The values count a call's own steps, so only their names and steps are compared.
    """
    runs = Resumed(case, judge)
    if not (runs.expected and runs.seen):
        raise Unsupported("Nothing is left to train.")
    expected, seen = (
        [(name, step) for name, step, _ in rows if name.startswith("train_") or "_now" not in name]
        for rows in (_rows(runs.whole, 0, runs.expected[0].at), _rows(runs.ledger, runs.call, runs.seen[0].at))
    )
    if "occasional_logs" in case:  # An epoch's values may all be from before the checkpoint.
        expected, seen = ([row for row in rows if "_epoch" not in row[0]] for rows in (expected, seen))
    by_step = ("val_both_step", "val_reused_step", "val_sent_step")  # These have a counter of their own.
    expected, seen = ([row for row in rows if not row[0].startswith(by_step)] for rows in (expected, seen))
    _expect_same("after resuming, the logged (name, step)", expected, seen, runs.ledger)


def resumed_epoch_ends(case: Case, judge: Judge) -> None:
    """Expect the epoch hooks that follow the first resumed step to come where they do without the interruption."""
    runs = Resumed(case, judge)
    if not (runs.expected and runs.seen):
        raise Unsupported("Nothing is left to train.")

    def ends(ledger: Ledger, trained: list[Event]) -> list[str]:
        hooks = [entry for entry in ledger.select(Kind.ENTER) if entry.name.startswith("module.on_train_epoch_")]
        if not hooks and ledger.scenario.hooks_on in ("all", "callback"):
            hooks = [entry for entry in ledger.select(Kind.ENTER) if ".on_train_epoch_" in entry.name]
        later = [entry for entry in hooks if entry.at > trained[0].at]
        return [f"{entry.name} after {sum(step.at < entry.at for step in trained)} batches" for entry in later]

    _expect_same("after resuming,", ends(runs.whole, runs.expected), ends(runs.ledger, runs.seen), runs.ledger)


def resumed_files(case: Case, judge: Judge) -> None:
    """Expect the resumed job to end with the uninterrupted one's files, and to call the same one best."""
    runs = Resumed(case, judge)
    if "exception_checkpoint" in case:
        raise Unsupported("The fault leaves a file of its own.")

    def kept(ledger: Ledger) -> list[str]:
        files = ledger.select(Kind.FILES)[-1]
        others = sorted(updates for name, updates in files["updates"].items() if name != files["last"])
        if not others:
            return []
        return [f"best from after {files['updates'].get(files['best'])}", *(f"from after {count}" for count in others)]

    _expect_same("after resuming, in the end the checkpoints", kept(runs.whole), kept(runs.ledger), runs.ledger)


def resumed_sampler(case: Case, judge: Judge) -> None:
    """Expect each resumed batch to be drawn with the sampler at the same epoch as without the interruption."""
    runs = Resumed(case, judge)
    if case.isdisjoint({"sampler", "batch_sampler", "wrapped_sampler"}):
        raise Unsupported("No sampler can be watched.")
    expected = [told_epoch(runs.whole, step) for step in runs.expected]
    seen = [told_epoch(runs.ledger, step) for step in runs.seen]
    if all(epoch is None for epoch in (*expected, *seen)):
        raise Unsupported("Neither run tells the sampler an epoch, which `sampler` judges.")
    _expect_same("after resuming, batches drawn with the sampler at the epochs", expected, seen, runs.ledger)


def resumed_whole(case: Case, judge: Judge) -> None:
    """Compare all from the first training step on, since a resumed run sets itself up again before that."""
    runs = Resumed(case, judge)
    if not (runs.expected and runs.seen):
        raise Unsupported("Nothing is left to train.")
    whole = Part(runs.whole, 0, runs.expected[0].at)
    resumed = Part(runs.ledger, runs.call, runs.seen[0].at)
    allowed = exemptions.RESUMED + exemptions.RESTARTED_COUNTERS * judge.capabilities.restarts_counters
    expect_same_run("as in the uninterrupted run", whole, resumed, allowed, case)


def later_scenario(case: Case) -> Scenario:
    """Return the scenario in which the case's call follows another one."""
    scenario = scenarios.later(case)
    if scenario is None:
        raise Unsupported("A trainer's second fit may go on from its first.")
    return scenario


def later_steps(case: Case, judge: Judge) -> None:
    """Expect the later call to take the same steps, with the same weights, as on new objects."""
    first = judge.run(scenarios.alone(case))
    ledger = judge.run(later_scenario(case))

    def view(step: Event) -> dict[str, Any]:
        counters = step["counters"] if step.name == "train" else None
        return {"batch": batches(step), "index": step["batch_idx"], "counters": counters, "weights": weights(step)}

    expected, seen = (list(map(view, steps)) for steps in (first.select(Kind.STEP), ledger.select(Kind.STEP, call=1)))
    expect_none(field_difference("step {} of the later call", expected, seen), ledger)


def later_modes(case: Case, judge: Judge) -> None:
    """Expect the later call's steps to run in the same modes as on new objects."""
    first = judge.run(scenarios.alone(case))
    ledger = judge.run(later_scenario(case))
    runs = (first.select(Kind.STEP), ledger.select(Kind.STEP, call=1))
    expected, seen = (
        [{"training mode": step["modes"]["training"], "grad mode": step["modes"]["grad"]} for step in steps]
        for steps in runs
    )
    expect_none(field_difference("step {} of the later call", expected, seen), ledger)


def later_hooks(case: Case, judge: Judge) -> None:
    """Expect the later call to run the same notifications as on new objects."""
    first = judge.run(scenarios.alone(case))
    ledger = judge.run(later_scenario(case))
    planted = {moment.site for moment in ledger.scenario.moments()}
    runs = (first.select(Kind.ENTER), ledger.select(Kind.ENTER, call=1))
    expected, seen = (
        [entry.name for entry in run if ".on_" in entry.name and entry.name not in planted] for run in runs
    )
    _expect_same("as on new objects, the hooks", expected, seen, ledger)


def later_values(case: Case, judge: Judge) -> None:
    """Expect the later call to log and return the same values as on new objects."""
    first = judge.run(scenarios.alone(case))
    ledger = judge.run(later_scenario(case))
    if "logs" not in case or {"metric_objects", "earlier_fault"} <= case:
        raise Unsupported("Nothing is logged, or a metric object holds what the failed call added.")
    expected, seen = ([(name, value) for name, _, value in rows] for rows in (_rows(first, 0), _rows(ledger, 1)))
    _expect_same("as on new objects, the logged (name, value)", expected, seen, ledger)
    results = (first.outcomes[0].results or [], ledger.outcomes[1].results or [])
    expected, seen = ([(name, round(result[name], 3)) for result in run for name in sorted(result)] for run in results)
    expect_none(difference("as on new objects, the results", expected, seen), ledger)


def later_whole(case: Case, judge: Judge) -> None:
    """Expect all that the later call records to be as on new objects, apart from the exemptions."""
    first = judge.run(scenarios.alone(case))
    ledger = judge.run(later_scenario(case))
    expect_same_run("as on new objects", Part(first), Part(ledger, 1), exemptions.LATER, case)


def starts_have_ends(ledger: Ledger) -> None:
    """Expect each start hook of the last call to be followed by its end, unless a convention excuses that."""
    declared = ledger.capabilities
    scenario = ledger.scenario
    last = len(scenario.calls) - 1
    defined = {entry.name for entry in ledger.select(Kind.ENTER, call=last)}
    planted = {moment.site for moment in scenario.moments()} if scenario.hooks_on != "all" else set()
    starts = {name for name in defined - planted if name.removesuffix("_start") + "_end" in declared.hooks}
    if not (declared.ends_epoch_at_stop and declared.ends_epoch_at_step_limit):
        starts = {name for name in starts if not name.endswith("on_train_epoch_start")}
    if scenario.calls[-1].end_epoch_at:  # The batch that is turned down has no end.
        starts = {name for name in starts if not name.endswith("on_train_batch_start")}
    if not starts:
        raise Unsupported("No start hook ran.")
    expect_none(StartsHaveEnds(starts)(event for event in ledger if event.call == last), ledger)
