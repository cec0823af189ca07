"""Files whose state does not all arrive."""

import copy
import gc
import itertools

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.nn import functional as F

from tests.watch.outcomes.helpers import Programs, X, Y, adam, classifier, evaluate, findings, through_a_file, train

programs = Programs()
LOADED, RESUMED = "state/weights_loaded", "state/resumed_whole"


def other_weights(*more):
    return {name: torch.rand(tensor.shape) for name, tensor in classifier(*more).state_dict().items()}


def renamed_head():
    return through_a_file({name.replace("2.", "fc."): tensor for name, tensor in other_weights().items()})


@programs.notes(LOADED, "never got them")
def updates_the_state_dict():
    model = classifier()
    model.state_dict().update(through_a_file(other_weights()))
    evaluate(model)


@programs.notes(LOADED, "never got them")
def swallows_the_error():
    model = classifier()
    with pytest.raises(RuntimeError):
        model.load_state_dict(through_a_file({f"module.{name}": value for name, value in other_weights().items()}))
    evaluate(model)


@programs.notes(LOADED, "never got them")
def reads_a_file_for_a_model_that_fabric_has_wrapped():
    model = Fabric(accelerator="cpu").setup_module(classifier())
    through_a_file(other_weights())
    evaluate(model)


@programs.sound
def loads_a_file_into_a_model_that_fabric_has_wrapped():
    model = Fabric(accelerator="cpu").setup_module(classifier())
    model.load_state_dict(through_a_file(other_weights()))
    evaluate(model)


@programs.sound
def copies_by_hand():
    model = classifier()
    for name, tensor in through_a_file(other_weights()).items():
        model.state_dict()[name].copy_(tensor)
    evaluate(model)


@programs.sound
def looks_at_the_model_before_loading():
    model = classifier()
    state = through_a_file(other_weights())
    evaluate(model)
    model.load_state_dict(state)
    evaluate(model)


@programs.sound
def loads_only_the_teacher():
    classifier().load_state_dict(through_a_file(other_weights()))
    train(epochs=1)


@programs.notes(LOADED, "2.weight", "such as fc.weight")
def evaluates_without_its_head():
    model = classifier()
    model.load_state_dict(renamed_head(), strict=False)
    evaluate(model)


@programs.sound
def fine_tunes_a_new_head():
    model = classifier()
    model.load_state_dict(renamed_head(), strict=False)
    train(model, epochs=1)


@programs.notes(LOADED, "not their running statistics")
def saved_only_the_parameters():
    model = classifier(nn.BatchNorm1d(24))
    model.load_state_dict(through_a_file(dict(model.named_parameters())), strict=False)
    evaluate(model)


@programs.notes(LOADED, "nothing but its own weights")
def filters_out_a_whole_pretrained_model():
    model = classifier()
    own = model.state_dict()
    model.load_state_dict(own | {name: value for name, value in other_weights().items() if f"net.{name}" in own})
    train(model, epochs=1)


def resumed(**more):
    model = classifier()
    optimizer = adam(model)
    train(model, optimizer, epochs=1)
    saved = through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more})
    model = classifier()
    optimizer = adam(model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer, saved


def with_an_average(*, restores):
    model, optimizer, saved = resumed(average=other_weights())
    average = copy.deepcopy(model)
    if restores:
        average.load_state_dict(saved["average"])
    train(model, optimizer, epochs=1)
    evaluate(average)


def with_a_scaler(*, restores):
    scaler = torch.amp.GradScaler("cpu")
    model, optimizer, saved = resumed(scaler=scaler.state_dict())
    if restores:
        scaler.load_state_dict(saved["scaler"])
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(X), Y)).backward()
    scaler.step(optimizer)
    scaler.update()


def with_rates(rate_at):
    model, optimizer, _ = resumed()
    steps = itertools.count()
    train(model, optimizer, epochs=1, before_step=lambda: optimizer.param_groups[0].update(lr=rate_at(next(steps))))


@programs.notes(LOADED, "never got them")
def starts_its_average_again():
    with_an_average(restores=False)


@programs.notes(RESUMED, "the scaler began afresh")
def starts_its_scaler_again():
    with_a_scaler(restores=False)


