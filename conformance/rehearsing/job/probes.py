"""Experiments on a copy of the model, with one real batch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from conformance.rehearsing import catalogue
from conformance.rehearsing.job.replay import Change, ForwardReplay, LayerOutput, ModelCall, ReplayResult
from conformance.rehearsing.messages import Probed
from conformance.watching.recording.digests import tensors_in
from conformance.watching.recording.pulls import Pulled
from conformance.watching.runtime.places import here, programs_frames

_DROPS = ("dropout", "scaled_dot_product_attention", "multi_head_attention", "rrelu")
_SAME_TOKENS = 0.95
Selection = Callable[[torch.Tensor], list[torch.Tensor]]
"""Returns the part of an output that must not change, once for each way in which the output can be read."""


def probe(calls: list[ModelCall], batches: list[Pulled], targets: list[torch.Tensor]) -> list[Probed]:
    """Return what the experiments show of each module that one feed has called."""
    results: list[Probed] = []
    for call in {id(call.model): call for call in reversed(calls)}.values():
        # The user's module may refuse a copy, eval mode or a changed batch. Nothing is known of it then.
        with suppress(Exception):
            replay = ForwardReplay(call)
            for experiment in (_evaluation(replay), _samples(replay, batches, targets), _causality(replay, targets)):
                with suppress(Exception):
                    results += experiment
    return results


class _Draws(TorchFunctionMode):
    """Notes which of torch's functions draw random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.dropout = ""
        self.noise = ""
        self.is_sampling = False
        """Whether the noise follows a distribution that the model has computed, as in a variational autoencoder."""
        self._drawn: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _random_states()
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "a function")
        operands = tensors_in(args)
        if not all(map(torch.equal, before, _random_states())):
            callers = [frame.f_code for frame in programs_frames()]
            words = f"{here()}: `{name}`".removeprefix(": ")
            if any(word in name for word in _DROPS) or any("drop" in code.co_name.lower() for code in callers[:5]):
                self.dropout = self.dropout or words
            else:
                self.noise = self.noise or words
                self.is_sampling |= any("distributions" in code.co_filename for code in callers[:6])
                self.is_sampling |= "like" not in name and any(operand.grad_fn is not None for operand in operands)
                self._drawn += tensors_in(result)
        elif "mul" in name and any(operand is drawn for operand in operands for drawn in self._drawn):
            self.is_sampling |= any(operand.requires_grad for operand in operands)
        return result


def _random_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _evaluation(replay: ForwardReplay) -> Iterator[Probed]:
    """Find out whether the module gives one output for one batch in eval mode, and if not, what draws the numbers."""
    first = replay.run(seed=1)
    is_random = any(any(map(replay.differs, first.outputs, replay.run(seed=seed).outputs)) for seed in (2, 3, 4))
    draws = _Draws()
    if is_random:
        replay.run(inside=draws)
    effect = f"in eval mode, so {replay.name} gives another output for the same batch."
    yield Probed(check=catalogue.EVALUATION.id, text=draws.dropout and f"{draws.dropout} still drops values {effect}")
    if is_random and not draws.dropout:
        source = draws.noise or f"{replay.call.place}: something"
        yield Probed(check=catalogue.NOISE.id, text=f"{source} draws numbers {effect}", is_note=draws.is_sampling)
    else:
        yield Probed(check=catalogue.NOISE.id)


def _samples(replay: ForwardReplay, batches: list[Pulled], targets: list[torch.Tensor]) -> Iterator[Probed]:
    """Find out whether a sample's output depends on the others in its batch."""
    main = _main_input(replay)
    if main.dim() == 0 or _is_graph(replay, len(main)):
        return
    size = len(main)
    if batches:
        size = len(batches[0].indices) or min(batches[0].source.batch_size or 0, len(batches[0].contents.rows))
    dimensions = [dimension for dimension in range(min(2, main.dim())) if main.shape[dimension] == size]
    is_sequence = main.dim() == 3 or (main.dim() == 2 and not main.is_floating_point())
    has_one_target_each = any(target.shape[:1] == (size,) and target.numel() == size for target in targets)
    if not batches and is_sequence and not has_one_target_each:
        task = _next_token_task(replay, targets)
        dimensions = [0, 1] if task is None else [1 - task.time]  # Either time or the batch may come first.
    elif not is_sequence:
        dimensions = [dimension for dimension in dimensions if dimension == 0]
    verdicts = [_mixing(replay, main, dimension) for dimension in dimensions if main.shape[dimension] > 1]
    known = [verdict for verdict in verdicts if verdict is not None]
    if "" in known:
        yield Probed(check=catalogue.SAMPLES_APART.id)
    elif known and len(known) == len(verdicts):
        text = f"{known[0]} is the first to give a sample another output when the others in its batch change."
        yield Probed(check=catalogue.SAMPLES_APART.id, text=text)


