"""The checks of a watched run: for each, its rule, the harm of a breach, and the fix."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pydantic import BaseModel

from conformance.rules import CountingRule, Violation, fetching, gradients, hooks, modes, samples
from conformance.trace import Kind
from spec import Level

_MOST_FINDINGS = 5


class Check(NamedTuple):
    rule: Callable[[], CountingRule] | None
    """`None` where a trainer's integration runs the rule for each call, or where it takes all the ranks."""
    holds: str
    needs: str
    harm: str
    fix: str
    level: Level = Level.MUST


CHECKS = {
    "transfer/once": Check(
        None,
        "Each transfer hook runs once on each batch.",
        "a trainer's transfer hook",
        "What the hook does, such as scaling or augmenting, is applied twice or not at all.",
        "Leave the call to the trainer, and define the hook once, on the module or on the datamodule.",
    ),
    "fetch/batches_used": Check(
        fetching.BatchesUsed,
        "Each batch that is fetched is used.",
        "a loader whose batches go to a model",
        "The model never sees those samples, and the time to load them is lost.",
        "Take one batch for each step, and hand on any that were fetched ahead. Filter in the dataset or the sampler.",
    ),
    "fetch/samples_once": Check(
        samples.SamplesOnce,
        "An epoch has each sample once, however workers and ranks share it.",
        "a sampler, or a stream that several workers or ranks read",
        "An epoch has some samples several times, or lacks others, which skews training and metrics.",
        "Draw each index once, from one iterator. Shard a stream by `get_worker_info()` and by rank, and give ranks a "
        "`DistributedSampler` with one seed.",
    ),
    "fetch/own_epoch": Check(
        fetching.OwnEpoch,
        "An epoch has only batches that were fetched for it.",
        "a trainer that fetches ahead across epochs",
        "Each epoch begins with data from the last one, so samples are repeated or missed.",
        "Limit the loader itself instead of setting `max_steps_per_epoch`, or turn prefetching off.",
    ),
    "fetch/epoch_told": Check(
        fetching.EpochTold,
        "A sampler that shuffles by the epoch is told the epoch.",
        "two training epochs with a sampler that shuffles by the epoch",
        "Every epoch has the same batches in the same order.",
        "Call the sampler's `set_epoch(epoch)` before each epoch.",
    ),
    "fetch/length_kept": Check(
        fetching.LengthKept,
        "A loader gives as many batches as its length.",
        "a whole pass over a loader that has a length",
        "What goes by the length comes late or never: validation, the last update, the schedule.",
        "Make `__len__` give what this process really yields, or remove it.",
    ),
    "order/hooks_run": Check(
        hooks.HooksRun,
        "A hook that is defined runs when its occasion comes.",
        "a hook of the user's",
        "What it should do is silently left undone.",
        "Give it a name and an owner that this trainer calls, or call it yourself.",
    ),
    "order/validation_runs": Check(
        hooks.ValidationRuns,
        "A validation that is due runs.",
        "a trainer with a validation that comes due",
        "Early stopping, plateau schedulers and the best checkpoint go by old results, or by none.",
        "Make the training loader's length and batch limit match what it yields, and let no callback cancel it.",
    ),
    "order/lifecycle": Check(
        None,
        "Start hooks, steps and end hooks run in their order.",
        "a trainer's start and end hooks",
        "Hooks that keep state see an end without its start, or the same event twice.",
        "Leave calls of hooks and events to the trainer, and move shared work into a plain method.",
    ),
    "effects/gradients_applied": Check(
        gradients.GradientsApplied,
        "An update uses each backward pass.",
        "a backward pass that reaches an optimizer's parameters",
        "The model learns nothing from those batches.",
        "Call `step()` after `backward()`, and `zero_grad()` only once a step has used the gradients.",
    ),
    "effects/gradients_applied_once": Check(
        gradients.AppliedOnce,
        "No gradient is applied twice.",
        "an optimizer step",
        "Old gradients move the weights again, so the updates are too large and point the wrong way.",
        "Call `zero_grad()` after each `step()`, and step once for each gradient.",
    ),
    "effects/parameters_optimized": Check(
        gradients.ParametersOptimized,
        "A parameter that gets gradients is in an optimizer.",
        "a backward pass after an optimizer step",
        "They keep their first values, and their gradients cost time and memory.",
        "Make the optimizer from the finished model, or freeze them with `requires_grad_(False)`.",
    ),
    "effects/scheduler_steps": Check(
        gradients.SchedulerSteps,
        "A scheduler steps, for the optimizer that is in use.",
        "a learning rate scheduler that comes due",
        "The learning rate stays at its first value.",
        "Call its `step()`, or hand it to the trainer. Under manual optimization, the call is yours to make.",
    ),
    "effects/training_mode": Check(
        modes.TrainingMode,
        "A model is trained in training mode.",
        "a module's forward pass before an optimizer step",
        "Dropout is off and batch statistics stand still, so another model is trained than was meant.",
        "Call `train()` after each evaluation, and on a pretrained part that is to learn.",
    ),
    "effects/evaluation_mode": Check(
        modes.EvaluationMode,
        "A model is evaluated in eval mode.",
        "an evaluation",
        "Dropout makes the results noisy, and batch statistics learn from the evaluation data.",
        "Call `eval()` before evaluating.",
    ),
    "effects/replicas_equal": Check(
        None,
        "Ranks that start from equal weights keep them equal.",
        "several ranks that start from equal weights",
        "Each rank trains a model of its own, and the saved one has seen only a share of the data.",
        "Call the `DistributedDataParallel` wrapper, not its `.module`, and make the same updates on every rank.",
    ),
}


class Finding(BaseModel):
    text: str
    is_note: bool

    @classmethod
    def of(cls, violation: Violation) -> "Finding":
        when = violation.when
        start = "" if when is None else f"{when.place or 'In library code'}, epoch {when.epoch}, step {when.step}: "
        text = f"{start}{violation.seen}.".encode(errors="backslashreplace").decode()
        return cls(text=text, is_note=violation.is_note)


class Judgement:
    """The rules of one process, and what they have found."""

    def __init__(self) -> None:
        self.rules = {id: check.rule() for id, check in CHECKS.items() if check.rule}
        self.listeners = {id(kind): [rule for rule in self.rules.values() if kind in rule.kinds] for kind in Kind}
        """By the id of a kind of event, which is quicker to hash than the kind."""
        self._settled: dict[str, list[Violation]] = {}

    def breaches(self) -> int:
        """How often the rules of a step's effects have seen something amiss."""
        return sum(rule.breaches for id, rule in self.rules.items() if id.startswith("effects/"))

    def settle(self, id: str, violations: Iterable[Violation]) -> None:
        """Take the result of a rule that has judged one call of a trainer."""
        known = self._settled.setdefault(id, [])
        known += [each for each in violations if each.seen not in [other.seen for other in known]]
        del known[_MOST_FINDINGS:]

    def findings(self) -> dict[str, list[Finding]]:
        """For each check that had something to observe."""
        found = {id: list(rule.violations()) for id, rule in self.rules.items()}
        found = {id: each for id, each in found.items() if each or self.rules[id].observed} | self._settled
        worst_first = {id: sorted(each, key=lambda violation: violation.is_note) for id, each in found.items()}
        return {id: list(map(Finding.of, each[:_MOST_FINDINGS])) for id, each in worst_first.items()}
