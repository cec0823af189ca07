"""What attention could see is read from its weights or its bias, however the mask was made and handed on."""

from collections import Counter
from math import isnan

from conformance.watching.check import Check, on
from conformance.watching.checks._padding import Padding, find_padding, is_text
from conformance.watching.events import When
from conformance.watching.measures.graph import AttentionSight, LossGraph, Operation

_FEWEST_BATCHES = 2
_NEARLY_ALL = 0.9
_SLACK = 0.05
_OTHER_DECODERS = ("Rnn", "Fused", "Tanh", "Sigmoid", "Convolution")
_FIXES = {
    "ahead": "Give each layer a causal mask. In `scaled_dot_product_attention`, True marks what may be seen.",
    "unmasked": "Hand the padding mask on to every attention layer, as booleans.",
}


class Masks(Check):
    id = "outcome/masks"
    holds = "Attention sees the tokens that it is to see, and neither padding nor its own targets."
    needs = "attention over tokens whose embedding is trained, outside compiled code"
    fails_when = "Attention sees the padding, and not the tokens"
    sound = (
        "Padding behind a causal mask, a prefix that is seen whole, an encoder beside a decoder. Padding that is not "
        "masked is a note, as are a mask that hides everything, attention over a flipped sequence, and a language "
        "model that sees the next token"
    )
    harm = "The model reads what it will not have in use, or misses its input."
    fix = "Turn the mask around. True hides a token in `nn.MultiheadAttention`, and shows it in most other places."

    def set_up(self) -> None:
        self._batches: Counter[str] = Counter()
        """By the kind of mistake, how many have shown it."""
        self._has_seen = False
        """Whether all layers once saw something. Weights that have turned to NaN look like a mask over everything."""
        self._has_causal_layer = False
        """It is remembered, since the end of a later graph may have only the attention over a source."""
        self._padded_ends: set[bool] = set()
        """If a source and its target are padded at opposite ends, the one's right mask looks inverted for the other."""

    @on(LossGraph)
    def _graph(self, event: LossGraph) -> None:
        sights = [operation.sight for operation in event.operations if operation.sight is not None]
        texts = [other for other in event.operations if other.kind == "Embedding" and is_text(other.rows)]
        if not sights or not texts:
            return
        self.observed = True
        found: dict[str, str] = {}
        paddings = {text: find_padding(text.rows) for text in texts}
        self._padded_ends |= {padding.is_at_start for padding in paddings.values() if padding is not None}
        if len(self._padded_ends) == 1:
            for keys in {len(sight.first) for sight in sights}:
                padding = _padding_of(paddings, keys)
                for sight in sights:
                    if padding is not None and len(sight.first) == keys:
                        found |= _judge_padding(sight, padding)
        if "inverted" in found and _attends_to_a_flip(event):
            found["flipped"] = found.pop("inverted") + ", unless it reads a flipped sequence"
        if all(any(sight.first) or any(sight.last) for sight in sights):
            self._has_seen = True
        elif not self._has_seen:
            found["blind"] = "the mask of an attention layer hides every token"
        lengths = {length for text in texts for length in text.table_shape}
        over_text = [sight for sight in sights if not isnan(sight.ahead) and len(sight.first) in lengths]
        # A prefix is seen whole, however long it is, so one query that cannot see ahead is enough.
        self._has_causal_layer |= any(sight.ahead < 1 - 0.5 / len(sight.first) for sight in over_text)
        if over_text and not self._has_causal_layer and _predicts_by_attention(event, texts):
            found["ahead"] = "the model is to predict the next token, and its attention can see that token"
        for kind, seen in found.items():
            self._count(kind, seen, event.when)

    def _count(self, kind: str, seen: str, when: When) -> None:
        self._batches[kind] += 1
        if self._batches[kind] == _FEWEST_BATCHES:
            self.report(seen, when, is_note=kind != "inverted", fix=_FIXES.get(kind, ""))


def _attends_to_a_flip(graph: LossGraph) -> bool:
    """Return whether a flipped tensor goes into attention. A flipped sequence has its padding at the other end."""
    reached = [operation for operation in graph.operations if operation.kind == "Flip"]
    known = set(reached)
    for operation in reached:
        users = set(operation.users) - known
        known |= users
        reached += users
    return any(operation.sight is not None for operation in reached)


def _predicts_by_attention(graph: LossGraph, texts: list[Operation]) -> bool:
    """Return whether the targets are the next tokens, and no decoder of another kind may be what predicts them."""
    if not any(loss.matches and loss.matches[1] >= _NEARLY_ALL for loss in graph.operations):
        return False
    return len(texts) == 1 or not any(word in other.kind for other in graph.operations for word in _OTHER_DECODERS)


def _padding_of(texts: dict[Operation, Padding | None], keys: int) -> Padding | None:
    """Return the padding of the sequences of this length. If some have none, attention may be over those."""
    paddings = [padding for text, padding in texts.items() if keys in text.table_shape]
    if not paddings or any(padding is None or padding.width != keys for padding in paddings):
        return None
    return paddings[0]


def _judge_padding(sight: AttentionSight, padding: Padding) -> dict[str, str]:
    """Judge what the query at the other end sees, which is a token in every sequence."""
    seen = sight.last[::-1] if padding.is_at_start else sight.first
    if min(seen) == 1:
        return {"unmasked": f"attention sees the padding, which is {padding.share:.0%} of the tokens"}
    padded = sum(map(bool, padding.lengths)) / len(padding.lengths)
    if padded >= 1 / 2 and seen[-1] >= padded - _SLACK and max(seen[:2]) <= min(1 - padded + _SLACK, 1 / 3):
        return {"inverted": "attention sees the padding and not the tokens, so its mask is inverted"}
    return {}
