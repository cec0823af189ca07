"""Lists the values that a program may make of a measured stretch: rightly, and by each of the usual mistakes."""

from collections.abc import Iterator, Sequence
from math import sqrt
from typing import NamedTuple

from conformance.watching.checks._names import Claim, Kind
from conformance.watching.measures.figures import Quantity, Stretch, Sums, exponential

_FEWEST_BATCHES = 3
_QUANTITIES = {Kind.ACCURACY: Quantity.ACCURACY, Kind.TOP_5: Quantity.TOP_5}
_DIVIDE = "Divide by the number of samples that were scored."
_RESET = "Start the totals anew before each pass."


class Mistake(NamedTuple):
    """`seen` follows the figure's name and its value."""

    seen: str
    fix: str
    is_proof: bool = False
    """Whether no program can mean it."""
    is_of_totals: bool = True
    """Whether `scores/own_batches` may have found it too."""
    may_be_extra: bool = False
    """Whether it may be meant, if the right figure is reported beside it."""


Reading = tuple[Mistake, float]


class Counts(NamedTuple):
    """Of one loader's pass."""

    samples: int
    batches: int
    batch_size: int


def sums_for(kind: Kind, stretch: Stretch) -> list[Sums]:
    quantity = _QUANTITIES.get(kind, Quantity.LOSS)
    return [sums for sums in stretch.sums if sums.quantity is quantity and sums.terms]


def shown_as(kind: Kind, value: float) -> float:
    """Return the figure of this kind that follows from a mean."""
    if kind is Kind.ROOT:
        return sqrt(abs(value))
    return exponential(value) if kind is Kind.PERPLEXITY else value


def honest_values(claim: Claim, stretch: Stretch, sums: Sums) -> Iterator[float]:
    """Yield the means, and the sums that a program may print on purpose."""
    yield from (sums.mean, sums.of_means / sums.batches, sums.of_terms / sums.terms)
    yield from (sums.of_samples, sums.of_means, sums.of_terms)
    if sums.quantity is Quantity.LOSS:
        # Taking a short last batch for a full one moves a loss a little, and is too common to speak of.
        full = sums.first_samples * sums.batches
        yield from (sums.of_means * sums.first_samples / sums.samples, sums.of_samples / full, sums.of_terms / full)
        yield sums.of_terms / sums.samples
        if not sums.is_mean:
            yield sums.of_terms / sums.batches
    loader = stretch.loader
    if loader is not None and loader.size and loader.drops_last and stretch.is_trained:
        yield from (sums.of_samples / loader.size, sums.of_terms / loader.size)
    if stretch.is_trained and not claim.is_mean:
        yield sums.last


def mistaken_values(
    kind: Kind, stretch: Stretch, sums: Sums, earlier: Sequence[Stretch], others: Sequence[Counts]
) -> Iterator[Reading]:
    """Yield what each mistake would give. `earlier` are the stretches before this one, and `others` of other sets."""
    if stretch.loader is None and stretch.is_trained:
        return  # Nothing says where it began.
    for mistake, value in (
        *_wrong_divisors(stretch, sums, others),
        *_last_batch(stretch, sums),
        *_carried_over(stretch, sums, earlier),
    ):
        yield mistake, shown_as(kind, value)
    yield from _wrong_formulas(kind, stretch, sums)


def _wrong_divisors(stretch: Stretch, sums: Sums, others: Sequence[Counts]) -> Iterator[Reading]:
    samples = sums.samples
    batches = sums.batches
    is_share = sums.quantity is not Quantity.LOSS
    total = sums.of_samples if sums.is_mean else sums.of_terms
    size = stretch.loader.size if stretch.loader is not None else None
    if size and size != samples:
        seen = f"is divided by the dataset's {size:,} samples, though the pass had {samples:,}"
        yield Mistake(seen, _DIVIDE), total / size
    for other in others:
        seen = f"is divided by the {other.samples:,} samples of another set, and not by its own {samples:,}"
        yield Mistake(seen, _DIVIDE, is_proof=is_share), total / other.samples
        seen = f"is divided by the {other.batches:,} batches of another loader, and not by its own {batches:,}"
        yield Mistake(seen, "Divide by the length of its own loader.", is_share), sums.of_means / other.batches
        if other.batch_size != sums.first_samples:
            seen = f"counts each batch as {other.batch_size:,} samples, as another loader has them"
            mistake = Mistake(seen, "Take the size from the batch itself.", is_share)
            yield mistake, sums.of_means * other.batch_size / samples
            yield mistake, total / (other.batch_size * batches)
    if sums.is_mean and samples > batches:
        mistake = Mistake(
            "adds up each batch's mean, and divides by the samples", "Multiply each mean by its batch's size."
        )
        yield mistake, sums.of_means / samples
        yield mistake, sums.of_means / (size or samples)
        yield Mistake("adds up samples, and divides by the batches", _DIVIDE), total / batches
    if is_share and sums.last_samples < sums.first_samples:
        yield Mistake("counts the short last batch as a full one", _DIVIDE), total / (sums.first_samples * batches)
    if batches > 1:
        fix = "Divide by the number of batches."
        yield Mistake("is divided by one batch too few", fix), sums.of_means / (batches - 1)
        yield Mistake("is divided by one batch too many", fix), sums.of_means / (batches + 1)


