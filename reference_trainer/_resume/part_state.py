"""What one dataset, sampler or transform has changed in itself since the trainer first saw it."""

import ast
import io
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Dataset, Subset

from reference_trainer._base import randomness
from reference_trainer._base.errors import warn_inexact
from reference_trainer._resume import orders
from reference_trainer._resume.arrays import Allowance
from reference_trainer._resume.attribute_use import attribute_use, is_from_library
from reference_trainer._resume.fingerprint import fingerprint
from reference_trainer._resume.orders import Encoded, ListOrder, Order, Role, UnsavableError
from reference_trainer._resume.reachable import Globals, Loose

State = dict[str, Any]
"""By attribute: a generator's state, a scalar or an `Encoded` order. The keys below are no attribute's name."""
_SET_EPOCH = "set_epoch"
_UNSAVED = "<unsaved>"
"""The attributes that a hook has replaced, each with whether it is data."""
_SPLIT = "<split>"
"""A checksum of a `Subset`'s indices, to notice a split that has come out otherwise."""
_LENGTHS = "<lengths>"
"""How long each saved sequence was when it was first seen."""
BUFFERS = "<buffers>"
"""The lists in which a stream holds samples that it has not given out yet."""
_AT_TRAIN_START = "<at train start>"

_COUNTERS = ("epoch", "current_epoch", "seed")
_SCALARS = frozenset((bool, int, float, str, type(None)))
_OF_EVERY_MODULE = frozenset(name for name in vars(nn.Module()) if name.startswith("_"))
_KEYWORDS = ("kw", "kwargs", "keywords")
_MOST_GENERATORS_IN_A_DICT = 64
_ABSENT: Any = object()


class _Rearranged(NamedTuple):
    content: Any
    encoded: Encoded | None


