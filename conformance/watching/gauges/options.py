"""Compares the command line with the program's options. It reads their source, since parsing may be long past."""

import ast
import re
import sys
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import pairwise, takewhile
from typing import NamedTuple

from conformance.watching.events import When
from conformance.watching.gauges.flow import Flow
from conformance.watching.gauges.program import Program, name_of
from conformance.watching.measures.given import Fault, Holder, OptionLost, Setting, plain
from conformance.watching.runtime.static import parts_of

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*|[A-Za-z][\w.]*(?==)")
_OFF = ("false", "no", "off", "0", "n", "f")
_LABEL = re.compile(r"(?i)(^|_)(name|comments?|notes?|tags?|id|desc|description|exp|experiment|run|rank)(_|$)")
"""These are for the record, or a launcher adds them."""
_EVALUATING = re.compile(r"(only)?(eval|evaluate|test|validate|inference)(only)?|(no|skip)train(ing)?")
_MOST_OPTIONS = 128


class Typed(NamedTuple):
    """An option on the command line."""

    option: str
    is_off: bool
    number: float | None


def typed_options() -> list[Typed]:
    """Return the options of the command line, without any text that they were given."""
    words = [word for word in parts_of(sys.argv) or () if type(word) is str][1:]
    found = []
    for word, following in pairwise([*takewhile("--".__ne__, words), ""]):
        option = _OPTION.match(word)
        if option is not None and word[option.end() :][:1] in ("", "="):
            given = word[option.end() + 1 :] if "=" in word else following
            is_number = re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", given) is not None
            found.append(Typed(option[0], given.lower() in _OFF, float(given) if is_number else None))
    return list({typed.option: typed for typed in found[:_MOST_OPTIONS]}.values())


def is_told_to_evaluate() -> bool:
    return any(_EVALUATING.fullmatch(plain(typed.option)) and not typed.is_off for typed in typed_options())


class Options:
    def __init__(self, program: Program, typed: list[Typed], settings: list[Setting], when: When) -> None:
        self._program = program
        self._when = when
        self._typed = typed
        calls = program.calls_of("add_argument") if typed else []
        self._declared = {name_of(flag): call for call in calls for flag in call.args}
        self.settings: dict[Setting, Typed] = {}
        """Those that the command line has given."""
        for option in typed:
            name = self._destination_of(option.option)
            for setting in settings:
                if setting.holder is Holder.CONFIGURATION and setting.name == name:
                    self.settings[setting] = option

    def lost(self) -> Iterator[OptionLost]:
        for setting, typed in self.settings.items():
            declared = self._declared.get(typed.option)
            when = self._when if declared is None else self._when.at(self._program.place_of(declared))
            if (overwriting := self._overwriting(setting, typed)) is not None:
                when = when.at(self._program.place_of(overwriting))
                yield OptionLost(typed.option, setting.name, Fault.OVERWRITTEN, when)
            elif (fault := self._fault_of(setting, typed, declared)) is not None:
                yield OptionLost(typed.option, setting.name, fault, when)
        yield from self._misspelt()

    def _destination_of(self, option: str) -> str:
        declared = self._declared.get(option)
        if declared is not None:
            flags = [name_of(flag) for flag in declared.args]
            option = name_of(_keyword(declared, "dest")) or next((flag for flag in flags if flag[:2] == "--"), option)
        return option.lstrip("-").rpartition(".")[2].replace("-", "_")

    def _fault_of(self, setting: Setting, typed: Typed, declared: ast.Call | None) -> Fault | None:
        program = self._program
        kind = _keyword(declared, "type")
        if typed.is_off and setting.value is True and not setting.is_text and name_of(kind) == "bool":
            return None if program.has(r"def bool\b|\.register\(.type") else Fault.TAKEN_FOR_TRUE
        if typed.is_off and setting.is_text and not setting.value and declared is not None:
            uses = Flow(program, setting).uses
            if uses.is_tested and uses.lead_nowhere and not program.has(rf"{setting.name}\W* (is|[=!]=) "):
                return Fault.KEPT_AS_TEXT
        acts_itself = not isinstance(_keyword(declared, "action"), ast.Constant | None)
        if acts_itself or _LABEL.search(setting.name) or program.has(rf"\.{setting.name}\b|\bin sys\.argv"):
            return None
        # A library that has added the option to the parser has a use for it, and so may a second parser.
        is_own = declared is not None or any(isinstance(node, ast.Name) for node in program.named(setting.name))
        if not is_own or sum(name_of(node) == typed.option for node in program.named(typed.option)) > 1:
            return None
        uses = Flow(program, setting).uses
        return Fault.UNREAD if uses.lead_nowhere and not uses.is_read else None

    def _overwriting(self, setting: Setting, typed: Typed) -> ast.AST | None:
        """Return a statement that always puts a number of its own in the place of the one that was typed."""
        if typed.number is None or setting.is_text or setting.value in (None, typed.number):
            return None
        program = self._program
        for node in program.named(setting.name):
            line = program.parent(node)
            if not isinstance(node, ast.Attribute) or name_of(node.value) != setting.path[-1]:
                continue
            if isinstance(line, ast.Assign) and isinstance(line.value, ast.Constant):
                tests = [outer.test for outer in program.around(line) if isinstance(outer, ast.If)]
                is_always = all("__name__" in ast.unparse(test) for test in tests)
                if line.value.value == setting.value and is_always and _is_first_use(program, node):
                    return line
        return None

    def _misspelt(self) -> Iterator[OptionLost]:
        program = self._program
        if not self._declared or not program.has(r"\w, _ = \w+\.parse_known_args\(\)|parse_known_args\(\)\[0\]"):
            return
        if len(program.calls_of("parse_known_args")) > 1 or program.has(r"parse_args\(|sys\.argv"):
            return
        given = {typed.option for typed in self._typed}
        flags = {plain(flag): flag for flag in self._declared if flag[:2] == "--" and flag not in given}
        for option in sorted(given):
            if option[:2] == "--" and not any(flag.startswith(option) for flag in self._declared):
                for meant in get_close_matches(plain(option), flags, 1, 0.88):
                    when = self._when.at(program.place_of(self._declared[flags[meant]]))
                    yield OptionLost(option, flags[meant], Fault.UNKNOWN, when)


def _keyword(call: ast.Call | None, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in (call.keywords if call else ()) if keyword.arg == name), None)


def _is_first_use(program: Program, store: ast.Attribute) -> bool:
    """Return whether nothing above a statement has read the option, as the first of two stages would."""
    others = [node for node in program.named(store.attr) if isinstance(node, ast.Attribute) and node is not store]
    scope = program.function_around(store)
    return not any(node.lineno < store.lineno and program.function_around(node) is scope for node in others)
