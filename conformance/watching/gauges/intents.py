"""Reads the names in the user's running functions, for the methods that they speak of."""

import dis
from types import CodeType

from conformance.watching.measures.intents import Intent, IntentNamed
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import frames_of_the_script

_MOST_FUNCTIONS = 64


class IntentGauge:
    def __init__(self, context: Context) -> None:
        self.has_looked = False
        self._context = context
        self._read: set[CodeType] = set()

    def look(self) -> None:
        """Say that the running functions train."""
        self.has_looked = True
        for frame in frames_of_the_script():
            if len(self._read) < _MOST_FUNCTIONS and frame.f_code not in self._read:
                self._read.add(frame.f_code)
                self._read_names(frame.f_code)

    def _read_names(self, code: CodeType) -> None:
        function = code.co_qualname.rpartition("<locals>.")[2]
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *_names_read_by(code))
        for intent in Intent:
            if intent.is_named_by(function, is_at_work=True):
                self._context.emit(IntentNamed(intent, function))
            elif name := next(filter(intent.is_named_by, names), None):
                self._context.emit(IntentNamed(intent, name))


def _names_read_by(code: CodeType) -> list[str]:
    """Return the globals and attributes that code uses. What it only defines or imports says nothing of this run."""
    loads = [step for step in dis.get_instructions(code) if step.opname.startswith("LOAD_")]
    return list(dict.fromkeys(step.argval for step in loads if step.opcode in dis.hasname))
