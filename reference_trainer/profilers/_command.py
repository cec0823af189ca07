"""Prints a saved profile, compares two, or sets those of a job's ranks side by side."""

import argparse

from spec.profiling import command


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m reference_trainer.profilers", description=__doc__)
    command.add_arguments(parser)
    try:
        status = command.run(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    if status:
        parser.exit(status)
