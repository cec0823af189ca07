"""The only door through which a hook is called.

All the thinking happens in `Dispatcher.bind`. What is left for each step is one callable for each hook: a shared
no-op, the single implementation, or a loop over a tuple.
"""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._dispatch.signatures import fit_signature, in_declared_order
from reference_trainer.callbacks import Callback
from reference_trainer.datamodule import DataModule
from reference_trainer.module import Module
from reference_trainer.strategies import Precision, Strategy
from reference_trainer.trainer.shortcuts import Chain, take_shortcuts
from spec import Calling, Default, Hook, Owner, Site
from spec.interfaces import HookCalls

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer

HookCall = Callable[..., Any]

_BASE_CLASSES = {
    Owner.MODULE: Module,
    Owner.DATAMODULE: DataModule,
    Owner.CALLBACK: Callback,
    Owner.STRATEGY: Strategy,
    Owner.PRECISION: Precision,
}
_OWN_HOOKS = HookCalls.__annotations__


def _do_nothing(*args: Any) -> None:
    return None


def _pass_through(value: Any, *args: Any) -> Any:
    return value


_IDLE_DEFAULTS: dict[Default, HookCall] = {Default.NOTHING: _do_nothing, Default.PASS_THROUGH: _pass_through}


class Host(NamedTuple):
    """An object that implements hooks."""

    owner: Owner
    instance: Any
    name: str

    def row(self, hook: Hook) -> str:
        return f"[{self.owner.label}]{self.name}.{hook.name}"

    def overrides(self, hook: Hook) -> bool:
        """Whether the object, by its class or by assignment, has anything but the default for this hook."""
        method = getattr(self.instance, hook.name, None)
        default = getattr(_BASE_CLASSES[self.owner], hook.name, None)
        return method is not None and getattr(method, "__func__", method) is not default


