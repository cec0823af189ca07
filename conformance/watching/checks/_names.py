"""Reads from a reported figure's name what it claims to be."""

import re
from enum import Enum
from functools import lru_cache
from typing import NamedTuple


class Kind(Enum):
    LOSS = "loss"
    ROOT = "root of the loss"
    PERPLEXITY = "perplexity"
    ACCURACY = "accuracy"
    TOP_5 = "top-5 accuracy"


_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")
_RANK = re.compile(r"(top|acc|prec|accuracy)[-_@]([15])(?!\d)|(top) ([15])(?!\d)", re.IGNORECASE)
_KINDS = {
    Kind.TOP_5: {"top5", "acc5", "prec5", "accuracy5"},
    Kind.PERPLEXITY: {"ppl", "perplexity"},
    Kind.ROOT: {"rmse"},
    Kind.LOSS: {"loss", "mse", "mae"},
    Kind.ACCURACY: {"acc", "accuracy", "top1", "acc1", "prec1", "accuracy1"},
}
_SPLITS = {
    "training": {"train", "training", "trn"},
    "validation": {"val", "valid", "validation", "dev", "eval", "evaluation"},
    "test": {"test", "testing", "tst"},
}
_MEANS = {"avg", "average", "mean"}
_FILLING = {"epoch", "final", "set", "data", "the", "on", "of", "is", "was", "model", "network", "images", "new", "so"}
_FILLING |= {"far", "metrics", "results", "overall", "current", *_MEANS}
_PARTIAL = {"batch", "step", "iter", "last", "running", "cumulative", "cum", "ema", "smoothed", "moving", "sum"}
_PARTIAL |= {"scaled", "weighted", "std", "diff", "delta", "gap", "min", "max", "err", "error", "baseline", "chance"}
_KNOWN = _FILLING.union(["best"], *_KINDS.values(), *_SPLITS.values())


class Claim(NamedTuple):
    kind: Kind | None
    split: str
    is_best: bool
    is_mean: bool
    is_whole: bool
    """False if the name says that it is something other than a pass's own figure."""
    is_plain: bool
    """Whether each of its words is known."""
    subject: frozenset[str]
    """What is left of its words without those that only fill."""

    @property
    def is_held_out(self) -> bool:
        return self.split in ("validation", "test")


@lru_cache(maxsize=512)
def claim_of(name: str) -> Claim:
    words = {word.lower() for word in _WORD.findall(_RANK.sub(r"\1\2\3\4", name))}
    kinds = [kind for kind, known in _KINDS.items() if words & known]
    splits = [split for split, known in _SPLITS.items() if words & known]
    is_mixed = Kind.LOSS in kinds and Kind.ACCURACY in kinds
    kind = kinds[0] if kinds and not is_mixed else None
    split = splits[0] if len(splits) == 1 else ""
    subject = words - _FILLING - {"best"} - _SPLITS.get(split, set())
    if kind is Kind.ACCURACY:
        subject = subject - _KINDS[kind] | {"accuracy"}
    is_best = "best" in words
    is_whole = not is_best and not words & _PARTIAL
    return Claim(kind, split, is_best, bool(words & _MEANS), is_whole, words <= _KNOWN, frozenset(subject))
