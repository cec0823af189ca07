"""Everything that is derived from the registry."""

import json
from pathlib import Path
from typing import Any

from spec.generate.interfaces import render_interfaces
from spec.generate.lifecycle_page import render_lifecycle
from spec.generate.reference_page import render_reference
from spec.generate.schema import registry_schema
from spec.registry import Registry


def _json(document: Any) -> str:
    return json.dumps(document, indent=1) + "\n"


def reference_files(registry: Registry) -> dict[str, str]:
    """The text of each file of the hook reference, by its name."""
    return {
        "hooks.md": render_reference(registry),
        "lifecycle.md": render_lifecycle(registry),
        "registry.json": _json(registry.model_dump(mode="json")),
        "registry.schema.json": _json(registry_schema()),
    }


def generated_files(registry: Registry) -> dict[Path, str]:
    """The text of each generated file, by its path from the project's root."""
    reference = {Path("docs/reference", name): text for name, text in reference_files(registry).items()}
    return {Path("spec/interfaces.py"): render_interfaces(registry), **reference}
