"""Lists the small changes that can be made to the functions of a file, and makes one."""

import ast
import copy
import random
from dataclasses import dataclass
from types import CodeType

AREAS = (
    "loops/**/*.py",
    "trainer/connectors/logger_connector/*.py",
    "trainer/connectors/data_connector.py",
    "utilities/combined_loader.py",
    "utilities/data.py",
    "trainer/connectors/checkpoint_connector.py",
    "core/saving.py",
    "callbacks/*.py",
)
_DROPPED = (ast.Assign, ast.AugAssign, ast.Break, ast.Continue, ast.Raise)
_OTHER_BOUND = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


@dataclass(frozen=True)
class Mutation:
    path: str
    """From the package's folder."""
    lines: range
    kind: str
    place: int
    """The changed node's place in `ast.walk` of the file."""
    before: str
    after: str

    def __str__(self):
        before, after = (" ".join(text.split())[:100] for text in (self.before, self.after))
        return f"{self.path}:{self.lines.start} {self.kind}: `{before}` -> `{after}`"


def drawn(package, seed):
    """Return every mutation of the package's areas, in an order that the seed decides."""
    paths = sorted({path for area in AREAS for path in package.glob(area)})
    found = [each for path in paths for each in mutations_of(path.relative_to(package).as_posix(), path.read_bytes())]
    random.Random(seed).shuffle(found)
    return found


def mutations_of(path, source):
    nodes = list(ast.walk(ast.parse(source)))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    in_functions = {node for function in functions for statement in function.body for node in ast.walk(statement)}
    conditions = _conditions(nodes)
    for place, node in enumerate(nodes):
        if node in in_functions:
            for kind, new in _replacements(node, node in conditions).items():
                lines = range(node.lineno, node.end_lineno + 1)
                yield Mutation(path, lines, kind, place, ast.unparse(node), ast.unparse(new))


def mutated(source, mutation):
    """Return the changed file's tree, in which each line has its old number."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    old = nodes[mutation.place]
    new = _replacements(old, old in _conditions(nodes))[mutation.kind]
    if mutation.kind == "drop":  # Under `if False`, so that a function keeps the variables that it closes over.
        new = ast.If(ast.Constant(False), [old], [])
    ast.copy_location(new, old)

    class Replacer(ast.NodeTransformer):
        def visit(self, node):
            return new if node is old else self.generic_visit(node)

    return ast.fix_missing_locations(Replacer().visit(tree))


def apply(mutation, path, functions):
    """Give the changed code to those of `functions`, which come from the file at `path`, that hold the mutation."""
    module = compile(mutated(path.read_bytes(), mutation), str(path), "exec", dont_inherit=True)
    changed = {(code.co_qualname, code.co_firstlineno): code for code in _codes_in(module)}
    for function in functions:
        code = function.__code__
        last_line = max(end or 0 for _, end, _, _ in code.co_positions())
        if code.co_name != "<lambda>" and code.co_firstlineno <= mutation.lines.start <= last_line:
            function.__code__ = changed[code.co_qualname, code.co_firstlineno]


def _codes_in(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _conditions(nodes):
    return {node.test for node in nodes if isinstance(node, ast.If | ast.IfExp | ast.While)}


def _replacements(node, is_condition):
    """Return what may take the node's place, by the kind of change."""
    found = {}
    if isinstance(node, _DROPPED) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        found["drop"] = ast.Pass()
    if is_condition:
        found["flip"] = ast.UnaryOp(ast.Not(), node)
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _OTHER_BOUND:
        found["bound"] = copy.copy(node)
        found["bound"].ops = [_OTHER_BOUND[type(node.ops[0])](), *node.ops[1:]]
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)
    if is_sum and isinstance(node.right, ast.Constant) and node.right.value == 1:
        found["bound"] = node.left
    return found
