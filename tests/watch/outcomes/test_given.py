"""Settings that have no effect, and sound programs whose settings act in ways that do not show."""

import gc
import runpy
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from textwrap import dedent, indent

import pytest
import torch

import conformance
from tests.watch.helpers import watched, with_status
from tests.watch.outcomes.helpers import adam, classifier, train

ID = "effects/settings_take"
SCRIPT = """
import argparse, dataclasses, sys, types
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1234)
x = torch.randn(64, 4)
data = TensorDataset(x, (x[:, 0] > 0).long())
parser = argparse.ArgumentParser()
{top}

def main():
    model = {model}
    criterion = {criterion}
    optimizer = {optimizer}
    loader = {loader}
{before}
    for epoch in {epochs}:
        for index, (inputs, targets) in enumerate(loader):
            criterion(model(inputs), targets).backward()
{step}

if __name__ == "__main__":
    main()
"""
STEP = "optimizer.step(); optimizer.zero_grad()"
PARTS = {
    "model": "nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.25), nn.Linear(8, 2))",
    "criterion": "nn.CrossEntropyLoss()",
    "optimizer": "Adam(model.parameters(), 0.01)",
    "loader": "DataLoader(data, 16, shuffle=True)",
    "epochs": "range(2)",
}
FOCAL = """
class Focal(nn.Module):
    def __init__(self, gamma=2.0):
        super().__init__()
        self.gamma = gamma
    def forward(self, scores, targets):
        losses = F.cross_entropy(scores, targets, reduction="none")
        return ((1 - (-losses).exp()) ** self.gamma * losses).mean()
"""
LIGHTNING = """
import pytorch_lightning as L
class Net(L.LightningModule):
    def __init__(self, lr=0.01, weight_decay=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(4, 2)
    def training_step(self, batch, index):
        return F.cross_entropy(self.layer(batch[0]), batch[1])
    def configure_optimizers(self):
        return Adam(self.parameters(), self.hparams.lr)
L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(
    Net({}), DataLoader(data, 16, shuffle=True))
sys.exit()
"""


def script(top, typed="", before="", step=STEP, **parts):
    blocks = {"before": indent(dedent(before), " " * 4), "step": indent(dedent(step), " " * 12)}
    return SCRIPT.format(top=top, **blocks, **PARTS | parts), typed.split()


def options(*declared, then=""):
    return "".join(f"parser.add_argument({each})\n" for each in declared) + f"args = parser.parse_args()\n{then}\n"


def config(then="", **settings):
    return f"cfg = types.SimpleNamespace(**{settings})\n{then}\n"


