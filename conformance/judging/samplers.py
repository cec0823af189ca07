"""Fits a scenario about `set_epoch` to the samplers that the trainer takes care of."""

from dataclasses import replace
from typing import Any

from conformance.contract import Unsupported
from conformance.judging.judge import Judge
from conformance.scenario import STAGES, Call, Scenario


def require_told_samplers(each: Scenario, judge: Judge) -> Scenario:
    if judge.capabilities.sets_sampler_epoch == "never":
        raise Unsupported("The trainer leaves `set_epoch` to its user.")
    if judge.capabilities.sets_sampler_epoch == "always":
        return each
    return replace(each, calls=tuple(map(_with_distributed_samplers, each.calls)))


def _with_distributed_samplers(call: Call) -> Call:
    loaders: dict[str, Any] = {
        stage: tuple(replace(each, distributed=each.epoch_sampler) for each in call.loaders(stage)) for stage in STAGES
    }
    return replace(call, **loaders)
