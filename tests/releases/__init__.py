"""Runs the suite on real Lightning releases, and keeps what it found."""
