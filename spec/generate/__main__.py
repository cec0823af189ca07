"""Write the generated files, or with `--check` report the stale ones."""

import argparse
import sys
from pathlib import Path

from spec.generate import generated_files
from spec.registry import REGISTRY


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m spec.generate", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a file is stale")
    parser.add_argument("--root", type=Path, default=Path(), help="the project's root (default: this folder)")
    arguments = parser.parse_args(argv)

    stale = False
    for relative, text in generated_files(REGISTRY).items():
        path = arguments.root / relative
        if path.is_file() and path.read_text(encoding="utf-8") == text:
            continue
        if arguments.check:
            stale = True
            print(f"{relative} is stale: run `tox -e docs`", file=sys.stderr)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
            print(f"wrote {relative}")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
