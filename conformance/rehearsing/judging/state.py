"""Compares the state with which a restart begins with the one that the job had."""

import math
from collections.abc import Iterator

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Check, Finding
from conformance.rehearsing.history import RankHistory
from conformance.rehearsing.judging.trial import RestartTrial, some_of
from conformance.rehearsing.messages import State, TensorRole, Value

_LASTING = 3
"""Feeds. A flag that is wrong for fewer is one that the loop sets for itself, as a GAN's does."""
_CHECKS = {
    TensorRole.TRAINED: catalogue.WEIGHTS,
    TensorRole.WEIGHT: catalogue.WEIGHTS,
    TensorRole.BUFFER: catalogue.BUFFERS,
    TensorRole.OPTIMIZER: catalogue.OPTIMIZER,
}


def judge_state(trial: RestartTrial) -> Iterator[Finding]:
    """Judge the tensors, scalers, gradients, modes and frozen parameters with which a restart begins."""
    expected = trial.expected or trial.saved
    seen = trial.seen
    if expected is None or seen is None:
        return
    yield from _tensors(trial, expected, seen)
    yield from _scalers(expected, seen)
    if trial.is_inside_window and 0 < expected.gradients < math.inf:
        lost = "The gradients that had been accumulated for the next update are gone."
        yield Finding(catalogue.GRADIENTS, "" if seen.gradients else lost)
    yield from _flags(trial)


def differing(trial: RestartTrial, expected: State, seen: State) -> list[str]:
    """Return the names of the weights, buffers and optimizers' states that differ, and that the job depends on."""
    later = trial.reference.updates[trial.save.updates :] or trial.reference.updates
    stepping = {update.optimizer for update in later}
    names = []
    for name, value in expected.values.items():
        other = seen.values.get(name)
        if value.role not in _CHECKS or (other is not None and other.digest == value.digest):
            continue
        if value.role is TensorRole.BUFFER and trial.rank:
            counts = False  # `DistributedDataParallel` hands out the first rank's at each forward pass.
        elif value.role is TensorRole.OPTIMIZER:
            # Pruning renames a parameter, whose state may well have come back under the other name.
            has_parameter = name.partition("` of ")[2] in seen.values
            counts = value.optimizer in stepping and (other is not None or (value.norm != 0 and has_parameter))
        else:
            counts = other is not None and (value.is_used or _is_kept_apart(name, expected, seen, trial.reference))
        if counts:
            names.append(name)
    return names


def _is_kept_apart(name: str, expected: State, seen: State, reference: RankHistory) -> bool:
    """Return whether a tensor that training does not use has a history of its own, as a moving average has.

    One that never changes is made anew by each start. A mere copy of another is filled again before it is used.
    """
    states = [feed.state for feed in reference.feeds if feed.state is not None]
    if len({state.values[name].digest for state in states if name in state.values}) < 2:
        return False
    originals = [other for state in states for other in state.values.values() if other.is_used]
    originals += [
        other for key, other in seen.values.items() if other.role is TensorRole.WEIGHT and key in expected.values
    ]
    return all(other.digest != expected.values[name].digest for other in originals)


def _tensors(trial: RestartTrial, expected: State, seen: State) -> Iterator[Finding]:
    """Judge the weights, buffers and optimizers' states. Each model that has lost some gets a finding."""
    lost: dict[Check, list[str]] = {catalogue.WEIGHTS: [], catalogue.BUFFERS: [], catalogue.AFTER_SAVE: []}
    if any(value.role is TensorRole.OPTIMIZER for value in expected.values.values()):
        lost[catalogue.OPTIMIZER] = []
    saved_as = {(value.role, value.digest) for value in (trial.saved or State()).values.values()}
    saved = {digest for _, digest in saved_as}
    others = [state for rank, state in trial.save.states.items() if rank != trial.rank]
    of_other_ranks = {value.digest for state in others for value in state.values.values()} - saved
    for name in differing(trial, expected, seen):
        role = expected.values[name].role
        if role is TensorRole.BUFFER and seen.values[name].digest in of_other_ranks:
            text = f"{name} came back with another rank's values. A distributed checkpoint keeps one rank's of each."
            yield Finding(catalogue.BUFFERS, text, is_note=True)
            continue
        # By role, since an average that is made anew from the loaded model has saved values too.
        is_as_saved = role in (TensorRole.WEIGHT, TensorRole.BUFFER) and (role, seen.values[name].digest) in saved_as
        was_changed_since = expected.values[name].digest not in saved
        lost[catalogue.AFTER_SAVE if is_as_saved and was_changed_since else _CHECKS[role]].append(name)
    for check, names in lost.items():
        if not names:
            yield Finding(check)
        elif check is catalogue.AFTER_SAVE:
            yield Finding(check, f"{some_of(names)} came back as saved, but had been changed again after the save.")
        else:
            for model, own in _by_model(names, expected).items():
                detail = _what_it_is(own[0], expected.values[own[0]], seen, trial.reference)
                holders = (path for title, path in expected.held_in.items() if f" {title}." in f" {own[0]}")
                where = "".join(f", in `{path}`," for path in holders)
                subject = f"{own[0]}{where} did not come back: {detail}."
                more = ""
                if len(own) > 2:
                    more = f" {len(own) - 1} more tensors differ too."
                elif len(own) == 2:
                    more = f" Nor did {own[1]}."
                yield Finding(check, subject + more, cause=model)


