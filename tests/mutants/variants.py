"""Reference trainers that go another way where sound trainers differ."""

from conformance.adapters.reference import ReferenceAdapter
from reference_trainer import Trainer
from reference_trainer._base.states import STAGES
from reference_trainer._data.transfer import BatchTransfer


class Idle(Trainer):
    """Every entry point returns at once."""

    def _do_nothing(self, *args, **kwargs):
        return None

    fit = validate = test = predict = save_checkpoint = _do_nothing


class LooksTwoAhead(Trainer):
    def __init__(self, **arguments):
        super().__init__(**arguments, prefetch_batches=2)


class _Rewired(Trainer):
    """Changes a run's hooks each time that they are bound."""

    def _new_call(self, *args, **loaders):
        call = super()._new_call(*args, **loaders)
        session, attach = call.session, call.session.attach

        def attach_and_rewire():
            attach()
            self.rewire(session, STAGES[session.fn])

        session.attach = attach_and_rewire
        return call


class NoEpochEndAtStepLimit(_Rewired):
    def rewire(self, session, stages):
        if "train" in stages:
            epoch_end = session.hooks.on_train_epoch_end

            def unless_cut_short():
                if self.is_last_batch or self.global_step != self.max_steps:
                    epoch_end()

            session.hooks.on_train_epoch_end = unless_cut_short


class TransfersAfterBatchStart(_Rewired):
    """The loop hands on the fetched batch, and the transfer follows the batch start hooks."""

    def rewire(self, session, stages):
        pending = vars(session).setdefault("pending", {})

        def postpone(batch, dataloader_idx):
            pending.update(batch=batch, dataloader_idx=dataloader_idx)
            return batch

        def then_transfer(batch_start):
            def call(*args):
                result = batch_start(*args)
                if pending and result != -1:
                    pending["batch"] = BatchTransfer.run(session.transfer, **pending)
                return result

            return call

        def with_transferred(hook, place):
            return lambda *args: hook(*args[:place], pending.get("batch", args[place]), *args[place + 1 :])

        session.transfer.run, hooks = postpone, session.hooks
        for stage in stages:
            start, end = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
            step = "strategy_training_step" if stage == "train" else f"strategy_{stage}_step"
            setattr(hooks, start, then_transfer(getattr(hooks, start)))
            for name, place in ((step, 0), (end, 1)):
                setattr(hooks, name, with_transferred(getattr(hooks, name), place))


def adapter_for(trainer=Trainer, **declared):
    """The reference adapter, for this trainer and with these changes to its capabilities."""

    class Adapter(ReferenceAdapter):
        def __init__(self):
            super().__init__()
            self.classes.trainer = trainer

        def describe(self):
            return super().describe().model_copy(update=declared)

    return Adapter
