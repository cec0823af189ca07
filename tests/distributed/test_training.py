"""Training on several ranks, against a hand-written loop, one process, and Lightning."""

import warnings
from contextlib import nullcontext
from datetime import timedelta

import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import reference_trainer as L
from reference_trainer.callbacks import EarlyStopping
from tests.distributed.forks import caught, ddp, on_ranks, rank
from tests.programs import Regression, Stream, loader, regression, trainer, weights, with_hooks
from tests.trainer.helpers import module


def by_hand(net, batches_of, epochs, window=1):
    wrapped, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(epochs):
        batches = list(batches_of(epoch))
        for index, (x, y) in enumerate(batches, 1):
            closes = index % window == 0 or index == len(batches)
            with nullcontext() if closes else wrapped.no_sync():
                (nn.functional.mse_loss(wrapped(x), y) / window).backward()
            if closes:
                optimizer.step()
                optimizer.zero_grad()
    return weights(net)


def shards(dataset):
    def batches_of(epoch):
        sampler = DistributedSampler(dataset)
        sampler.set_epoch(epoch)
        return DataLoader(dataset, batch_size=2, sampler=sampler)

    return batches_of


class Manual(Regression):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.parametrize(
    ("size", "kind", "window", "profiler"),
    [(2, Regression, 1, None), (2, Regression, 3, "simple"), (3, Regression, 2, None), (2, Manual, 1, "simple")],
)
def test_weights_equal_a_hand_written_loop(size, kind, window, profiler):
    def built():
        model = kind()
        model.net[1] = nn.BatchNorm1d(4)
        model.net[0].bias.data += rank()  # The first rank's weights are the ones to start from.
        return model

    def work():
        model, data, exchanges = built(), loader(15, short_last=True), []

        def count(group, bucket):
            exchanges.append(model.trainer.global_step)
            return allreduce_hook(group, bucket)

        if size == 2:  # Among three, the hook's own division rounds differently.
            model.on_train_start = lambda: model.trainer.model.register_comm_hook(None, count)
        data = DataLoader(torch.utils.data.Subset(data.dataset, range(size * 8 - 1)), batch_size=2)
        fitted = ddp(max_epochs=2, accumulate_grad_batches=window, profiler=profiler)
        fitted.fit(model, data)
        assert weights(model) == by_hand(built().net, shards(data.dataset), 2, window)
        assert size > 2 or exchanges == list(range(fitted.global_step))
        assert fitted.model is model
        return [each.tolist() for each in model.parameters()]

    first, *others = on_ranks(work, size)
    assert all(first == other for other in others)


def test_weights_samples_and_metrics_equal_lightnings():
    def run(library):
        seen = []

        def training_step(self, batch, batch_idx):
            seen.append(batch[1].tolist())
            self.log("loss", loss := self.loss(batch), sync_dist=True, on_step=True, on_epoch=True)
            self.log("own", loss)
            return loss

        model = with_hooks(regression(library), training_step=training_step)()
        fitted = ddp(library, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5, limit_val_batches=0)
        fitted.fit(model, loader(7, short_last=True))
        return seen, weights(model), {name: float(value) for name, value in fitted.callback_metrics.items()}

    for ours, theirs in on_ranks(lambda: (run(L), run(pytorch_lightning))):
        assert ours[:2] == theirs[:2]
        assert ours[2] == pytest.approx(theirs[2])


@pytest.mark.parametrize(("sized", "lookahead"), [(True, None), (False, None), (False, 0)])
def test_an_epoch_ends_with_the_shortest_loader(sized, lookahead):
    def work():
        batches = list(loader(3 + 2 * rank(), seed=rank()))
        model, fitted = Regression(), ddp(max_epochs=2, accumulate_grad_batches=2, prefetch_batches=lookahead)
        with pytest.warns(UserWarning, match="differ in length"):
            fitted.fit(model, batches if sized else Stream(batches))
        assert weights(model) == by_hand(Regression().net, lambda _: batches[:3], 2, window=2)
        return fitted.global_step

    assert on_ranks(work) == [4, 4]


def test_a_window_whose_last_step_returns_none_is_exchanged_all_the_same():
    def work():
        batches = list(loader(4, seed=rank()))
        model = module(training_step=lambda self, batch, batch_idx: None if batch_idx % 2 else 2 * self.loss(batch))
        ddp(accumulate_grad_batches=2).fit(model, batches)
        assert weights(model) == by_hand(Regression().net, lambda _: batches[::2], epochs=1)
        return caught(ddp(strategy=L.strategies.DDPStrategy(static_graph=True)).fit, Manual(), batches)

    assert all("`static_graph=True` works with neither" in error for error in on_ranks(work))


