"""What an adapter has read from its trainer."""

import re
from typing import Any

from conformance.judging.judge import expect
from conformance.ledger import Ledger
from conformance.trace import Kind


def readings(ledger: Ledger, name: str, call: int = 0) -> list[Any]:
    return [each["value"] for each in ledger.select(Kind.READING, name, call)]


def reading(ledger: Ledger, name: str, call: int = 0) -> Any:
    """Return the call's latest reading of that name. It fails if there is none."""
    values = readings(ledger, name, call)
    expect(values, f"a reading of the {name}", "none", ledger)
    return values[-1]


def console(ledger: Ledger, call: int = 0) -> str:
    """Return all that the call printed or logged, without its colours."""
    return re.sub(r"\x1b\[[\d;?]*\w", "", reading(ledger, "console", call))
