"""Durations counted in logarithmic buckets: quantiles to within 1%, in constant memory, that add up across rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

GROWTH = 1.02
"""Bucket `i` holds the durations from `GROWTH ** i` up to `GROWTH ** (i + 1)` nanoseconds."""


def count_into(histogram: Counter[int], seconds: Sequence[float]) -> None:
    nanoseconds = np.maximum(np.fromiter(seconds, float, len(seconds)) * 1e9, 1)
    counts = np.bincount((np.log(nanoseconds) / np.log(GROWTH)).astype(np.intp))
    (used,) = counts.nonzero()
    histogram.update(dict(zip(used.tolist(), counts[used].tolist(), strict=True)))


def quantile(histogram: Mapping[int, int], share: float, *, if_empty: float) -> float:
    """The duration, in seconds, that `share` of the calls do not exceed."""
    remaining = share * sum(histogram.values())
    for bucket in sorted(histogram):
        remaining -= histogram[bucket]
        if remaining <= 0:
            return float(GROWTH ** (bucket + 0.5)) / 1e9
    return if_empty
