"""Which parts of a module were in training mode before an evaluation."""

from torch import nn


class EvalModes:
    """Remembers each submodule's mode, to put it back after an evaluation.

    `train()` after an evaluation would also thaw the parts that were deliberately kept in eval mode.
    """

    def __init__(self) -> None:
        self.before: dict[int, tuple[nn.Module, bool]] = {}
        """During an evaluation, each submodule by its id, with the `training` flag that it had."""

    def remember(self, module: nn.Module) -> None:
        self.before = {id(submodule): (submodule, submodule.training) for submodule in module.modules()}

    def restore(self) -> None:
        for module, training in self.before.values():
            module.training = training

    def forget(self) -> None:
        self.before = {}
