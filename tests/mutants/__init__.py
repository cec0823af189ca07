"""Trainers that are broken in one way each, and sound ones that differ, to test the checks themselves."""
