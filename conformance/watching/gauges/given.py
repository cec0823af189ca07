"""Compares what the run was told with what it did.

Settings are read when an optimizer is about to take its first step. The source is searched at the end, and only for a
setting that was nowhere in effect or that the command line has.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from conformance.watching.events import START
from conformance.watching.gauges.flow import Flow
from conformance.watching.gauges.options import Options, Typed, typed_options
from conformance.watching.gauges.program import Program, name_of
from conformance.watching.gauges.rates import plain_number
from conformance.watching.gauges.told import Told
from conformance.watching.measures.given import (
    SWITCHES,
    Holder,
    InEffect,
    Meaning,
    Setting,
    SettingUnseen,
    Uses,
    is_among,
    is_for_a_part,
    meaning_of,
    plain,
)
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import frames_of_the_script
from conformance.watching.runtime.static import attributes_of, class_name, is_a, module_of, parts_of
from conformance.watching.runtime.tensors import learns
from conformance.watching.sensors.loaders import OpenPass
from conformance.watching.sensors.models import Named
from conformance.watching.sensors.updaters import Tracked, groups_of, innermost

_LOOKS = 2
_MOST_MODELS = 8
_MOST_OPTIMIZERS = 64
_MOST_VALUES = 256
_MOST_FOLLOWED = 32
_KEYS = {
    **dict.fromkeys(("lr", "initial_lr", "max_lr"), Meaning.RATE),
    "weight_decay": Meaning.DECAY,
    "momentum": Meaning.MOMENTUM,
    "betas": Meaning.BETA,
}
_BY_OTHER_MEANS = {
    Meaning.PRECISION: r"autocast|precision\s*=|\.half\(|float16|[fb][pf]16\s*=\s*True",
    Meaning.WARM_UP: r"(?i)warm_?up\w*\(|warm_?up\w*=\d|OneCycle|LambdaLR|LinearLR|\[.lr.\] *=[^=]",
    Meaning.LOADING: r"from_pretrained|\bload\w*\(|(ckpt_path|from_checkpoint|weights|pretrained)=",
    Meaning.CLIPPING: r"grad(\.data)?\.(clamp|clip)",
    Meaning.SHUFFLE: r"randperm|permutation|shuffle\(",
    Meaning.FREEZING: r"\.detach\(\)|\.freeze\(",
}
"""With such code, the program may do what the setting says without asking it."""
_STOPPING = r"(?i)\bbreak\b|stop|patience"
_TUNING = r"lr_find|scale_batch_size|find_executable_batch_size|auto_find_batch_size"


class GivenGauge:
    def __init__(self, context: Context) -> None:
        self.program = Program()
        self._context = context
        self._told = Told()
        self._typed: list[Typed] = []
        self._when = START
        self._looks_left = _LOOKS
        self._models_left = _MOST_MODELS
        self._optimizers_left = _MOST_OPTIMIZERS
        self._optimizers: set[str] = set()
        self._stepping = 0
        self._groups = 0
        self._values: defaultdict[Meaning, set[float]] = defaultdict(set)
        self._other_loaders: set[tuple[int | None, int]] = set()
        """The batch sizes and the workers of those that do not train."""
        self._epochs = 0
        self._source: int | None = None
        self._are_epochs_alike = True
        """Whether all are whole passes over one dataset."""

    def attach(self) -> None:
        # One for a later stage may never step, and a checkpoint replaces the groups' settings.
        self._context.patcher.wrap(Optimizer, "__init__", lambda args, _: args, self._after_making)

    def note_model(self, model: nn.Module, parameters: list[Named]) -> None:
        if self._models_left:
            self._models_left -= 1
            self._told.read_model(model)
            if parameters:
                self._note(Meaning.FREEZING, not all(learns(named.parameter) for named in parameters))

    def before_first_step(self, tracked: Tracked) -> None:
        self._stepping += 1
        self._read_optimizer(innermost(tracked.holder()))
        if not self._looks_left:
            return
        self._looks_left -= 1
        position = self._context.position
        frames = list(frames_of_the_script())
        self._told.read(frames, position.call)
        self.program.add([*(frame.f_code.co_filename for frame in frames), *sorted(self._told.files)])
        if any(setting.holder is Holder.CONFIGURATION for setting in self._told.settings):
            self._typed = typed_options()
        self._note(Meaning.SEED, torch.default_generator.initial_seed())
        if self._when is START:
            self._when = position.when(tracked.updater.made_at)

    def note_pass(self, opened: OpenPass) -> None:
        loader = opened.loader
        if not opened.is_trained:
            if len(self._other_loaders) < _MOST_VALUES:
                self._other_loaders.add((loader.batch_size, loader.workers))
            return
        self._are_epochs_alike &= opened.pulled == loader.length and self._source in (None, loader.source)
        self._source = loader.source
        self._epochs += 1
        if loader.batch_size is not None:
            self._note(Meaning.WORKERS, loader.workers)
            self._note(Meaning.SHUFFLE, not loader.is_in_order)
            if loader.batch_size > 1:  # Otherwise the dataset may well make the batches.
                self._note(Meaning.BATCH, loader.batch_size)

    def finish(self, clipping_limits: Iterable[float]) -> None:
        settings = list(self._told.settings)
        if not settings:
            return
        self._sum_up(settings, clipping_limits)
        values = {meaning: frozenset(found) for meaning, found in self._values.items()}
        known = [setting for setting in settings if self._is_comparable(setting)]
        unseen = [setting for setting in known if not self._is_in_effect(setting)]
        if unseen or self._typed:
            self.program.add_loaded_modules()
        options = Options(self.program, self._typed, settings, self._when)
        self._context.emit(InEffect(values, frozenset(self._optimizers), len(known) + len(options.settings)))
        working = [setting for setting in known if setting not in unseen and not setting.is_a_default]
        for setting in unseen[:_MOST_FOLLOWED]:
            if (uses := self._uses_of(setting)) is not None:
                event = SettingUnseen(
                    setting,
                    uses,
                    is_typed=setting in options.settings,
                    has_rival=any(_are_rivals(setting, other) for other in working),
                    left_at_default=self._told.defaults.get(setting.name),
                    when=self._when.at(self._place_of(setting)),
                )
                self._context.emit(event)
        for lost in options.lost() if self.program.is_whole else ():
            self._context.emit(lost)

    def _note(self, meaning: Meaning, value: Any) -> None:
        number = float(value) if type(value) is bool else plain_number(value)
        if number is not None and len(self._values[meaning]) < _MOST_VALUES:
            self._values[meaning].add(number)

    def _after_making(self, args: Arguments, _: object, error: BaseException | None) -> None:
        if error is None:
            self._read_optimizer(args[0])

    def _read_optimizer(self, optimizer: object) -> None:
        if not self._optimizers_left:
            return
        self._optimizers_left -= 1
        if module_of(type(optimizer)).startswith("torch.optim."):
            self._optimizers.add(class_name(optimizer))
        groups = groups_of(optimizer)[:_MOST_VALUES]
        self._groups = max(self._groups, len(groups))
        for table in (attributes_of(optimizer).get("defaults", {}), *groups):
            for key, meaning in _KEYS.items() if is_a(table, dict) else ():
                value = dict.get(table, key)
                for part in parts_of(value) or [value]:
                    self._note(meaning, part)

    def _sum_up(self, settings: list[Setting], clipping_limits: Iterable[float]) -> None:
        position = self._context.position
        for limit in list(clipping_limits) or [0]:
            self._note(Meaning.CLIPPING, limit)
        if position.updates > self._stepping:
            self._note(Meaning.ACCUMULATION, -(-position.backward_passes // position.updates))
        for meaning in (Meaning.WARM_UP, Meaning.PRECISION, Meaning.LOADING):
            self._note(meaning, 0)  # Only the source can show these.
        for meaning, name in ((Meaning.DROPOUT, "p"), (Meaning.SMOOTHING, "label_smoothing")):
            for number in [number for held, number in self._told.held if held == name] or [0]:
                self._note(meaning, number)
        lengths = {setting.value for setting in settings if meaning_of(setting.name) is Meaning.EPOCH_LENGTH}
        if len(lengths) == 1 and (length := lengths.pop()):
            if not position.updates % (length * self._stepping):
                self._note(Meaning.EPOCHS, position.updates // (length * self._stepping))
        elif self._epochs and self._are_epochs_alike:
            self._note(Meaning.EPOCHS, self._epochs)

    def _is_comparable(self, setting: Setting) -> bool:
        meaning = meaning_of(setting.name)
        if setting.value is None:
            return False
        if meaning is None:
            is_given = setting.holder in (Holder.CONFIGURATION, Holder.CONSTANT) and not setting.is_text
            return is_given and setting.name in self._told.defaults
        if meaning not in self._values or (meaning in SWITCHES) != (type(setting.value) is bool):
            return False
        if meaning is Meaning.RATE and is_for_a_part(setting.name):
            return max(self._groups, self._stepping) > 1
        # A program says "none" with 0 or -1, and may say "automatic" likewise.
        return setting.value > 0 or (setting.value == 0 and meaning in (Meaning.DECAY, Meaning.DROPOUT))

    def _is_in_effect(self, setting: Setting) -> bool:
        meaning = meaning_of(setting.name)
        value = setting.value or 0
        if meaning is None:
            return (setting.name, value) in self._told.held
        values = set(self._values[meaning])
        if meaning in (Meaning.DROPOUT, Meaning.SMOOTHING) and value and setting.holder is not Holder.OBJECT:
            values |= {number for _, number in self._told.held}
        elif meaning is Meaning.BATCH:
            values |= {size for size, _ in self._other_loaders if size}
            shares = {
                self._context.position.world_size,
                torch.cuda.device_count() if torch.cuda.is_initialized() else 1,
            }
            factors = {
                share * passes
                for share in shares | {1}
                for passes in self._values.get(Meaning.ACCUMULATION, set()) | {1}
            }
            values = {size * factor for size in values for factor in factors}
        elif meaning is Meaning.WORKERS:
            values |= {workers for _, workers in self._other_loaders}
        return is_among(value, values)

    def _uses_of(self, setting: Setting) -> Uses | None:
        """Return what the source does with a setting, or `None` if it shows that the setting may be in effect."""
        program = self.program
        meaning = meaning_of(setting.name)
        if not program.is_whole or (setting.holder is Holder.CONSTANT and not self._is_constant(setting.name)):
            return None
        is_in_a_class = setting.holder is Holder.CONFIGURATION and program.has(rf"class {setting.path[0]}\b")
        if is_in_a_class and program.calls_of(setting.path[0]):
            return None  # It is only the default of the class's objects.
        if meaning in _BY_OTHER_MEANS and program.has(_BY_OTHER_MEANS[meaning]):
            return None
        if meaning in (Meaning.RATE, Meaning.BATCH) and program.has(_TUNING):
            return None
        if meaning in (Meaning.DROPOUT, Meaning.SMOOTHING):
            spelt = rf"(dropout\w*\(.*, *(p *= *)?|\(.*(smoothing|dropout\w*) *= *){setting.value}\b"
            if program.has(rf"(?m)^(?!\s*def |.*dict\(|.*Namespace\().*{spelt}") and setting.value:
                return None
        if setting.holder is Holder.TRAINER:
            is_plain = self._optimizers and not program.has(rf"\.{setting.name}\b")
            return Uses(is_read=True) if is_plain else None
        if meaning is Meaning.EPOCHS and program.has(_STOPPING) and self._epochs < (setting.value or 0) - 1:
            return None
        holding = {name for name, number in self._told.held if number == setting.value}
        return Flow(program, setting, self._told.classes, holding).uses

    def _is_constant(self, name: str) -> bool:
        """Return whether a global variable is set once, and not worked out from others."""
        stores = [node for node in self.program.named(name) if isinstance(getattr(node, "ctx", None), ast.Store)]
        stores = [node for node in stores if isinstance(node, ast.Name) and self.program.scope_of(node) is None]
        lines = [line for node in stores for line in self.program.around(node) if isinstance(line, ast.stmt)]
        if len(lines) != 1 or not isinstance(lines[0], ast.Assign | ast.AnnAssign):
            return False
        return name.isupper() or isinstance(lines[0].value, ast.Constant | ast.Tuple)

    def _place_of(self, setting: Setting) -> str:
        """Return the line that gives a setting, if the source has one."""
        program = self.program
        flags = (f"--{setting.name}", f"--{setting.name.replace('_', '-')}")
        found = [node for flag in flags for node in program.named(flag) if setting.holder is Holder.CONFIGURATION]
        for node in program.named(setting.name):
            if setting.holder is Holder.ARGUMENT:
                is_given = name_of(program.function_around(node)) == setting.path[0]
            elif setting.holder is Holder.OBJECT:
                is_given = setting.path[0] in map(name_of, program.around(node))
            else:
                is_entry = isinstance(node, ast.keyword) or isinstance(program.parent(node), ast.Dict)
                is_given = is_entry or isinstance(getattr(node, "ctx", None), ast.Store)
            if is_given:
                found.append(node)
        return program.place_of(found[0]) if found else self._when.place


def _are_rivals(one: Setting, other: Setting) -> bool:
    meaning = meaning_of(one.name)
    if meaning is None or meaning is Meaning.BETA or is_for_a_part(one.name):
        return plain(one.name) == plain(other.name)
    return meaning is meaning_of(other.name)
