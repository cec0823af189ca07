"""A watched run's profile names what is slow, and counts rollouts, teachers and batch functions where they belong.

A planted delay is a sleep, far longer than the rest of the step. No test sets an upper bound on any time.
"""

import copy
import gc
import time

import pytest
import torch
import transformers
from torch import nn

from conformance.watching.sensors.backward import BackwardSensor
from spec.profiling import places, stacks
from tests.watch.helpers import batches, calls, network, samples, step, watched

INPUTS, TARGETS = samples().tensors


def profile_of(program, *args):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step(model, optimizer, (INPUTS, TARGETS))  # Torch's first calls are slow.
    gc.collect()  # So that no full collection is due.
    return watched(lambda: program(model, torch.optim.SGD(model.parameters(), 0.01), *args)).profile


def advice(profile):
    return " ".join(profile.summary().partition("\nfetch ")[0].split())


def sampled_rows(profile):
    names = [row.name for row in profile.rows() if row.name.endswith("(sampled)")]
    return [name for name in names if not name.startswith(("the watcher", "torch's code"))]


def pause():
    time.sleep(0.05)


def test_each_of_several_slow_functions_is_named_with_its_line():
    def write_log():
        time.sleep(0.05)

    def draw_plot():
        time.sleep(0.05)

    def program(model, optimizer):
        for batch in batches(24):
            write_log()
            draw_plot()
            step(model, optimizer, batch)

    said = advice(profile_of(program))
    assert "goes to your own code" in said
    for function in (write_log, draw_plot):
        assert f"test_profile_advice.py:{function.__code__.co_firstlineno + 1} in {function.__name__}" in said


def test_a_shared_helper_is_told_apart_by_its_callers():
    def program(model, optimizer):
        for batch in batches(24):
            pause()
            pause()
            step(model, optimizer, batch)

    said = advice(profile_of(program))
    for line in (2, 3):
        assert f"in pause, from line {program.__code__.co_firstlineno + line}" in said


def test_what_follows_the_loop_is_not_named():
    def tidy_up():
        time.sleep(0.5)

    def program(model, optimizer):
        for batch in batches():
            pause()
            step(model, optimizer, batch)
        tidy_up()

    assert "tidy_up" not in {spot.function for spot in profile_of(program).spots}


class Slow(nn.Module):
    def forward(self, inputs):
        pause()
        return inputs


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer
        self.linear = nn.Linear(3, 3)

    def forward(self, inputs):
        return self.linear(self.mixer(inputs))


class Tower(nn.Module):
    def __init__(self, *mixers):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, mixers))

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return inputs[:, :1]


@pytest.mark.parametrize(
    ("mixers", "named"),
    [((nn.Identity, Slow), "Tower.blocks.1.mixer (Slow)"), ((Slow, Slow, Slow), "Tower.blocks.*.mixer (Slow)")],
)
def test_a_slow_forward_pass_is_named_by_layer(mixers, named):
    def program(*_):
        model = Tower(*(kind() for kind in mixers))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in batches(24):
            step(model, optimizer, batch)

    assert f"Its slowest part is {named}." in advice(profile_of(program))


def make():
    pause()
    return INPUTS, TARGETS


def stream():
    for _ in range(12):
        yield make()


class Memory:
    def draw(self):
        return dict(zip("xy", make(), strict=True))


def assigned(model, optimizer):
    for _ in range(12):
        inputs, targets = make()
        scaled = inputs / 2
        optimizer.zero_grad()
        (model(scaled) - targets).square().mean().backward()
        optimizer.step()


def passed_on(model, optimizer):
    for _ in range(12):
        step(model, optimizer, make())


def yielded(model, optimizer):
    for batch in stream():
        step(model, optimizer, batch)


def replayed(model, optimizer):
    memory = Memory()

    def learn():
        drawn = memory.draw()
        step(model, optimizer, (drawn["x"], drawn["y"]))

    for _ in range(12):
        learn()


