"""Plain torch loops: each mistake is found, and each sound habit that resembles one is not."""

import copy
import itertools
import time
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils import data

from tests.watch.helpers import (
    Overstated,
    Stream,
    assert_finds,
    batches,
    calls,
    loss_of,
    network,
    samples,
    step,
    watched,
    with_status,
)

PROGRAMS = {}


def finds(*ids):
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, ids))[0]


sound = finds()


def train(model, optimizer, loader, epochs=2):
    for _ in range(epochs):
        for batch in loader:
            step(model, optimizer, batch)


def evaluate(model, loader=None):
    with torch.no_grad():
        return [loss_of(model, batch) for batch in loader or batches(8)]


def ahead(iterable, *, drops_last=False):
    iterator = iter(iterable)
    held = next(iterator)
    for batch in iterator:
        yield held
        held = batch
    if not drops_last:
        yield held


@sound
def ordinary(model, optimizer):
    loader, scheduler = batches(shuffle=True), lr_scheduler.StepLR(optimizer, 1)
    for _ in range(2):
        train(model.train(), optimizer, loader, 1)
        scheduler.step()
        evaluate(model.eval())


@finds("fetch/batches_used")
def every_other_batch_is_dropped(model, optimizer):
    iterator = iter(batches())
    for _ in iterator:
        step(model, optimizer, next(iterator))


@finds("fetch/batches_used")
def prefetcher_drops_the_last_batch(model, optimizer):
    loader = batches()
    for _ in range(3):
        train(model, optimizer, ahead(loader, drops_last=True), 1)


@sound
def lookahead(model, optimizer):
    loader = batches()
    train(model, optimizer, ahead(itertools.chain(loader, loader)), 1)
    for _ in range(3):
        train(model, optimizer, itertools.islice(ahead(loader), 3), 1)


@sound
def looks_at_data_first(model, optimizer):
    loader = batches()
    model(next(iter(loader))[0])
    torch.cat([x for x, _ in loader]).mean()
    train(model, optimizer, loader)


@sound
def skips_to_resume_and_a_short_last_batch(model, optimizer):
    loader = batches(17)
    for epoch in range(3):
        for index, batch in enumerate(loader):
            if (epoch or index > 2) and len(batch[0]) == 2:
                step(model, optimizer, batch)


@sound
def joins_batches(model, optimizer):
    iterator = iter(batches())
    for pair in zip(iterator, iterator, strict=True):
        step(model, optimizer, [torch.cat(each) for each in zip(*pair, strict=True)])


@finds("fetch/samples_once")
def workers_do_not_shard(model, optimizer):
    train(model, optimizer, data.DataLoader(Stream(samples(), shards=False), 2, num_workers=2), 1)


@sound
def workers_shard_equal_samples(model, optimizer):
    twice = [each for each in samples(8) for _ in range(2)]
    train(model, optimizer, data.DataLoader(Stream(twice, shards=True), 2, num_workers=2, persistent_workers=True))


