"""The trainer's exceptions."""


class MisconfigurationException(Exception):
    """An argument, a hook's signature or a hook's result cannot work. The message names the cause and the fix."""


class CheckpointError(MisconfigurationException):
    """A checkpoint is damaged, unsafe or unfit for this run. The message names the file and the cause."""


class EndOfData(Exception):
    """A step that pulls its own batches has ended its epoch.

    The loops catch this and never `StopIteration`, so one that escapes from any other hook reaches the caller.
    """
