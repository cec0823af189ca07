"""The comparisons, on runs that are written out as plain data."""

import pytest

from conformance.rehearsing.endings import how_it_ended
from conformance.rehearsing.history import Feed, LoggedValue, Run, Save
from conformance.rehearsing.judging.checkpoints import judge_last_file, locate
from conformance.rehearsing.judging.data import judge_data, judge_rest_of_epoch
from conformance.rehearsing.judging.logs import find_habits, judge_evaluation, judge_logs
from conformance.rehearsing.judging.repeating import judge_labels
from conformance.rehearsing.judging.schedule import judge_schedule
from conformance.rehearsing.judging.state import judge_state
from conformance.rehearsing.judging.trial import RestartTrial
from conformance.rehearsing.messages import BatchDigest, Fed, Opening, State, TensorRole, Updated, Value


def run_of(text, *, loader="Points", random=0, labels=None):
    """Return a run that has these batches. A letter is a sample, and a bar ends a pass."""
    run = Run()
    trace = run.traces[0]
    for number, epoch in enumerate(text.split("|")):
        for word in epoch.split():
            rows = tuple(map(ord, word))
            batch = BatchDigest(
                digest=hash(rows),
                rows=rows,
                labels=tuple(map(labels, rows)) if labels else (),
                indices=rows if loader else (),
                loader=loader,
                pass_number=number if loader else 0,
            )
            opening = Opening(random={"torch": random + len(trace.feeds)})
            trace.feeds.append(Feed(opening, len(trace.feeds), fed=Fed(batch=batch)))
            trace.updates.append(Updated(optimizer="SGD"))
    return run


def failures(findings):
    return [f"{finding.check.id}: {finding.text}" for finding in findings if finding.text]


EPOCHS = "ab cd ef gh | hg fe dc ba | ac eg bd fh"


@pytest.mark.parametrize("loader", ["Points", ""])
@pytest.mark.parametrize(
    ("saved", "resumed", "mended", "expected"),
    [
        (4, "hg fe dc ba | ac eg bd fh", None, None),
        (4, "ab cd ef gh | hg fe dc ba", "hg fe dc ba | ac eg bd fh", None),  # Only the random state was lost.
        (4, "ad bc eh fg | ae bf cg dh", "ad bc eh fg | ae bf cg dh", None),  # Nothing is known of this order.
        (6, "ab cd | ac eg bd fh", "ab cd | ac eg bd fh", None),  # The rest of the epoch, in another order.
        (4, "ab cd ef gh | hg fe dc ba", "ab cd ef gh | hg fe dc ba", "epoch 1 has the order of epoch 0"),
        (6, "hg fe | ac eg bd fh", "hg fe | ac eg bd fh", "4 of the next 4 samples had been trained on"),
    ],
)
def test_data(loader, saved, resumed, mended, expected):
    again = mended and run_of(mended, loader=loader, random=saved)
    restart = run_of(resumed, loader=loader, random=99)
    found = failures(judge_data(RestartTrial(0, Save(saved, saved), run_of(EPOCHS, loader=loader), restart, again)))
    assert [expected in text for text in found] == [True] * bool(expected), found


def test_the_skipped_rest_of_an_epoch():
    trial = RestartTrial(0, Save(1, 1), run_of(EPOCHS), run_of("gh | hg fe dc ba"))
    assert "so 2 are skipped" in failures(judge_data(trial))[0]


@pytest.mark.parametrize("loader", ["Points", ""])
def test_samples_that_are_drawn_with_replacement_may_come_again(loader):
    first = run_of("ab ac bd ae cf af", loader=loader)
    restart = run_of("ab ac bd", loader=loader, random=99)
    mended = run_of("ab cf af", loader=loader, random=3)
    assert not failures(judge_data(RestartTrial(0, Save(3, 3), first, restart, mended)))


@pytest.mark.parametrize(
    ("last", "numbered", "total", "is_stale"),
    [
        ([10, 20, 30, 40], [], 45, False),
        ([10, 20], [], 60, True),
        ([10, 20, 40, 80], [], 150, False),  # Ever further apart.
        ([7, 19], [], 60, False),  # By the clock.
        ([10], [], 60, False),
        ([10], [10, 20, 30], 35, True),
        ([10], [5, 10, 12, 15], 18, False),
    ],
)
def test_a_last_checkpoint_that_is_no_longer_written(last, numbered, total, is_stale):
    run = run_of("a " * total)
    for time in {*last, *numbered}:
        files = ["/out/last.pt"] * (time in last) + [f"/out/step-{time}.pt"] * (time in numbered)
        run.writes[time] = Save(time, time, has_weights=True, checkpoints=files)
    assert bool(failures(judge_last_file(run, "/out/last.pt"))) == is_stale


