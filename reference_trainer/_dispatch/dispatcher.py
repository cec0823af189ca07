"""The only door through which a hook is called.

All the thinking happens in `Dispatcher.bind`. What is left for each step is one callable for each hook: a shared
no-op, the single implementation, or a loop over a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from reference_trainer._base.errors import MisconfigurationException
from reference_trainer._dispatch import patches
from reference_trainer._dispatch.default_calls import called_by
from reference_trainer._dispatch.hosts import Host, name_hosts, own_definitions
from reference_trainer._dispatch.records import OWN_HOOKS, records_of
from reference_trainer._dispatch.signatures import fit_signature, in_declared_order
from reference_trainer.profilers import PassThroughProfiler, Profiler
from spec import REGISTRY, Calling, Default, Hook, Owner, Registry, Site
from spec.interfaces import HookCalls
from spec.profiling.rows import RowPath
from spec.spelling import did_you_mean

HookCall = Callable[..., Any]

_KEYS = {hook.attribute: hook.key for hook in REGISTRY.hooks}


def _do_nothing(*args: Any) -> None:
    return None


def _pass_through(value: Any, *args: Any) -> Any:
    return value


_IDLE_DEFAULTS: dict[Default, HookCall] = {Default.NOTHING: _do_nothing, Default.PASS_THROUGH: _pass_through}


class _LeftOut(NamedTuple):
    """A declared parameter that one implementation does not take."""

    host: Host
    hook: Hook
    parameter: str


class Dispatcher(HookCalls):
    """The hooks of one `fit`, `validate`, `test` or `predict` call, as attributes named after their records.

    Args:
        instances: Gives the objects that implement hooks, as they are at that moment.
        bases: The class that has each owner's defaults.
        stages: Only their hooks are bound, and those of no stage.
        context: What a callback's hooks get ahead of their own arguments: the trainer and the module.
    """

    def __init__(
        self,
        registry: Registry,
        instances: Callable[[], list[tuple[Owner, Any]]],
        bases: Mapping[Owner, type],
        profiler: Profiler,
        stages: Collection[str] = (),
        context: tuple[Any, ...] = (),
    ) -> None:
        self.registry = registry
        self.running: Hook | None = None
        """The innermost hook that is running. Its record rules `self.log`."""
        self._instances = instances
        self._bases = bases
        self._profiler = profiler
        self._is_timed = type(profiler) is not PassThroughProfiler
        self._stages = stages
        self._context = context
        records = records_of(registry)
        self._records = records.by_key
        self._names = records.names
        self._keys = records.keys_by_id
        self._attributes = records.attributes
        self._hosts: dict[Owner, list[Host]] = {}
        self._hosts_of: dict[tuple[Owner, ...], list[Host]] = {}
        self._calls_by_key: dict[str, list[tuple[Host, HookCall]]] = {}
        """For each hook that has been bound: one call for each object that takes part in it."""
        self._left_out: list[_LeftOut] = []
        self.replaced: set[str] = set()
        """The keys of the hooks in which some code of the user's runs, as they are bound. `is_replaced` looks anew."""
        self._custom: dict[str, tuple[Hook, HookCall]] = {}
        """The hooks that the program has added to the registry. They are called by name, and are no attributes."""

    def bind(self) -> None:
        """Resolve every hook of the registry against the objects as they are now.

        One that nobody defines has no signature to check, so it is bound when it is first used.
        """
        self.release()
        self._hosts = {owner: [] for owner in Owner}
        for host in name_hosts(self._instances(), self._bases):
            self._hosts[host.owner].append(host)
        self._hosts_of = {}
        for attribute in vars(self).keys() & OWN_HOOKS:
            delattr(self, attribute)
        self._left_out = []
        self._calls_by_key = {}
        self.replaced = set()
        records = records_of(self.registry)
        defined = {name for _, definitions in self._definitions() for name in definitions}
        keys = records.always_bound.union(*[records.keys_by_name[name] for name in defined])
        for key in filter(keys.__contains__, self._records):  # In the registry's order, as are any errors.
            if self._is_in_call(hook := self._records[key]):
                self._bind_hook(hook)
        self._bound_to = self._definitions()

    def settle(self, key: str) -> None:
        """Bind the hook now, if it is waiting for its first use."""
        getattr(self, self._attributes[key])

    def _is_in_call(self, hook: Hook) -> bool:
        """Whether this entry point can reach the hook. An odd `test_step` is no reason to refuse `fit`."""
        return hook.stage is None or hook.stage in self._stages

    if not TYPE_CHECKING:  # It would hide a misspelt hook from mypy.

        def __getattr__(self, attribute):
            """Bind a hook that nobody defines, on its first use."""
            hook = attribute in OWN_HOOKS and self._records.get(_KEYS[attribute])
            if not (hook and self._hosts and self._is_in_call(hook)):
                raise AttributeError(attribute)
            self._bind_hook(hook)
            return vars(self)[attribute]

    def __reduce__(self) -> tuple[Any, ...]:
        """Be pickled and copied as `None`. The next entry point gives a copied part its hooks anew."""
        return type(None), ()

    def is_stale(self) -> bool:
        """Whether a callback has come or gone, or a hook has been assigned, since `bind`."""
        return self._definitions() != self._bound_to

    def _definitions(self) -> list[tuple[int, dict[str, Any]]]:
        """Return, for each object, its identity and whatever it defines under a hook's name."""
        return [
            (id(instance), own_definitions(instance, self._bases[owner], self._names))
            for owner, instance in self._instances()
        ]

    def release(self) -> None:
        """Take back the calls that `bind` put on the module."""
        for host in self.hosts(Owner.MODULE):
            patches.unpatch(vars(host.instance), "dispatch")

    def calls_on(self, key: str, owner: Owner) -> list[tuple[Any, HookCall]]:
        """Return each object of one kind with its own call, for a hook whose owners are called separately."""
        return [(host.instance, call) for host, call in self._calls(key) if host.owner is owner]

    def _calls(self, key: str) -> list[tuple[Host, HookCall]]:
        if key not in self._calls_by_key:
            hook = self._records[key]
            self._calls_by_key[key] = [(host, self._bind_one(host, hook)) for host in self._providers(hook)]
        return self._calls_by_key[key]

    def call_all(self, key: str, *args: Any) -> list[Exception]:
        """Call every owner of a hook, even after one of them fails, and return the failures."""
        failures = []
        for _, call in self._calls(key):
            try:
                call(*args)
            except Exception as failure:
                failures.append(failure)
        return failures

    def call_custom(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a hook that the program has added to the registry, and return the module's result."""
        if name not in self._custom:
            raise MisconfigurationException(self._why_not_callable(name))
        hook, call = self._custom[name]
        return call(*in_declared_order(hook, args, kwargs))

    def _why_not_callable(self, name: str) -> str:
        declared = self._records
        if name not in declared:
            hint = did_you_mean(name, self._custom) or " Add it, and pass the registry as `Trainer(registry=...)`."
            return f"The trainer's registry has no hook {name!r}.{hint}"
        if declared[name].attribute in OWN_HOOKS:
            return f"`{name}` is called by the trainer itself. `call_hook` is for hooks added to the registry."
        return f"`{name}` belongs to the {declared[name].stage} stage, which this run does not have."

    def as_part_of_running(self, function: HookCall) -> HookCall:
        """Return `function`, counted as part of the hook that is running now, whichever hook ends up calling it."""
        if self.running is None:
            return function
        return self._as_running(self.running, function)

    def record(self, key: str) -> Hook:
        return self._records[key]

    def hosts(self, *owners: Owner) -> Sequence[Host]:
        """Return the objects of those kinds, in that order."""
        hosts = self._hosts_of.get(owners)
        if hosts is None:
            hosts = self._hosts_of[owners] = [host for owner in owners for host in self._hosts.get(owner, ())]
        return hosts

    def is_overridden(self, key: str) -> bool:
        """Whether any owner implements the hook itself."""
        hook = self._records[key]
        return any(host.overrides(hook) for host in self.hosts(*hook.owners))

    def is_replaced(self, key: str) -> bool:
        """Whether any code of the user's runs in the hook: an override, or a wrapper around the default."""
        hook = self._records[key]
        return any(host.replaces(hook) for host in self.hosts(*hook.owners))

    def skipping(self, keys: Sequence[str], work: HookCall, worker: str = "", keeps: str = "") -> HookCall | None:
        """Return `work` as a stand-in for those hooks, and for all that their defaults call.

        The profile counts each of the skipped hooks, and gives the time of `work` to the row of the hook `worker`.
        `keeps` is a hook that `work` still calls itself, and that may therefore be overridden. The result is `None` if
        the hooks cannot be skipped: one of them is overridden, or the profiler has to see each.
        """
        rows: list[RowPath] = []
        workers_row: RowPath = ()
        # A depth-first walk, in which each key comes with the row that it is called in.
        to_visit: list[tuple[RowPath, str]] = [((), key) for key in reversed(keys)]
        while to_visit:
            row, key = to_visit.pop()
            hook = self._records[key]
            if (key in self.replaced and key != keeps) or not self._is_in_call(hook):
                return None
            if not (hosts := self._providers(hook)):
                continue
            if hook.profiled and self._is_timed:
                rows += [(*row, host.row(hook)) for host in hosts]
                row = rows[-1]  # Inner hooks run inside the last owner's default.
            if key == worker:
                workers_row = row
            if key != keeps and (inner_keys := called_by(hosts[-1].default(hook))):
                to_visit += [(row, inner) for inner in reversed(inner_keys)]
        return self._profiler.timed_together(rows, workers_row, work)

    def shorten(self, key: str, work: HookCall, worker: str = "", keeps: str = "") -> None:
        """Bind a hook to `work` itself, if `skipping` allows it."""
        if call := self.skipping([key], work, worker or key, keeps):
            self.rebind(key, call)

    def shorten_together(self, keys: Sequence[str], key: str, work: HookCall, keeps: str = "") -> None:
        """As `shorten`, for one of `keys`, which are always called one after the other.

        The others do nothing by default. If they can be skipped too, the profile counts them along with this one.
        """
        if call := self.skipping(keys, work, keeps or key, keeps):
            for other in keys:
                self.rebind(other, _do_nothing)
            self.rebind(key, call)
        else:
            self.shorten(key, work, keeps, keeps)

    def sole_call(self, key: str) -> HookCall | None:
        """Return the hook's call without its timing, for `skipping`, if it is made on just one object."""
        hook = self._records[key]
        hosts = self._providers(hook)
        return self._untimed(hosts[0], hook) if len(hosts) == 1 else None

    def busy_calls(self, key: str) -> list[tuple[Any, HookCall]]:
        """Return each owner's object and call of a hook, in order, without the calls that do nothing."""
        return [(host.instance, call) for host, call in self._calls(key) if call is not _do_nothing]

    def rebind(self, key: str, call: HookCall) -> None:
        """Have the hook be `call`, which does the work of its `busy_calls`."""
        setattr(self, self._attributes[key], call)

    def leaving_out(self, parameter: str, stage: str) -> list[str]:
        """Return the names of the stage's implementations that cannot receive `parameter`."""
        found = (entry for entry in self._left_out if entry.parameter == parameter and entry.hook.stage == stage)
        return list(dict.fromkeys(f"{entry.host.name}.{entry.hook.name}" for entry in found))

    def _providers(self, hook: Hook) -> Sequence[Host]:
        """Return the objects that the hook is called on: all of its owners, or the one that provides its result."""
        hosts = self.hosts(*hook.owners)
        if len(hosts) > 1 and hook.calling is Calling.PROVIDER:
            overriding = [host for host in hosts if host.overrides(hook)]
            wrapping_default = [host for host in hosts if host.replaces(hook)]
            return (overriding or wrapping_default)[:1] or hosts[-1:]
        return hosts

    def _bind_hook(self, hook: Hook) -> None:
        """Make the one callable that stands for the hook on all of its owners."""
        key = self._keys[id(hook)]
        hosts = self._providers(hook)
        combined = None
        if any(host.replaces(hook) for host in hosts):
            self.replaced.add(key)
        elif hook.default is Default.NOTHING:
            combined = self._idle_call(hook, hosts)
        if combined is None:
            combined = _combine([(host, call) for host, call in self._calls(key) if call is not _do_nothing])
        if self._attributes[key] in OWN_HOOKS:
            self.rebind(key, combined)
        else:
            self._custom[key] = (hook, combined)
        if hook.user_called:  # `self.<hook>(...)` in the module's own code has to go through dispatch too.
            for host in self.hosts(Owner.MODULE):
                patches.patch(host.instance, "dispatch", hook.name, combined)

    def _idle_call(self, hook: Hook, hosts: Sequence[Host]) -> HookCall | None:
        """Return a stand-in for a hook in which no owner does anything, or `None` if the profiler has to see each."""
        if hosts and hook.profiled and self._is_timed:
            return self._profiler.counter([(host.row(hook),) for host in hosts])
        return _do_nothing

    def _bind_one(self, host: Host, hook: Hook) -> HookCall:
        """Return one object's call of the hook, timed if there is a profiler."""
        call = self._untimed(host, hook)
        if hook.profiled and self._is_timed:
            return self._profiler.timed(host.row(hook), call)
        return call

    def _untimed(self, host: Host, hook: Hook) -> HookCall:
        """Return one object's call of the hook, with the logging context that it needs."""
        is_default = not host.replaces(hook)
        if is_default and hook.default in _IDLE_DEFAULTS:
            return _IDLE_DEFAULTS[hook.default]
        call = self._implementation(host, hook)
        if is_default and host.owner.is_component:
            return call  # It logs nothing, and the hooks that it calls set their context.
        return self._as_running(hook, call)

    def _implementation(self, host: Host, hook: Hook) -> HookCall:
        """Return the object's method, adapted to take the arguments that the registry declares."""
        method: HookCall = getattr(host.instance, hook.name)
        if method is None:  # Assigning `None` takes an override away.
            method = partial(host.default(hook), host.instance)
        if not callable(method):
            raise MisconfigurationException(
                f"`{host.name}.{hook.name}` is of type {type(method).__name__}, but `{hook.name}` is a hook and must "
                "be a method. Rename the attribute."
            )
        if host.replaces(hook):
            fit = fit_signature(method, Site(host.owner, hook), host.name)
            self._left_out += [_LeftOut(host, hook, parameter) for parameter in fit.left_out]
            if not hook.user_called:  # Those get whatever arguments the module's own code passes.
                method = fit.adapt(method)
        if host.owner is Owner.CALLBACK and hook.callback_context:
            return partial(method, *self._context)
        return method

    def _as_running(self, hook: Hook, method: HookCall) -> HookCall:
        """Return `method`, wrapped so that `running` names the hook during each call."""

        def call(*args: Any, **kwargs: Any) -> Any:
            outer = self.running
            self.running = hook
            try:
                return method(*args, **kwargs)
            finally:
                self.running = outer

        return call


def _combine(calls: list[tuple[Host, HookCall]]) -> HookCall:
    """Return one callable that makes all the calls in order, and gives the module's result."""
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
