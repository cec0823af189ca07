"""The contract between the suite and a trainer.

The suite owns the model, the data, the hook bodies and the evidence. An adapter gives the bodies to the trainer,
translates settings, and hands back the trainer's own profile. It reports no counts, order or verdicts.
"""

from typing import TYPE_CHECKING, Protocol

from conformance.contract import AdapterError, Capabilities, Controls, Feature, Profile, ProfileRow, Unsupported
from conformance.scenario import Scenario

if TYPE_CHECKING:  # The kit imports torch.
    from conformance.kit import Kit

__all__ = ["Adapter", "AdapterError", "Capabilities", "Controls", "Feature", "Profile", "ProfileRow", "Unsupported"]


class Adapter(Protocol):
    def describe(self) -> Capabilities:
        """Static data about the trainer."""

    def run(self, scenario: Scenario, kit: "Kit") -> Profile | None:
        """Make each of `kit.calls()` through `kit.attempt`. Return the profile if `scenario.profiled`."""
