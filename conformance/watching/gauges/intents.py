"""Reads the names in the user's running functions, for the methods that they speak of.

A name counts if it is that of a running function, of one that such a function calls, or of a variable that it computes.
Options and parameters do not count, since they may well be turned off.
"""

import ast
from collections.abc import Iterator
from types import CodeType

from conformance.watching.gauges.program import name_of
from conformance.watching.gauges.syntax import nodes_in, tree_of
from conformance.watching.measures.intents import Intent, IntentNamed
from conformance.watching.runtime.context import Context
from conformance.watching.runtime.places import frames_of_the_script
from conformance.watching.words import has_word

_MOST_FUNCTIONS = 64
_WHILE_RUNNING = {
    Intent.ADAPTING: r"adapt|adaptation|ttt|tent|memo",
    Intent.NEW_SCHEDULE: r"cool_?down|decay_(phase|stage|branch)",
    Intent.OVERFITTING: r"overfit",
    Intent.SHARED_PROMPTS: r"rollouts?",
}
"""These words count only in the name of a function that is running."""
_ANYWHERE = {
    Intent.BOOTSTRAP: r"bootstrap\w*|bagging",
    Intent.EXPORTING: r"onnx_export|jit\w*_save|parameters_to_vector",
    Intent.FOLDING: r"(fold|fuse)[a-z]*_(conv_)?(bn|batch_?norm)s?",
    Intent.NEW_SCHEDULE: r"re_?warm\w*|second_warm\w*|continued_pre_?train\w*",
    Intent.PSEUDO_LABELS: r"pseudo_?label\w*|self_train\w*|membership_inference|transductive",
    Intent.RANKING: r"list_?net|list_?wise|list_?mle",
    Intent.SHARED_PROMPTS: r"grpo|num_generations",
}
_OF_A_RUN = r"k?folds?|trials?|sweep|lrs?|(learning_)?rates?|decays?"


class IntentGauge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._read: set[CodeType] = set()

    def look(self) -> None:
        """Say that the running functions train."""
        for frame in frames_of_the_script():
            if len(self._read) < _MOST_FUNCTIONS and frame.f_code not in self._read:
                self._read.add(frame.f_code)
                for event in _intents_of(frame.f_code):
                    self._context.emit(event)


def _intents_of(code: CodeType) -> Iterator[IntentNamed]:
    function = code.co_qualname.rpartition("<locals>.")[2]
    tree = tree_of(code)
    nodes = [] if tree is None else list(nodes_in(ast.iter_child_nodes(tree)))
    names = list(dict.fromkeys([function, *(name for node in nodes for name in _names_at_work(node))]))
    for intent, words in _WHILE_RUNNING.items():
        if has_word(function, words):
            yield IntentNamed(intent, function)
    for intent, words in _ANYWHERE.items():
        if name := next((name for name in names if has_word(name, words)), None):
            yield IntentNamed(intent, name)
    for name, value in (choice for node in nodes for choice in _choices_in(node)):
        if has_word(name, _OF_A_RUN) and any(has_word(name_of(part), "rank") for part in ast.walk(value)):
            yield IntentNamed(Intent.SEPARATE_RUNS, name)


def _names_at_work(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Call):
        return [_dotted(node.func)]
    if isinstance(node, ast.Assign) and not _is_a_setting(node.value):
        return [name_of(target) for target in node.targets]
    return []


def _dotted(function: ast.expr) -> str:
    """Return such as `torch.jit.script.save`, without the arguments of the calls on the way."""
    if isinstance(function, ast.Call):
        return _dotted(function.func)
    if isinstance(function, ast.Attribute):
        return f"{_dotted(function.value)}.{function.attr}"
    return name_of(function)


def _is_a_setting(value: ast.expr) -> bool:
    """Return whether a value is turned off, or is copied from an option."""
    if isinstance(value, ast.Constant):
        return not value.value
    return isinstance(value, ast.Attribute)


def _choices_in(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return names, each with what decides which value it has or which of its items is taken."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.keyword(arg=str(name), value=value):
            return [(name, value)]
        case ast.For(target=ast.Name(id=name), iter=value):
            return [(name, value)]
        case ast.Subscript(value=table, slice=value):
            return [(name_of(part), value) for part in ast.walk(table)]
    return []