class Dispatcher(HookCalls):
    """The hooks of one `fit`, `validate`, `test` or `predict` call, as attributes named after their records."""

    def __init__(self, trainer: Trainer, module: Module, datamodule: DataModule | None, stages: Collection[str]):
        self.running: Hook | None = None
        """The innermost hook that is running. Its record rules `self.log`."""
        self.only_move: HookCall | None = None
        """Takes a batch and a device, and stands for the whole transfer where nobody overrides any of it."""
        self._trainer = trainer
        self._module = module
        self._datamodule = datamodule
        self._stages = stages
        self._records = {hook.key: hook for hook in trainer.registry.hooks}
        self._names = {hook.name for hook in trainer.registry.hooks}
        self._hosts: list[Host] = []
        self._separate: dict[str, list[tuple[Host, HookCall]]] = {}
        self._left_out: list[tuple[Host, Hook, str]] = []
        self._default_rows: dict[str, list[str]] = {}
        """The profiler rows of each hook that nobody overrides."""
        self._custom: dict[str, tuple[Hook, HookCall]] = {}

    def bind(self) -> None:
        """Resolve every hook of the registry against the objects as they are now."""
        self.release()
        self._hosts = list(self._find_hosts())
        self._left_out, self._default_rows = [], {}
        for hook in self._trainer.registry.hooks:
            # A `test_step` with a signature of its own is no reason to refuse `fit`.
            if hook.stage is None or hook.stage in self._stages:
                self._bind_hook(hook)
        take_shortcuts(self, self._trainer, self._module)
        self._bound_to = self._implementers()

    def is_stale(self) -> bool:
        """Whether a callback has come or gone, or a hook has been assigned, since `bind`."""
        return self._implementers() != self._bound_to

    def _implementers(self) -> list[tuple[int, dict[str, Any]]]:
        owners = (self._module, *self._trainer.callbacks)
        return [(id(each), {name: vars(each)[name] for name in vars(each).keys() & self._names}) for each in owners]

    def release(self) -> None:
        """Take back the calls that `bind` put on the module."""
        self._module._unroute_calls()

    def each(self, key: str, owner: Owner) -> list[tuple[Any, HookCall]]:
        """Each object of one kind, with its own call of a hook whose owners are called separately."""
        return [(host.instance, call) for host, call in self._separate[key] if host.owner is owner]

    def call_all(self, key: str, *args: Any) -> list[Exception]:
        """Call every owner of a hook, even after one of them fails, and return the failures."""
        failures = []
        for _, call in self._separate.get(key, ()):
            try:
                call(*args)
            except Exception as failure:
                failures.append(failure)
        return failures

    def call_custom(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in self._custom:
            raise MisconfigurationException(self._why_not_callable(name))
        hook, call = self._custom[name]
        return call(*in_declared_order(hook, args, kwargs))

    def _why_not_callable(self, name: str) -> str:
        declared = self._records
        if name not in declared:
            close = difflib.get_close_matches(name, self._custom, n=1)
            hint = (
                f"Did you mean {close[0]!r}?" if close else "Add it, and pass the registry as `Trainer(registry=...)`."
            )
            return f"The trainer's registry has no hook {name!r}. {hint}"
        if declared[name].attribute in _OWN_HOOKS:
            return f"`{name}` is called by the trainer itself. `call_hook` is for hooks added to the registry."
        return f"`{name}` belongs to the {declared[name].stage} stage, which this run does not have."

    def as_part_of_running(self, function: HookCall) -> HookCall:
        """`function`, counted as part of the hook that is running now, whichever hook ends up calling it."""
        return function if self.running is None else self._as_running(self.running, function)

    def hosts(self, *owners: Owner) -> list[Host]:
        return [host for owner in owners for host in self._hosts if host.owner is owner]

    def is_overridden(self, key: str) -> bool:
        hook = self._records[key]
        return any(host.overrides(hook) for host in self.hosts(*hook.owners))

    def skipping(self, chain: Chain, work: HookCall) -> HookCall | None:
        """`work`, profiled as the whole chain. `None` if a link is overridden, or the profiler has to see each one."""
        rows: list[tuple[str, ...]] = []
        working: tuple[str, ...] = ()
        waiting: list[tuple[tuple[str, ...], str, Any]] = [
            ((), key, inside) for key, inside in reversed(chain.calls.items())
        ]
        while waiting:
            around, key, inside = waiting.pop()
            if key not in self._default_rows:
                return None
            own = [(*around, name) for name in self._default_rows[key]]
            rows += own
            path = own[-1] if own else around
            working = path if key == chain.worker else working
            waiting += [(path, inner, deeper) for inner, deeper in reversed(inside.items())]
        return self._trainer.profiler.timed_together(rows, working, work)

    def leaving_out(self, parameter: str, stage: str) -> list[str]:
        """The implementations of a stage's hooks that cannot receive `parameter`."""
        found = self._left_out
        return [f"{host.name}.{hook.name}" for host, hook, name in found if (name, hook.stage) == (parameter, stage)]

    def _find_hosts(self) -> Iterator[Host]:
        trainer = self._trainer
        instances = [
            (Owner.MODULE, self._module),
            (Owner.DATAMODULE, self._datamodule),
            *((Owner.CALLBACK, callback) for callback in trainer.callbacks),
            (Owner.STRATEGY, trainer.strategy),
            (Owner.PRECISION, trainer.precision_plugin),
        ]
        seen: Counter[tuple[Owner, str]] = Counter()
        for owner, instance in instances:
            if instance is not None:
                name = type(instance).__name__
                seen[owner, name] += 1
                yield Host(owner, instance, name if seen[owner, name] == 1 else f"{name}#{seen[owner, name]}")

    def _bind_hook(self, hook: Hook) -> None:
        hosts = self.hosts(*hook.owners)
        if hook.calling is Calling.PROVIDER:
            hosts = [host for host in hosts if host.overrides(hook)][:1] or hosts[-1:]
        calls = [(host, self._bind_one(host, hook)) for host in hosts]
        self._separate[hook.key] = calls
        combined = _combine([(host, call) for host, call in calls if call is not _do_nothing])
        if not any(host.overrides(hook) for host in hosts):
            self._default_rows[hook.key] = [host.row(hook) for host in hosts if hook.profiled]
            if hook.default is Default.NOTHING:
                combined = self.skipping(Chain({hook.key: {}}), _do_nothing) or combined
        if hook.attribute in _OWN_HOOKS:
            setattr(self, hook.attribute, combined)
        else:
            self._custom[hook.key] = (hook, combined)
        if hook.user_called:
            self._module._route_call(hook.name, combined)

    def _bind_one(self, host: Host, hook: Hook) -> HookCall:
        if not host.overrides(hook) and hook.default in _IDLE_DEFAULTS:
            call = _IDLE_DEFAULTS[hook.default]
        elif not host.overrides(hook) and host.owner.is_component:
            call = self._implementation(host, hook)  # It logs nothing, and the hooks that it calls set their context.
        else:
            call = self._as_running(hook, self._implementation(host, hook))
        return self._trainer.profiler.timed(host.row(hook), call) if hook.profiled else call

    def _implementation(self, host: Host, hook: Hook) -> HookCall:
        method: HookCall = getattr(host.instance, hook.name)
        if method is None:  # Assigning `None` takes an override away.
            method = partial(getattr(_BASE_CLASSES[host.owner], hook.name), host.instance)
        if not callable(method):
            raise MisconfigurationException(
                f"`{host.name}.{hook.name}` is of type {type(method).__name__}, but `{hook.name}` is a hook and must "
                "be a method. Rename the attribute."
            )
        if host.overrides(hook):
            fit = fit_signature(method, Site(host.owner, hook), host.name)
            self._left_out += [(host, hook, parameter) for parameter in fit.left_out]
            if not hook.user_called:  # Those get whatever arguments the module's own code passes.
                method = fit.adapt(method)
        if host.owner is Owner.CALLBACK and hook.callback_context:
            return partial(method, self._trainer, self._module)
        return method

    def _as_running(self, hook: Hook, method: HookCall) -> HookCall:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer = self.running
            self.running = hook
            try:
                return method(*args, **kwargs)
            finally:
                self.running = outer

        return call


def _combine(calls: list[tuple[Host, HookCall]]) -> HookCall:
    if not calls:
        return _do_nothing
    if len(calls) == 1 and calls[0][0].owner is not Owner.CALLBACK:
        return calls[0][1]
    steps = tuple((call, host.owner is Owner.MODULE) for host, call in calls)

    def broadcast(*args: Any) -> Any:
        result = None
        for call, gives_result in steps:
            if gives_result:
                result = call(*args)
            else:
                call(*args)
        return result

    return broadcast
