"""Holds every commit to what has been released. Each release has a folder of what it wrote: never edit one."""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
