"""The error that users can act on."""

from typing import Any


class UserError(ValueError):
    """Bad input or an unsuitable machine. The message names the cause and the remedy."""


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would silently keep the last of two values."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise UserError(f"An object has the same key twice, with different values: {key!r}.")
        fields[key] = value
    return fields
