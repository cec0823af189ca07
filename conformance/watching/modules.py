"""Follows the outermost module calls, and the mode that they run in."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from conformance.rules import bounded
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


class _Forward(NamedTuple):
    """A call that the rules have heard of."""

    name: str
    row: str
    data: dict[str, Any]


class _Scan(NamedTuple):
    """What a look at all of a model's modules has found."""

    valid_for: object
    mode: Mode
    members: frozenset[int]
    is_trained: bool
    parts_in_eval_mode: dict[str, list[Callable[[], Any]]]
    """Their parameters, by the names that `mode` gives them."""


class Modules:
    def __init__(self, session: Session, loaders: Loaders, optimizers: Optimizers) -> None:
        self._session, self._loaders, self._optimizers = session, loaders, optimizers
        self._switches = self._calls = 0
        self._scans: dict[int, _Scan] = {}
        """By a model's id."""
        self._eval_called_at: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._asked_at_update = -1
        self._is_switching = False
        self._latest_input: tuple[tuple[int, int, int], Callable[[], Any]] = (0, 0, 0), type(None)
        self._harmless: dict[tuple[object, ...], _Forward] = {}
        """By their circumstances, the calls whose repetition would tell the rules nothing. A switch empties it."""
        self._repeated: tuple[_Forward, int] | None = None
        """The latest call with gradients in training mode, and the number of updates before it."""

    def attach(self) -> None:
        session, original = self._session, nn.Module.__call__
        observer = Observer(session, self._before_forward, self._after_forward)

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Every layer comes through here, so this is `Session.observe` with a quicker way out.
            if is_dynamo_compiling() or session.is_busy:
                return original(module, *args, **kwargs)
            if is_compiling() or (token := observer.before((module, args), kwargs)) is None:
                return original(module, *args, **kwargs)
            try:
                return original(module, *args, **kwargs)
            finally:
                observer.after(token, None, None)

        never_compile(__call__, nor_what_it_calls=False)
        session.patches.set(nn.Module, "__call__", looking_like(original, __call__))
        session.patch(nn.Module, "train", self._before_switch, self._after_switch)

    def _before_switch(self, args: Any, kwargs: Any) -> Any:
        session, module = self._session, args[0]
        training = kwargs.get("mode", args[1] if len(args) > 1 else True)
        if self._is_switching:
            return None
        if training:
            self._asked_at_update = session.updates
        self._is_switching = True
        # Many loops call `train()` at every step, to no effect.
        if any(each.training != training for each in module.modules()):
            self._switches += 1
            self._harmless.clear()
            if not training and module.training:
                self._eval_called_at[module] = users_call()
        return True

    def _after_switch(self, *_: object) -> None:
        self._is_switching = False

    def _before_forward(self, call: Any, kwargs: Any) -> Any:
        session, entry, (module, args) = self._session, self._session.entry, call
        grad, loaders = torch.is_grad_enabled(), self._loaders
        if entry is None and session.loader is not None and not grad:
            loaders.end_abandoned()
        loader, stage = session.loader, entry.stage if entry is not None and entry.in_step else None
        self._calls += 1
        if not self._calls % _RESCAN_EVERY:
            self._harmless.clear()
        is_trained = loader is not None and loader.is_trained
        key = id(module), type(module), module.training, grad, stage, loader, is_trained, self._optimizers.changes
        if (forward := self._harmless.get(key)) is None:
            if (forward := self._examine(key, module, args or kwargs, stage)) is None:
                return None
        elif grad:
            self._repeated = forward, session.updates
        if loaders.has_own_pass:
            tensor, shape, loaders.shape = first_tensor(args or kwargs), loaders.shape, None
            is_one = shape is None or tensor is None or _is_one_batch(tensor, shape)
            session.emit(Kind.STEP, forward.name, stage=None, trains=grad, batches_taken=1, takes_one_batch=is_one)
        row = ""
        if entry is None or entry.times_forward:
            if grad or not is_trained:
                session.set_evaluating(not grad)
            row = session.start(forward.row)
        session.is_busy = True
        return (row,)

    def _examine(self, key: tuple[object, ...], module: nn.Module, inputs: Any, stage: str | None) -> _Forward | None:
        session, entry, loader = self._session, self._session.entry, self._session.loader
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self._optimizers.replicas.is_wrapped |= module.process_group.size() == torch.distributed.get_world_size()
        while (inner := module.module if isinstance(module, _WRAPPERS) else _compiled_from(module)) is not None:
            module = inner
        if entry is not None and module is entry.model and not entry.in_step:
            return None  # Lightning reaches a step through the wrapper's call.
        grad, name, scan = torch.is_grad_enabled(), type(module).__name__, self._scan_around(module)
        mode = scan.mode
        has_stages = entry is not None and entry.stage is not None
        optimizers = sum(each.updates > 0 for each in self._optimizers.known.values())
        is_sole_model = not has_stages and scan.is_trained and optimizers == 1
        if stage is None and loader is not None and (loader.stage is not None or loader.is_trained):
            stage = "train"  # A hook's own use of a model is the user's affair.
        may_evaluate = stage != "train" and (stage or loader or (is_sole_model and not grad))
        trains_in_eval_mode = bool(mode.in_eval) and grad and stage in (None, "train")
        is_suspect = trains_in_eval_mode or bool(may_evaluate and mode.has_layer_in_training)
        if trains_in_eval_mode or (is_suspect and not grad):
            session.examine()
        if trains_in_eval_mode:
            self._optimizers.parts_in_eval_mode |= scan.parts_in_eval_mode
        if trains_in_eval_mode and self._repeated and self._repeated[1] == session.updates:
            session.emit(Kind.FORWARD, self._repeated[0].name, **self._repeated[0].data)
        data = {
            "grad": grad,
            "mode": mode,
            "stage": stage,
            "loader": loader,
            "when": session.when(session.here() if is_suspect else ""),
            "is_repeat": mode.matters and self._is_repeat(module, first_tensor(inputs)),
            "was_asked": self._asked_at_update == session.updates,
            "is_sole_model": is_sole_model,
        }
        session.emit(Kind.FORWARD, name, **data)
        forward = _Forward(name, f"[Module]{name}.forward", data)
        if not is_suspect:
            self._harmless[key] = forward
        if grad and not trains_in_eval_mode:
            self._repeated = forward, session.updates
        return forward

    def _is_repeat(self, module: nn.Module, tensor: torch.Tensor | None) -> bool:
        circumstances = id(module), self._session.batches, self._session.updates
        before, self._latest_input = self._latest_input, (circumstances, type(None) if tensor is None else ref(tensor))
        return before[0] == circumstances and before[1]() is tensor

    def _after_forward(self, token: Any, *_: object) -> None:
        self._session.is_busy = False
        if token[0]:
            self._session.stop(token[0])

    def _scan_around(self, module: nn.Module) -> _Scan:
        entry = self._session.entry
        if entry is not None and entry.model is not None and id(module) in (scan := self._scan(entry.model)).members:
            return scan
        return self._scan(module)

    def _scan(self, model: nn.Module) -> _Scan:
        valid_for = (
            self._switches,
            self._optimizers.changes,
            self._calls // _RESCAN_EVERY,
            model.training,
            type(model),
        )
        scan = self._scans.get(id(model))
        if scan is None or scan.valid_for != valid_for:
            self._optimizers.strays.add_model(model)
            scan = self._scans[id(model)] = self._read(model, valid_for)
            bounded(self._scans, 256)
        return scan

    def _read(self, model: nn.Module, valid_for: object) -> _Scan:
        modules, optimizers = dict(model.named_modules()), list(self._optimizers.known.values())
        modes_inside: defaultdict[str, set[bool]] = defaultdict(set)
        """For each part, the modes of those of its layers that depend on the mode."""
        for path, layer in modules.items():
            for end in range(len(words := path.split(".")) + 1) if _depends_on_mode(layer) else ():
                modes_inside[".".join(words[:end])].add(layer.training)
        in_eval: dict[int, str] = {}
        parts: dict[str, list[Callable[[], Any]]] = {}
        in_training = called_at = ""
        covered: tuple[str, ...] = ()
        for path, part in modules.items():
            label, modes = ".".join(filter(None, (type(model).__name__, path))), modes_inside[path]
            # A single layer in another mode than its model is a choice: frozen statistics, or dropout at prediction.
            if label.startswith(covered) or (path and (not modes or next(part.children(), None) is None)):
                continue
            if part.training and True in modes:
                in_training = in_training or label
            elif not part.training and True not in modes:
                covered += (f"{label}.",)
                learning = [each for each in part.parameters() if each.requires_grad]
                for optimizer in () if label in self._optimizers.unfed_parts else optimizers:
                    if not optimizer.ids.isdisjoint(map(id, learning)):
                        in_eval.setdefault(optimizer.number, label)
                        parts[label], called_at = (
                            list(map(ref, learning)),
                            called_at or self._eval_called_at.get(part, ""),
                        )
        has_layer = True in modes_inside[""] and not _is_measuring_statistics()
        mode = Mode(id(model), in_eval, in_training, has_layer, bool(modes_inside[""]), called_at)
        learning_ids = {id(each) for each in model.parameters() if each.requires_grad}
        is_trained = any(not learning_ids.isdisjoint(each.ids) for each in optimizers)
        return _Scan(valid_for, mode, frozenset(map(id, modules.values())), is_trained, parts)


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
    if isinstance(module, torch.jit.ScriptModule):  # It keeps only its class's name, and its constants.
        is_dropout = "Dropout" in getattr(module, "original_name", "") and bool(getattr(module, "p", None))
        return bool(is_dropout or getattr(module, "track_running_stats", False))
    settings = vars(module)
    if type(module).__module__.startswith("torch.nn"):
        rate = settings.get("p", 0) if "Dropout" in type(module).__name__ else settings.get("dropout", 0)
        return bool(rate or settings.get("track_running_stats") or isinstance(module, nn.RReLU))
    return (
        bool(settings.get("track_running_stats"))
        or _reads_mode(getattr(type(module), "forward", None))
        or isinstance(module, nn.Dropout)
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
