"""Ordinary looks at an object can run its code. The watcher's do not, and leave nothing in a trace or a traceback."""

import traceback
import warnings
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils import data

from tests.watch.helpers import assert_finds, batches, network, samples, watched
from tests.watch.test_plain_loops import train


def alone_and_watched(program):
    def with_some_work():
        results.append(program())
        torch.nn.Linear(1, 1)(torch.ones(1))  # A run without any fails.

    results = [program()]
    assert_finds(watched(with_some_work))
    return results


def with_a_metaclass(note):
    class Meta(type):
        def __getattribute__(cls, name):
            note(name)
            return super().__getattribute__(name)

        def __eq__(cls, other):
            note("==")
            return cls is other

        __hash__ = type.__hash__

    class Batch(list, metaclass=Meta):
        pass

    dataset = Meta("Rows", (data.TensorDataset,), {})(*samples().tensors)
    model = Meta("Model", (nn.Sequential,), {})(*network())
    return {
        "model": model,
        "optimizer": Meta("Descent", (SGD,), {})(model.parameters(), 0.01),
        "loader": data.DataLoader(dataset, 2, collate_fn=lambda rows: Batch(data.default_collate(rows))),
    }


def in_a_package_named_like_a_library(note):
    class Rows(data.Subset):
        __module__ = "datasets.rows"

        def __len__(self):
            note("len")
            return 16

    return {"loader": data.DataLoader(Rows(samples(), range(16)), 2)}


def with_a_property_for_its_dict(note):
    class Proxy:
        __dict__ = property(lambda _: note("dict") or {})
        __getitem__ = samples().__getitem__

        def __len__(self):
            return self.size

        size = 16

    return {"loader": data.DataLoader(Proxy(), 2)}


def with_a_config_that_is_its_own_dict(note):
    class Config(dict):
        def __contains__(self, key):
            note("in")
            return super().__contains__(key)

    class Rows(data.TensorDataset):
        def __len__(self):
            return config.size

    config = Config(size=16)
    config.__dict__ = config
    return {"loader": data.DataLoader(Rows(*samples().tensors), 2)}


def with_a_loader_that_sees_each_look(note):
    class Loader(data.DataLoader):
        def __getattribute__(self, name):
            note(name)
            return super().__getattribute__(name)

    return {"loader": Loader(samples(), 2)}


def with_tensors_that_have_properties(note):
    class Sized(torch.Tensor):
        shape = property(lambda self: note("shape") or self.size())

    class Weight(nn.Parameter):
        device = property(lambda _: note("device") or torch.device("cpu"))
        is_leaf = property(lambda _: note("is_leaf") or True)

    def collate(rows):
        return [part.as_subclass(Sized) for part in data.default_collate(rows)]

    model = network()
    model[0].weight = Weight(model[0].weight.detach())
    return {"model": model, "loader": batches(collate_fn=collate)}


@pytest.mark.parametrize(
    "make_parts",
    [
        with_a_metaclass,
        in_a_package_named_like_a_library,
        with_a_property_for_its_dict,
        with_a_config_that_is_its_own_dict,
        with_a_loader_that_sees_each_look,
        with_tensors_that_have_properties,
    ],
)
def test_the_users_code_runs_as_often_as_alone(make_parts):
    def program():
        noted = []
        parts = make_parts(noted.append)
        model = parts.get("model") or network()
        train(model, parts.get("optimizer") or SGD(model.parameters(), 0.01), parts["loader"])
        return Counter(noted)

    program()  # Torch looks at more in its first step.
    alone, under_watch = alone_and_watched(program)
    assert under_watch == alone


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_tracing_a_function_records_and_warns_of_nothing_more():
    def program():
        model = network().eval().requires_grad_(False)
        with warnings.catch_warnings(record=True, action="always") as caught:
            graphs = [str(torch.jit.trace(lambda x: model(x), batch[0]).graph) for batch in batches(2)]
        return graphs, [str(warning.message) for warning in caught]

    alone, under_watch = alone_and_watched(program)
    assert under_watch == alone


def test_a_failed_fetch_has_the_same_traceback():
    def program():
        with pytest.raises(TypeError) as raised:
            next(iter(data.DataLoader([None])))
        return traceback.format_tb(raised.tb)

    alone, under_watch = alone_and_watched(program)
    assert under_watch == alone


def test_an_iterator_does_not_keep_the_keys_of_its_last_batch():
    class Key:
        pass

    def program():
        keys = [Key()]
        key = weakref.ref(keys[0])
        iterator = iter(data.DataLoader(weakref.WeakKeyDictionary({keys[0]: 1}), sampler=keys))
        list(iterator)
        keys.clear()
        return key() is None

    assert alone_and_watched(program) == [True, True]


def test_a_clock_that_the_program_has_replaced_is_not_read():
    def program():
        with mock.patch("time.perf_counter", return_value=1.0) as clock:
            list(batches())
        return clock.call_count

    assert alone_and_watched(program) == [0, 0]


def test_a_scheduler_may_have_a_stand_in_for_an_optimizer():
    class Rates(torch.optim.Optimizer):
        def __init__(self):
            self.param_groups = [{"lr": 0.1}]

    def program():
        lr_scheduler.StepLR(Rates(), 1)
        train(model := network(), SGD(model.parameters(), 0.01), batches())

    assert_finds(watched(program))