@pytest.mark.parametrize(
    ("program", "function"), [(assigned, "make"), (passed_on, "make"), (yielded, "stream"), (replayed, "Memory.draw")]
)
def test_a_function_that_makes_the_batches_counts_as_fetching(program, function):
    profile = profile_of(program)
    split = profile.split()
    assert sampled_rows(profile) == [f"{function} (sampled)"]
    assert split["fetch"] > split["other"]
    assert f"Make {function} cheaper" in advice(profile)
    assert profile.wall_time == pytest.approx(profile.tree()[0].total_time)


def respond(_):
    pause()
    return INPUTS


def steps_an_environment(model, optimizer):
    seen = INPUTS
    for _ in range(12):
        optimizer.zero_grad()
        output = model(seen)
        choice = output.argmax()
        output.sum().backward()
        optimizer.step()
        seen = respond(choice)


def adds_a_penalty(model, optimizer):
    for _ in range(12):
        optimizer.zero_grad()
        penalty = respond(model)
        (model(INPUTS) + penalty).sum().backward()
        optimizer.step()


def has_a_slow_loss(model, optimizer):
    for _ in range(12):
        optimizer.zero_grad()
        respond(output := model(INPUTS))
        output.sum().backward()
        optimizer.step()


@pytest.mark.parametrize("program", [steps_an_environment, adds_a_penalty, has_a_slow_loss])
def test_other_functions_do_not_count_as_fetching(program):
    profile = profile_of(program)
    assert sampled_rows(profile) == []
    assert profile.lines["[Program].loop"].endswith(" in pause")


def test_steps_that_get_slower_are_said_to():
    def program(model, optimizer):
        for number in range(60):
            step(model, optimizer, (INPUTS, TARGETS))
            time.sleep(0.01 + number**2 * 5e-5)

    line = program.__code__.co_firstlineno + 3
    assert f"test_profile_advice.py:{line} in program went from" in advice(profile_of(program))


def test_a_collection_has_a_row_and_its_line():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            pause()

    def program(model, optimizer):
        for batch in batches():
            Garbage()
            gc.collect(0)
            step(model, optimizer, batch)

    before = list(gc.callbacks)
    profile = profile_of(program)
    rows = {row.name: row for row in profile.rows()}
    assert rows["[Python].collect_garbage"].self_time >= 8 * 0.05
    assert profile.wall_time == pytest.approx(rows["[Program].loop"].total_time)
    assert gc.callbacks == before


def rolls_out(model, optimizer):
    for _ in range(3):
        for observation in INPUTS:
            with torch.no_grad():
                model(observation)
        step(model, optimizer, (INPUTS, TARGETS))


def acts_without_dropout(model, optimizer):
    def select_action():
        model.eval()
        with torch.no_grad():
            model(INPUTS)
        model.train()

    for _ in range(3):
        select_action()
        step(model, optimizer, (INPUTS, TARGETS))


def follows_a_copy(model, optimizer):
    slow_copy = copy.deepcopy(model).eval()
    for _ in range(2):
        for inputs, _ in batches():
            with torch.no_grad():
                wanted = slow_copy(inputs)
            step(model, optimizer, (inputs, wanted))


@pytest.mark.parametrize("program", [rolls_out, acts_without_dropout, follows_a_copy])
def test_rollouts_and_teachers_are_not_evaluation(program):
    profile = profile_of(program)
    assert profile.split("training")["forward"] > 0
    assert profile.split("evaluation")["forward"] == 0


def scores_in_the_loop(model, optimizer):
    for _ in range(3):
        step(model, optimizer, (INPUTS, TARGETS))
        with torch.no_grad():
            model(INPUTS)


def evaluates_an_agent(model, optimizer):
    def select_action():
        return model(INPUTS)

    @torch.no_grad()
    def evaluate():
        select_action()

    for _ in range(3):
        step(model, optimizer, (INPUTS, TARGETS))
        evaluate()


def scores_a_copy_on_a_loader(model, optimizer):
    step(model, optimizer, (INPUTS, TARGETS))
    average = copy.deepcopy(model).eval()
    for inputs, _ in batches():
        with torch.no_grad():
            average(inputs)


@pytest.mark.parametrize("program", [scores_in_the_loop, evaluates_an_agent, scores_a_copy_on_a_loader])
def test_evaluation_stays_evaluation(program):
    assert profile_of(program).split("evaluation")["forward"] > 0


