"""The numbers of the suite's training problem, shared by the model and by the calculation that checks it."""

INITIAL_WEIGHTS = (0.5, -0.25)
LEARNING_RATE = 0.05
MOMENTUM = 0.5
DECAY = 0.5
"""What a scheduler multiplies the learning rate by."""


def example(number: int) -> tuple[tuple[float, float], float]:
    """Return the input and the target of a loader's batch. The loss is `(weights @ input - target) ** 2`."""
    return (1.0 + number / 4, 1.0 - number / 2), 2.0 - number % 3


def gradient(weights: list[float], number: int) -> list[float]:
    """Return the gradient of one batch's loss."""
    inputs, target = example(number)
    error = sum(weight * value for weight, value in zip(weights, inputs, strict=True)) - target
    return [2 * error * value for value in inputs]


def updated(
    weights: list[float], velocity: list[float], slope: list[float], rate: float = LEARNING_RATE
) -> tuple[list[float], list[float]]:
    """Return the weights and the velocity after one step of SGD with momentum."""
    velocity = [MOMENTUM * old + new for old, new in zip(velocity, slope, strict=True)]
    return [old - rate * move for old, move in zip(weights, velocity, strict=True)], velocity
