"""Draws programs from unusual habits. `python habits.py SEED` prints all that the drawn programs can observe.

A program has one habit of each kind, and a few more on the side. Every special method of the user's counts its calls.
"""

import collections
import contextlib
import copy
import functools
import gc
import inspect
import io
import os
import pickle
import random
import sys
import threading
import traceback
import warnings
import weakref

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import data
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

PROGRAMS_IN_A_PROCESS = 24
HABITS = collections.defaultdict(list)
calls = collections.Counter()


def habit(kind, *, needs_torchscript=False):
    if needs_torchscript and not hasattr(torch.jit, "script"):
        return lambda function: function
    return lambda function: HABITS[kind].append(function) or function


def counted(*names):
    """Give a class these special methods. Each counts its calls, draws a random number, and does what it inherits."""

    def counting(label, inherited):
        def method(self, *args, **kwargs):
            calls[label] += 1
            random.random()
            if inherited is None:
                raise AttributeError(args)
            return inherited(self, *args, **kwargs)

        return method

    def add(kind):
        for name in names:
            setattr(kind, name, counting(f"{kind.__name__}.{name}", getattr(kind, name, None)))
        return kind

    return add


def rows():
    return [(torch.randn(4), torch.randn(1)) for _ in range(12)]


@habit("data")
def sampler_that_builds_its_batches_for_len():
    class Buckets:
        def __iter__(self):
            order = random.sample(range(12), 12)
            return iter([order[start : start + 4] for start in range(0, 12, 4)])

        def __len__(self):
            return sum(1 for _ in self)

    return data.DataLoader(rows(), batch_sampler=Buckets())


@habit("data")
def stream_that_is_used_up_by_len():
    class Once(data.IterableDataset):
        def __init__(self):
            self.left = iter(rows())

        def __iter__(self):
            return self.left

        def __len__(self):
            return sum(1 for _ in self)

    return data.DataLoader(Once(), 4)


@habit("data")
def dataset_and_sampler_with_special_methods():
    @counted("__len__", "__getattr__", "__eq__", "__hash__", "__repr__")
    class Rows(data.Dataset):
        def __init__(self):
            self.rows = rows()

        def __getitem__(self, index):
            return self.rows[index]

        def __len__(self):
            return len(self.rows)

    @counted("__getattr__", "__len__")
    class Shuffler(data.DistributedSampler):
        pass

    return data.DataLoader(Rows(), 4, sampler=Shuffler(range(12), 1, 0))


@habit("data")
def batches_in_a_container_of_the_users():
    @counted("__len__", "__iter__", "values", "__getattr__")
    class Batch(collections.UserDict):
        pass

    return data.DataLoader(rows(), 4, collate_fn=lambda samples: Batch(enumerate(data.default_collate(samples))))


@habit("data")
def persistent_worker():
    return data.DataLoader(rows(), 4, shuffle=True, num_workers=1, persistent_workers=True)


def layers():
    return nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1)


@habit("model")
def model_with_its_own_methods():
    @counted("parameters", "named_parameters", "modules", "named_modules", "children", "__hash__", "__eq__", "__len__")
    class Own(nn.Sequential):
        pass

    return Own(*layers())


@habit("model")
def parameters_whose_hooks_lead_back_to_the_model():
    model = nn.Sequential(*layers())
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-len(model), len(model)))
    return model


@habit("model")
def parameter_that_overrides_torch():
    class Loud(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls[f"Loud.{function.__name__}"] += 1
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))

    model = nn.Sequential(*layers())
    model[0].weight = Loud(model[0].weight.detach())
    return model


@habit("model")
def reentrant_checkpoint():
    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[3], self[0](x), use_reentrant=True)

    return Saving(*layers())


@habit("model", needs_torchscript=True)
def scripted_model():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Sequential(*layers()))


@habit("update")
def optimizer_and_scheduler_of_the_users(model):
    @counted("__getattr__", "__hash__", "__eq__", "__repr__")
    class Own(torch.optim.SGD):
        pass

    @counted("__getattr__", "__hash__")
    class Schedule(torch.optim.lr_scheduler.StepLR):
        def step(self):
            calls["layers"] += len(list(model.children()))
            super().step()

    optimizer = Own(model.parameters(), 0.01)
    scheduler = Schedule(optimizer, 2)
    return lambda: (optimizer.step(), scheduler.step(), optimizer.zero_grad())


@habit("update")
def optimizer_without_one_layer(model):
    optimizer = torch.optim.Adam(list(model.parameters())[2:])
    return lambda: (nn.utils.clip_grad_norm_(model.parameters(), 1.0), optimizer.step(), optimizer.zero_grad())


@habit("update")
def by_hand(model):
    def update():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.data -= 0.01 * parameter.grad
                parameter.grad = None

    return update


