"""Runs scenarios through an adapter, in this process."""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
from pydantic import ValidationError

from conformance.adapter import Adapter
from conformance.contract import AdapterError, Capabilities, Feature, Profile, Unsupported
from conformance.execution.global_state import restored_state
from conformance.execution.ranks import run_on_ranks
from conformance.execution.reach import Measurement, Meter
from conformance.execution.targets import load_adapter
from conformance.execution.trainer_source import named_source, running_source
from conformance.kit import Kit
from conformance.ledger import Ledger
from conformance.probes.callers import Callers
from conformance.probes.functions import find_site
from conformance.probes.workers import ending_workers
from conformance.scenario import STAGES, Scenario
from conformance.scenario.matrix import MATRIX
from spec import REGISTRY, Registry, Site

# A profiler may read a coarser clock, or count a span that nests in itself twice.
_CLOCK_SLACK = 3
_PLANTED_DELAY = 0.002


class Runner:
    """Loads an adapter, and checks what it declares and what it returns."""

    def __init__(
        self,
        source: Adapter | Callable[[], Adapter] | str,
        registry: Registry = REGISTRY,
        measurement: Measurement | None = None,
    ) -> None:
        """`source` is an adapter, its class or another function that makes one, or a `--trainer` target."""
        self._source = source
        self._registry = registry
        self._measurement = measurement
        self._meter = Meter(measurement) if measurement else None
        with _as_adapter_error(f"Loading {source if isinstance(source, str) else 'the adapter'}"):
            adapter: Any = load_adapter(source) if isinstance(source, str) else source
            if isinstance(adapter, type) or not hasattr(adapter, "describe"):
                adapter = adapter()
        self._adapter: Adapter = adapter
        with _as_adapter_error("The adapter's `describe`"):
            described = adapter.describe()
        if not isinstance(described, Capabilities):
            kind = type(described).__name__
            raise AdapterError(f"The adapter's `describe` returned a {kind}. Return a `conformance.Capabilities`.")
        self._check_names("The adapter's `hooks`", described.hooks)
        if Feature.CUSTOM_HOOKS in described.features:
            custom = {str(Site(owner, hook)) for hook in registry.custom_hooks() for owner in hook.owners}
            described = described.model_copy(update={"hooks": described.hooks | custom})
        self.capabilities = described

    def run(self, scenario: Scenario) -> Ledger:
        """Run the scenario in a new folder, here or on its ranks, and return its evidence."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            job = (scenario, Path(folder))
            if scenario.ranks == 1:
                return self.run_here(*job)
            return run_on_ranks(scenario.ranks, partial(self.run_here, *job), partial(self._pickled_run, *job))

    def find_source(self, name: str) -> Path:
        """Return the folder or file of the package with this name or, without one, of the trainer."""
        if name:
            return named_source(name)
        return running_source(partial(self.run, MATRIX["sized"]), type(self._adapter).__module__)

    def _pickled_run(self, scenario: Scenario, folder: Path) -> bytes:
        """Return the job of one rank, pickled for a new interpreter."""
        module = sys.modules.get(type(self._adapter).__module__)
        if module and module.__name__ != "__main__" and not PathFinder.find_spec(module.__name__.partition(".")[0]):
            cloudpickle.register_pickle_by_value(module)  # It was loaded by its path, as pytest can load a test file.
        job = partial(_run_anew, self._source, self._registry, self._measurement, scenario, folder)
        try:
            return bytes(cloudpickle.dumps(job))
        except Exception as error:
            raise AdapterError(
                f"After a backward pass on a machine with a GPU, ranks start as new processes, and the adapter cannot "
                f"be sent to them ({error}). Give its class, or a target such as file.py:Class."
            ) from None

    def run_here(self, scenario: Scenario, folder: Path) -> Ledger:
        """Run the scenario in this process alone, which may be one rank of several."""
        callers = Callers(type(self._adapter), outermost=__name__)
        started = time.perf_counter()
        needs_delay = scenario.delayed or (scenario.profiled and self.capabilities.profile_detail == "totals")
        ledger = Ledger(scenario, self.capabilities, planted_delay=_PLANTED_DELAY * needs_delay)
        if self._meter:
            self._meter.begin(scenario)
        with restored_state(ledger.left_behind), ending_workers():
            kit = Kit(ledger, self._registry, callers, folder)
            try:
                with _as_adapter_error("The adapter's `run`"), _at_home(scenario, folder), _never_requeued():
                    profile = self._adapter.run(scenario, kit)
            except Unsupported as reason:
                if scenario.is_basic():
                    raise AdapterError(
                        f"The adapter declined plain training on one loader ({reason}). No trainer can waive that."
                    ) from None
                raise
            finally:
                if self._meter:
                    self._meter.save()
        callers.check()
        raised = any(outcome.error for outcome in ledger.outcomes.values())
        if len(ledger.outcomes) < len(scenario.calls) and not raised:
            raise AdapterError("The adapter's `run` left calls out. Make each of `kit.calls()` in `kit.attempt`.")
        if scenario.profiled:
            ledger.profile = self._checked(profile, time.perf_counter() - started)
        return ledger

    def _checked(self, profile: object, seconds: float) -> Profile:
        """Return the adapter's profile, unless it is missing, names no known hook, or outlasts the run."""
        if not isinstance(profile, Profile):
            raise AdapterError(
                "The adapter declares a profiler, but its `run` returned no profile. "
                "Return a `conformance.Profile` when `scenario.profiled` is set."
            )
        subjects = {subject for row in profile.rows for subject in row.subjects}
        self._check_names("A profile row's `subjects`", subjects - {f"fetch.{stage}" for stage in STAGES})
        for row in profile.rows:
            if row.subjects and row.total_time > seconds * _CLOCK_SLACK:
                raise AdapterError(
                    f"The `total_time` of the profile row {row.name!r} is longer than the whole run. "
                    "Return what the trainer's profiler measured in this run, in seconds."
                )
        return profile

    def _check_names(self, field: str, names: Set[str]) -> None:
        """Raise, with advice, for the first of the names that is not in the registry."""
        for name in sorted(names - set(map(str, self._registry.sites()))):
            try:
                find_site(self._registry, name)
            except AdapterError as error:
                raise AdapterError(f"{field}: {error}") from None


