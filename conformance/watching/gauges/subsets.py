"""Sums up which rows each `Subset` has, so that the ranks of a job can compare how they have split their data."""

from array import array
from typing import Any
from zlib import crc32

from conformance.watching.gauges.splits import indices_of, is_a_subset, subset_inside
from conformance.watching.measures.samples import SubsetRead
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.static import attributes_of
from conformance.watching.sensors.loaders import OpenPass

_MOST_LOOKS = 8


class SubsetGauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._looks_left = _MOST_LOOKS

    def note_begin(self, opened: OpenPass, loader: Any) -> None:
        facts = opened.loader
        is_one_of_several = facts.shared_by > 1 or self._context.position.world_size > 1
        if not is_one_of_several or opened.source.passes > 1 or not self._looks_left:
            return
        dataset = attributes_of(loader).get("dataset")
        subset = dataset if is_a_subset(dataset) else subset_inside(dataset, facts.size)
        if subset is not None and (indices := indices_of(subset)):
            self._looks_left -= 1
            whole = id(attributes_of(subset).get("dataset"))
            self._context.emit(SubsetRead(facts, whole, crc32(array("q", indices))))
