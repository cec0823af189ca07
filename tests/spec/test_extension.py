"""Hooks that users add, in Python or from a file."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from spec import REGISTRY, FileError, Hook, Registry, load_registry
from tests.conftest import ROOT
from tests.suite.commands import ENVIRONMENT

TOML = (ROOT / "docs/examples/custom_hook/hooks.toml").read_text().replace("unusually", "unusuallé")
JSON = json.dumps(tomllib.loads(TOML), indent=1, ensure_ascii=False)
SOUND = {"name": "on_thing", "doc": "Runs.", "owners": ["module"]}


@pytest.mark.parametrize(("name", "text"), [("hooks.toml", TOML), ("hooks.json", JSON), ("hooks.txt", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_as_people_save_it(name, text, encoding):
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    (hook,) = load_registry(name).custom_hooks()
    assert (hook.name, hook.owners, hook.logging.allowed_on_step) == ("on_hard_batch", ("callback", "module"), (False,))
    assert "unusuallé" in hook.doc


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"owners": ["modul"]}, "`owners`: Input should be 'module'"),
        ({"owners": "module"}, "`owners`: Input should be a list"),
        ({"owners": ["strategy"]}, "`owners`: choose from module"),
        ({"owners": ["callback"], "calling": "provider"}, "`owners`: only a module or a datamodule"),
        ({"profile": True}, "`profile`: there is no such field. Use `profiled`"),
        ({"name": "first"}, "`name`: an earlier entry has it too"),
        ({"name": "training_step"}, "`name`: the registry has that hook already"),
        ({"name": "on thing"}, "`name`: 'on thing' is not a valid Python name"),
        ({"parameters": [f"p{number}" for number in range(101)]}, "`parameters`: it is over the limit of 100 items"),
        ({"parameters": [{"name": "x", "annotation": "[" * 1001}]}, "`parameters`: a text is over the limit of 1,000"),
        ({"doc": "x" * 100_001}, "`doc`: a text is over the limit of 100,000"),
        ({"phase": "foward"}, "`phase`: Input should be 'fetch'"),
        ({"is_step": True}, "`is_step`: there is no such field"),
        ({"doc": ""}, "`doc`: "),
        ({"default": "required"}, "`default`: choose nothing"),
        ({"parameters": ["trainer"]}, "`parameters`: leave out"),
        ({"parameters": [{"nam": "x"}]}, "`parameters.name`: Field required"),
        ({"returns": "int\n```"}, "on one line"),
        ({"logging": {"allowed_on_step": [True]}}, "`logging.allowed_on_epoch`: Field required"),
    ],
)
def test_a_mistake_names_the_entry_and_the_field(changes, message):
    Path("hooks.json").write_text(json.dumps({"hook": [{**SOUND, "name": "first"}, {**SOUND, **changes}]}))
    with pytest.raises(FileError, match=rf"^hooks.json, hook 2 \({changes.get('name', 'on_thing')}\): ") as raised:
        load_registry("hooks.json")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "declares no hook"),
        ("[[hook]\n", "not valid TOML.*line 1"),
        ("[hook]\nname = 'x'", r"\[\[hook\]\]"),
        ("[[hooks]]\nname = 'x'", "unknown key 'hooks'"),
        ("format = 2", "has format 2"),
        ('{"hook": [], "hook": []}', "'hook' is given twice"),
        ('{"hook": ' + "[" * 20_000 + "]" * 20_000 + "}", "nested beyond the limit of 32"),
        (json.dumps({"hook": [SOUND] * 501}), "the limit is 500"),
    ],
    ids=range(8),
)
def test_a_file_of_the_wrong_shape(text, message):
    Path("hooks.toml").write_text(text)
    with pytest.raises(FileError, match=message):
        load_registry("hooks.toml")


def test_extending_in_python_leaves_the_standard_registry_alone():
    extended = REGISTRY.extended(Hook(**SOUND))
    assert [hook.name for hook in extended.custom_hooks()] == ["on_thing"]
    assert REGISTRY.custom_hooks() == ()
    with pytest.raises(ValueError, match=r"on_thing cannot be added\. `via_strategy`"):
        REGISTRY.extended(Hook(**SOUND, via_strategy=True))


def test_the_generator_documents_a_custom_hook_and_keeps_its_text_as_text():
    Path("hooks.toml").write_text(TOML.replace("Runs when", "<script> Runs when"), encoding="utf-8")
    command = [sys.executable, "-m", "spec.generate", "--spec", "hooks.toml", "pages"]
    subprocess.run(command, check=True, env=ENVIRONMENT)
    section = Path("pages/hooks.md").read_text(encoding="utf-8").split("### on_hard_batch")[1].split("\n## ")[0]
    for fact in (
        "&lt;script> Runs",
        "pl_module: Any, loss: float",
        "[Callback]<class>.on_hard_batch",
        "always `False`",
    ):
        assert fact in section
    assert Registry.model_validate_json(Path("pages/registry.json").read_text()) == load_registry("hooks.toml")
