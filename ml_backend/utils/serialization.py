"""Stored JSON keys that differ from the field names."""

from pydantic import ConfigDict


def alias_fields(**json_keys: str) -> ConfigDict:
    """Return a pydantic config that reads and writes each named field under the given JSON key."""
    return ConfigDict(
        alias_generator=lambda name: json_keys.get(name, name), validate_by_name=True, serialize_by_alias=True
    )
