"""Write the hook reference, with your own hooks in it."""

import argparse
import sys
from pathlib import Path

from spec import REGISTRY, FileError, load_registry
from spec.files import write_text
from spec.generate import reference_files


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m spec.generate", description=__doc__)
    parser.add_argument("--spec", type=Path, metavar="FILE", help="a TOML or JSON file of hooks to add")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where to write the pages")
    arguments = parser.parse_args()
    try:
        files = reference_files(load_registry(arguments.spec) if arguments.spec else REGISTRY)
        if arguments.spec and any((arguments.folder / name).resolve() == arguments.spec.resolve() for name in files):
            raise FileError(f"{arguments.spec} would be overwritten. Name another folder.")
        for name, text in files.items():
            write_text(arguments.folder / name, text)
            print(f"wrote {arguments.folder / name}")
    except (FileError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
