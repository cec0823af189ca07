"""The numbers of the suite's training problem, shared by the model and by the calculation that checks it."""

INITIAL_WEIGHTS = (0.5, -0.25)
LEARNING_RATE = 0.05
MOMENTUM = 0.5
DECAY = 0.5
"""What a scheduler multiplies the learning rate by."""


def example(number: int) -> tuple[tuple[float, float], float]:
    """The input and the target of a loader's batch. The loss is `(weights @ input - target) ** 2`."""
    return (1.0 + number / 4, 1.0 - number / 2), 2.0 - number % 3
