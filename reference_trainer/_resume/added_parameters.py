"""The parameters that hooks have given an optimizer during training, as when a frozen part is thawed."""

from typing import Any

from torch import Tensor

from reference_trainer._resume.owned_modules import owned_modules
from reference_trainer._session import Session

Addition = tuple[int, int, list[str]]
"""The number of an optimizer, that of one of its groups, and the names of the parameters that were added to it."""


class AddedParameters:
    """Adds those parameters again in a resumed run, whose optimizers would otherwise not fit their saved state."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._configured: set[int] | None = None

    def note_configured(self) -> None:
        """Note the parameters that the optimizers begin with. Call this once `configure_optimizers` has run."""
        optimizers = self._session.settings.optimizers
        self._configured = {id(parameter) for optimizer in optimizers for parameter in _parameters(optimizer)}

    def additions(self) -> list[Addition]:
        """Return what the optimizers have gained since then, for a checkpoint."""
        found: list[Addition] = []
        if self._configured is None:
            return found
        names: dict[int, str] = {}
        for optimizer_index, optimizer in enumerate(self._session.settings.optimizers):
            for group_index, group in enumerate(optimizer.param_groups):
                if added := [parameter for parameter in group["params"] if id(parameter) not in self._configured]:
                    names = names or {id(parameter): name for name, parameter in self._by_name().items()}
                    found.append((optimizer_index, group_index, [names.get(id(parameter), "") for parameter in added]))
        return found

    def add_again(self, additions: list[Addition], states: list[dict[str, Any]]) -> None:
        """Repeat a checkpoint's additions, unless the program has done so. `states` are its optimizers' states."""
        by_name = self._by_name() if additions else {}
        for optimizer_index, group_index, names in additions:
            optimizer = self._session.settings.optimizers[optimizer_index]
            present = set(map(id, _parameters(optimizer)))
            if not all(name in by_name and id(by_name[name]) not in present for name in names):
                continue
            parameters = [by_name[name] for name in names]
            saved_group = states[optimizer_index]["param_groups"][group_index]
            if group_index < len(optimizer.param_groups):
                optimizer.param_groups[group_index]["params"].extend(parameters)
            elif "param_names" in saved_group:
                optimizer.add_param_group({"params": list(zip(saved_group["param_names"], parameters, strict=False))})
            else:
                optimizer.add_param_group({"params": parameters})
        self._extend_schedules()

    def _extend_schedules(self) -> None:
        """Give each `LambdaLR` a function for the new groups.

        A `LambdaLR` has a function for each group, which its state lacks. A shared one serves new groups too.
        """
        for config in self._session.settings.lr_scheduler_configs:
            functions = getattr(config.scheduler, "lr_lambdas", None)
            if functions and all(function is functions[0] for function in functions):
                functions += functions[:1] * (len(config.scheduler.optimizer.param_groups) - len(functions))

    def _by_name(self) -> dict[str, Tensor]:
        return {
            name: parameter
            for prefix, module in owned_modules(self._session)
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