def _last_batch(stretch: Stretch, sums: Sums) -> Iterator[Reading]:
    if sums.batches < _FEWEST_BATCHES or stretch.loader is None:
        return
    fix = "Add up all of the pass's batches."
    yield Mistake(f"is that of only the last of {sums.batches:,} batches", fix, may_be_extra=True), sums.last
    if not sums.is_mean:
        return
    mistake = Mistake("has only the last batch in it, and is divided as if it had all", fix)
    yield mistake, sums.last / sums.batches
    yield mistake, sums.last * sums.last_samples / sums.samples


def _carried_over(stretch: Stretch, sums: Sums, earlier: Sequence[Stretch]) -> Iterator[Reading]:
    same = [other for other in earlier if is_same_set(other, stretch)]
    if same and same[-1].updates < stretch.updates and (before := _counterparts(same, stretch, sums)):
        mistake = Mistake("still has the totals of earlier passes in it", _RESET, may_be_extra=True)
        if not stretch.is_trained:  # A training loss is often averaged over the whole run on purpose.
            yield from ((mistake, value) for value in _pooled([*before, sums]))
        yield from ((mistake, value) for value in _piled(before, sums))
        by_batches = by_samples = 0.0
        for each in (*before, sums):  # A total that is divided in place starts the next pass as a mean.
            by_batches = (by_batches + each.of_means) / each.batches
            by_samples = (by_samples + (each.of_samples if each.is_mean else each.of_terms)) / each.samples
        yield from ((mistake, by_batches), (mistake, by_samples))
    if (
        earlier
        and earlier[-1].is_trained != stretch.is_trained
        and (before := _counterparts(earlier[-1:], stretch, sums))
    ):
        mistake = Mistake("has both training and evaluation batches in it", _RESET, may_be_extra=True)
        yield from ((mistake, value) for value in (*_pooled([*before, sums]), *_piled(before, sums)))


def _counterparts(stretches: Sequence[Stretch], stretch: Stretch, sums: Sums) -> list[Sums]:
    """Return the sums that stand in each of these stretches where `sums` does in its own, if all have them."""
    position = [id(own) for own in stretch.sums if own.quantity is sums.quantity].index(id(sums))
    alike = [[other for other in each.sums if other.quantity is sums.quantity] for each in stretches]
    return [found[position] for found in alike] if all(len(found) > position for found in alike) else []


def _pooled(all_sums: list[Sums]) -> tuple[float, float]:
    by_samples = sum(sums.of_samples for sums in all_sums) / sum(sums.samples for sums in all_sums)
    return by_samples, sum(sums.of_means for sums in all_sums) / sum(sums.batches for sums in all_sums)


def _piled(before: list[Sums], sums: Sums) -> tuple[float, float]:
    by_samples = sum(each.of_samples for each in (*before, sums)) / sums.samples
    return by_samples, sum(each.of_means for each in (*before, sums)) / sums.batches


def _wrong_formulas(kind: Kind, stretch: Stretch, sums: Sums) -> Iterator[Reading]:
    def mistake(seen: str, fix: str, *, is_proof: bool = False) -> Mistake:
        return Mistake(seen, fix, is_proof, is_of_totals=False)

    if kind is Kind.ACCURACY:
        yield mistake("is the share of the wrong answers", "Count the right ones."), 1 - sums.mean
        seen = "compares each prediction with every label of its batch"
        broadcast = mistake(seen, "Give predictions and labels the same shape, as with `flatten()`.", is_proof=True)
        for pairs in stretch.sums:
            if pairs.quantity is Quantity.PAIRS and pairs.samples > pairs.batches:
                means = (pairs.mean, pairs.of_means / pairs.batches, pairs.of_samples / pairs.terms)
                yield from ((broadcast, value) for value in means)
                yield broadcast, _mean_share_of_pairs(pairs)
    elif kind is Kind.PERPLEXITY:
        fix = "Take `exp` once, of the mean loss."
        yield mistake("is the mean of the batches' perplexities", fix), sums.of_exponentials / sums.batches
        yield (
            mistake("is 2 to the power of a loss that is not in bits", fix),
            2 ** min(sums.of_means / sums.batches, 99),
        )
    elif kind is Kind.ROOT:
        for value in (sums.mean, sums.of_means / sums.batches):
            yield mistake("is the loss itself, without the root", "Take the square root."), value
    for other in stretch.sums:
        if kind in (Kind.LOSS, Kind.ACCURACY) and {sums.quantity, other.quantity} == {Quantity.LOSS, Quantity.ACCURACY}:
            swapped = mistake(f"is the {other.quantity.name.lower()}", "Report each under its own name.")
            yield from ((swapped, value) for value in (other.mean, other.of_means / other.batches))
        if {sums.quantity, other.quantity} == {Quantity.ACCURACY, Quantity.TOP_5}:
            seen = f"is the top-{1 if kind is Kind.TOP_5 else 5} accuracy"
            yield mistake(seen, "Report each under its own name.", is_proof=kind is Kind.TOP_5), other.mean


def _mean_share_of_pairs(pairs: Sums) -> float:
    """Return the mean over the batches of `(predicted == labels).float().mean()`, if only the last may be short."""
    of_full = (pairs.of_means - pairs.last) / pairs.first_samples
    return (of_full + pairs.last / pairs.last_samples) / pairs.batches


def is_same_set(one: Stretch, other: Stretch) -> bool:
    """Return whether two stretches are alike passes over one set, as far as that shows."""
    return set_of(one) == set_of(other)


def set_of(stretch: Stretch) -> tuple[int | None, int | None, bool]:
    loader = stretch.loader
    if loader is None:
        return None, stretch.batches, stretch.is_trained
    return loader.source, loader.batch_size, stretch.is_trained
