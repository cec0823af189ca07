import inspect
import json
import subprocess
import sys
from unittest.mock import patch

import jsonschema
import pytest
import pytorch_lightning
from pydantic import ValidationError
from pytorch_lightning.trainer.connectors.logger_connector.fx_validator import _FxValidator

from spec import REGISTRY, Hook, LoggingOptions, Owner, Parameter, Registry, RemovedHook, interfaces
from spec.generate import generated_files
from spec.tree import HookCall, Sequence
from tests.conftest import ROOT

NEW_HOOK = Hook(name="on_lunch", doc="Time to eat.", owners=(Owner.CALLBACK, Owner.MODULE))
LIGHTNING = {
    Owner.MODULE: pytorch_lightning.LightningModule,
    Owner.DATAMODULE: pytorch_lightning.LightningDataModule,
    Owner.CALLBACK: pytorch_lightning.Callback,
    Owner.STRATEGY: pytorch_lightning.strategies.Strategy,
    Owner.PRECISION: pytorch_lightning.plugins.Precision,
}
USER_SITES = [site for site in REGISTRY.sites() if not site.owner.is_component]


def changed(**fields):
    return Registry(**{**dict(REGISTRY), **fields})


def placing(*calls):
    return (*REGISTRY.lifecycle, Sequence(label="lunch", body=calls))


def public_functions(*classes):
    return {
        name for each in classes for name, value in vars(each).items() if inspect.isfunction(value) and name[0] != "_"
    }


def test_every_hook_of_lightning_is_declared():
    hooks = pytorch_lightning.core.hooks
    declared = {owner: {site.hook.name for site in REGISTRY.sites(owner)} for owner in Owner}
    assert declared[Owner.CALLBACK] == public_functions(pytorch_lightning.Callback)
    assert declared[Owner.DATAMODULE] == public_functions(hooks.DataHooks, pytorch_lightning.LightningDataModule)
    # The module's own class mixes hooks with its API, and Lightning's logging table tells them apart.
    on_the_class = public_functions(pytorch_lightning.LightningModule) & _FxValidator.functions.keys()
    assert declared[Owner.MODULE] == on_the_class | public_functions(
        hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks
    )


@pytest.mark.parametrize("site", REGISTRY.sites(), ids=str)
def test_every_declared_hook_exists_in_lightning_and_in_its_base_class(site):
    assert callable(getattr(LIGHTNING[site.owner], site.hook.name))
    assert (
        inspect.getdoc(getattr(getattr(interfaces, f"{site.owner.label}Hooks"), site.hook.name)).split()
        == site.hook.doc.split()
    )


@pytest.mark.parametrize("site", [site for site in USER_SITES if not site.hook.via_strategy], ids=str)
def test_signatures_are_lightnings(site):
    theirs = list(inspect.signature(getattr(LIGHTNING[site.owner], site.hook.name)).parameters.values())[1:]
    ours = site.hook.parameters_for(site.owner)
    assert [(each.name, each.optional) for each in ours] == [
        (each.name, each.default is not each.empty) for each in theirs
    ]


@pytest.mark.parametrize(
    "hook", {site.hook.name: site.hook for site in USER_SITES}.values(), ids=lambda hook: hook.name
)
def test_logging_options_are_lightnings(hook):
    assert (hook.logging and dict(hook.logging)) == _FxValidator.functions.get(hook.name)


@pytest.mark.parametrize("removed", REGISTRY.removed, ids=lambda hook: hook.name)
def test_removed_hooks_are_gone_from_lightning(removed):
    assert not any(hasattr(LIGHTNING[owner], removed.name) for owner in removed.owners)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hooks": (*REGISTRY.hooks, REGISTRY.hook("setup"))}, "more than once: setup"),
        (
            {"removed": (RemovedHook(name="setup", owners=("module",), replacement="x"),)},
            "more than once: module.setup",
        ),
        ({"hooks": (*REGISTRY.hooks, NEW_HOOK)}, "callback.on_lunch has no place in the lifecycle"),
        (
            {"hooks": (*REGISTRY.hooks, NEW_HOOK), "lifecycle": placing(HookCall(hook="on_lunch", owner="callback"))},
            "module.on_lunch has no place in the lifecycle",
        ),
        ({"lifecycle": placing(HookCall(hook="on_lunch"))}, "places on_lunch, which is not declared"),
        ({"lifecycle": placing(HookCall(hook="training_step", owner="callback"))}, "does not own it"),
    ],
)
def test_an_inconsistent_registry_is_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        changed(**fields)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"owners": ("module", "module")}, "an owner twice"),
        ({"owners": ("optimizer",)}, "owners"),
        ({"name": "on lunch"}, "not a valid Python name"),
        ({"profield": False}, "profield"),
        ({"parameters": (Parameter(name="a", optional=True), Parameter(name="b"))}, "required parameter after"),
        ({"replaced_by": "on_lunch"}, "not declared"),
        ({"via_strategy": True}, "not declared"),
    ],
)
def test_a_bad_record_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        REGISTRY.with_hook("on_fit_start", **changes)


@pytest.mark.parametrize("option", ["on_step", "on_epoch"])
def test_a_default_outside_the_allowed_values_is_refused(option):
    options = {
        "allowed_on_step": (True,),
        "allowed_on_epoch": (True,),
        "default_on_step": True,
        "default_on_epoch": True,
    }
    with pytest.raises(ValidationError, match=f"default_{option}=False is not in allowed_{option}"):
        LoggingOptions(**{**options, f"default_{option}": False})


def test_a_new_hook_needs_a_place_or_an_event():
    placed = changed(hooks=(*REGISTRY.hooks, NEW_HOOK), lifecycle=placing(HookCall(hook="on_lunch")))
    driven = changed(hooks=(*REGISTRY.hooks, NEW_HOOK.model_copy(update={"event_driven": True})))
    for registry in (placed, driven):
        texts = {path.name: text for path, text in generated_files(registry).items()}
        assert texts["interfaces.py"].count("def on_lunch(") == 2
        assert "### on_lunch\n\nTime to eat." in texts["hooks.md"]
        assert "on_lunch" in texts["lifecycle.md"]


def test_a_changed_copy_leaves_the_original_alone():
    assert not REGISTRY.with_hook("backward", profiled=False).hook("backward").profiled
    assert REGISTRY.hook("backward").profiled


def test_an_unknown_key_gets_a_suggestion():
    with pytest.raises(KeyError, match="Did you mean 'training_step'"):
        REGISTRY.hook("trainig_step")


def test_the_json_follows_its_schema_and_loads_back():
    text, schema = ((ROOT / "docs/reference" / name).read_text() for name in ("registry.json", "registry.schema.json"))
    document = json.loads(text)
    jsonschema.validate(document, json.loads(schema))
    assert Registry.model_validate_json(text) == REGISTRY
    for part, key, wrong in (
        (document["hooks"][0], "owners", ["optimizer"]),
        (document["lifecycle"][0]["body"][0]["body"][0], "kind", "repeat"),
    ):
        with patch.dict(part, {key: wrong}), pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(document, json.loads(schema))


def test_the_spec_imports_without_torch():
    program = "import sys, spec, spec.interfaces, spec.generate; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


def test_one_hook_closes_each_piece_of_work():
    closing = {hook.closes: hook.name for hook in REGISTRY.hooks if hook.closes}
    assert closing == {"batch": "on_train_batch_end", "validation": "on_validation_end", "epoch": "on_train_epoch_end"}