@contextmanager
def _at_home(scenario: Scenario, folder: Path) -> Iterator[None]:
    """Where a scenario has a path with `~`, files go to its own folder, whether or not the trainer expands that."""
    with ExitStack() as changes:
        if scenario.checkpointing and scenario.checkpointing.in_home:
            changes.enter_context(patch.dict(os.environ, HOME=str(folder), USERPROFILE=str(folder)))
            changes.enter_context(chdir(folder))
        yield


@contextmanager
def _never_requeued() -> Iterator[None]:
    """Inside a SLURM job, give it the name by which trainers know that they need not save anything for a requeue."""
    with ExitStack() as changes:
        if "SLURM_JOB_ID" in os.environ:
            changes.enter_context(patch.dict(os.environ, SLURM_JOB_NAME="interactive"))
        yield


def _run_anew(
    source: Any, registry: Registry, measurement: Measurement | None, scenario: Scenario, folder: Path
) -> Ledger:
    return Runner(source, registry, measurement).run_here(scenario, folder)


@contextmanager
def _as_adapter_error(activity: str) -> Iterator[None]:
    """Turn anything raised in the block into a short `AdapterError` that says where, and what to do."""
    try:
        yield
    except (AdapterError, Unsupported):
        raise
    except ModuleNotFoundError as error:
        raise AdapterError(
            f"{activity} needs the module {error.name!r}, which is not installed here. Install its package; "
            "under tox, add `-x testenv:conformance.deps+=PACKAGE` before the `--`."
        ) from error
    except ValidationError as error:
        problems = "; ".join(
            f"`{'.'.join(map(str, problem['loc']))}`: {problem['msg']}" for problem in error.errors()[:3]
        )
        raise AdapterError(f"{activity} built an invalid `{error.title}`. Correct {problems}.") from error
    except (Exception, SystemExit) as error:
        place = "" if isinstance(error, SyntaxError) else f" at {_place(error)}"
        raise AdapterError(f"{activity} raised {type(error).__name__}: {error}{place}. Fix the adapter.") from error


def _place(error: BaseException) -> str:
    """Return the error's innermost line under the working folder, which is the user's own, or else of all."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [
        (path.resolve().relative_to(Path.cwd()), line)
        for path, line in frames
        if path.resolve().is_relative_to(Path.cwd()) and "site-packages" not in path.parts
    ]
    return "{}:{}".format(*(own or frames)[-1])
