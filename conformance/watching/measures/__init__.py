"""What the gauges measure of a watched run, as plain data: values and state, where `events.py` has the calls."""
