"""The `explore` command: its selection, its known failures and its worker processes."""

import argparse
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fnmatch import fnmatchcase

from _pytest.mark.expression import Expression

from conformance.execution.sandbox import Sandbox
from conformance.explore.explorer import Explorer, Request, parse_id
from conformance.report.files import UsageError
from conformance.report.known_failures import KnownFailures
from conformance.report.terminal import Progress
from conformance.results import Report, Result, Status
from spec import Level, Registry

_MOST_WORKERS = 8  # One process judges what they all bring.


def read_known_failures(arguments: argparse.Namespace, ids: Collection[str]) -> KnownFailures | None:
    """Return the file of known failures, if one was named. `ids` are those that this run has judged."""
    if not arguments.known_failures:
        return None
    # An id that this run did not judge is not stale.
    listed = KnownFailures(arguments.known_failures, (), updating=arguments.update_known_failures, explored=True)
    ids = {*ids, *filter(parse_id, listed.patterns())}
    return KnownFailures(arguments.known_failures, ids, updating=arguments.update_known_failures, explored=True)


def _selector(keyword: str) -> Callable[[str], bool]:
    """Return a function that says whether an id matches the expression of `-k`."""
    try:
        expression = Expression.compile(keyword)
    except Exception:  # Its type depends on pytest's version.
        raise UsageError(
            f"-k {keyword!r} could not be used. Join names of rules and features with and, or, not."
        ) from None
    return lambda text: expression.evaluate(lambda name, /, **_: name.lower() in text)


def _request(arguments: argparse.Namespace) -> Request:
    """Return what to explore. An id as `-k` is only replayed."""
    if parse_id(arguments.k):
        return Request(budget=0, replays=[arguments.k])
    known = read_known_failures(arguments, ())
    listed = known.patterns() if known else []
    selects = _selector(arguments.k) if arguments.k else None

    def stops_at(result: Result) -> bool:
        counts = arguments.strict or result.level is Level.MUST or result.status is Status.ERROR
        return bool(arguments.x and counts and not any(fnmatchcase(result.id, pattern) for pattern in listed))

    # Listed failures are replayed, so that one which has been mended shows under any seed.
    replays = [pattern for pattern in listed if parse_id(pattern) and (not selects or selects(pattern))]
    return Request(arguments.seed, arguments.budget, replays, selects, stops_at)


def explore_trainer(arguments: argparse.Namespace, registry: Registry) -> tuple[Report, bool]:
    """Explore the trainer. Return the report, and whether Ctrl-C cut the run short."""
    request = _request(arguments)
    interrupted = False
    wanted = int(arguments.n) if arguments.n.isdecimal() else _MOST_WORKERS
    count = max(1, min(wanted, _MOST_WORKERS, os.cpu_count() or 1, request.budget))
    with ExitStack() as cleanup:

        def start(_: int) -> Sandbox:
            sandbox = Sandbox(arguments.trainer, arguments.timeout, registry)
            cleanup.callback(sandbox.close)
            return sandbox

        with ThreadPoolExecutor(count) as pool:
            explorer = Explorer(list(pool.map(start, range(count))), request)
        try:
            explorer.run(Progress(verbose=bool(arguments.v)).show)
        except KeyboardInterrupt:
            interrupted = True
    report = explorer.report()
    if not (report.results or interrupted):
        what = "--budget 0 leaves nothing to judge"
        if arguments.k:
            what = f"-k {arguments.k!r} matches no rule in any scenario"
        raise UsageError(f"{what}. An id is explore/RULE.FEATURE+FEATURE.")
    return report, interrupted