@habit("update")
def step_that_fails_at_the_end(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def update():
        optimizer.step()
        optimizer.zero_grad()
        with contextlib.suppress(ZeroDivisionError):
            optimizer.step(lambda: model and 1 / 0)

    return update


@habit("around")
def nothing():
    return contextlib.nullcontext()


@habit("around")
def function_mode():
    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls["function mode"] += 1
            return function(*args, **(kwargs or {}))

    return Counting()


@habit("around")
def dispatch_mode():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls["dispatch mode"] += 1
            return function(*args, **(kwargs or {}))

    return Counting()


WRAPPED = (
    *("save", "autograd.backward", "nn.utils.clip_grad_norm_", "nn.Module.__call__", "nn.Module.train"),
    *(
        "optim.Optimizer.zero_grad",
        "optim.lr_scheduler.StepLR.step",
        "utils.data.DataLoader.__init__",
        "amp.GradScaler.step",
    ),
)


@habit("aside")
def introspects_torch(_):
    for path in WRAPPED:
        function = functools.reduce(getattr, path.split("."), torch)
        print(
            function.__module__, function.__qualname__, inspect.signature(function), inspect.getsourcelines(function)[1]
        )
        print(
            inspect.getfullargspec(function)[:3],
            function.__defaults__,
            pickle.loads(pickle.dumps(function)) is function,
        )
    print(pickle.loads(pickle.dumps(os._exit)) is os._exit)


def backward(x: torch.Tensor):
    torch.autograd.backward([x.sum()])


@habit("aside", needs_torchscript=True)
def scripts_a_backward_pass(_):
    with warnings.catch_warnings(action="ignore"):
        print(torch.jit.script(backward).code)


@habit("aside")
def counts_weak_references(model):  # Torch refuses to swap a tensor that has one.
    for parameter in model.parameters():
        print(weakref.getweakrefcount(parameter), parameter.grad is None or weakref.getweakrefcount(parameter.grad))


@habit("aside")
def recurses_to_the_limit(_):
    class Deep(nn.Module):
        def forward(self, depth):
            try:
                return self(depth + 1)
            except RecursionError:
                return depth

    print("depth", Deep()(0))


@habit("aside")
def joins_its_threads(_):
    gc.collect()  # A loader's workers have a thread, which ends soon after they are collected.
    print([thread.name for thread in threading.enumerate() if thread.name != "QueueFeederThread"])


@habit("aside")
def prints_errors_and_warnings(model):
    for mistake in (lambda: data.DataLoader([], -1), lambda: model.train(1, 2), lambda: nn.Linear(1, 1).train("yes")):
        try:
            mistake()
        except (TypeError, ValueError):
            print(traceback.format_exc())
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.optim.lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters()), 1).step()
        next(iter(data.DataLoader([1], pin_memory=True)))
    print([(warning.filename, warning.lineno) for warning in caught])


@habit("aside")
def copies_and_saves(_):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    torch.save(copy.deepcopy((model, optimizer)), file := io.BytesIO())
    print(len(file.getvalue()), sorted(vars(model)), sorted(vars(optimizer)))


@habit("ending")
def returns():
    pass


@habit("ending")
def exits():
    sys.exit(3)


@habit("ending")
def raises():
    raise LookupError("on purpose")


@habit("ending")
def leaves_at_once():
    sys.stdout.flush()
    os._exit(4)


def run(draw):
    """Run one program, and return weak references to what it has made."""
    chosen = [draw.choice(HABITS[kind]) for kind in ("data", "model", "update", "around")]
    asides = draw.sample(HABITS["aside"], 2)
    print("PROGRAM", *(function.__name__ for function in (*chosen, *asides)))
    make_loader, make_model, make_update, make_context = chosen
    loader = make_loader()
    model = make_model()
    update = make_update(model)
    with make_context():
        for _ in range(2):
            model.train()
            for batch in loader:
                (model(batch[0]) - batch[1]).square().mean().backward()
                update()
            with torch.no_grad():
                model.eval()(torch.ones(2, 4))
    for aside in asides:
        aside(model)
    print([tensor.tolist() for tensor in model.state_dict().values()], random.random(), torch.rand(1).item())
    return [weakref.ref(made) for made in (loader, model, update, *model.parameters())]


def main(seed):
    draw = random.Random(seed)
    random.seed(seed)
    torch.manual_seed(seed)
    torch.optim.SGD(
        nn.Linear(1, 1).parameters()
    )  # The first optimizer imports more of torch, which may keep its frame.
    gc.freeze()  # Collections then take no time.
    for _ in range(PROGRAMS_IN_A_PROCESS):
        made = run(draw)
        print("alive", sum(reference() is not None for reference in made), end=" ")
        gc.collect()
        gc.collect()
        print("and after collecting", sum(reference() is not None for reference in made), sorted(calls.items()))
        calls.clear()
    HABITS["ending"][seed % len(HABITS["ending"])]()


if __name__ == "__main__":
    gc.disable()  # What is alive then depends on the program alone.
    main(int(sys.argv[1]))
