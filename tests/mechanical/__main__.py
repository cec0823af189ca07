"""Mutate the installed Lightning in memory, and say for each mutant whether a check of `run` fails for it."""

import argparse
import fnmatch
import json
import multiprocessing.forkserver
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from conformance.checks import all_checks
from tests.mechanical.mutations import drawn
from tests.mechanical.survey import survey_of
from tests.mechanical.trials import outcome_of


def parsed_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.mechanical", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="decides the order of all mutants (default: 0)")
    add("--count", type=int, default=20, help="how many to judge (default: 20)")
    add("--without", type=int, nargs=2, metavar=("SEED", "COUNT"), help="leave out the mutants of that draw")
    add("--scenarios", type=int, default=120, help="give a mutant up after about that many (default: 120)")
    add("--retry", type=int, nargs="*", metavar="NUMBER", help="judge these again, or all that were not caught")
    add("--resurvey", default="", metavar="GLOB", help="the checks whose scenarios now leave other evidence")
    add("--folder", type=Path, default=Path(".tox/.mechanical"), help="keeps the survey and the outcomes so far")
    arguments = parser.parse_args()
    if arguments.count < 0 or arguments.scenarios < 1:
        parser.error("--count has to be 0 or more, and --scenarios 1 or more")
    return arguments


def main():
    arguments = parsed_arguments()
    multiprocessing.forkserver.set_forkserver_preload(["tests.mechanical.loaded"])
    multiprocessing.forkserver.ensure_running()  # Before a sandbox starts it, with less.
    package = Path(find_spec("pytorch_lightning").origin).parent
    folder = arguments.folder.resolve() / version("pytorch-lightning")
    print("Running the scenarios that the survey lacks", flush=True)
    survey = survey_of(package, folder, fnmatch.filter(all_checks(), arguments.resurvey))

    mutations = drawn(package, arguments.seed)
    if arguments.without:
        seed, count = arguments.without
        earlier = set(drawn(package, seed)[:count])
        mutations = [each for each in mutations if each not in earlier]
    (folder / "outcomes").mkdir(exist_ok=True)
    tally = Counter()
    for number, mutation in enumerate(mutations[: arguments.count]):
        saved = folder / "outcomes" / f"{mutation.path.replace('/', '.')}-{mutation.place}-{mutation.kind}.json"
        outcome, words = json.loads(saved.read_text()) if saved.exists() else (None, "")
        if outcome is None or number in (arguments.retry or ()) or (arguments.retry == [] and outcome != "caught"):
            outcome, words = outcome_of(mutation, survey, arguments.scenarios)
            saved.write_text(json.dumps([outcome, words]))
        tally[outcome] += 1
        print(f"{number:>4} {outcome:<9} {mutation}\n{'':<15}{words}", flush=True)
    counts = ", ".join(f"{tally[outcome]} {outcome}" for outcome in ("caught", "survived", "unreached"))
    print(f"Seed {arguments.seed}: {counts}, of {tally.total()} drawn from {len(mutations):,}")


if __name__ == "__main__":
    main()
