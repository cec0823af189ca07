"""Checkpoint files: writing them safely, reading them, and building a module from one."""
