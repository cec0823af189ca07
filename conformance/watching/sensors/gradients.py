"""Follows the life of the followed parameters' gradients: fed, used, applied, cleared.

It goes by identities and version counters, which never wait for a device. Values are read only to rule out a change
that no counter shows, and only a few times in a run.
"""

from collections.abc import Iterable

from conformance.watching.bounds import KEPT
from conformance.watching.events import Aspect, Clear, GradientUse, Update, Updater
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.tensors import (
    Stamp,
    copy_some_values,
    differ,
    gradient_of,
    gradient_stamp,
    read,
    read_if_zero,
    version_of,
)
from conformance.watching.sampling import ReadAllowance
from conformance.watching.sensors.eval_parts import EvalParts
from conformance.watching.sensors.loaders import LoaderSensor
from conformance.watching.sensors.movement import Move, Movement
from conformance.watching.sensors.updaters import Followed, Tracked, Updaters

_FIRST_STEPS = 6
_READS_OF_ALTERED = 8
_ALTERED = "The program changes or replaces gradients that were applied, and does not clear them."
_WRITTEN_UNSEEN = "Gradients are written without a backward pass that can be seen, as by the replay of a CUDA graph."
_COPIES = "The optimizer updates copies of the model's parameters, such as float32 master weights."


class Gradients:
    """The one writer of what a `Followed` says of its gradient."""

    def __init__(self, context: Context, updaters: Updaters, loaders: LoaderSensor, eval_parts: EvalParts) -> None:
        self.movement = Movement(context.sampling, updaters)
        self.is_following = True
        self.unstepped: dict[int, Tracked] = {}
        """By number: the updaters that have been fed and have never stepped, so may be updated by hand."""
        self._context = context
        self._updaters = updaters
        self._loaders = loaders
        self._eval_parts = eval_parts
        self._with_unused: dict[int, Tracked] = {}
        self._repeating: set[int] = set()
        """The numbers of the optimizers that have seemed to apply a gradient again."""
        self._hidden: set[int] = set()
        """The numbers of the updaters whose gradients an engine has put aside."""
        self._latest_applied: list[Followed] = []
        self._reads_of_altered = ReadAllowance(_READS_OF_ALTERED)
        self._fed_at = ""
        self._cleared_at = ""

    def give_up(self, reason: str, *more: Aspect) -> None:
        """Stop following gradients, since what is seen of them from now on could mislead."""
        self.is_following = False
        self.unstepped.clear()
        self._with_unused.clear()
        self._context.cannot_follow(reason, Aspect.GRADIENT_USE, Aspect.GRADIENT_AGE, *more)

    def is_settled(self) -> bool:
        """Return whether no gradient's fate is open."""
        awake = self._updaters.awake
        while self._with_unused and (number := next(iter(self._with_unused))) not in awake:
            del self._with_unused[number]
        return not self._with_unused and not any(tracked.is_confirmed for tracked in self.unstepped.values())

    def note_clearing(self, place: str) -> None:
        self._cleared_at = place

    def find_unchanged(self) -> list[Followed]:
        """Return the parameters to give `note_clipping`: those whose gradient is open, or as an update has left it."""
        found = []
        for tracked in self.unstepped.values():
            found += [followed for followed in tracked.followed if followed.gradient_is_unused]
        latest = self._latest_applied if self._context.sampling.is_examining else []
        for followed in latest:
            tensor = followed.tensor() if followed.gradient_was_applied else None
            if tensor is not None and gradient_stamp(tensor) == followed.gradient:
                found.append(followed)
        return found

    def stamps(self) -> dict[Updater, list[Stamp | None]]:
        """Return what shows a change to each updater's gradients, if this step is examined."""
        found = {}
        for tracked in self._updaters.awake.values() if self._context.sampling.is_examining else ():
            tensors = (followed.tensor() for followed in tracked.followed)
            found[tracked.updater] = [gradient_stamp(tensor) for tensor in tensors if tensor is not None]
        return found

    def are_unused(self, updater: Updater) -> bool:
        return updater.number in self._with_unused

    def note_clipping(self, parameters: list[Followed]) -> None:
        """Take clipped gradients as they now are, so that the change is taken neither for a clearing nor for a use."""
        for followed in parameters:
            if (tensor := followed.tensor()) is not None:
                followed.gradient = gradient_stamp(tensor)

    def look_away(self, tracked: Tracked) -> None:
        """Look a last time before a forward pass, after which an engine hides the gradients until the backward pass."""
        self.look(tracked)
        self._hidden.add(tracked.number)

    def look_after_zeroing(self, tracked: Tracked, *, is_in_place: bool) -> None:
        """Look after a `zero_grad` that may have been for this updater's parameters."""
        if tracked.number not in self._hidden:
            self.look(tracked, after_zeroing=is_in_place)
            return
        for followed in tracked.followed:
            followed.gradient_was_applied = False
            followed.gradient_is_unused = False
        self._note_unused(tracked)
        self._emit_clear([followed.number for followed in tracked.followed])

    def look_before_step(self, tracked: Tracked) -> None:
        self._hidden.discard(tracked.number)
        self.unstepped.pop(tracked.number, None)  # Whatever has moved its weights so far, the optimizer steps too.
        self.look(tracked)
        self._give_up_on_altered(tracked)

    def _give_up_on_altered(self, tracked: Tracked) -> None:
        """Say that gradients' age is unknown, if applied ones have changed and are not zero."""
        altered = [followed for followed in tracked.followed if followed.is_altered]
        for followed in altered:
            followed.is_altered = False
        # An optimizer's copies are filled anew at each step. The model's own gradients are followed instead.
        own = [followed for followed in altered if followed.is_of_the_model or not tracked.model_ids]
        tensor = own[0].tensor() if own and tracked.is_confirmed else None
        if tensor is None or not self._context.sampling.may_read(self._reads_of_altered):
            return
        if not read_if_zero(gradient_of(tensor)):
            self._context.cannot_follow(_ALTERED, Aspect.GRADIENT_AGE)

    def look_at_all(self) -> None:
        self._updaters.settle()
        for tracked in list(self._updaters.awake.values()):
            self.look(tracked)

    def look(self, tracked: Tracked, *, after_zeroing: bool = False) -> None:
        """Find what has happened to an updater's weights and gradients since they were last seen."""
        if not self.is_following or tracked.number in self._hidden:
            return
        if tracked.number in self.unstepped:
            self._look_for_update_by_hand(tracked)
        used = []
        cleared = []
        is_replaced = False
        for followed in tracked.followed:
            tensor = followed.tensor()
            was_unused = followed.gradient_is_unused
            if tensor is None:
                is_replaced = True
                used += [followed.number] * was_unused
                continue
            version = version_of(tensor)
            stamp = gradient_stamp(tensor)
            is_used = was_unused and version != followed.version
            if stamp != followed.gradient:
                if stamp is None or after_zeroing:
                    cleared.append(followed.number)
                    followed.gradient_is_unused = False
                    if was_unused and not is_used:
                        is_used = followed.is_of_the_model or self.movement.was_perturbed(tracked)
                elif followed.gradient is None or stamp.identity != followed.gradient.identity:
                    is_used = True  # The user has put a gradient there, which may be made from the last.
                is_left = stamp is not None and not after_zeroing
                followed.is_altered = is_left and (followed.is_altered or followed.gradient_was_applied)
                followed.gradient = stamp
                followed.gradient_was_applied = False
            followed.version = version
            if is_used:
                followed.gradient_is_unused = False
                used.append(followed.number)
        if used and tracked.is_confirmed:
            self._context.emit(GradientUse(tuple(used), (tracked.number,)))
        if cleared and tracked.is_confirmed:
            self._emit_clear(cleared)
        if is_replaced:
            self._updaters.read(tracked)
        if used or cleared:
            self._note_unused(tracked)

    def _note_unused(self, tracked: Tracked) -> None:
        if tracked.is_confirmed and any(followed.gradient_is_unused for followed in tracked.followed):
            self._with_unused[tracked.number] = tracked
        else:
            self._with_unused.pop(tracked.number, None)

    def _emit_clear(self, parameters: list[int]) -> None:
        position = self._context.position
        step = self._updaters.step
        in_closure = step is not None and position.backward_passes > step.backward_passes
        self._context.emit(Clear(tuple(parameters), position.when(self._cleared_at), in_closure))

    # Backward passes.

    def find_stale(self) -> set[int]:
        """Return the parameters that still hold a gradient which an update has applied."""
        stale: set[int] = set()
        if not self.is_following:
            return stale
        for tracked in self._updaters.awake.values():
            self._give_up_on_altered(tracked)
            for followed in tracked.followed:
                if not followed.gradient_was_applied or followed.is_written_unseen:
                    continue
                # One that may be written by hand keeps its last read, for the comparison at its next step.
                may_read = followed.has_had_gradient or followed.reads.left > 1
                if not (may_read and self._is_zeroed(followed)):
                    stale.add(followed.number)
        return stale

    def _is_zeroed(self, followed: Followed) -> bool:
        tensor = followed.tensor()
        if tensor is None or not self._context.sampling.may_read(followed.reads):
            return False
        if not read_if_zero(gradient_of(tensor)):
            return False
        followed.is_written_unseen = True
        self._emit_clear([followed.number])
        return True

    def find_fed(self, place: str, *, has_failed: bool = False) -> dict[Tracked, list[Followed]]:
        """Return, after a backward pass, the parameters that it gave gradients to."""
        self._fed_at = place
        self.unstepped = {key: tracked for key, tracked in self.unstepped.items() if key in self._updaters.awake}
        found = {}
        if self.is_following:
            for tracked in list(self._updaters.awake.values()):
                fed = []
                was_hidden = tracked.number in self._hidden
                for followed in tracked.followed:
                    tensor = followed.tensor()
                    stamp = None if tensor is None else gradient_stamp(tensor)
                    if tensor is not None and stamp is not None and (was_hidden or stamp != followed.gradient):
                        followed.gradient = stamp
                        followed.version = version_of(tensor)
                        followed.gradient_was_applied = False
                        fed.append(followed)
                if fed and not has_failed:
                    found[tracked] = fed
                    self._feed(tracked, fed)
        self._hidden.clear()
        return found

    def _feed(self, tracked: Tracked, fed: list[Followed]) -> None:
        for followed in fed:
            followed.has_had_gradient = True
            followed.gradient_is_unused = True
        self._updaters.wake(tracked)
        self._note_unused(tracked)
        self.movement.note_backward(tracked, fed, ran_in_eval_mode=self._eval_parts.is_waiting)
        if not tracked.steps:
            self.unstepped[tracked.number] = tracked
            if tracked.is_optimizer and not tracked.updates and self.movement.moves_unseen(tracked):
                self.use(tracked)

    def catch_up(self, stepped_last: object, *, was_fed_last: bool) -> dict[Tracked, list[Followed]]:
        """Take the gradients as they stand after calls that were only timed. Return those that were just fed."""
        found = {}
        self._hidden.clear()
        if self.is_following:
            for tracked in list(self._updaters.awake.values()):
                self.movement.forget_backward(tracked)
                for followed in tracked.followed:
                    if (tensor := followed.tensor()) is not None:
                        followed.version = version_of(tensor)
                        followed.gradient = gradient_stamp(tensor)
                        followed.gradient_was_applied = followed.gradient is not None and tracked.number == stepped_last
                        followed.applied_values = None
                fed = [followed for followed in tracked.followed if followed.gradient and followed.has_had_gradient]
                if fed and was_fed_last and tracked.steps:
                    found[tracked] = fed
                    self._feed(tracked, fed)
        return found

    # Updates.

    def use(self, tracked: Tracked) -> None:
        """Count an updater's gradients as used, without an update."""
        for followed in tracked.followed:
            followed.gradient_is_unused = False
        self._note_unused(tracked)
        self._context.emit(GradientUse(tuple(followed.number for followed in tracked.followed), (tracked.number,)))

    def find_repeated(self, tracked: Tracked, applied: list[Followed], *, had_backward: bool) -> tuple[list[int], bool]:
        """Return those of the `applied` gradients that a step has taken again, and whether their values prove that."""
        repeated = []
        is_proven = True
        is_written = False
        if self.is_following:
            for followed in applied:
                tensor = followed.tensor()
                if tensor is None or followed.is_written_unseen:
                    continue
                if followed.reads.left > 0:
                    is_comparable = followed.applied_values is not None and gradient_stamp(tensor) == followed.gradient
                    if is_comparable and self._context.sampling.may_read(followed.reads):
                        now = read(copy_some_values(gradient_of(tensor)))
                        if not any(now):
                            continue
                        is_written |= differ(read(followed.applied_values), now)
                    elif self._is_zeroed(followed):
                        continue
                    else:
                        is_proven = False
                repeated.append(followed.number)
        if repeated and len(self._repeating) < KEPT:
            self._repeating.add(tracked.number)
        if not is_written:
            return repeated, is_proven
        for followed in applied:
            followed.is_written_unseen = True
        # After a backward pass, these may be copies of gradients that can be followed on the model.
        if not had_backward or any(followed.has_had_gradient for followed in applied):
            self._context.cannot_follow(_WRITTEN_UNSEEN, Aspect.GRADIENT_USE, Aspect.GRADIENT_AGE)
        return [], True

    def apply(self, tracked: Tracked, sharers: Iterable[Tracked]) -> list[Followed]:
        """Take note of an optimizer's step. Return its parameters that had gradients."""
        self.unstepped.pop(tracked.number, None)
        self.movement.note_step(tracked)
        # The next step may come without a backward pass, and then has to be compared with this one.
        keeps_values = tracked.number in self._repeating or tracked.steps < _FIRST_STEPS
        taken = self._mark_applied(tracked.followed, keeps_values=keeps_values)
        self._latest_applied = list(taken)
        self._note_unused(tracked)
        if any(not followed.has_had_gradient for followed in taken):
            for hand in self.unstepped.values():
                if not hand.is_optimizer:
                    self.movement.note_step_on_copies(tracked, hand)
        for sharer in sharers:
            shared = [followed for followed in sharer.followed if tracked.has(followed.identity)]
            taken += self._mark_applied(shared, keeps_values=sharer.number in self._repeating)
            self.unstepped.pop(sharer.number, None)
            self._note_unused(sharer)
        return taken

    def _mark_applied(self, parameters: list[Followed], *, keeps_values: bool) -> list[Followed]:
        taken = []
        may_copy = keeps_values and self._context.sampling.may_copy()
        for followed in parameters:
            followed.gradient_is_unused = False
            if (tensor := followed.tensor()) is None:
                continue
            followed.version = version_of(tensor)
            followed.gradient = gradient_stamp(tensor)
            followed.gradient_was_applied = followed.gradient is not None
            followed.applied_values = None
            if followed.gradient is not None:
                taken.append(followed)
                if may_copy and followed.reads.left > 0:
                    followed.applied_values = copy_some_values(gradient_of(tensor))
        return taken

    def look_for_updates_by_hand(self) -> None:
        for tracked in list(self.unstepped.values()):
            self._look_for_update_by_hand(tracked)

    def _look_for_update_by_hand(self, tracked: Tracked) -> None:
        updaters = self._updaters
        if not tracked.is_optimizer and any(updaters.is_owned(followed.identity) for followed in tracked.followed):
            del self.unstepped[tracked.number]  # An optimizer has been made since.
            updaters.mark_changed(tracked)
            return
        move = self.movement.since_backward(tracked)
        if move is Move.NONE:
            return
        taken = [followed for followed in tracked.followed if followed.gradient_is_unused]
        for followed in taken:
            followed.gradient_is_unused = False
            # If the gradient has changed too, the next look takes this back.
            followed.gradient_was_applied = move is not Move.LIKELY_UPDATE
        self._note_unused(tracked)
        if move is Move.COPY and (optimizer := self.movement.optimizer_of_copies(tracked)):
            del self.unstepped[tracked.number]
            updaters.link(optimizer, tracked)
            self._context.cannot_follow(_COPIES, Aspect.GRADIENT_USE, Aspect.OWNERSHIP)
            return
        if move is Move.LIKELY_UPDATE:  # It is counted, and proves nothing.
            self.use(tracked)
            taken = []
        position = self._context.position
        self._eval_parts.note_update(tracked)
        updaters.count_update(tracked, is_step=False)
        event = Update(
            tracked.updater,
            tuple(followed.number for followed in taken),
            unfed_parts=self._eval_parts.unfed,
            is_by_hand=True,
            when=position.when(self._fed_at),
            loader=self._loaders.current_pass,
            batch=position.batches,
        )
        self._context.emit(event)
        position.count_update(tracked.updates)
