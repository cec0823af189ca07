"""The generators and datasets that the module, the datamodule and the callbacks have as attributes."""

from typing import Any

from reference_trainer._base.randomness import is_generator
from reference_trainer._data.combined import is_stateful
from reference_trainer._resume.owned_modules import owned_modules
from reference_trainer._resume.reachable import DATA_PARTS
from reference_trainer._session import Session
from spec import Owner


def program_pieces(session: Session) -> dict[str, Any]:
    """Return the generators and datasets, each by a name that is the same at every start of the program.

    Datasets count only if the loaders are reloaded. The hook that does so has to find them as they were.
    """
    hosts = session.hooks.hosts(Owner.DATAMODULE, Owner.CALLBACK)
    holders = [*owned_modules(session), *((f"<{host.name}>", host.instance) for host in hosts)]
    reloads = session.settings.reload_dataloaders_every_n_epochs
    return {
        f"{path}.{name}": value
        for path, holder in holders
        for name, value in vars(holder).items()
        if is_generator(value) or (reloads and issubclass(type(value), DATA_PARTS) and not is_stateful(value))
    }