def _is_graph(replay: ForwardReplay, rows: int) -> bool:
    """Return whether the rows are nodes or points, which come with what links them."""
    inputs = replay.call.inputs
    main = _main_input(replay)
    kept = [tensor for module in replay.call.model.modules() for tensor in module.buffers(recurse=False)]
    for tensor in (*inputs, *kept):
        is_edge_list = tensor.dim() == 2 and len(tensor) == 2 != rows and not tensor.is_floating_point()
        if tensor.layout is not torch.strided or is_edge_list:
            return True
    flat = [tensor for tensor in inputs if tensor.dim() == 2 and tensor.is_floating_point()]
    return main.dim() == 2 and any(tensor.shape == (rows, rows) for tensor in (*flat, *kept)) and len(flat + kept) > 1


def _mixing(replay: ForwardReplay, main: torch.Tensor, dimension: int) -> str | None:
    """Return where samples along a dimension affect each other: nothing if they do not, or `None` if unknown."""
    size = main.shape[dimension]
    before = replay.run()
    verdict = None
    for kept in (0, size - 1):
        # The others change places, and one of them gives way to the kept sample.
        others = [index for index in range(size) if index != kept]
        order = [kept] * (size // 2) + others[: (size - 1) - size // 2]
        order.insert(kept, kept)
        change = _reordering(main, dimension, order)
        if torch.equal(change(main), main):
            continue
        try:
            after = replay.run(change)
        except Exception:  # The model may want its batch sorted by length.
            continue
        verdict = _first_changed(replay, before, after, _sample(kept, size))
        if verdict:
            break
    return verdict


def _reordering(main: torch.Tensor, dimension: int, order: list[int]) -> Change:
    """Return the change of the main input, and of those that run along it. Any other may be meant for all samples."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:2] != main.shape[:2] or _is_mask(tensor):
            return tensor.clone()
        return tensor.index_select(dimension, torch.tensor(order, device=tensor.device))

    return change


def _main_input(replay: ForwardReplay) -> torch.Tensor:
    """Return the largest of the call's tensors that is no mask."""
    return max((tensor for tensor in replay.call.inputs if not _is_mask(tensor)), key=torch.numel)


def _is_mask(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is boolean, or square and triangular."""
    is_square = tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1 and tensor.layout is torch.strided
    return tensor.dtype == torch.bool or (is_square and not (tensor.tril(-1).any() and tensor.triu(1).any()))


def _sample(kept: int, size: int) -> Selection:
    """Return the selection of one sample's part of an output, for a batch of `size`."""

    def select(output: torch.Tensor) -> list[torch.Tensor]:
        if output.dim() == 0 or (output.shape == (size, size) and not output.is_floating_point()):
            return []
        readings = [output.select(axis, kept) for axis in range(min(2, output.dim())) if output.shape[axis] == size]
        if not readings and output.dim() <= 2 and len(output) % size == 0:  # The batch and time were flattened.
            readings = [output.reshape(size, -1)[kept], output[kept::size]]
        if output.shape == (size, size):  # It may hold each sample's likeness to each other.
            readings.append(output[kept, kept])
        return readings

    return select


def _first_changed(replay: ForwardReplay, before: ReplayResult, after: ReplayResult, select: Selection) -> str | None:
    """Return the first layer whose output has changed, if the model's has, and `None` if no output can be read."""

    def has_changed(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        return ours.shape == theirs.shape and all(map(replay.differs, select(ours), select(theirs)))

    layers = [
        (ours, theirs.output)
        for ours, theirs in zip(before.layers, after.layers, strict=False)
        if ours.name == theirs.name and ours.output.is_floating_point() and select(ours.output)
    ]
    outputs = [
        (LayerOutput(replay.name, replay.call.place, ours), theirs)
        for ours, theirs in zip(before.outputs, after.outputs, strict=False)
        if ours.is_floating_point() and select(ours)
    ]
    deciding = outputs[:1] or layers[-1:]
    if not deciding or deciding[0][0].output.shape != deciding[0][1].shape:
        return None
    if not has_changed(deciding[0][0].output, deciding[0][1]):
        return ""
    first = next(ours for ours, theirs in (*layers, *deciding) if has_changed(ours.output, theirs))
    return f"{first.place or replay.call.place}: {first.name}"


class _Task(NamedTuple):
    """The prediction of the next token."""

    tokens: torch.Tensor
    time: int
    """The dimension along which they follow each other."""
    predicted: torch.Tensor
    """Which positions have a target, as (batch, time)."""


def _next_token_task(replay: ForwardReplay, targets: list[torch.Tensor]) -> _Task | None:
    """Return the model's task, if its targets are its inputs one position on."""
    inputs = replay.call.inputs
    # A decoder's input comes after an encoder's, and only labels have negative numbers.
    for tokens in [tensor for tensor in reversed(inputs) if tensor.is_floating_point() or not (tensor < 0).any()]:
        if tokens.dim() in (2, 3):
            for time in (1, 0):
                for target in (*targets, *inputs):
                    predicted = _predicted_positions(tokens, target, time)
                    if predicted is not None:
                        return _Task(tokens, time, predicted)
    return None


def _predicted_positions(tokens: torch.Tensor, target: torch.Tensor, time: int) -> torch.Tensor | None:
    """Return which positions have the next token as their target, as (batch, time), if that is the model's task."""
    length = tokens.shape[time]
    if length < 3 or target.dtype != tokens.dtype or target is tokens:
        return None
    for steps in (length, length - 1):
        shape = [steps if axis == time else size for axis, size in enumerate(tokens.shape)]
        if target.numel() != torch.Size(shape).numel():
            continue
        wanted = _by_time(target.reshape(shape), time)[:, : length - 1]
        given = _by_time(tokens, time)
        counts = (wanted != -100).all(-1) if not tokens.is_floating_point() else torch.ones_like(wanted[..., 0]).bool()
        counts &= (wanted != -1).any(-1)
        is_next = (wanted == given[:, 1:]).all(-1)[counts].float().mean()
        is_same = (wanted == given[:, :-1]).all(-1)[counts].float().mean()
        if counts.sum() >= 4 and is_next >= _SAME_TOKENS > is_same:
            return counts
    return None


def _by_time(tensor: torch.Tensor, time: int) -> torch.Tensor:
    """Return a sequence as (batch, time, features)."""
    tensor = tensor.transpose(0, 1) if time == 0 else tensor
    return tensor.reshape(*tensor.shape[:2], -1)


def _causality(replay: ForwardReplay, targets: list[torch.Tensor]) -> Iterator[Probed]:
    """Find out whether a model that predicts the next token gives other outputs when later tokens change."""
    task = _next_token_task(replay, targets)
    if task is None:
        return
    tokens, time, predicted = task
    length = tokens.shape[time]
    is_judged = False
    for training in (False, True):
        before = replay.run(training=training)
        for cut in sorted({length // 4, length // 2, length // 2 + 1, length - 1} - {0, length}):
            earlier = predicted.clone()
            earlier[:, cut:] = False
            after = replay.run(_replacing_from(cut, tokens, time), training=training)
            place = _first_changed(replay, before, after, _positions(earlier, tokens.shape[time], time))
            is_judged |= place is not None and bool(earlier.any())
            if place:
                mode = " in training mode" if training else ""
                text = f"{place} gives other outputs before position {cut}{mode} when the tokens from there on change."
                yield Probed(check=catalogue.CAUSAL.id, text=text)
                return
    if is_judged:
        yield Probed(check=catalogue.CAUSAL.id)


def _replacing_from(cut: int, tokens: torch.Tensor, time: int) -> Change:
    """Return the change that puts other tokens at the positions from `cut` on."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        changed = tensor.clone()
        if tensor.shape == tokens.shape and tensor.dtype == tokens.dtype and torch.equal(tensor, tokens):
            later = changed.narrow(time, cut, tokens.shape[time] - cut)
            if tokens.is_floating_point():
                later.add_(tokens.std())
            else:
                known = tokens.unique()
                later.copy_(known[(torch.searchsorted(known, later.contiguous()) + 1) % len(known)])
        return changed

    return change


def _positions(chosen: torch.Tensor, length: int, time: int) -> Selection:
    """Return the selection of some positions, which are given as (batch, time) without the last."""
    size = len(chosen)
    padded = torch.cat([chosen, chosen.new_zeros(size, 1)], dim=1)

    def select(output: torch.Tensor) -> list[torch.Tensor]:
        if output.dim() == 2 and len(output) == size * length:
            output = output.reshape((size, length, -1) if time else (length, size, -1))
        readings = []
        for batch_axis, time_axis in ((0, 1), (1, 0), (0, 2)):
            if output.dim() <= max(batch_axis, time_axis):
                continue
            moved = output.movedim((batch_axis, time_axis), (0, 1))
            if moved.shape[:2] in ((size, length), (size, length - 1)):
                readings.append(moved[padded[:, : moved.shape[1]].to(output.device)])
        return readings

    return select
