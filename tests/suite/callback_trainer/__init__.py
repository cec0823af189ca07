"""A trainer with callbacks, and its adapter, with a switch for each sound habit and each fault."""
