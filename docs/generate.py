"""Write the generated files, or with `--check` report the stale ones."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WATCH_PAGE = Path("docs/watch.md")
TABLE_START = "<!-- This table is generated from conformance/watching/checks: do not edit. -->"
TABLE_END = "<!-- End of the generated table. -->"


def with_table(page: str, table: str) -> str:
    """Return a page that is written by hand, with its one generated table brought up to date."""
    before, _ = page.split(TABLE_START)
    _, after = page.split(TABLE_END)
    return f"{before}{TABLE_START}\n\n{table}\n\n{TABLE_END}{after}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a file is stale")
    check_only = parser.parse_args().check

    sys.path.insert(0, str(ROOT))
    from conformance.cli.catalogue import render_catalogue, render_watch_table
    from spec import REGISTRY
    from spec.files import write_text
    from spec.generate import generated_files
    from tests.releases.matrix_page import render_matrix

    files = generated_files(REGISTRY)
    files[Path("docs/reference/checks.md")] = render_catalogue()
    files[Path("docs/reference/compatibility.md")] = render_matrix()
    files[WATCH_PAGE] = with_table((ROOT / WATCH_PAGE).read_text(encoding="utf-8"), render_watch_table())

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
