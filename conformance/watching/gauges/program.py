"""The source of the whole program, in which a name can be looked up. A file is parsed only if it has the name."""

import ast
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from conformance.watching.gauges.syntax import called_name, parse
from conformance.watching.runtime.static import attributes_of
from spec.profiling.places import is_users, place

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+\.*([\w.]*)[ \t]+)?import[ \t]+\(?([\w., ]*)")
_MOST_FILES = 400
_MOST_CHARACTERS = 4_000_000


class Program:
    def __init__(self) -> None:
        self.is_whole = True
        """False if some of the source is missing, as in a notebook, or is too much."""
        self._texts: dict[str, str] = {}
        self._size = 0
        self._parsed: set[str] = set()
        self._asked: set[str] = set()
        self._parents: dict[ast.AST, ast.AST] = {}
        self._files: dict[ast.AST, str] = {}
        self._named: defaultdict[str, list[ast.AST]] = defaultdict(list)
        self._bound: dict[ast.AST, set[str]] = {}

    def add(self, files: Iterable[str]) -> None:
        """Keep the text of these files and of the user's that they import. It may be edited while the run goes on."""
        waiting = list(files)
        folders = list(dict.fromkeys(os.path.dirname(file) for file in waiting))
        while waiting and self._has_room():
            file = waiting.pop()
            if os.path.abspath(file) in self._texts:
                continue
            text = "".join(linecache.getlines(file))
            self._texts[os.path.abspath(file)] = text
            self._size += len(text)
            self.is_whole &= os.path.isfile(file) and self._has_room()
            waiting += _imported_by(text, [os.path.dirname(file), *folders])

    def _has_room(self) -> bool:
        return len(self._texts) <= _MOST_FILES and self._size <= _MOST_CHARACTERS

    def add_loaded_modules(self) -> None:
        """Add what the program has imported by a computed name, from below the folders of its files."""
        folders = tuple({os.path.dirname(file) + os.sep for file in self._texts})
        files = (attributes_of(module).get("__file__") for module in list(sys.modules.values()))
        self.add(file for file in files if type(file) is str and file.startswith(folders) and _is_source(file))

    def has(self, pattern: str) -> bool:
        """Return whether a regular expression matches anywhere outside the comments."""
        texts = (text for text in self._texts.values() if re.search(pattern, text))
        return any(re.search(pattern, re.sub(r"(?m)(^|\s)#.*", "", text)) for text in texts)

    def named(self, name: str) -> list[ast.AST]:
        """Return the variables, attributes, texts, keywords, parameters, functions and classes of this name."""
        if name not in self._asked:
            self._asked.add(name)
            for file, text in self._texts.items():
                if file not in self._parsed and name in text:
                    self._index(file, text)
        return list(self._named.get(name, ()))

    def calls_of(self, name: str) -> list[ast.Call]:
        pairs = ((node, self.parent(node)) for node in self.named(name))
        return [call for node, call in pairs if isinstance(call, ast.Call) and call.func is node]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield all that enclose a node, from the inside out."""
        while (outer := self._parents.get(node)) is not None:
            yield outer
            node = outer

    def function_around(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.around(node) if isinstance(outer, Function)), None)

    def scope_of(self, node: ast.Name) -> Function | None:
        """Return the function whose variable this is, or `None` for a global one."""
        functions = (outer for outer in self.around(node) if isinstance(outer, Function))
        return next((function for function in functions if node.id in self._variables_of(function)), None)

    def place_of(self, node: ast.AST) -> str:
        *_, module = self.around(node)
        return place(self._files[module], getattr(node, "lineno", 1))

    def constructors_of(self, kind: ast.ClassDef, depth: int = 4) -> list[Function] | None:
        """Return the `__init__` of a class or of its bases, or `None` if that may be a library's."""
        own: list[Function] = [
            node for node in kind.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"
        ]
        return own or self.inherited_constructors(kind, depth)

    def inherited_constructors(self, kind: ast.ClassDef, depth: int = 4) -> list[Function] | None:
        found: list[Function] = []
        for base in kind.bases:
            classes = [node for node in self.named(name_of(base)) if isinstance(node, ast.ClassDef)]
            inherited = self.constructors_of(classes[0], depth - 1) if depth and classes else None
            if inherited is None:
                return None
            found += inherited
        return found

    def functions_called_by(self, call: ast.Call) -> list[Function]:
        """Return the program's own functions that have the name of the one that is called."""
        name = called_name(call)
        if name == "__init__":
            kind = next((outer for outer in self.around(call) if isinstance(outer, ast.ClassDef)), None)
            return (None if kind is None else self.inherited_constructors(kind)) or []
        found: list[Function] = []
        for node in self.named(name) if name else ():
            if isinstance(node, ast.ClassDef):
                found += self.constructors_of(node) or []
            elif isinstance(node, ast.FunctionDef):
                found.append(node)
        return found

    def _variables_of(self, function: Function) -> set[str]:
        if function not in self._bound:
            nodes = [node for node in ast.walk(function) if self.function_around(node) is function]
            names = {node.arg for node in nodes if isinstance(node, ast.arg)}
            names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
            others = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
            self._bound[function] = names - others
        return self._bound[function]

    def _index(self, file: str, text: str) -> None:
        self._parsed.add(file)
        tree = parse(file, text)
        if tree is None:
            self.is_whole = False
            return
        self._files[tree] = file
        for node in ast.walk(tree):
            for child in ast.iter_child_nodes(node):
                self._parents[child] = node
            if name := name_of(node):
                self._named[name].append(node)


def name_of(node: ast.AST | None) -> str:
    """Return the last name that a node has or is, or an empty text."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name) | ast.keyword(arg=str(name)):
            return name
        case (
            ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.alias(name=name) | ast.Constant(value=str(name))
        ):
            return name
    return ""


def _is_source(file: str) -> bool:
    return file.endswith(".py") and is_users(file)


def _imported_by(text: str, folders: list[str]) -> Iterator[str]:
    """Yield the user's files that a text imports, also in a branch that has not run."""
    for package, names in _IMPORT.findall(text):
        modules = [f"{package}.{name.split()[0]}".strip(".") for name in names.split(",") if name.strip()]
        for module in filter(None, (package, *modules)):
            loaded = attributes_of(sys.modules.get(module)).get("__file__")
            if type(loaded) is str and _is_source(loaded):
                yield loaded
            elif loaded is None:
                stems = [Path(folder, *module.split(".")) for folder in folders]
                files = [file for stem in stems for file in (f"{stem}.py", f"{stem}{os.sep}__init__.py")]
                yield from filter(os.path.isfile, files)
