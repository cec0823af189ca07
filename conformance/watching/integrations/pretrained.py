"""`from_pretrained` of Transformers, which fills a model without `load_state_dict`."""

from types import ModuleType
from typing import Any

from conformance.watching.gauges.ledger import size_of
from conformance.watching.gauges.states import layers_filled, parameters_of, shapes_of
from conformance.watching.integration import Integration
from conformance.watching.measures.state import WeightsLoad
from conformance.watching.runtime.guard import Arguments
from conformance.watching.runtime.places import here
from conformance.watching.runtime.static import attributes_of, body_of, class_name

_SETTLING_KEYS = "_adjust_missing_and_unexpected_keys"
"""The last step of a load. From release 5 on, it is given a record of the keys that did not fit."""


class Pretrained(Integration):
    modules = ("transformers.modeling_utils",)

    def attach(self, module: ModuleType) -> None:
        if _SETTLING_KEYS in body_of(module.PreTrainedModel):
            self.context.patcher.wrap(module.PreTrainedModel, _SETTLING_KEYS, lambda args, _: args, self._loaded)

    def _loaded(self, args: Arguments, _: object, error: BaseException | None) -> None:
        record = attributes_of(args[1]) if len(args) == 2 and error is None else {}
        missing_keys: Any = record.get("missing_keys")
        unexpected_keys: Any = record.get("unexpected_keys")
        if type(missing_keys) is not set or type(unexpected_keys) is not set:
            return
        own = parameters_of(args[0])
        missing = shapes_of(own, sorted(missing_keys))
        taken = len(set(map(id, own.values())) - {id(own[name]) for name in missing})  # A tied one has two names.
        # The record has no shapes. A key that is a missing one behind a prefix will have that one's.
        unexpected = {
            key: next((missing[name] for name in _endings(key) if name in missing), ())
            for key in sorted(unexpected_keys)
        }
        event = WeightsLoad(
            id(args[0]),
            class_name(args[0]),
            given=taken + len(unexpected),
            taken=taken,
            missing=missing,
            unexpected=unexpected,
            size=sum(map(size_of, own.values())),
            when=self.context.position.when(here()),
            layers=layers_filled(args[0], missing_keys),
        )
        if event.given:
            self.context.emit(event)


def _endings(key: str) -> list[str]:
    words = key.split(".")
    return [".".join(words[start:]) for start in range(len(words))]
