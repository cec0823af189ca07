"""Sensors observe torch and emit events. They judge nothing, run none of the user's code, and keep nothing alive."""
