"""Finds the trainer's own fetches, which cover any kind of loader. Releases make them in different places."""

import sys
from collections.abc import Callable
from typing import Any

from conformance.watching.session import Session
from spec.profiling.patches import looking_like
from spec.profiling.phases import is_trainers


def attach(session: Session, library: Any) -> None:
    combined = getattr(sys.modules.get(f"{library.__name__}.utilities.combined_loader"), "CombinedLoader", None)
    if combined is not None:
        session.patch(combined, "__iter__", *_observers(session, "iter"))
        session.patch(combined, "__next__", *_observers(session, "next", unpack=_without_indices))
        return
    fetching = sys.modules[f"{library.__name__}.utilities.fetching"]
    session.patch(fetching.AbstractDataFetcher, "__iter__", *_observers(session, "iter", of=_fetchers_loader))
    observers = _observers(session, "next", of=_fetchers_loader, unpack=lambda _, args: (args[0].batches[-1], None))
    session.patch(fetching.DataFetcher, "_fetch_next_batch", *observers)


def attach_to_reference(session: Session, call: Any, profiler: Any) -> None:
    """The reference trainer hands its profiler each fetch to wrap, under the row's name, whether or not it profiles."""
    original = type(profiler).timed

    def timed(self: Any, action_name: str, function: Any) -> Any:
        function = original(self, action_name, function)
        if session.entry is not call or not is_trainers(action_name):
            return function
        if "Loop]" in action_name:
            ending = action_name.rpartition("_")[2]
            return session.observe(function, *_observers(session, ending, row=action_name, unpack=_unless_default))
        return session.timed(function, action_name) if action_name.startswith("[Trainer].wait") else function

    call.patches.set(type(profiler), "timed", looking_like(original, timed))


def _fetchers_loader(args: Any) -> Any:
    return args[0].dataloader


def _without_indices(result: Any, _: Any) -> tuple[Any, int | None]:
    is_indexed = type(result) is tuple and len(result) == 3 and type(result[1]) is type(result[2]) is int
    return (result[0], result[2]) if is_indexed else (result, None)


def _unless_default(result: Any, args: Any) -> tuple[Any, int | None]:
    if len(args) > 1 and result is args[1]:
        raise StopIteration
    return result, None


def _observers(
    session: Session, ending: str, row: str = "", of: Callable[[Any], Any] = lambda _: None, unpack: Any = None
) -> tuple[Any, Any]:
    def enter(args: Any, _: Any) -> Any:
        call: Any = session.entry
        if not hasattr(call, "pass_begins") or (call.in_hook and not call.in_step):
            return None
        if ending == "iter":
            call.pass_begins(session.batches)
        # A fetch ahead is made inside `iter`, and gets its own row there.
        was_fetching = call.loaders.is_fetching
        return call, args, was_fetching, call.loaders.start_fetch(row or f"{call.fetch_row(of(args))}_{ending}")

    def leave(token: Any, result: Any, error: BaseException | None) -> None:
        call, args, was_fetching, span = token
        call.loaders.stop_fetch(span)
        call.loaders.is_fetching = was_fetching
        if ending == "next" and (error is None or isinstance(error, StopIteration)):
            try:
                batch, index = (None, None) if error else unpack(result, args)
                call.fetched(batch, index=index, has_ended=error is not None)
            except StopIteration:
                call.fetched(None, index=None, has_ended=True)

    return enter, leave