DECAY = options("'--weight-decay', '-w', type=float, default=0.05", then="print(vars(args))")
RATE = "'--lr', type=float, default=0.01"
NOTED = {
    "never passed on": (script(DECAY), "train.py:14, ", "`args.weight_decay` is 0.05", "decay is 0"),
    "only printed": (script(config("print(f'{cfg.lr}')", lr=0.003)), "`cfg.lr` is 0.003", "starts from 0.01"),
    "dropped on the way": (
        script(
            config("def build(net, rate, decay):\n    return AdamW(net.parameters(), rate)", weight_decay=0.2),
            optimizer="build(model, 0.01, cfg.weight_decay)",
        ),
        "weight decay is 0.01",
    ),
    "a dataclass": (
        script("@dataclasses.dataclass\nclass Config:\n    dropout: float = 0.4\nsetup = Config()"),
        "`setup.dropout` is 0.4, but the model's dropout is 0.25",
    ),
    "a section": (script("CONFIG = {'train': {'batch_size': 32}}"), "`CONFIG.train.batch_size`", "batches of 16"),
    "a constant": (script("GRAD_CLIP = 1.0"), "clip no gradients: this run's code does not read it"),
    "only a switch": (
        script(config(max_grad_norm=0.5), step=f"if cfg.max_grad_norm: clip_grad_norm_(model.parameters(), 5)\n{STEP}"),
        "clipped to 5",
    ),
    "an argument": (
        script(
            "def fit(model, momentum):\n    optimizer = SGD(model.parameters(), 0.1)\n"
            "    model(x).square().mean().backward()\n    optimizer.step()\n"
            "fit(nn.Linear(4, 2), 0.9)\nsys.exit()"
        ),
        "`momentum` of `fit` is 0.9",
    ),
    "left at a default": (script(config(FOCAL, gamma=0.5), criterion="Focal()"), "Focal has kept its default of 2"),
    "smoothing": (script(config(label_smoothing=0.15)), "no loss has that"),
    "accumulation": (script(config(grad_accum_steps=4)), "for each update are 1"),
    "warm-up": (script(config(warmup_steps=4)), "no warm-up"),
    "seed": (script(options("'--seed', type=int"), "--seed 7"), "not seeded"),
    "freezing": (script(config(freeze_backbone=True)), "no weight is frozen"),
    "shuffling": (script(config(shuffle=True), loader="DataLoader(data, 16)"), "keeps the order"),
    "an epoch too few": (script(config(epochs=3), epochs="range(1, cfg.epochs)"), "is 3, but the run trained for 2"),
    "an epoch too many": (script(config(epochs=2), epochs="range(cfg.epochs + 1)"), "trained for 3 epochs"),
    "hparams": (script(LIGHTNING.format("weight_decay=0.1")), "`Net.hparams.weight_decay` is 0.1"),
    "hparams at a default": (script(config(LIGHTNING.format(""), lr=0.5)), "Net has kept its default of 0.01"),
    "unread": (script(options("'-a', '--augment', action='store_true'"), "-a"), "`-a` was given", "reads `augment`"),
    "overwritten": (
        script(options("'--width', type=int", then="args.width = 8\nprint(args.width)"), "--width=32"),
        "train.py:16, ",
        "overwrites",
    ),
    "a text for a flag": (script(options("'--flip'", then="if args.flip: x.neg_()"), "--flip False"), "stays a text"),
    "misspelt": (
        script("parser.add_argument('--hidden_size')\nargs, _ = parser.parse_known_args()", "--hidden-size 4"),
        "the option is `--hidden_size`",
    ),
}
SOUND = {
    "passed on": script(DECAY, "-w 0.1", optimizer="Adam(model.parameters(), 0.01, weight_decay=args.weight_decay)"),
    "a scaled rate": script(config(lr=0.02), optimizer="Adam(model.parameters(), cfg.lr * 16 / 256)"),
    "scaled in place": script(
        options(RATE, then="args.lr *= 2"), "--lr 0.1", optimizer="SGD(model.parameters(), args.lr)"
    ),
    "a schedule by hand": script(
        config(lr=0.02), step=f"for group in optimizer.param_groups: group['lr'] = cfg.lr\n{STEP}"
    ),
    "a schedule's peak": script(
        config(lr=0.02),
        before="schedule = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.001, cfg.lr, 4)",
        step=f"{STEP}; schedule.step()",
    ),
    "a global batch": script(config(batch_size=32), loader="DataLoader(data, cfg.batch_size // 2, shuffle=True)"),
    "a batch that is cut by hand": script(config(batch_size=8), before="parts = x.split(cfg.batch_size)"),
    "momentum with Adam": script(config(momentum=0.9)),
    "another optimizer's": script(
        config(weight_decay=0.1, name="adam"),
        optimizer="Adam(model.parameters()) if cfg.name == 'adam' else SGD([], weight_decay=cfg.weight_decay)",
    ),
    "switched off": script(
        config(clip=False, max_grad_norm=1.0),
        step=f"if cfg.clip: clip_grad_norm_(model.parameters(), cfg.max_grad_norm)\n{STEP}",
    ),
    "a stage that is left out": script(
        config("def tune(net):\n    return Adam(net.parameters(), cfg.lr)", lr=0.002, stages=1),
        before="if cfg.stages > 1: tune(model)",
    ),
    "decay by hand": script(
        config(weight_decay=0.01), step=f"{STEP}\nfor p in model.parameters(): p.data.mul_(1 - cfg.weight_decay)"
    ),
    "dropout by hand": script(config(dropout=0.4), before="F.dropout(x, cfg.dropout)"),
    "smoothing by a function": script(
        config(label_smoothing=0.1),
        criterion="lambda *pair: F.cross_entropy(*pair, label_smoothing=cfg.label_smoothing)",
    ),
    "accumulation": script(config(accum_steps=2, batch_size=32), step=f"if index % cfg.accum_steps == 1: {STEP}"),
    "a search": script(
        "CONFIG = {'lr': 0.5}", before="config = {**CONFIG, 'lr': 0.01}", optimizer="Adam(model.parameters(), 0.01)"
    ),
    "a copy for the record": script(
        "base = 0.5\nconfig = {'lr': base}\nprint(config)", optimizer="Adam(model.parameters(), base / 50)"
    ),
    "an argument that is only shown": script(
        "def step(model, optimizer, lr):\n    print(lr)\n    model(x).mean().backward()\n    optimizer.step()\n"
        "def fit(model, rate):\n    step(model, Adam(model.parameters(), rate / 50), rate)\n"
        "fit(nn.Linear(4, 2), 0.5)\nsys.exit()"
    ),
    "a class's default": script(
        "@dataclasses.dataclass\nclass Config:\n    lr: float = 0.5\ndef make(): return Config(0.01)",
        optimizer="Adam(model.parameters(), make().lr)",
    ),
    "presets": script("CONFIG = {'small': {'lr': 0.01}, 'large': {'lr': 0.5}}"),
    "figures": script("history = {'lr': 0.5, 'epochs': 7}"),
    "an early stop": script(
        config(epochs=3), before="", epochs="range(cfg.epochs)", step=f"{STEP}\nif epoch == 2: return"
    ),
    "a resumed run": script(config(epochs=3, start=1), epochs="range(cfg.start, cfg.epochs)"),
    "epochs from 1": script(config(epochs=3), epochs="range(1, cfg.epochs + 1)"),
    "a default that is passed over": script(config(FOCAL, gamma=0.5), criterion="Focal(cfg.gamma)"),
    "the same name for another thing": script(
        config(FOCAL, gamma=0.5), criterion="Focal()", before="steps = [cfg.gamma**n for n in range(3)]"
    ),
    "keywords": script(
        options("'--width', type=int", then="def build(width, **_):\n    return nn.Linear(4, width)"),
        "--width 3",
        model="build(**vars(args))",
    ),
    "keywords for a library": script(
        options("'--out_features', type=int"), "--out_features 3", model="nn.Linear(4, **vars(args))"
    ),
    "a computed name": script(
        options("'--width', type=int"), "--width 3", model="nn.Linear(4, getattr(args, 'wid' + 'th'))"
    ),
    "copied one by one": script(
        options("'--width', type=int", then="for key, value in vars(args).items(): setattr(data, key, value)"),
        "--width 3",
    ),
    "a label": script(options("'--run-name'", "'--local_rank'"), "--run-name first --local_rank 0"),
    "an option that was not typed": script(options("'--augment', action='store_true'")),
    "a flag that is parsed": script(
        options("'--flip', type=lambda text: text == 'True'", then="if args.flip: x.neg_()"), "--flip False"
    ),
    "a text that is compared": script(options("'--flip'", then="if args.flip == 'True': x.neg_()"), "--flip False"),
    "hparams": script(LIGHTNING.format("lr=0.1")),
}


