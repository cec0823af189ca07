"""Less common uses of Lightning's API: precisions and summaries of one's own, copies of a trainer, and others."""

import copy
import pickle

import pytest
import torch

import reference_trainer as L
from reference_trainer.module import being_traced
from tests.differential.harness import on_both
from tests.programs import Regression, loader, regression, trainer, weights, with_hooks


def test_an_accelerator_without_devices_is_refused():
    kind = with_hooks(L.accelerators.Accelerator, is_available=staticmethod(lambda: True))
    with pytest.raises(L.MisconfigurationException, match="define `device` or `get_parallel_devices`"):
        trainer(accelerator=kind())


def test_a_precision_chooses_what_is_clipped():
    def program(library):
        precision = with_hooks(library.plugins.Precision, main_params=lambda self, optimizer: iter([model.net[0].bias]))
        model = regression(library)()
        trainer(library, plugins=[precision()], gradient_clip_val=0.001).fit(model, loader())
        return weights(model)

    trainer(gradient_clip_val=0.001).fit(all_clipped := Regression(), loader())
    assert on_both(program) != weights(all_clipped)


def test_a_mixed_precision_names_its_kind_of_device():
    assert on_both(lambda library: trainer(library, precision="bf16-mixed").precision_plugin.device) == "cpu"


def test_a_summary_is_handed_its_figures():
    def program(library):
        seen = []

        class Summary(library.callbacks.ModelSummary):
            @staticmethod
            def summarize(summary_data, *totals, **named):
                cells = dict(summary_data)
                seen.append((list(cells), cells["Name"], [each.strip() for each in cells["FLOPs"]], totals, named))

        model = regression(library)()
        model.example_input_array = torch.ones(2, 3)
        trainer(library, callbacks=Summary(2, style="bold"), enable_model_summary=True).fit(model, loader())
        return seen

    assert on_both(program)[0][-1] == {"total_flops": 64, "style": "bold"}
    with pytest.raises(L.MisconfigurationException, match="style"):
        L.callbacks.RichModelSummary(style="bold")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_of_a_trainer_that_has_run_goes_on(duplicate):
    flags = {"enable_progress_bar": True, "enable_checkpointing": True, "logger": True, "profiler": "simple"}
    (fitted := trainer(**flags)).fit(Picklable(), loader(), loader())
    copied = duplicate(fitted)
    assert (copied.global_step, copied.callback_metrics) == (4, fitted.callback_metrics)
    assert copied.model is copied.lightning_module is not fitted.model
    copied.save_checkpoint("copied.ckpt")
    for each in (fitted, copied):
        each.max_epochs = 2
        each.fit(each.lightning_module, loader())
    assert (copied.global_step, weights(copied.model)) == (8, weights(fitted.model))


class Picklable(Regression):
    pass


def test_a_name_without_an_index_is_in_the_result_of_the_loader_that_logged_it():
    def program(library):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.log(f"of_{dataloader_idx}", 1.0, add_dataloader_idx=False)

        model = with_hooks(
            regression(library), test_step=test_step, on_test_epoch_end=lambda self: self.log("all", 2.0)
        )
        return trainer(library).test(model(), [loader(1), loader(1)], verbose=False)

    assert on_both(program) == [{"of_0": 1, "all": 2}, {"of_1": 1, "all": 2}]


@pytest.mark.parametrize(("interval", "batches"), [(None, 4), (0.5, 2), (3, 3), ({"hours": 1}, None)])
def test_the_batches_between_validations_can_be_read(interval, batches):
    (fitting := trainer(val_check_interval=interval)).fit(Regression(), loader(), loader())
    assert fitting.val_check_batch == batches


@pytest.mark.parametrize("caught", [NotImplementedError, L.MisconfigurationException])
def test_a_missing_loader_raises_what_programs_catch(caught):
    with pytest.raises(caught, match="val_dataloader"):
        L.DataModule().val_dataloader()


def test_a_transfer_hook_that_the_datamodule_hides_is_warned_of():
    hook = {"on_after_batch_transfer": lambda self, batch, dataloader_idx: batch}
    data = with_hooks(L.DataModule, train_dataloader=lambda self: loader(), **hook)()
    with pytest.warns(UserWarning, match=r"`Regression\.on_after_batch_transfer` is not called"):
        trainer().fit(with_hooks(Regression, **hook)(), data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_module_with_its_own_settings_can_be_scripted():
    model = Regression()
    model.example_input_array, model.automatic_optimization = torch.ones(1, 3), False
    model.save_hyperparameters({"width": 4})
    with being_traced():
        scripted = torch.jit.script(model)
    assert torch.equal(scripted(torch.ones(1, 3)), model(torch.ones(1, 3)))


def test_wandb_begins_before_the_other_loggers():
    def logger(name):
        methods = {"log_metrics": lambda *args, **kwargs: None, "experiment": property(lambda self: begun.append(name))}
        return type(name, (L.loggers.Logger,), methods)()

    begun = []
    trainer(logger=[logger("Other"), logger("WandbLogger")]).fit(Regression(), loader())
    assert begun == ["WandbLogger", "Other"]
