"""A private name that torch renames must not make the trainer fail on import."""

import ast
import re

from tests.conftest import ROOT


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + each.name for each in node.names)


def test_nothing_private_is_imported_from_torch():
    names = {name for path in (ROOT / "reference_trainer").rglob("*.py") for name in imported_names(path)}
    assert "torch.Tensor" in names
    assert [name for name in names if re.match(r"torch(\.\w+)*\._", name)] == []