def result_of(program, monkeypatch, check=ID):
    source, typed = program
    path = Path("train.py").absolute()
    path.write_text(source)
    monkeypatch.setattr(sys, "argv", [str(path), *typed])

    def run():
        with suppress(SystemExit):
            runpy.run_path(str(path), run_name="__main__")

    return next(result for result in watched(run).report.results if result.id == check)


@pytest.mark.parametrize("name", NOTED)
def test_a_setting_without_effect_gets_a_note(name, monkeypatch):
    program, *words = NOTED[name]
    result = result_of(program, monkeypatch)
    assert result.has_note
    assert result.message.count(", epoch ") == 1, result.message
    for word in words:
        assert word in result.message


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_gets_none(name, monkeypatch):
    result = result_of(SOUND[name], monkeypatch)
    assert not result.has_note, result.message
    assert not result.failed, result.message


def test_a_flag_that_bool_turns_on_fails(monkeypatch):
    top = options("'--flip', type=bool", then="if args.flip: x.neg_()")
    assert result_of(script(top, "--flip False"), monkeypatch).failed
    assert result_of(script(top, "--flip True"), monkeypatch).status == "pass"


def test_no_text_of_a_setting_is_reported(monkeypatch):
    result = result_of(script(options("'--token'", "'--resume'"), "--token hunter2 --resume=hunter3"), monkeypatch)
    assert "`--token` was given" in result.message
    assert "`args.resume` is on" in result.message
    assert "hunter" not in result.message


def test_an_option_may_be_read_by_a_module_that_was_not_imported(monkeypatch):
    program = script(options("'--beams'", then="def later():\n    import decoding"), "--beams 4")
    Path("decoding.py").write_text("def decode(args):\n    return args.beams\n")
    assert not result_of(program, monkeypatch).has_note


def test_reading_a_functions_variables_keeps_none_alive():
    def program(lr):
        held = torch.ones(1)
        reference = weakref.ref(held)
        model = classifier()
        train(model, adam(model, lr), epochs=1)
        del held
        gc.collect()
        return reference() is None or sys.gettrace() is not None  # A tracer keeps such a copy itself.

    with conformance.watch(quiet=True) as watch:
        assert program(0.01)
    assert ID in with_status(watch.report, "pass")