class PartState:
    """Captures and restores one object's generators, scalars and sequences.

    It saves only what has changed, so that a resumed program can set the rest otherwise.

    Args:
        is_sampler: Whether it gives indices. It then holds no samples, and all of its attributes count.
        is_stream: Whether it gives samples in an order of its own, and not by index.
    """

    def __init__(self, part: Any, allowance: Allowance, *, is_sampler: bool = False, is_stream: bool = False) -> None:
        kind: type = type(part)
        self.part = part
        self.is_sampler = is_sampler
        self.orders_samples = is_sampler or is_stream
        self.is_closed = False
        """Whether its own `state_dict` speaks for its attributes. Only the epoch that it was told is then kept."""
        self.is_in_loader_state = False
        """Whether the loader's own `state_dict` keeps its position, which must not be restored a second time."""
        self.has_own_state = False
        """Whether it is a loader whose `state_dict` makes up for the attributes that cannot be saved."""
        self._is_stream = is_stream
        self._allowance = allowance
        self._is_library = is_from_library(kind) and kind not in (Globals, Loose, Namespace, SimpleNamespace)
        self._has_set_epoch = hasattr(kind, "set_epoch")
        self._is_told_epoch = self._has_set_epoch and issubclass(kind, Dataset)
        self._use = attribute_use(kind)
        self._space: dict[str, Any] = part.space if kind is Globals else vars(part)
        """The live dict that holds its attributes."""
        self._ignored = {name for name in self._use.tallied if not _is_counter(name)}
        if issubclass(kind, nn.Module):
            self._ignored |= _OF_EVERY_MODULE
        self._first_scalars: dict[str, Any] = {}
        """The scalars as they were first seen."""
        self._at_train_start: dict[str, Any] = {}
        self._restored: set[str] = set()
        self._generator_removers: dict[str, Callable[[], object]] = {}
        """For each generator that was made here, what takes it away again."""
        self._orders: dict[str, Order] = {}
        self._first_orders: dict[str, Encoded] = {}
        self._recognisers: dict[str, Callable[[Any], bool]] = {}
        """For every other attribute, what recognises its value."""
        for name, value in self._attributes():
            if type(value) in _SCALARS:
                self._first_scalars[name] = value
            else:
                self._note_as_first(name, value)

    def generators(self) -> list[Any]:
        return [generator for _, generator in self._named_generators()]

    def has_nothing_to_follow(self, known_generators: set[int]) -> bool:
        """Whether the part is a library's own, and only hands on what it is given."""
        has_generator = not known_generators.issuperset(map(id, self.generators()))
        has_counter = self._is_stream and not self.is_sampler and any(map(_is_counter, self._first_scalars))
        return self._is_library and not (self._orders or has_generator or self._is_told_epoch or has_counter)

    def holds_iterator(self) -> bool:
        """Whether it draws from an iterator that was made once, and whose position nothing can read."""
        kinds = (type(value) for name, value in self._attributes() if name not in self._use.assigned)
        iterators = (kind for kind in kinds if issubclass(kind, Iterator) and is_from_library(kind))
        return not (self._is_library or self.is_sampler) and any(
            not issubclass(kind, (io.IOBase, *weakref.ProxyTypes)) for kind in iterators
        )

    @contextmanager
    def train_start(self) -> Iterator[None]:
        """Surround `on_train_start`. What it sets up, such as a scratch folder, a resumed run's hook sets up anew."""
        before = dict(self._attributes())
        yield
        set_now = {}
        for name, value in self._attributes():
            if type(value) not in _SCALARS:
                try:
                    self._capture_order(name, value)
                except UnsavableError:
                    self._note_as_first(name, value)
            elif self._is_scalar_state(name, value) and not _is_same(before.get(name, _ABSENT), value):
                set_now[name] = value
        self._at_train_start = self._at_train_start | set_now  # The hook may act only at step 0.
        self._first_scalars |= self._at_train_start
        self._space.update({name: value for name, value in self._at_train_start.items() if name not in self._restored})

    def capture(self, *, with_orders: bool) -> State:
        """Return what has changed. Without `with_orders`, sequences are left out, which costs less."""
        state = {name: randomness.capture_generator(generator) for name, generator in self._named_generators()}
        if self._is_told_epoch and type(epoch := getattr(self.part, "epoch", None)) is int:
            state[_SET_EPOCH] = epoch  # By a hook that does not run again.
        for name, value in self._attributes():
            if type(value) in _SCALARS:
                if not _is_same(self._first_scalars.get(name, _ABSENT), value) and self._is_scalar_state(name, value):
                    state[name] = value
            elif with_orders and name not in state:
                self._add_order(state, name, value)
        if with_orders and (buffers := self._buffers()):
            state[BUFFERS] = buffers
        if with_orders and self._at_train_start:
            state[_AT_TRAIN_START] = self._at_train_start
        if with_orders and type(self.part) is Subset and "indices" not in state:
            state[_SPLIT] = _checksum_of_split(self.part)
        return state

    def restore(self, state: State, *, with_orders: bool) -> None:
        """Put back a state from `capture`, and warn of what does not fit the part as it is now."""
        if _SET_EPOCH in state and getattr(self.part, "epoch", None) != state[_SET_EPOCH]:
            self.part.set_epoch(state[_SET_EPOCH])
        if _SPLIT in state and state[_SPLIT] != _checksum_of_split(self.part):
            warn_inexact("a `Subset` has other samples than it had. If it comes from `random_split`, seed that")
        self._at_train_start = state.get(_AT_TRAIN_START, {}) | self._at_train_start
        saved = {name: value for name, value in state.items() if name != _SET_EPOCH and not name.startswith("<")}
        self._restore_generators(saved)
        if self._has_other_data(state.get(_LENGTHS, {})):
            return
        if unsaved := state.get(_UNSAVED):
            self._warn(f"{sorted(unsaved)} had been replaced during training, which a checkpoint cannot hold")
            if any(unsaved.values()):  # The other attributes may describe that data, as its labels do.
                return
        try:
            rearranged = self._decode_orders(saved) if with_orders else {}
        except UnsavableError as error:
            self._warn(f"{error} is not the data whose order was saved")
            return
        for name, (content, encoded) in rearranged.items():
            self._put(name, content, encoded)
        self._restore_scalars(saved)

    # Generators and scalars.

    def _named_generators(self) -> Iterator[tuple[str, Any]]:
        """Yield the generators that are attributes, or values of a small dict that is one, with their names."""
        for name, value in self._items():
            if type(value) in _SCALARS:
                continue
            if randomness.is_generator(value):
                yield name, value
            elif type(value) is dict and len(value) <= _MOST_GENERATORS_IN_A_DICT:
                for key, member in value.items():
                    if type(key) in _SCALARS and randomness.is_generator(member):
                        yield f"{name}.{key if name in _KEYWORDS else repr(key)}", member

    def _restore_generators(self, saved: State) -> None:
        """Restore the generators, and take their states out of `saved`."""
        for name in self._generator_removers.keys() - saved.keys():  # That point is from before its first use.
            self._generator_removers.pop(name)()
        generators = dict(self._named_generators())
        for name in [name for name, value in saved.items() if randomness.is_generator_state(value)]:
            state = saved.pop(name)
            randomness.restore_generator(generators.get(name) or self._make_generator(name, state), state)

    def _make_generator(self, name: str, state: Any) -> Any:
        """Make a generator that the part would make on first use, and put it in its place."""
        generator = randomness.new_generator_for(state)
        attribute, _, key = name.partition(".")
        if not key:
            space = self._space
            entry = attribute
        elif attribute not in _KEYWORDS and type(self._space.get(attribute)) is dict:
            space = self._space[attribute]
            entry = ast.literal_eval(key)
        else:
            return generator
        if space.get(entry) is None:
            if entry in space:
                self._generator_removers[name] = partial(space.update, {entry: None})
            else:
                self._generator_removers[name] = partial(space.pop, entry, None)
            space[entry] = generator
        return generator

    def _restore_scalars(self, saved: State) -> None:
        """Set the saved scalars, and take back those from an earlier `restore` that this state lacks."""
        for name in self._restored.difference(saved, self._orders, self._recognisers):
            if name in self._first_scalars:
                self._space[name] = self._first_scalars[name]
            elif type(self._space.get(name, _ABSENT)) in _SCALARS:
                del self._space[name]
        scalars = {name: value for name, value in saved.items() if type(value) in _SCALARS}
        self._space.update(scalars)
        self._restored.update(scalars)

    # Sequences.

    def _note_as_first(self, name: str, value: Any) -> None:
        """Take this value as the one against which the attribute's changes are measured."""
        if order := self._follow(name, value, value):
            self._orders[name] = order
        else:
            self._recognisers[name] = _recogniser(value)

    def _add_order(self, state: State, name: str, value: Any) -> None:
        """Add the attribute's order to `state` if it has changed, or a note that it cannot be saved."""
        try:
            encoded = self._capture_order(name, value)
        except UnsavableError:
            if self._is_set_from_outside(name) and not any(key.startswith(f"{name}.") for key in state):
                state.setdefault(_UNSAVED, {})[name] = not callable(value)
            return
        if encoded is not None:
            state[name] = encoded
            state.setdefault(_LENGTHS, {})[name] = self._orders[name].first_length

    def _capture_order(self, name: str, value: Any) -> Encoded | None:
        """Return the attribute's order, or `None` if it is as it was. Raise `UnsavableError` for any other change."""
        if name in self._recognisers and self._recognisers[name](value):
            return None
        if (order := self._order_for(name, value)) is None:
            raise UnsavableError
        return order.capture(value)

    def _has_other_data(self, lengths: dict[str, int | None]) -> bool:
        """Whether the program has given it more or fewer samples than before, to which no saved order applies."""
        now = {name: self._orders[name].first_length for name in lengths.keys() & self._orders.keys()}
        return any(length and lengths[name] and length != lengths[name] for name, length in now.items())

    def _decode_orders(self, saved: State) -> dict[str, _Rearranged]:
        """Return the content for each sequence that is not in the saved order, without changing any yet."""
        decoded = {}
        for name in dict.fromkeys([*saved, *self._first_orders]):
            if name in saved and type(saved[name]) in _SCALARS:
                continue
            try:
                if (found := self._decode_order(name, saved.get(name))) is not None:
                    decoded[name] = found
            except UnsavableError:
                if self._is_set_from_outside(name):
                    raise UnsavableError(repr(name)) from None
        return decoded

    def _decode_order(self, name: str, wanted: Any) -> _Rearranged | None:
        """Return the attribute's content in the `wanted` order, or `None` if it is in that order already.

        `wanted` is `None` for the order in which it was first seen.
        """
        value = self._space.get(name)
        order = self._orders.get(name)
        if isinstance(wanted, list):
            if not isinstance(order, ListOrder):
                raise UnsavableError
            wanted = order.from_places(wanted)
        present: Any = _ABSENT
        if order is not None and order.fits(value):
            with suppress(UnsavableError):
                present = order.capture(value)
        if present == wanted:
            return None
        if present is None and order is not None:
            self._first_orders[name] = order.as_first(value)
        return _Rearranged(orders.decode(order, wanted or self._first_orders[name], value), wanted)

    def _put(self, name: str, content: Any, encoded: Encoded | None) -> None:
        """Give the attribute that content, in place where that is safe."""
        # An array that is replaced in training may be a view of the data, which must stay as it is.
        is_replaced = name in self._use.assigned_anywhere and not isinstance(content, list | dict)
        if is_replaced or not orders.put_into(self._space.get(name), content):
            self._space[name] = content
        if order := self._order_for(name, self._space[name]):
            order.settle(self._space[name], encoded)

    def _order_for(self, name: str, value: Any) -> Order | None:
        """Return the `Order` that follows the attribute, making a new one if its value is of another kind now."""
        earlier = self._orders.get(name)
        if earlier is not None and earlier.fits(value):
            return earlier
        if order := self._follow(name, None, value):
            order.first_length = None if earlier is None else earlier.first_length
            self._orders[name] = order
        return order

    def _follow(self, name: str, first: Any, present: Any) -> Order | None:
        """Return a new `Order` for the attribute, or `None` if it is a cache, a library's own, or no sequence."""
        use = self._use
        is_cache = not self.is_sampler and name in use.filled and not (self._is_stream and type(present) is dict)
        if is_cache or (self._is_library and name.startswith("_")):
            return None
        is_reloaded = name in use.assigned and not self.is_sampler
        only_shuffles = is_reloaded or type(self.part) in (Globals, Loose)
        role = Role(only_shuffles, self.is_sampler, self._allowance)
        try:
            return orders.follow(first, present, role)
        except Exception:  # Looking at the program's data must never end its run. It is then known by identity alone.
            return None

    # Which attributes count.

    def _is_scalar_state(self, name: str, value: Any) -> bool:
        """Whether this scalar belongs in a checkpoint, and is not a note that loading keeps for itself."""
        if type(self.part) is Globals:
            return type(value) is int and name in self.part.counters
        if self._is_library or self.is_in_loader_state:
            is_own_samplers = self.is_sampler and not self._is_library
            return type(value) is int and not self._has_set_epoch and (is_own_samplers or _is_counter(name))
        if name in self._use.assigned:
            is_position = self._is_stream or _is_counter(name) or name in self._use.advanced
            return self.is_sampler or (type(value) is int and is_position)
        return self._belongs_to_program(name)

    def _is_set_from_outside(self, name: str) -> bool:
        """Whether a change of it is the work of a hook, and not of loading."""
        is_working_memory = (
            name in self._use.assigned or name in self._use.filled or type(self.part) in (Globals, Loose)
        )
        is_looked_after = self._is_library or self.is_in_loader_state or self.has_own_state
        return self._belongs_to_program(name) and not (is_working_memory or is_looked_after)

    def _buffers(self) -> list[str]:
        """Return the names of the lists in which a stream now holds samples that it has not given out."""
        if self.is_sampler or not self._is_stream or self._use.mentioned.isdisjoint(("pop", "popleft")):
            return []
        kept = self._use.filled - self._use.assigned
        return [name for name, value in self._attributes() if name in kept and type(value) in (list, deque) and value]

    def _belongs_to_program(self, name: str) -> bool:
        """Whether the attribute is the program's. Nothing is known of the private ones of a library's base class."""
        return not name.startswith("_") or name in self._use.mentioned

    def _attributes(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self._items() if name not in self._ignored]

    def _items(self) -> list[tuple[str, Any]]:
        if type(self.part) is Globals:
            return [(name, self._space.get(name)) for name in self.part.names]
        if self.is_closed:
            return []
        return list(self._space.items())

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
    return first is value or (type(first) is type(value) and first == value)


def _checksum_of_split(subset: Subset[Any]) -> int:
    return fingerprint([len(subset), subset.indices])
