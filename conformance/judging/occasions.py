"""Ends a check that has nothing to judge: as a failure if the trainer owed the evidence, or else as unsupported."""

from typing import NoReturn

from conformance.contract import Unsupported
from conformance.judging.judge import Failure, expect
from conformance.judging.plan import plan
from conformance.ledger import Ledger
from conformance.trace import Kind


def require_validation(ledger: Ledger) -> None:
    """End the check unless a fit validated after a training step. It fails if a validation was due."""
    calls = ledger.scenario.calls
    trained: set[int] = set()
    for step in ledger.select(Kind.STEP):
        if step.name == "train":
            trained.add(step.call)
        elif step.call in trained:
            return
    fits = [call for call in calls if call.entry_point == "fit"]
    if any(not step.sanity for call in fits for step in plan(ledger, call).of("val")):
        raise Failure("a validation", "none", ledger.scenario, cause="A fit leaves out its validations.")
    raise Unsupported("No validation is due.")


def no_row_was_due(ledger: Ledger) -> NoReturn:
    """End a check of rows that none was due for. It fails if that is because the trainer made no update."""
    owes_updates = any(step.updates for step in plan(ledger).steps)
    expect(ledger.select(Kind.UPDATE) or not owes_updates, "updates, after which rows are due", "none", ledger)
    raise Unsupported("No row is due at the logger.")
