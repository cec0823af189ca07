"""Renders the registry's JSON Schema."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from spec.registry import Registry


class _ChoosingByTag(GenerateJsonSchema):
    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        # With `oneOf`, a validator tries every kind of node at every level, in time exponential in the tree's depth.
        tag, choices = schema["discriminator"], schema["choices"]
        return {
            "type": "object",
            "required": [tag],
            "properties": {tag: {"enum": list(choices)}},
            "allOf": [
                {"if": {"properties": {tag: {"const": kind}}}, "then": self.generate_inner(choice)}
                for kind, choice in choices.items()
            ],
        }


def registry_schema() -> JsonSchemaValue:
    return {"$schema": _ChoosingByTag.schema_dialect, **Registry.model_json_schema(schema_generator=_ChoosingByTag)}
