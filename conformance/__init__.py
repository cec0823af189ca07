"""Judges any trainer against the hook contract. Run `python -m conformance --help`."""

from conformance import _command_path, _find_spec  # noqa: F401
from conformance.adapter import Adapter
from conformance.contract import Capabilities, Controls, Feature, Profile, ProfileRow, Unsupported
from conformance.scenario import Call, Scenario, Settings
from conformance.watching.block import Watch, watch

__all__ = [
    "Adapter",
    "Call",
    "Capabilities",
    "Controls",
    "Feature",
    "Profile",
    "ProfileRow",
    "Scenario",
    "Settings",
    "Unsupported",
    "Watch",
    "watch",
]
