from conformance.watching.check import Check, on
from conformance.watching.events import ValidationDue


class ValidationRuns(Check):
    id = "order/validation_runs"
    holds = "A validation that is due runs."
    needs = "a trainer with a validation that comes due"
    fails_when = "On Lightning, the reference trainer or Transformers, a validation was due and skipped"
    sound = "A stop, a step limit"
    harm = "Early stopping, plateau schedulers and the best checkpoint go by old results, or by none."
    fix = "Make the training loader's length and batch limit match what it yields, and let no callback cancel it."

    @on(ValidationDue)
    def _judge(self, event: ValidationDue) -> None:
        self.observed |= event.due > 0
        if event.ran < event.due:
            seen = "a validation was due and was skipped"
            if event.has_run_dry:
                seen += ", after the training loader had ended early"
            self.report(seen, event.when, times=event.due - event.ran)
