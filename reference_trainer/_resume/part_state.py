"""What one dataset, sampler or transform has changed in itself since the trainer first saw it."""

import io
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

from torch import nn
from torch.utils.data import Dataset, Subset

from reference_trainer._base import randomness
from reference_trainer._base.errors import warn_inexact
from reference_trainer._resume import orders
from reference_trainer._resume.attribute_use import attribute_use, is_from_library
from reference_trainer._resume.fingerprint import fingerprint
from reference_trainer._resume.orders import Encoded, ListOrder, Order, UnsavableError

State = dict[str, Any]
"""By attribute: a generator's state, a scalar or an `Encoded` order. The keys below are no attribute's name."""
_UNSAVED = "<unsaved>"
_SPLIT = "<split>"
_SET_EPOCH = "set_epoch"

_COUNTERS = ("epoch", "current_epoch", "seed")
_SCALARS = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = frozenset(name for name in vars(nn.Module()) if name.startswith("_"))
_ABSENT: Any = object()


class _Loose:
    def __init__(self, value: Any) -> None:
        self.value = value


class PartState:
    """Saves only what has changed, so that a resumed program can set the rest otherwise.

    Args:
        is_sampler: Whether it gives indices. It then holds no samples, and all of its attributes count.
        is_stream: Whether it gives samples in an order of its own, and not by index.
    """

    def __init__(self, part: Any, *, is_sampler: bool, is_stream: bool) -> None:
        self.part = part
        self.is_closed = False
        """Whether its own `state_dict` speaks for its attributes. Only the epoch that it was told is then kept."""
        self.is_in_loader_state = False
        """Whether the loader's own `state_dict` keeps its position, which must not be restored a second time."""
        self.has_own_state = False
        """Whether it is a loader whose `state_dict` makes up for the attributes that cannot be saved."""
        self.is_sampler = is_sampler
        self.orders_samples = is_sampler or is_stream
        self._is_stream = is_stream
        self._is_library = is_from_library(type(part))
        kind: type = type(part)
        self._use = attribute_use(kind)
        self._first: dict[str, Any] = {}
        """The scalars as they were first seen."""
        self._orders: dict[str, Order] = {}
        self._others: dict[str, Callable[[Any], bool]] = {}
        """For every other attribute, what recognises its value."""
        self._first_orders: dict[str, Encoded] = {}
        self._restored: set[str] = set()
        for name, value in self._attributes():
            if type(value) in _SCALARS:
                self._first[name] = value
            else:
                self._note_as_first(name, value)

    @classmethod
    def of_loose(cls, value: Any) -> Self:
        """Follow a generator or a sequence that is no part's attribute, such as a global one, in place."""
        return cls(_Loose(value), is_sampler=False, is_stream=False)

    def generators(self) -> list[Any]:
        return [value for _, value in self._holdings() if randomness.is_generator(value)]

    def has_nothing_to_follow(self, known_generators: set[int]) -> bool:
        """Whether it is one of a library's own that only hands on what it is given."""
        has_generator = not known_generators.issuperset(map(id, self.generators()))
        has_epoch = isinstance(self.part, Dataset) and hasattr(self.part, "set_epoch")
        has_counter = self._is_stream and not self.is_sampler and any(map(_is_counter, self._first))
        return self._is_library and not (self._orders or has_generator or has_epoch or has_counter)

    def holds_iterator(self) -> bool:
        """Whether it draws from an iterator that was made once, and whose position nothing can read."""
        return not (self._is_library or self.is_sampler) and any(
            isinstance(value, Iterator)
            and not isinstance(value, io.IOBase | Dataset)
            and name not in self._use.assigned
            for name, value in self._attributes()
        )

    def accept_replacements(self) -> None:
        """Call this after hooks that a resumed run calls again: what they have put in place needs no saving."""
        for name, value in self._attributes():
            if type(value) not in _SCALARS:
                try:
                    self._capture_order(name, value)
                except UnsavableError:
                    self._note_as_first(name, value)

    def capture(self, *, with_orders: bool) -> State:
        state = {
            name: randomness.capture_generator(value)
            for name, value in self._holdings()
            if randomness.is_generator(value)
        }
        part = self.part
        if isinstance(part, Dataset) and hasattr(part, "set_epoch") and type(getattr(part, "epoch", None)) is int:
            state[_SET_EPOCH] = part.epoch  # type: ignore[attr-defined]  # By a hook that does not run again.
        unsaved = {}
        for name, value in self._attributes():
            if type(value) in _SCALARS:
                if self._is_scalar_state(name, value) and not _is_same(self._first.get(name, _ABSENT), value):
                    state[name] = value
            elif with_orders and name not in state:
                try:
                    if (encoded := self._capture_order(name, value)) is not None:
                        state[name] = encoded
                except UnsavableError:
                    if self._is_set_from_outside(name):
                        unsaved[name] = not callable(value)
        if unsaved:
            state[_UNSAVED] = unsaved
        if with_orders and type(part) is Subset and "indices" not in state:
            state[_SPLIT] = _checksum_of_split(part)
        return state

    def restore(self, state: State, *, with_orders: bool) -> None:
        if _SET_EPOCH in state and getattr(self.part, "epoch", None) != state[_SET_EPOCH]:
            self.part.set_epoch(state[_SET_EPOCH])
        if _SPLIT in state and state[_SPLIT] != _checksum_of_split(self.part):
            warn_inexact("a `Subset` has other samples than it had. If it comes from `random_split`, seed that")
        saved = {name: value for name, value in state.items() if name not in (_SET_EPOCH, _SPLIT, _UNSAVED)}
        self._restore_generators(saved)
        if unsaved := state.get(_UNSAVED):
            self._warn(f"{sorted(unsaved)} had been replaced during training, which a checkpoint cannot hold")
            if any(unsaved.values()):  # The other attributes may describe that data, as its labels do.
                return
        try:
            decoded = self._decode_orders(saved) if with_orders else {}
        except UnsavableError as error:
            self._warn(f"{error} is not the data whose order was saved")
            return
        for name, (content, encoded) in decoded.items():
            self._put(name, content, encoded)
        self._restore_scalars(saved)

    def _note_as_first(self, name: str, value: Any) -> None:
        if order := self._follow(name, value, value):
            self._orders[name] = order
        else:
            self._others[name] = _recogniser(value)

    def _restore_generators(self, saved: State) -> None:
        """Take the generators' states out of `saved`. One that the part makes on first use is made here."""
        holdings = dict(self._holdings())
        for name in [name for name, value in saved.items() if randomness.is_generator_state(value)]:
            state = saved.pop(name)
            if holdings.get(name) is None and "." not in name:
                holdings[name] = vars(self.part)[name] = randomness.new_generator_for(state)
            randomness.restore_generator(holdings.get(name), state)

    def _restore_scalars(self, saved: State) -> None:
        attributes = vars(self.part)
        for name in self._restored.difference(saved, self._orders):
            if name in self._first:
                attributes[name] = self._first[name]
            elif type(attributes.get(name, _ABSENT)) in _SCALARS and name not in self._others:
                del attributes[name]
        scalars = {name: value for name, value in saved.items() if type(value) in _SCALARS}
        attributes.update(scalars)
        self._restored.update(scalars)

    def _decode_orders(self, saved: State) -> dict[str, tuple[Any, Encoded | None]]:
        """Return the content for each sequence that is not in the saved order, without changing any yet."""
        decoded = {}
        for name in dict.fromkeys([*saved, *self._first_orders]):
            wanted = saved.get(name)
            if name in saved and type(wanted) in _SCALARS:
                continue
            try:
                if (found := self._decode_order(name, wanted)) is not None:
                    decoded[name] = found
            except UnsavableError:
                if self._is_set_from_outside(name):
                    raise UnsavableError(repr(name)) from None
        return decoded

    def _decode_order(self, name: str, wanted: Any) -> tuple[Any, Encoded | None] | None:
        """`wanted` is `None` for the order in which it was first seen."""
        value = vars(self.part).get(name)
        order = self._orders.get(name)
        if isinstance(wanted, list) and isinstance(order, ListOrder):
            wanted = order.from_places(wanted)
        present: Any = _ABSENT
        if order is not None and orders.fits(order, value):
            with suppress(UnsavableError):
                present = order.capture(value)
        if present == wanted:
            return None
        if present is None and order is not None:
            self._first_orders[name] = order.as_first(value)
        encoded = wanted or self._first_orders[name]
        return orders.decode(order, encoded, value), wanted

    def _put(self, name: str, content: Any, encoded: Encoded | None) -> None:
        attributes = vars(self.part)
        # An array that is replaced in training may be a view of the data, which must stay as it is.
        is_replaced = name in self._use.assigned_anywhere and not isinstance(content, list | dict)
        if is_replaced or not orders.put_into(attributes.get(name), content):
            attributes[name] = content
        if order := self._order_for(name, attributes[name]):
            order.settle(attributes[name], encoded)

    def _capture_order(self, name: str, value: Any) -> Encoded | None:
        if name in self._others and self._others[name](value):
            return None
        if (order := self._order_for(name, value)) is None:
            raise UnsavableError
        return order.capture(value)

    def _order_for(self, name: str, value: Any) -> Order | None:
        if name in self._orders and orders.fits(self._orders[name], value):
            return self._orders[name]
        if order := self._follow(name, None, value):
            self._orders[name] = order
        return order

    def _follow(self, name: str, first: Any, present: Any) -> Order | None:
        use = self._use
        is_cache = not self.is_sampler and name in use.filled and not (self._is_stream and isinstance(present, dict))
        if is_cache or (self._is_library and name.startswith("_")):
            return None
        is_reloaded = name in use.assigned and not self.is_sampler
        only_shuffles = is_reloaded or self.is_in_loader_state or isinstance(self.part, _Loose)
        return orders.follow(first, present, only_shuffles=only_shuffles, is_samplers=self.is_sampler)

    def _is_scalar_state(self, name: str, value: Any) -> bool:
        has_set_epoch = hasattr(self.part, "set_epoch")
        if self._is_library or self.is_in_loader_state:
            is_own_samplers = self.is_sampler and not self._is_library
            return type(value) is int and not has_set_epoch and (is_own_samplers or _is_counter(name))
        if name in self._use.assigned:
            return self.is_sampler or (type(value) is int and (self._is_stream or _is_counter(name)))
        return self._is_programs(name)

    def _is_set_from_outside(self, name: str) -> bool:
        """Whether a change of it is the work of a hook, and not of loading."""
        is_working_memory = name in self._use.assigned or name in self._use.filled
        is_looked_after = self._is_library or self.is_in_loader_state or self.has_own_state
        return self._is_programs(name) and not (is_working_memory or is_looked_after)

    def _is_programs(self, name: str) -> bool:
        """A base class from a library has private attributes, of which nothing is known."""
        return not name.startswith("_") or name in self._use.mentioned

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        inherited = _OF_EVERY_MODULE if isinstance(self.part, nn.Module) else ()
        for name, value in self._items():
            if name not in inherited and (name not in self._use.tallied or _is_counter(name)):
                yield name, value

    def _holdings(self) -> Iterator[tuple[str, Any]]:
        """Yield its attributes, and the keyword arguments that a pipeline stage keeps."""
        for name, value in self._items():
            yield name, value
            if type(value) is dict and name in ("kw", "kwargs", "keywords"):
                yield from ((f"{name}.{key}", argument) for key, argument in value.items())

    def _items(self) -> list[tuple[str, Any]]:
        return [] if self.is_closed else list(getattr(self.part, "__dict__", {}).items())

    def _warn(self, problem: str) -> None:
        warn_inexact(f"in a {type(self.part).__name__}, {problem}. Set it in `on_train_start` too, by the epoch")


def _recogniser(value: Any) -> Callable[[Any], bool]:
    """Return a test for this very object that does not keep it alive. A later object may be given its id."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        known = id(value)
        return lambda candidate: id(candidate) == known
    return lambda candidate: candidate is reference()


def _is_counter(name: str) -> bool:
    return name.lstrip("_") in _COUNTERS


def _is_same(first: Any, value: Any) -> bool:
    return type(first) is type(value) and (first is value or first == value)


def _checksum_of_split(subset: Subset[Any]) -> int:
    return zlib.crc32(repr((len(subset.indices), fingerprint(subset.indices))).encode())