@programs.notes(RESUMED, "a rate of 0.01", "began again at 0.001")
def warms_up_again():
    with_rates(lambda step: 0.001 * min(10, step + 1))


@programs.notes(RESUMED, "began again at 0.03")
def decays_again():
    with_rates(lambda step: 0.03 * 0.93**step)


@programs.sound
def restores_its_average():
    with_an_average(restores=True)


@programs.sound
def restores_its_scaler():
    with_a_scaler(restores=True)


@programs.sound
def goes_on_at_a_lower_rate():
    with_rates(lambda step: 0.001 * 0.93**step)


@programs.notes("effects/parameters_optimized", "no optimizer has them")
def optimizes_only_the_new_head_of_a_pretrained_model():
    model = classifier()
    model.load_state_dict(through_a_file(train(epochs=1).state_dict()))
    model[2] = nn.Linear(24, 4)
    train(model, adam(model[2]))


@programs.notes("effects/parameters_optimized", "no optimizer has them")
def optimizes_only_the_new_head_of_a_model_that_it_has_trained():
    model = train()
    model[2] = nn.Linear(24, 4)
    gc.collect()  # The first optimizer is gone.
    train(model, adam(model[2]))


@programs.fails("effects/parameters_optimized", "no optimizer has them")
def gives_a_pretrained_model_its_new_head_after_the_optimizer():
    model = classifier()
    model.load_state_dict(through_a_file(train(epochs=1).state_dict()))
    optimizer = adam(model)
    model[2] = nn.Linear(24, 4)
    train(model, optimizer)


@programs.fails("effects/parameters_optimized", "no optimizer has them")
def optimizes_only_the_layers_that_a_partial_load_has_filled():
    model = classifier()
    state = through_a_file(train(epochs=1).state_dict())
    model.load_state_dict({name: state[name] for name in ("0.weight", "0.bias")}, strict=False)
    train(model, adam(model[0]))


def resumed_through_a_dropped_model(keep):
    model = classifier()
    optimizer = adam(model)
    train(model, optimizer, epochs=1)
    file = through_a_file({"model": other_weights(), "optimizer": optimizer.state_dict()})
    model = classifier()
    model.load_state_dict(file["model"])
    model = keep(model)
    optimizer = adam(model)
    optimizer.load_state_dict(file["optimizer"])
    train(model, optimizer, epochs=1)


@programs.notes(LOADED, "never got them")
def makes_the_model_again_after_the_load():
    resumed_through_a_dropped_model(lambda _: classifier())


@programs.sound
def copies_the_model_after_the_load():
    resumed_through_a_dropped_model(copy.deepcopy)


@programs.fails("effects/parameters_optimized")
def a_forgotten_part_stays_forgotten_when_the_best_weights_are_loaded():
    model = classifier()
    train(model, adam(model[0]))
    model.load_state_dict(copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize("name", programs)
def test_program(name):
    programs.judge(name)


@pytest.mark.parametrize(("prefix", "expected"), [("", {}), ("_orig_mod.", {LOADED: "fail"})])
def test_from_pretrained_has_to_take_something(tmp_path, prefix, expected):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    pretrained = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=4))
    pretrained.config.save_pretrained(tmp_path)
    state = {prefix + name: tensor for name, tensor in pretrained.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")

    def program():
        with_new_head = transformers.BertForSequenceClassification.from_pretrained(tmp_path)
        with torch.no_grad():
            with_new_head(torch.ones(1, 4, dtype=torch.long))

    found, said = findings(program)
    assert found == expected, said


@pytest.mark.parametrize(("optimized", "status"), [("classifier", "note"), ("bert", "fail")])
def test_only_what_from_pretrained_has_filled_may_be_left_out_of_the_optimizer(tmp_path, optimized, status):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=4)).save_pretrained(tmp_path)

    def program():
        model = transformers.BertForSequenceClassification.from_pretrained(tmp_path).train()
        optimizer = adam(getattr(model, optimized))
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randint(1, 8, (2, 4)), labels=torch.tensor([0, 1])).loss.backward()
            optimizer.step()

    found, said = findings(program)
    assert found == {"effects/parameters_optimized": status}, said