def _by_model(names: list[str], expected: State) -> dict[str, list[str]]:
    """Group tensors' names by the optimizer or the model that they belong to."""
    models: dict[str, list[str]] = {}
    for name in names:
        models.setdefault(expected.values[name].optimizer or name.replace("[", ".").split(".")[0], []).append(name)
    return models


def _what_it_is(name: str, expected: Value, seen: State, reference: RankHistory) -> str:
    """Return words on what a restart has in place of a tensor, such as an earlier value."""
    value = seen.values.get(name)
    if value is None:
        return "the optimizer has nothing for it"
    for feed in reference.feeds:
        earlier = feed.state.values.get(name) if feed.state else None
        if earlier is not None and earlier.digest == value.digest:
            return f"it is as it was after {feed.updates} updates" if feed.updates else "it has its initial value"
    if abs(value.norm - expected.norm) < 1e-3 * expected.norm:
        return f"it is close, as if rounded or stepped, with a norm of {value.norm:.12g} for {expected.norm:.12g}"
    return f"its norm is {value.norm:.6g}, and was {expected.norm:.6g}"


def _scalers(expected: State, seen: State) -> Iterator[Finding]:
    for before, after in zip(expected.scalers, seen.scalers, strict=False):
        text = ""
        if before.get("scale") != after.get("scale"):
            text = f"The scale is {after.get('scale'):g}, and was {before.get('scale'):g}."
        elif before != after:
            text = "The scale happens to be the same, but the count of updates until it grows is not."
        yield Finding(catalogue.SCALER, text)


def _flags(trial: RestartTrial) -> Iterator[Finding]:
    """Judge whether a restart has the same parameters frozen, and the same layers in eval mode."""
    feds = [(pair.expected.fed, pair.seen.fed) for pair in trial.pairs(trial.restart)]
    known = [(expected, seen) for expected, seen in feds if expected is not None and seen is not None]
    if not known:
        return
    frozen = [expected.learning & seen.frozen for expected, seen in known]
    thawed = [expected.frozen & seen.learning for expected, seen in known]
    in_eval = [expected.in_training_mode & seen.in_eval_mode for expected, seen in known]
    in_training = [expected.in_eval_mode & seen.in_training_mode for expected, seen in known]
    for check, wrong, words in (
        (catalogue.TRAINABILITY, frozen, "frozen, where the uninterrupted run trains"),
        (catalogue.TRAINABILITY, thawed, "trained, where the uninterrupted run has frozen"),
        (catalogue.MODES, in_eval, "in eval mode, where the uninterrupted run has training mode for"),
        (catalogue.MODES, in_training, "in training mode, where the uninterrupted run has eval mode for"),
    ):
        names = _lasting(wrong)
        text = ""
        if len(names) == 1:
            text = f"{names[0]} is {words} it."
        elif names:
            text = f"{some_of(names)} are {words} them."
        yield Finding(check, text, cause=words)


def _lasting(wrong: list[frozenset[str]]) -> list[str]:
    """Return the names that are wrong for several feeds, from the restart on."""
    early = frozenset().union(*wrong[:_LASTING])
    return sorted(name for name in early if sum(name in names for names in wrong) >= min(_LASTING, len(wrong)))