def states_trial(history, seen, *, role=TensorRole.WEIGHT, saved=None, rank=0):
    """Return a trial in which the tensor `kept` has these digests, beside a trained weight with the digests 0 and 1."""

    def state(kept, weight):
        trained = Value(role=TensorRole.TRAINED, digest=weight, is_used=True)
        return State(
            values={"weight": trained, "kept": Value(role=role, digest=kept, is_used=role is TensorRole.BUFFER)}
        )

    first = Run()
    first.traces[rank].feeds = [Feed(updates=number, state=state(kept, number)) for number, kept in enumerate(history)]
    first.writes[1] = Save(1, 1, states={rank: state(saved or history[1], 1)})
    restart = Run()
    restart.traces[rank].feeds = [Feed(state=state(seen, 1))]
    return RestartTrial(rank, first.writes[1], first, restart)


@pytest.mark.parametrize(
    ("trial", "expected"),
    [
        (states_trial([10, 11], 11), []),
        (states_trial([10, 11], 10), ["resume/weights"]),
        (states_trial([10, 10], 77), []),  # It never changes, and training does not use it.
        (states_trial([10, 1], 10), []),  # It is a copy of the model.
        (states_trial([10, 12], 11, saved=11), ["resume/after_save"]),
        (states_trial([10, 12], 1, saved=11), ["resume/weights"]),  # It is made anew from the loaded model.
        (states_trial([10, 11], 10, role=TensorRole.BUFFER), ["resume/buffers"]),
        (states_trial([10, 11], 10, role=TensorRole.BUFFER, rank=1), []),
    ],
)
def test_what_else_the_loop_keeps(trial, expected):
    assert [finding.check.id for finding in judge_state(trial) if finding.text] == expected


@pytest.mark.parametrize(("name", "expected"), [("Net.weight_orig", ["resume/optimizer"]), ("Net.weight", [])])
def test_an_optimizers_state_is_missed_only_for_a_parameter_of_the_same_name(name, expected):
    weight = Value(role=TensorRole.TRAINED, digest=1, is_used=True)
    moment = Value(role=TensorRole.OPTIMIZER, digest=2, norm=1.0, optimizer="SGD")
    first = run_of("a b")
    first.first.feeds[1].state = State(values={"Net.weight_orig": weight, "SGD's `m` of Net.weight_orig": moment})
    first.writes[1] = Save(1, 1)
    restart = run_of("b")
    restart.first.feeds[0].state = State(values={name: weight})

    findings = judge_state(RestartTrial(0, first.writes[1], first, restart))

    assert [finding.check.id for finding in findings if finding.text] == expected


def test_one_of_two_models_of_a_class_is_named_by_its_variable():
    def state(digest):
        values = {name: Value(role=TensorRole.TRAINED, digest=digest * ("#" in name), is_used=True) for name in names}
        return State(values=values, held_in={"Net": "actor", "Net#2": "critic"})

    names = ["Net.weight", "Net#2.weight"]
    first = run_of("a b")
    first.first.feeds[1].state = state(1)
    first.writes[1] = Save(1, 1)
    restart = run_of("b")
    restart.first.feeds[0].state = state(2)

    (found,) = failures(judge_state(RestartTrial(0, first.writes[1], first, restart)))

    assert "Net#2.weight, in `critic`, did not come back" in found


@pytest.mark.parametrize(("forecast", "is_wrong"), [([1.0, 1.0, 0.1], False), ([1.0, 1.0, 1.0], True)])
def test_a_decay_that_would_come_late_after_the_rehearsal(forecast, is_wrong):
    first = run_of("a b c")
    first.first.feeds[1].state = State(forecasts={"SGD": [1.0, 1.0, 0.1]})
    first.writes[1] = Save(1, 1)
    restart = run_of("b c")
    restart.first.feeds[0].state = State(forecasts={"SGD": forecast})
    assert bool(failures(judge_schedule(RestartTrial(0, first.writes[1], first, restart)))) == is_wrong


