"""Gymnasium, which is an optional extra."""

from typing import Any

from ...errors import InputError


def gymnasium(needed_by: str) -> Any:
    """The module, or an error that says how to get it."""
    try:
        import gymnasium
    except ImportError as error:
        raise InputError(
            f"`{needed_by}` needs Gymnasium: install the extra `gymnasium`."
        ) from error
    return gymnasium