def language_model():
    config = transformers.GPT2Config(vocab_size=8, n_positions=16, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config)


def continued(model, tokens):
    return model.generate(tokens, max_new_tokens=3, pad_token_id=0)


@pytest.mark.parametrize("evaluates", [False, True])
def test_generation_in_a_plain_loop_has_its_own_phase(evaluates):
    model = language_model()
    prompt = torch.ones(2, 2, dtype=torch.long)

    def validate():
        continued(model, prompt)

    def program():
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            tokens = continued(model, prompt)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        if evaluates:
            validate()

    watch = watched(program)
    assert calls(watch)["[Generation]GPT2LMHeadModel.generate"] == 2 + evaluates
    assert watch.profile.split("training")["generation"] > 0
    assert (watch.profile.split("evaluation")["generation"] > 0) == evaluates


def test_a_trainer_that_generates_its_inputs_does_not_transfer_them():
    class Generating(transformers.Trainer):
        def _prepare_inputs(self, inputs):
            tokens = continued(self.model, inputs["input_ids"])
            return {"input_ids": tokens, "labels": tokens}

    arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    prompts = [{"input_ids": torch.ones(2, dtype=torch.long)}] * 16
    profile = watched(lambda: Generating(language_model(), arguments, train_dataset=prompts).train()).profile
    rows = {row.name: row for row in profile.rows()}
    assert profile.split()["generation"] > rows["[Generation]GPT2LMHeadModel.generate"].self_time > 0
    assert profile.split()["other"] >= rows["[Module]Generating._prepare_inputs"].self_time > 0
    assert not any(profile.split("evaluation").values())


def test_set_up_after_a_first_look_at_the_data_is_no_part_of_the_loop():
    def build():
        time.sleep(0.6)
        return network()

    def program():
        loader = batches(24)
        next(iter(loader))
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in loader:
            pause()
            step(model, optimizer, batch)

    watch = watched(program)
    functions = {spot.function for spot in watch.profile.spots}
    assert "pause" in functions
    assert "build" not in functions
    assert calls(watch)["[Torch].backward"] == 12


def test_set_up_between_two_trainings_counts():
    def build():
        time.sleep(0.3)
        return network()

    def program():
        for _ in range(3):
            model = build()
            step(model, torch.optim.SGD(model.parameters(), 0.01), (INPUTS, TARGETS))

    assert "in build" in advice(watched(program).profile)


def test_generated_code_is_named_by_the_line_that_calls_it():
    namespace = {"sleep": time.sleep}
    exec("def generated():\n    sleep(0.05)", namespace)

    def program(model, optimizer):
        for batch in batches(24):
            namespace["generated"]()
            step(model, optimizer, batch)

    said = advice(profile_of(program))
    assert f"test_profile_advice.py:{program.__code__.co_firstlineno + 2} in program" in said
    assert "<string>" not in said


def test_the_watchers_own_time_has_a_phase_and_gets_no_advice(monkeypatch):
    examine = BackwardSensor._examine_before
    monkeypatch.setattr(BackwardSensor, "_examine_before", lambda *args: (time.sleep(0.1), examine(*args))[1])
    monkeypatch.setattr(stacks, "is_machinery", lambda file: file == __file__ or places.is_machinery(file))

    def program(model, optimizer):
        for batch in batches(24):
            step(model, optimizer, batch)

    profile = profile_of(program)
    assert profile.split()["watcher"] > 0.6
    assert profile.split()["trainer"] == 0
    assert "watcher" not in advice(profile).replace(__file__, "").replace("watchers_own", "")


def test_torchs_own_code_around_a_backward_pass_is_not_the_users(monkeypatch):
    make = torch.autograd._make_grads
    monkeypatch.setattr(torch.autograd, "_make_grads", lambda *args, **more: (pause(), make(*args, **more))[1])
    monkeypatch.setattr(stacks, "is_machinery", lambda file: file == __file__ or places.is_machinery(file))

    def program(model, optimizer):
        for batch in batches(24):
            step(model, optimizer, batch)

    assert "goes to the backward pass" in advice(profile_of(program))
