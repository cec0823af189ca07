"""Write the generated files, or with `--check` report the stale ones."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a file is stale")
    check_only = parser.parse_args().check

    sys.path.insert(0, str(ROOT))
    from conformance.cli.catalogue import render_catalogue
    from spec import REGISTRY
    from spec.files import write_text
    from spec.generate import generated_files
    from tests.releases.matrix_page import render_matrix

    files = generated_files(REGISTRY)
    files[Path("docs/reference/checks.md")] = render_catalogue()
    files[Path("docs/reference/compatibility.md")] = render_matrix()

    stale = False
    for relative, text in files.items():
        path = ROOT / relative
        if path.is_file() and path.read_text(encoding="utf-8") == text:
            continue
        if check_only:
            stale = True
            print(f"{relative} is stale: run `tox -e docs`", file=sys.stderr)
        else:
            write_text(path, text)
            print(f"wrote {relative}")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
