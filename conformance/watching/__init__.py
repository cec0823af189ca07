"""Judges and profiles a user's own program. `conformance.watch` and `hook-conformance watch` are its two doors."""