def test_unused_unfrozen_and_added_parameters():
    def one_sided(self, batch, batch_idx):
        return self.loss(batch) + (self.extra.sum() if rank() else 0)

    def work():
        model = module(training_step=one_sided)
        model.extra = nn.Parameter(torch.ones(1))
        ddp(strategy=L.strategies.DDPStrategy(find_unused_parameters=True)).fit(model, loader())
        thawed = module(on_train_epoch_end=lambda self: self.requires_grad_(True))
        thawed.net[0].requires_grad_(False)
        ddp(max_epochs=2).fit(thawed, loader())
        assert weights(thawed)[0] != weights(Regression())[0]
        grown = module(on_fit_start=lambda self: self.net.append(nn.Linear(1, 1)))
        ddp().fit(grown, loader())
        return model.extra.item(), weights(model), weights(thawed), grown.net[3].weight.grad.item()

    first, second = on_ranks(work)
    assert first == second
    assert first[0] == pytest.approx(1 - 0.1 * 0.5 - 0.1 * 0.95)


def test_synchronized_batch_norm_equals_one_process_with_the_whole_batch():
    def built():
        model = Regression()
        model.net[1] = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten())
        return model

    def work():
        model, own = built(), [(x[rank() :: 2], y[rank() :: 2]) for x, y in batches]
        ddp(sync_batchnorm=True).fit(model, own)
        assert "forward" not in vars(model.net[1][1])
        return model.state_dict()

    batches, alone = list(DataLoader(loader(8).dataset, batch_size=4)), built()
    trainer().fit(alone, batches)
    for state in on_ranks(work):
        torch.testing.assert_close(state, alone.state_dict())