@finds("fetch/samples_once")
def sampler_repeats_half(model, optimizer):
    train(model, optimizer, batches(sampler=[index // 2 for index in range(16)]))


@sound
def samples_with_replacement(model, optimizer):
    class Balanced(data.Sampler):
        def __iter__(self):
            return iter(torch.randint(16, (16,)).tolist())

    for sampler in (data.RandomSampler(range(16), True), data.WeightedRandomSampler([1] * 16, 16), Balanced()):
        train(model, optimizer, batches(sampler=sampler))
    train(model, optimizer, batches(sampler=data.SubsetRandomSampler(range(5)), drop_last=True))


@finds("fetch/epoch_told")
def sampler_is_not_told(model, optimizer):
    train(model, optimizer, batches(sampler=data.DistributedSampler(range(16), 1, 0)))


@finds("fetch/epoch_told")
def sampler_of_persistent_workers_is_not_told(model, optimizer):
    sampler = data.DistributedSampler(range(16), 1, 0)
    train(model, optimizer, batches(sampler=sampler, num_workers=1, persistent_workers=True))


class FirstWorkerIsSlowAtFirst(data.TensorDataset):
    """So the two epochs' batches arrive in different orders."""

    slow_worker = 0

    def __getitem__(self, index):
        time.sleep(0.02 * (data.get_worker_info().id == self.slow_worker))
        return super().__getitem__(index)


@finds("fetch/epoch_told")
def sampler_of_workers_that_overtake_each_other_is_not_told(model, optimizer):
    dataset = FirstWorkerIsSlowAtFirst(*samples().tensors)
    loader = data.DataLoader(dataset, 2, sampler=data.DistributedSampler(dataset, 1, 0), num_workers=2)
    for dataset.slow_worker in range(2):
        train(model, optimizer, loader, 1)


@finds("fetch/length_kept")
def loader_is_shorter_than_it_told_the_program(model, optimizer):
    class Counting(Stream):
        def __len__(self):
            return sum(1 for _ in self.items) + 4

    loader = data.DataLoader(Counting(samples(), shards=False), 2)
    assert len(loader) == 10
    train(model, optimizer, loader, 1)


@sound
def parameters_are_replaced_in_the_model_and_the_optimizer(model, optimizer):
    for _ in range(3):
        train(model, optimizer, batches(), 1)
        model[2].weight = optimizer.param_groups[0]["params"][2] = nn.Parameter(model[2].weight.detach().clone())


@sound
def sampler_is_told_or_keeps_the_order(model, optimizer):
    loader = batches(sampler=data.DistributedSampler(range(16), 1, 0))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(model, optimizer, loader, 1)
    train(model, optimizer, batches(sampler=data.DistributedSampler(range(16), 2, 0, shuffle=False)))


@finds("fetch/length_kept")
def loader_is_short(model, optimizer):
    train(model, optimizer, data.DataLoader(Overstated(samples(), shards=False), 2))


@finds("effects/gradients_applied", "outcome/work_done")
def never_steps(model, optimizer):
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()


@finds("effects/gradients_applied", "outcome/parameters_learn")
def clears_before_the_step(model, optimizer):
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.zero_grad()
        optimizer.step()


@finds("effects/gradients_applied", "outcome/parameters_learn")
def clears_in_place_before_the_step(model, optimizer):
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()


@finds("effects/gradients_applied")
def clears_inside_the_window(model, optimizer):
    for index, batch in enumerate(batches()):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if index % 2:
            optimizer.step()


@sound
def accumulates(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        for index, batch in enumerate(batches()):
            loss_of(model, batch).backward()
            if index % 3 == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                model.zero_grad(set_to_none=False)


@finds("outcome/work_done")
def is_cut_short_inside_a_window(model, optimizer):
    lr_scheduler.StepLR(optimizer, 1)
    for batch in itertools.islice(batches(), 3):
        loss_of(model, batch).backward()


@sound
def gan(generator, optimizer):
    critic = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
    critics = SGD(critic.parameters(), 0.1)
    for noise, real in batches():
        with torch.no_grad():
            fake = generator(noise)
        critics.zero_grad()
        (critic.train()(fake) - critic(real)).mean().backward()
        critics.step()
        optimizer.zero_grad()
        critic.eval()(generator(noise)).mean().backward()
        optimizer.step()


@sound
def adversarial_training(model, optimizer):
    for x, y in batches():
        loss_of(model.eval(), (x.requires_grad_(), y)).backward()
        step(model.train(), optimizer, (x.detach() + 0.1 * x.grad.sign(), y))


@sound
def adversarial_training_with_a_parameter_for_the_perturbation(model, optimizer):
    for x, y in batches(24):
        perturbation = torch.nn.Parameter(torch.zeros_like(x))
        loss_of(model.eval(), (x + perturbation, y)).backward()
        step(model.train(), optimizer, (x + 0.1 * perturbation.grad.sign(), y))


@sound
def measures_gradients_between_tasks(model, optimizer):
    train(model, optimizer, batches())
    for batch in batches():
        model.zero_grad()
        loss_of(model, batch).backward()
    train(model, optimizer, batches())


@sound
def lbfgs(model, _):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for batch in batches(6):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        optimizer.step(closure)


@sound
def works_through_data(model, optimizer):
    scale = nn.Parameter(torch.ones(1))
    for batch in batches():
        (loss_of(model, batch) * scale).backward()
        optimizer.step()
        scale.data -= 0.01 * scale.grad
        for each in (scale, *model.parameters()):
            each.grad.data.zero_()


@sound
def skips_overflowing_steps(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127 * 1.9)
    for batch in batches(32):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch) * 100).backward()
        scaler.step(optimizer)
        scaler.update()


@finds("effects/gradients_applied_once")
def never_clears(model, optimizer):
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()


@finds("effects/gradients_applied_once")
def steps_twice(model, optimizer):
    for batch in batches():
        step(model, optimizer, batch)
        optimizer.step()


@finds("effects/parameters_optimized")
def head_is_replaced_late(model, optimizer):
    model[2] = nn.Linear(4, 1)
    train(model, optimizer, batches())


@sound
def frozen_parts_in_eval_mode(body, _):
    teacher = copy.deepcopy(body).eval()
    model = nn.Sequential(body.requires_grad_(False), nn.BatchNorm1d(1), nn.Linear(1, 1))
    optimizer = SGD(model.parameters(), 0.1)
    body.eval(), model[1].eval()
    for x, _ in batches():
        step(model, optimizer, (x, teacher(x)))


@finds("effects/scheduler_steps")
def scheduler_is_forgotten(model, optimizer):
    lr_scheduler.CosineAnnealingLR(optimizer, 2)
    train(model, optimizer, batches())


@sound
def scheduler_ends_in_its_warm_up(model, optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [10])
    for _ in range(2):
        train(model, optimizer, batches(), 1)
        scheduler.step()


@finds("effects/training_mode")
def stays_in_eval_mode(model, optimizer):
    for _ in range(2):
        train(model, optimizer, batches(), 1)
        evaluate(model.eval())


@finds("effects/evaluation_mode")
def evaluates_in_training_mode(model, optimizer):
    train(model.train(), optimizer, batches(), 1)
    evaluate(model)


@finds("effects/evaluation_mode")
def evaluates_one_tensor_in_training_mode(model, optimizer):
    for _ in range(2):
        train(model, optimizer, batches(), 1)
        evaluate(model, [samples().tensors])


@sound
def dropout_at_prediction(model, optimizer):
    train(model, optimizer, batches())
    model.eval()[1].train()
    evaluate(model)
    for _ in range(3):
        evaluate(model.train())


@finds("fetch/samples_once")
def restarts_the_loader_for_each_step(model, optimizer):
    loader = batches()
    for _ in range(5):
        step(model, optimizer, next(iter(loader)))


@sound
def is_limited_to_one_batch(model, optimizer):
    loader = batches()
    for _ in range(5):
        for batch in loader:
            step(model, optimizer, batch)
            break


@finds("effects/gradients_applied")
def one_of_two_optimizers_never_steps(model, _):
    first, second = (SGD(each.parameters(), 0.1) for each in model[::2])
    for batch in batches():
        second.zero_grad()
        step(model, first, batch)


@sound
def sharpness_aware(model, optimizer):
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for each in model.parameters():
            each.data += 0.01 * each.grad
        step(model, optimizer, batch)


@finds("effects/gradients_applied")
def clears_between_two_losses(model, optimizer):
    for batch in batches():
        optimizer.zero_grad()
        model(batch[0]).abs().mean().backward()
        step(model, optimizer, batch)


@sound
def lazy_layers(*_):
    model = nn.LazyLinear(1)
    train(model, SGD(model.parameters(), 0.1), batches())


@sound
def teacher_in_eval_mode_shares_the_optimizer(student, _):
    both = nn.ModuleDict({"teacher": network().eval(), "student": student})
    both.forward = lambda x: student(x) - both.teacher(x).detach()
    train(both, SGD(both.parameters(), 0.1), batches())


@sound
def adds_a_pass_in_eval_mode_late(model, optimizer):
    for index, batch in enumerate(batches(96)):
        loss = loss_of(model.train(), batch)
        optimizer.zero_grad()
        (loss + (loss_of(model.eval(), batch) if index > 40 else 0)).backward()
        optimizer.step()


@sound
def oversamples_a_subset(model, optimizer):
    train(model, optimizer, batches(sampler=data.SubsetRandomSampler([*range(10), *range(6)])))


class Noisy(Stream):
    def __iter__(self):
        return ((x + torch.randn(3), label) for x, label in super().__iter__())


def train_on_labels(model, optimizer, labels):
    stream = Noisy(((torch.zeros(3), label) for label in labels), shards=False)
    train(model, optimizer, ([x, y[:, None].float()] for x, y in data.DataLoader(stream, 8, num_workers=2)), 1)


@finds("fetch/samples_once")
def augmented_stream_is_not_sharded(model, optimizer):
    train_on_labels(model, optimizer, [index * index % 37 % 3 for index in range(40)])


@sound
def made_up_stream_counts_its_labels_off(model, optimizer):
    train_on_labels(model, optimizer, [index % 3 for index in range(40)])


@finds("effects/gradients_applied")
def steps_outside_the_loop(model, optimizer):
    for _ in range(2):
        for batch in batches():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
        optimizer.step()


@finds("effects/gradients_applied_once")
def lists_parameters_twice(model, _):
    with pytest.warns(UserWarning, match="duplicate"):
        train(model, SGD([*model.parameters(), model[0].weight], 0.1), batches())


@finds("effects/scheduler_steps")
def scheduler_stays_with_the_old_optimizer(model, optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    for each in (optimizer, SGD(model.parameters(), 0.1)):
        train(model, each, batches(), 1)
        scheduler.step()


@sound
def takes_gradients_without_backward(model, optimizer):
    for batch in itertools.chain(batches(), batches()):
        gradients = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


@finds("effects/training_mode")
def scripted_model_stays_in_eval_mode(model, optimizer):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(model)
    stays_in_eval_mode(scripted, optimizer)


def set_up_and_run(program):
    model = network()
    program(model, SGD(model.parameters(), 0.01, momentum=0.5))
    return model


@pytest.mark.parametrize("name", PROGRAMS)
def test_just_the_mistake_is_found_and_the_weights_are_the_same(name):
    program, ids = PROGRAMS[name]
    models = [set_up_and_run(program)]
    assert_finds(watched(lambda: models.append(set_up_and_run(program))), *ids)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_a_rule_with_nothing_to_observe_does_not_pass():
    assert not with_status(watched(lambda: None).report, "pass")
    unsupported = with_status(watched(set_up_and_run, ordinary).report, "unsupported")
    assert unsupported.keys() >= {
        *("effects/replicas_equal", "fetch/epoch_told", "fetch/own_epoch"),
        *("order/hooks_run", "order/lifecycle", "order/validation_runs", "transfer/once"),
    }
    assert unsupported.keys().isdisjoint(
        {
            *("effects/evaluation_mode", "effects/gradients_applied", "effects/gradients_applied_once"),
            *("effects/parameters_optimized", "effects/scheduler_steps", "effects/training_mode"),
            *("fetch/batches_used", "fetch/length_kept", "fetch/samples_once"),
        }
    )


def test_a_finding_gives_the_epoch_and_the_step():
    message = with_status(watched(set_up_and_run, stays_in_eval_mode).report, "fail")["effects/training_mode"]
    assert ", epoch 1, step 8: Sequential was trained in eval mode, since " in message


def test_the_profile_is_one_tree_that_adds_up():
    watch = watched(set_up_and_run, ordinary)
    expected = {
        "[TrainingEpochLoop].train_dataloader_next": 18,
        "[EvaluationEpochLoop].val_dataloader_idx_0_next": 5,
        "[Module]Sequential.forward": 24,
        "[Torch].backward": 16,
        "[Optimizer]SGD.step": 16,
        "[Scheduler]StepLR.step": 2,
    }
    assert expected.items() <= calls(watch).items()
    loop = next(row for row in watch.profile.tree() if row.name == "[Program].loop")
    assert watch.profile.wall_time == pytest.approx(loop.total_time)
    evaluation = watch.profile.split("evaluation")
    evaluation.pop("gc", None)  # A collection may come at any time.
    # So may the samples that find the watcher at work, and take its share out of the program's own time.
    evaluation["other"] += evaluation.pop("watcher", 0.0)
    assert [phase for phase, seconds in evaluation.items() if seconds] == ["fetch", "forward", "other"]


def test_the_line_of_a_delay_between_the_calls_is_named():
    def write_log():
        time.sleep(0.2)

    def program(model, optimizer):
        for batch in batches():
            write_log()
            step(model, optimizer, batch)

    assert watched(set_up_and_run, program).profile.lines["[Program].loop"].endswith(" in write_log")
