"""Follows the outermost module calls, and the mode that they run in."""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_compiling

from conformance.rules.modes import Mode
from conformance.trace import Kind
from conformance.watching.fingerprints import first_tensor
from conformance.watching.loaders import Loaders
from conformance.watching.optimizers import Optimizers
from conformance.watching.session import Observer, Session, users_call
from conformance.watching.torch_private import COMPILED_MODULE, never_compile
from spec.profiling.patches import looking_like

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_RESCAN_EVERY = 512
"""Calls. It finds a mode that was set by assignment."""


class Modules:
    def __init__(self, session: Session, loaders: Loaders, optimizers: Optimizers) -> None:
        self._session, self._loaders, self._optimizers = session, loaders, optimizers
        self._switches = self._calls = 0
        self._modes: dict[int, tuple[object, Mode, frozenset[int], bool]] = {}
        """By a model's id: what the scan is valid for, its result, the model's modules, and whether it is trained."""
        self._eval_called_at: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._asked_at_update = -1
        self._is_switching = False
        self._latest_input: tuple[int, int, int, int] | None = None

    def attach(self) -> None:
        session, original = self._session, nn.Module.__call__
        observer = Observer(session, self._before_forward, self._after_forward)

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Every layer comes through here, so this is `Session.observe` with a quicker way out.
            if is_compiling() or session.is_busy or (token := observer.before((module, args), kwargs)) is None:
                return original(module, *args, **kwargs)
            try:
                return original(module, *args, **kwargs)
            finally:
                observer.after(token, None, None)

        never_compile(__call__, nor_what_it_calls=False)
        session.patches.set(nn.Module, "__call__", looking_like(original, __call__))
        session.patch(nn.Module, "train", self._before_switch, self._after_switch)

    def _before_switch(self, args: Any, kwargs: Any) -> Any:
        if self._is_switching:
            return None
        training = kwargs.get("mode", args[1] if len(args) > 1 else True)
        self._switches += 1
        if training:
            self._asked_at_update = self._session.updates
        elif args[0].training:
            self._eval_called_at[args[0]] = users_call()
        self._is_switching = True
        return True

    def _after_switch(self, *_: object) -> None:
        self._is_switching = False

    def _before_forward(self, call: Any, kwargs: Any) -> Any:
        session, entry, (module, args) = self._session, self._session.entry, call
        while (inner := module.module if isinstance(module, _WRAPPERS) else _compiled_from(module)) is not None:
            module = inner
        if entry is not None and module is entry.model and not entry.in_step:
            return None  # Lightning reaches a step through the wrapper's call.
        grad, name, (mode, is_trained) = torch.is_grad_enabled(), type(module).__name__, self._mode(module)
        if entry is None and session.loader is not None and not grad:
            self._loaders.end_abandoned()
        loader, tensor, shape = session.loader, first_tensor(args or kwargs), self._loaders.shape
        self._loaders.shape = None
        this_input = (id(module), id(tensor), session.batches, session.updates)
        is_repeat, self._latest_input = (
            this_input == self._latest_input,
            this_input if mode.matters else self._latest_input,
        )
        stage = entry.stage if entry is not None and entry.in_step else None
        is_suspect = mode.in_eval if grad and stage in (None, "train") else False
        is_suspect = is_suspect or (
            mode.has_layer_in_training and stage != "train" and not (loader and loader.is_trained)
        )
        in_trainers_pass = stage is None and loader is not None and loader.stage is not None
        session.emit(
            Kind.FORWARD,
            name,
            grad=grad,
            mode=mode,
            stage="train" if in_trainers_pass else stage,  # A hook's own use of a model is the user's affair.
            loader=loader,
            when=session.when(session.here() if is_suspect else ""),
            takes_one_batch=shape is None or tensor is None or _is_one_batch(tensor, shape),
            is_repeat=is_repeat,
            was_asked=self._asked_at_update == session.updates,
            is_sole_model=entry is None and is_trained and len(self._optimizers.known) == 1,
        )
        row = ""
        if entry is None or entry.times_forward:
            if grad or loader is None or not loader.is_trained:
                session.set_evaluating(not grad)
            row = session.start(f"[Module]{name}.forward")
        session.is_busy = True
        return (row,)

    def _after_forward(self, token: Any, *_: object) -> None:
        self._session.is_busy = False
        if token[0]:
            self._session.stop(token[0])

    def _mode(self, module: nn.Module) -> tuple[Mode, bool]:
        self._calls += 1
        entry = self._session.entry
        if entry is not None and entry.model is not None:
            scan = self._scan(entry.model)
            if id(module) in scan[2]:
                return scan[1], scan[3]
        scan = self._scan(module)
        return scan[1], scan[3]

    def _scan(self, model: nn.Module) -> tuple[object, Mode, frozenset[int], bool]:
        valid_for = (
            self._switches,
            self._optimizers.changes,
            self._calls // _RESCAN_EVERY,
            model.training,
            type(model),
        )
        known = self._modes.get(id(model))
        if known is None or known[0] != valid_for:
            if len(self._modes) > 256:
                self._modes.clear()
            self._optimizers.strays.models.add(model)
            learning = {id(each) for each in model.parameters() if each.requires_grad}
            is_trained = any(not learning.isdisjoint(each.ids) for each in self._optimizers.known.values())
            members = frozenset(map(id, model.modules()))
            known = self._modes[id(model)] = valid_for, self._read_mode(model), members, is_trained
        return known

    def _read_mode(self, model: nn.Module) -> Mode:
        layers = {path: each for path, each in model.named_modules() if _depends_on_mode(each)}
        in_eval: dict[int, str] = {}
        in_training = called_at = ""
        is_mixed = len({each.training for each in model.modules()}) > 1
        for path, part in model.named_modules() if is_mixed else [("", model)]:
            inside = [each for name, each in layers.items() if not path or f"{name}.".startswith(f"{path}.")]
            # A single layer in another mode than its model is a choice: frozen statistics, or dropout at prediction.
            if path and (not inside or next(part.children(), None) is None):
                continue
            label = ".".join(filter(None, (type(model).__name__, path)))
            if part.training and any(each.training for each in inside):
                in_training = in_training or label
            elif not part.training and not any(each.training for each in inside):
                learning = {id(each) for each in part.parameters() if each.requires_grad}
                for optimizer in self._optimizers.known.values():
                    if not learning.isdisjoint(optimizer.ids):
                        in_eval.setdefault(optimizer.number, label)
                        called_at = called_at or self._eval_called_at.get(part, "")
        has_layer = any(each.training for each in layers.values()) and not _is_measuring_statistics()
        return Mode(id(model), in_eval, in_training, has_layer, bool(layers), called_at)


def _compiled_from(module: nn.Module) -> nn.Module | None:
    return getattr(module, COMPILED_MODULE, None) if type(module).__name__ == "OptimizedModule" else None


def _is_one_batch(tensor: torch.Tensor, batch: torch.Size) -> bool:
    """Not if batches have been joined or cut up, which makes their number no guide."""
    return (
        not tensor.is_nested
        and tensor.shape[:1] == batch[:1]
        and (batch[:1] != (1,) or tensor.numel() <= batch.numel())
    )


def _depends_on_mode(module: nn.Module) -> bool:
    settings = vars(module)
    if type(module).__module__.startswith("torch.nn"):
        rate = settings.get("p", 0) if "Dropout" in type(module).__name__ else settings.get("dropout", 0)
        return bool(rate or settings.get("track_running_stats") or isinstance(module, nn.RReLU))
    return (
        bool(settings.get("track_running_stats")) or _reads_mode(type(module).forward) or isinstance(module, nn.Dropout)
    )


def _reads_mode(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and "training" in code.co_names and any("drop" in name.lower() for name in code.co_names)


def _is_measuring_statistics() -> bool:
    """Torch's `update_bn` runs a model in training mode, and rightly."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "update_bn":
        frame = frame.f_back
    return frame is not None