def test_the_ranks_stop_together():
    def stop_on_one(self, *_):
        self.trainer.should_stop |= rank() == 1 and self.global_step >= 3

    def diverging(self, batch, batch_idx):
        self.log("score", float(self.current_epoch if rank() == 0 else -self.current_epoch))

    def plateau(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    def work():
        steps = []
        for hook in ("on_train_batch_end", "on_validation_end", "on_train_epoch_end"):
            (fitted := ddp(max_epochs=9)).fit(module(**{hook: stop_on_one}), loader(8), loader(2))
            steps.append(fitted.global_step)
        model = module(validation_step=diverging, configure_optimizers=plateau)
        (fitted := ddp(max_epochs=9, callbacks=EarlyStopping("score", patience=2))).fit(model, loader(), loader())
        return steps, fitted.current_epoch, fitted.optimizers[0].param_groups[0]["lr"]

    assert on_ranks(work) == [([3, 4, 4], 3, pytest.approx(0.001))] * 2


def test_decisions_by_the_clock_are_common():

    def work():
        interval, seen = timedelta(hours=1) if rank() else timedelta(microseconds=1), []
        saver = L.callbacks.ModelCheckpoint("saved", train_time_interval=interval)
        fitted = ddp(val_check_interval=interval, callbacks=saver, enable_checkpointing=True)
        fitted.fit(module(on_validation_end=lambda self: seen.append(self.global_step)), loader(), loader())
        return seen, saver.best_model_path.rpartition("/")[2]

    assert on_ranks(work) == [([1, 2], "epoch=0-step=2.ckpt")] * 2


def test_the_collectives_of_the_module_and_the_strategy():
    def on_train_start(self):
        strategy, own = self.trainer.strategy, torch.tensor([rank() + 1.0], requires_grad=True)
        (self.all_gather(own, sync_grads=True).flatten() @ torch.tensor([1.0, 10.0])).backward()
        self.seen = (
            self.all_gather({"rank": rank()})["rank"].tolist(),
            [strategy.reduce(own, reduce_op=op).item() for op in ("mean", "sum", dist.ReduceOp.MAX)],
            strategy.broadcast(f"from {rank()}", src=1),
            own.grad.item(),
            L.utilities.rank_zero_only(lambda: "first")(),
            (self.global_rank, self.trainer.world_size, self.trainer.device_ids, self.trainer.model.module is self),
        )

    def work():
        ddp(strategy="auto", devices="auto").fit(model := module(on_train_start=on_train_start), loader())
        assert "not valid" in caught(model.trainer.strategy.reduce, torch.ones(1), reduce_op="median")
        return model.seen

    common = ([0, 1], [1.5, 3, 2], "from 1")
    assert on_ranks(work) == [(*common, 2, "first", (0, 2, [0, 1], True)), (*common, 20, None, (1, 2, [0, 1], True))]


def test_a_process_group_of_the_programs_own_is_used_and_one_that_it_destroys_is_made_again():
    def work():
        warnings.simplefilter("error")
        dist.init_process_group("gloo")
        own, models = dist.group.WORLD, [Regression(), Regression()]
        ddp().fit(models[0], loader())
        assert dist.group.WORLD is own
        dist.destroy_process_group()
        ddp().fit(models[1], loader())
        return list(map(weights, models))

    (first, second), others = on_ranks(work)
    assert [first, first] == [second, first] == others


def test_all_ranks_end_with_one_average_and_its_statistics():
    def work():
        model = Regression()
        model.net.insert(1, nn.BatchNorm1d(4))
        averaging = L.callbacks.StochasticWeightAveraging(0.01, 2)
        fitting = ddp(max_epochs=3, callbacks=averaging, enable_checkpointing=True)
        fitting.fit(model, loader(4))
        saved = torch.load(fitting.checkpoint_callback.best_model_path)["state_dict"]
        assert [tensor.tolist() for tensor in saved.values()] == weights(model)
        return weights(model), int(model.net[1].num_batches_tracked)

    first, second = on_ranks(work)
    assert first == second
    assert first[1] == 2


def test_all_ranks_find_one_rate_and_train_as_if_it_had_been_given():
    def work():
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

        found, given = (module(lr=1.0, configure_optimizers=configure_optimizers) for _ in range(2))
        ddp(callbacks=L.callbacks.LearningRateFinder(1e-3, 0.1, 15)).fit(found, loader(6))
        given.lr = found.lr
        ddp().fit(given, loader(6))
        assert weights(found) == weights(given)
        return found.lr

    first, second = on_ranks(work)
    assert first == second < 1


def test_a_manual_step_can_put_the_exchange_off():
    def training_step(self, batch, batch_idx):
        with self.optimizers().toggle_model(sync_grad=batch_idx == 1):
            self.manual_backward(self.loss(batch))
        self.gradients.append(self.net[2].bias.grad.item())

    def work():
        model = type("Accumulating", (Manual,), {"training_step": training_step, "gradients": []})()
        ddp().fit(model, loader())
        return model.gradients

    first, second = on_ranks(work)
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_the_strategys_communication_hook_exchanges_the_gradients_also_after_a_thaw():
    def counting(hook):
        def count(state, bucket):
            state.append(len(bucket.parameters()))
            return hook(None, bucket)

        return count

    class Thawing(Regression):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    def run(**arguments):
        model = Thawing()
        model.net[0].requires_grad_(False)
        ddp(strategy=L.strategies.DDPStrategy(**arguments), max_epochs=2).fit(model, loader())
        return weights(model)

    def work():
        sizes = []
        return run(ddp_comm_state=sizes, ddp_comm_hook=allreduce_hook, ddp_comm_wrapper=counting), run(), sizes

    hooked, plain, sizes = on_ranks(work)[1]
    assert (hooked, sizes) == (plain, [2, 2, 4, 4])


def test_a_layer_sync_is_applied_for_fit_alone():
    class Noting(L.plugins.TorchSyncBatchNorm):
        def apply(self, model):
            model.applied += 1
            return super().apply(model)

    def run(**flags):
        model, running = Regression(), ddp(**flags)
        model.net[1], model.applied = nn.BatchNorm1d(4), 0
        running.fit(model, loader())
        running.validate(model, loader(), verbose=False)
        return weights(model), model.applied, "forward" in vars(model.net[1])

    def work():
        return run(plugins=Noting()), run(plugins=L.plugins.TorchSyncBatchNorm()), run(sync_batchnorm=True), run()

    own, built_in, by_flag, without = on_ranks(work)[0]
    assert own == (by_flag[0], 1, False)
    assert built_in == by_flag != without
    for flags in ({"sync_batchnorm": True}, {"strategy": "fsdp"}):
        with pytest.raises(L.MisconfigurationException, match="LayerSync"):
            L.Trainer(plugins=Noting(), **flags)