@pytest.mark.parametrize(
    ("labels", "is_seeded", "is_wrong"),
    [
        (lambda row: row % 3, True, False),
        (lambda row: (row + 1) % 3, False, True),
        (lambda row: row // 2 % 3, False, False),  # Other random labels, from other seeds.
        (lambda row: row // 2 % 3, True, True),
    ],
)
def test_labels(labels, is_seeded, is_wrong):
    text = "abcd efgh ijkl | abcd efgh ijkl"
    first = run_of(text, labels=lambda row: row % 3)
    other = run_of(text, labels=labels)
    found = judge_labels(first, other if is_seeded else first, [other], depends_on_hashing=False)
    assert bool(failures(found)) == is_wrong


@pytest.mark.parametrize(
    ("finished", "extended", "expected"),
    [
        ("ab cd ef gh | hg fe", "dc ba | ac eg", ""),
        ("ab cd ef gh | hg fe", "ac eg bd fh", "2 batches to go, but 2 of the next 4 samples"),
        ("ab cd ef gh | hg fe dc ba", "ac eg bd fh", None),  # It had ended with its epoch.
        ("ab ad ef gh | hg fe", "ac eg bd fh", None),  # Samples are drawn with replacement.
    ],
)
def test_the_rest_of_a_finished_jobs_epoch(finished, extended, expected):
    texts = [finding.text for finding in judge_rest_of_epoch(run_of(finished).first, run_of(extended).first)]

    assert len(texts) == (expected is not None)
    assert all(expected in text and bool(text) == bool(expected) for text in texts)


def logging(run, rows):
    run.first.logs |= {
        position: {name: LoggedValue(*row) for name, row in named.items()} for position, named in rows.items()
    }
    return run


@pytest.mark.parametrize(
    ("again", "resumed", "expected"),
    [
        ({6: {"loss": (6, 0.5)}}, {2: {"loss": (6, 0.5)}}, []),
        ({6: {"loss": (6, 0.5)}}, {2: {"loss": (2, 0.5)}}, ["logs `loss` at step 2, and not 6."]),
        ({6: {"loss": (6, 0.5)}}, {2: {"loss": (6, 0.7)}}, ["logs `loss` as 0.7, and not 0.5, from equal losses."]),
        ({6: {"loss": (6, 0.5)}}, {3: {"loss": (7, 0.5)}}, ["does not log `loss`."]),
        ({6: {"loss": (6, 0.6)}}, {2: {"loss": (6, 0.7)}}, []),  # No two runs have the same value.
        ({5: {"loss": (5, 0.5)}}, {3: {"loss": (7, 0.5)}}, []),  # It logs by the clock.
    ],
)
def test_logs_are_compared_as_far_as_they_repeat(again, resumed, expected):
    first = logging(run_of(EPOCHS), {6: {"loss": (6, 0.5)}})
    habits = find_habits(first, [logging(run_of(EPOCHS), again)])
    trial = RestartTrial(0, Save(4, 4), first, logging(run_of("hg fe dc ba | ac eg bd fh"), resumed))

    found = failures(judge_logs(trial, habits, trains_alike=True))

    assert found == [f"resume/logs: After 6 updates, it {text}" for text in expected]


def test_a_new_process_may_log_other_memory():
    first = logging(run_of(EPOCHS), {6: {"peak_memory": (6, 100.0)}})
    restart = logging(run_of("hg fe dc ba"), {2: {"peak_memory": (6, 80.0)}})

    findings = list(
        judge_logs(RestartTrial(0, Save(4, 4), first, restart), find_habits(first, [first]), trains_alike=True)
    )

    assert [finding.text for finding in findings] == [""]


def evaluating(run, positions, *, after_saving=True):
    for position in positions:
        feed = run.first.feeds[position]
        feed.fed = Fed(batch=feed.batch, evaluated={1}, has_evaluated_since_saving=after_saving)
    return run


@pytest.mark.parametrize(
    ("after_saving", "resumed", "evaluates_at", "expected"),
    [
        (True, "hg fe dc ba | ac eg", [0, 4], None),
        (True, "hg fe dc ba | ac eg", [4], "right after that save"),
        (False, "hg fe dc ba | ac eg", [4], None),
        (False, "hg fe dc ba | ac eg", [5], "after 8 updates"),
        (False, "hg fe dc ba ab | ac eg", [5], None),  # Its epoch is longer, which is another finding.
    ],
)
def test_an_evaluation_that_is_left_out(after_saving, resumed, evaluates_at, expected):
    first = evaluating(run_of(EPOCHS), [4, 8], after_saving=after_saving)
    trial = RestartTrial(0, Save(4, 4), first, evaluating(run_of(resumed), evaluates_at))

    found = failures(judge_evaluation(trial, keeps_count=True))

    assert found == [f"resume/evaluations: The evaluation that is due {expected} is left out."] * bool(expected)


def test_a_crash_is_told_by_the_users_line_and_without_colours():
    output = (
        'File "train.py", line 7, in main\nFile "/opt/torch/serialization.py", line 9, in load\n'
        "_pickle.UnpicklingError: \x1b[1mnot safe\x1b[0m\n"
    )

    said = how_it_ended(Run(status=1, output=output))

    assert said == "exits with status 1 at train.py:7: _pickle.UnpicklingError: not safe"


@pytest.mark.parametrize(("weights", "updates"), [(7, None), (8, 2), (9, 3)])
def test_a_restart_with_the_initial_weights_has_not_resumed_inside_a_warm_up(weights, updates):
    first = run_of("a b c d")
    for feed, digest in zip(first.first.feeds, [7, 7, 8, 9], strict=True):
        feed.opening = Opening(weights=digest)
    restart = run_of("a")
    restart.first.feeds[0].opening = Opening(weights=weights)

    source = locate(restart, [Save(3, 3, is_listed=True)], first)

    assert (source and source.updates) == updates
