"""Which samplers the trainer tells the epoch, and which epoch a batch was drawn at."""

from dataclasses import replace
from typing import Any

from conformance.contract import Unsupported
from conformance.judging.judge import Judge
from conformance.ledger import Ledger
from conformance.scenario import STAGES, Call, Scenario
from conformance.trace import Event, Kind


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


def told_epoch(ledger: Ledger, step: Event) -> int | None:
    """The epoch that the sampler had last been told when it began the pass that the step's batch is from."""
    batch = step["batches"][0]
    pulls = ledger.select(Kind.PULL, step.name, step.call)
    drawn = max((pull.at for pull in pulls if pull.at < step.at and pull["batch"] == batch), default=step.at)
    passes = ledger.select(Kind.SAMPLING, step.name, step.call)
    epochs = [each["epoch"] for each in passes if each.at < drawn and each["loader"] == batch.loader]
    return epochs[-1] if epochs else None
