"""Reads what the loggers have written."""

import csv
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def read_table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


def table_rows(folder):
    return read_table(Path(folder, "metrics.csv"))


def points_in(path):
    events = LegacyEventFileLoader(str(path)).Load()
    return [
        (value.tag, event.step, value.simple_value)
        for event in events
        for value in event.summary.value
        if value.HasField("simple_value")
    ]


def board_points(folder):
    """Every scalar in the event files, read with no purging, in an order that does not depend on their names."""
    files = Path(folder).rglob("*tfevents*")
    return sorted((file.parent.name, *point) for file in files for point in points_in(file))
