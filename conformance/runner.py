"""Runs scenarios through an adapter, in this process."""

from __future__ import annotations

import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import ValidationError

from conformance.adapter import Adapter, AdapterError, Capabilities, Profile
from conformance.kit import Kit
from conformance.ledger import Ledger
from conformance.scenario import Scenario


class Runner:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        with blaming_the_adapter("The adapter's `describe`"):
            self.capabilities = adapter.describe()
        if not isinstance(self.capabilities, Capabilities):
            kind = type(self.capabilities).__name__
            raise AdapterError(f"The adapter's `describe` returned a {kind}. Return a `conformance.Capabilities`.")

    def run(self, scenario: Scenario) -> Ledger:
        # Whatever grad mode a trainer leaves behind ends with its scenario.
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            kit = Kit(scenario, self.capabilities, Path(folder))
            with blaming_the_adapter("The adapter's `run`"):
                profile = self._adapter.run(scenario, kit)
        ledger = kit._ledger
        raised = any(outcome.error for outcome in ledger.outcomes.values())
        if len(ledger.outcomes) < len(scenario.calls) and not raised:
            raise AdapterError("The adapter's `run` left calls out. Make each of `kit.calls()` in `kit.attempt`.")
        if scenario.profiled and not isinstance(profile, Profile):
            raise AdapterError(
                "The adapter declares a profiler, but its `run` returned no profile. "
                "Return a `conformance.Profile` when `scenario.profiled` is set."
            )
        ledger.profile = profile
        return ledger


@contextmanager
def blaming_the_adapter(activity: str) -> Iterator[None]:
    """Turn anything raised in the block into a short `AdapterError` that says where, and what to do."""
    try:
        yield
    except AdapterError:
        raise
    except ModuleNotFoundError as error:
        raise AdapterError(
            f"{activity} needs the module {error.name!r}, which is not installed here. Install its package; "
            "under tox, add `-x testenv:conformance.deps+=PACKAGE` before the `--`."
        ) from error
    except ValidationError as error:
        problems = "; ".join(f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}" for each in error.errors()[:3])
        raise AdapterError(f"{activity} built an invalid `{error.title}`. Correct {problems}.") from error
    except (Exception, SystemExit) as error:
        place = "" if isinstance(error, SyntaxError) else f" at {_place(error)}"
        raise AdapterError(f"{activity} raised {type(error).__name__}: {error}{place}. Fix the adapter.") from error


def _place(error: BaseException) -> str:
    """The innermost line under the working folder, which is the user's own, or else the innermost of all."""
    frames = [(Path(each.filename), each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    own = [
        (path.resolve().relative_to(Path.cwd()), line)
        for path, line in frames
        if path.resolve().is_relative_to(Path.cwd()) and "site-packages" not in path.parts
    ]
    return "{}:{}".format(*(own or frames)[-1])
